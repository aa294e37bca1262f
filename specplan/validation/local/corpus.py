"""Which prompts are timed, and which are kept apart to measure acceptance on."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field

from specplan.core.errors import SpecplanError
from specplan.core.notes import Notes
from specplan.core.settings import MAX_TOKENS
from specplan.models.architecture import Architecture
from specplan.validation.local.models import tokenize
from specplan.validation.prompts import Prompt, read_prompts, split_prompts
from specplan.validation.settings import ValidationSettings

LEAST_TO_SPLIT = 16
_TIMED = 8
_MOST_HELD_OUT = 24
_RANDOM_PROMPT_TOKENS = 64


@dataclass(frozen=True, slots=True)
class Corpus:
    timed: list[list[int]]
    held_out: list[list[int]]
    description: str
    borrowed: bool = False
    """The held-out prompts are the built-in ones, and the timed ones are not."""
    held_out_name: str = "prompts"
    """What the progress line calls them."""
    notes: Notes = field(default_factory=Notes)
    """What was left out of the prompt file."""


def gather(
    settings: ValidationSettings,
    target: Architecture,
    check_memory: Callable[[int], None],
    *,
    measures_acceptance: bool,
) -> Corpus:
    """`check_memory` is given the longest timed prompt's length as soon as that is known."""
    count = settings.timed_prompts or max(_TIMED, *settings.batches)
    room = (target.max_positions or MAX_TOKENS) - settings.max_new_tokens
    if room < 1:
        raise SpecplanError(
            f"{target.name} has only {target.max_positions:,} positions. Lower --max-new-tokens."
        )
    if settings.random_weights and settings.prompts is None:
        return _random(settings, target, room, check_memory)
    notes = Notes()
    prompts, name = read_prompts(settings.prompts, notes), settings.prompts or "the built-in set"
    if len(prompts) < LEAST_TO_SPLIT:
        count = settings.timed_prompts or len(prompts)
    elif measures_acceptance and not settings.timed_prompts:
        count = min(count, len(prompts) // 2)
    chosen, others = split_prompts(prompts, count)
    chosen_ids = set(map(id, chosen))
    timed = [prompt for prompt in prompts if id(prompt) in chosen_ids]
    others = _apart_from(timed, others) if measures_acceptance else []
    borrowed = measures_acceptance and not others
    held_out = _apart_from(timed, read_prompts(None)) if borrowed else others
    tokens = tokenize(settings.model, [*timed, *held_out])
    if settings.prompts and (longest := max(map(len, tokens[: len(timed)]))) > room:
        raise SpecplanError(
            f"A prompt in {name} has {longest:,} tokens, and with {settings.max_new_tokens:,} new ones "
            f"passes the {target.max_positions:,} positions of {target.name}. "
            "Shorten it, or lower --max-new-tokens."
        )
    tokens = [prompt[-room:] for prompt in tokens]
    check_memory(max(map(len, tokens[: len(timed)])))
    amount = f"all {len(timed)}" if len(timed) == len(prompts) else f"{len(timed)} of the {len(prompts):,}"
    held_out_name = "built-in prompts" if settings.prompts is None else f"prompts from {name}"
    if borrowed and settings.prompts:
        held_out_name = "built-in prompts, as all of yours are timed"
    return Corpus(
        tokens[: len(timed)], tokens[len(timed) :], f"{amount} in {name}", borrowed, held_out_name, notes
    )


def _apart_from(timed: list[Prompt], candidates: list[Prompt]) -> list[Prompt]:
    seen = {prompt.text for prompt in timed}
    return [prompt for prompt in candidates if prompt.text not in seen][:_MOST_HELD_OUT]


def _random(
    settings: ValidationSettings, target: Architecture, room: int, check_memory: Callable[[int], None]
) -> Corpus:
    """Random tokens, so many that the middle of each reply falls at the scenario's context."""
    length = (
        max(settings.context - settings.max_new_tokens // 2, 1)
        if settings.context
        else min(_RANDOM_PROMPT_TOKENS, room)
    )
    if length > room:
        raise SpecplanError(
            f"A context of {settings.context:,} passes the positions of the target while it replies. "
            f"Lower --context to {room + settings.max_new_tokens // 2:,} or less."
        )
    check_memory(length)
    draw, count = random.Random(settings.seed), max(settings.timed_prompts or 1, *settings.batches)
    # Equal rows would share their experts. A dense model's time is the same, and one prefill serves them all.
    distinct = count if target.main_experts else 1
    prompts = [draw.choices(range(target.vocab_size), k=length) for _ in range(distinct)]
    return Corpus(prompts * (count // distinct), [], f"{count} of {length:,} random tokens")
