"""Replay a log: the target's logged tokens show what a drafter would have had accepted.

An engine drafts its drafter's first choice, and keeps it if the target's token is the same. That holds at any
temperature, so a log of sampled replies needs no probabilities of the target.
"""

import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from specplan.core.errors import SpecplanError, require_extra
from specplan.core.methods import Method
from specplan.core.names import EngineName
from specplan.core.notes import Notes
from specplan.core.progress import listener
from specplan.core.secrets import shell_text
from specplan.engines.limits import has_method, require_method
from specplan.engines.memory import release_of
from specplan.engines.plan import DRAFTER_PLACEHOLDER
from specplan.engines.table import get_engine
from specplan.models.catalogue.names import find_drafter
from specplan.models.reader import read_model
from specplan.validation.acceptance_report import SURVEY_DEPTH, AcceptanceReport
from specplan.validation.replies import counts
from specplan.validation.replies.counts import Replayed
from specplan.validation.replies.layouts import Conversation, Reply
from specplan.validation.replies.log import read_log
from specplan.validation.replies.lookups import look_up
from specplan.validation.replies.steps import ahead, chain, leading, walk
from specplan.validation.replies.tokens import ChatFormat, Tokens, tokenizer_folder
from specplan.validation.settings import AcceptanceSettings

_MARGIN, _ROUGH_MARGIN = 0.02, 0.05
_LEAST_CONVERSATIONS = 30
"""With fewer, the margin is itself too uncertain to stop on."""
_MOST_LOOKUP_TOKENS = 500_000
_UNUSED = ("max_new_tokens", "temperature", "top_k", "top_p", "exit_layer", "draft_experts")


class _Sample:
    """A log's conversations in a random order, each made into tokens only when it is reached."""

    def __init__(self, log: list[Conversation], chat: ChatFormat, settings: AcceptanceSettings) -> None:
        self.log, self.chat = log, chat
        order = random.Random(settings.seed).sample(range(len(log)), len(log))
        limited = "max_prompts" in settings.model_fields_set
        self.order = order[: settings.max_prompts] if limited else order
        self._seen: list[tuple[Reply, int]] = []
        self._reached = 0

    def __iter__(self) -> Iterator[tuple[int, list[Tokens]]]:
        for index in self.order:
            self._reached += 1
            pairs = [(reply, self.chat.tokens(reply)) for reply in self.log[index].replies]
            self._seen += [(reply, len(one.ids) - one.start) for reply, one in pairs if one]
            # The prefill gives a reply's first token, so one of a single token has no step.
            if usable := [one for _, one in pairs if one and 0 < one.start < len(one.ids) - 1]:
                yield index, usable

    def note(self, notes: Notes) -> None:
        """Say where the replay differs from what the target wrote."""
        faults, count = self.chat.faults, len(self._seen)
        if self._reached < len(self.log):
            notes.warn("sample", f"Replayed {self._reached:,} of {len(self.log):,} rows, chosen at random.")
        if not self.chat.source and not all(reply.raw for reply, _ in self._seen):
            notes.warn("template", "The tokenizer has no chat template, so turns were joined as plain text.")
        if faults["refused"]:
            notes.warn("template", f"Left out {faults['refused']:,} replies that the chat template refuses.")
        if faults["calls"]:
            notes.warn(
                "template",
                f"The chat template does not write tool calls, so {faults['calls']:,} were replayed as JSON.",
            )
        silent = [(reply, tokens) for reply, tokens in self._seen if not _has_reasoning(reply)]
        missing = [
            gap
            for reply, tokens in silent
            if (gap := reply.reasoning_tokens or _beyond(reply.logged_tokens, tokens))
        ]
        unsure = [one for one, _ in silent if not one.logged_tokens and not one.raw and _may_think(one)]
        remedy = "The figures hold for the logged text alone. Log the reasoning, and replay again."
        if missing:
            share = sum(missing) / (sum(missing) + sum(tokens for _, tokens in self._seen))
            notes.warn(
                "reasoning",
                f"The reasoning, or other text, was not logged in {len(missing):,} of {count:,} replies: by "
                f"the server's counts, the log lacks {share:.0%} of the tokens written. {remedy}",
            )
        elif len(unsure) == count and "think" in self.chat.source:
            notes.warn(
                "reasoning",
                f"The model can reason, but no reasoning was logged. If it was on: {remedy.lower()}",
            )


def _has_reasoning(reply: Reply) -> bool:
    return bool(reply.message.get("reasoning_content")) or "</think>" in reply.message["content"]


def _may_think(reply: Reply) -> bool:
    return all(reply.template_options.get(key, True) for key in ("enable_thinking", "thinking"))


def _beyond(logged: int, replayed: int) -> int:
    """The tokens that the server counted beyond the text's, if another tokenization cannot explain them."""
    return logged - replayed if logged > 1.25 * replayed + 16 else 0


def replay_log(settings: AcceptanceSettings, location: str) -> AcceptanceReport:
    notes, method = Notes(), _method(settings, location)
    if unused := [key for key in _UNUSED if key in settings.model_fields_set]:
        notes.warn("unused-setting", f"The replies are as logged, so {', '.join(unused)} changed nothing.")
    listener().stage("Reading the log")
    log = read_log(Path(location), settings.model, settings.served_model, settings.seed, notes)
    sample = _Sample(log, _chat_format(settings, method, notes), settings)
    is_lookup = method.traits.copies_text
    replayed = (_look_up if is_lookup else _read_with_drafter)(sample, settings, method, notes)
    if not replayed:
        why = f"The chat template says: {sample.chat.refusal} " if sample.chat.faults["refused"] else ""
        raise SpecplanError(
            f"No reply in {location} could be replayed. {why}{' '.join(notes.warnings)} Check that --model "
            "wrote them, and that they are longer than one token."
        )
    sample.note(notes)
    totals = counts.Totals(replayed)
    if totals.margin is None or totals.margin > _ROUGH_MARGIN:
        notes.warn("rough", "So few replies give only a rough figure. Log some hundreds.")
    rule = f", matched as in {get_engine(settings.engine).title} (--engine)" if is_lookup else ""
    tasks = totals.by_category([one.category for one in log], rule)
    acceptance = tasks[0].acceptance.model_copy(
        update={
            "drafter": str(method),
            "warnings": [note.text for note in notes if note.key in ("reasoning", "rough")],
            **({"lookup_of": settings.engine} if is_lookup else totals.of_drafter()),
        }
    )
    return AcceptanceReport(
        model=settings.model,
        draft=None if is_lookup else settings.draft,
        method=method,
        sampling="as logged",
        acceptance=acceptance,
        tasks=tasks,
        contexts=totals.by_context(),
        margin=totals.margin,
        warnings=notes.warnings,
    )


def _method(settings: AcceptanceSettings, location: str) -> Method:
    """The method, if a log is enough to measure it."""
    method = settings.method
    if method is None and settings.draft and (listed := find_drafter(settings.draft)):
        method = listed.method
    if settings.draft and method in (None, Method.DRAFT_MODEL):
        draft = read_model(settings.draft)
        if draft.precision.is_gguf:
            raise SpecplanError(f"{draft.name} is in GGUF. Give the model that it was made from as --draft.")
        own = draft.drafter.method if draft.drafter else Method.DRAFT_MODEL
        method = method if method and own.traits.weights == "model" else own
    if method is None or (method is Method.DRAFT_MODEL and not settings.draft):
        raise SpecplanError("There is nothing to draft with. Give --draft, or --method ngram or suffix.")
    traits = method.traits
    if method is Method.DRAFT_MODEL or (traits.copies_text and not traits.drafts_while_verifying):
        require_method(settings.engine, method)
        return method
    head = settings.draft or (DRAFTER_PLACEHOLDER if traits.needs_checkpoint else None)
    named = ["--model", settings.model, *(["--draft", head] if head else [])]
    named += ["--method", method, "--prompts", location, "--output", "acceptance.json"]
    engine = next((one for one in (settings.engine, *EngineName) if has_method(one, method)), None)
    ways = [f"specplan acceptance {shell_text(named)}"] if has_method(EngineName.SPECPLAN, method) else []
    if engine and get_engine(engine).launch_module:
        ways.append(f"specplan validate --launch --engine {engine} {shell_text(named)}")
    needs = {"head": "the target's hidden states", "model": "a pass for each draft", None: "the target"}
    raise SpecplanError(
        f"{method} needs {needs[traits.weights]}, so it cannot be replayed from a log. Measure it on the "
        "log's prompts, on a machine that holds the target:\n  " + "\nor on the engine:\n  ".join(ways)
    )


def _chat_format(settings: AcceptanceSettings, method: Method, notes: Notes) -> ChatFormat:
    folder = tokenizer_folder(settings.model)
    if folder is None and settings.draft and method.traits.weights:
        folder = tokenizer_folder(settings.draft)
        notes.warn("template", "The target has no tokenizer here, so the drafter's template is used.")
    if folder is None:
        raise SpecplanError(
            f"{settings.model} comes with no tokenizer.json. Give --model a folder or a hub id that has one: "
            "for GGUF, the model that it was made from. Its weights are not needed."
        )
    return ChatFormat(folder)


def _look_up(sample: _Sample, settings: AcceptanceSettings, method: Method, notes: Notes) -> list[Replayed]:
    lookup = get_engine(settings.engine).lookup
    assert lookup is not None
    release = release_of(settings.engine_version, settings.engine, Notes())
    rules = [lookup(method, length, release) for length in range(1, SURVEY_DEPTH + 1)]
    if settings.draft:
        notes.warn("unused-setting", f"--method {method} uses no drafter, so --draft is ignored.")
    listener().stage("Replaying the replies")
    chosen, tokens = [], 0
    for done, (index, replies) in enumerate(sample, 1):
        chosen += [(index, reply) for reply in replies]
        tokens += sum(len(reply.ids) - reply.start for reply in replies)
        listener().reached(max(done / len(sample.order), tokens / _MOST_LOOKUP_TOKENS) / 2)
        if tokens >= _MOST_LOOKUP_TOKENS:
            break
    chosen.sort(key=lambda pair: pair[0])  # a server remembers the replies in the log's order
    if rules[0].shared and chosen:
        notes.warn(
            "shared-lookup",
            "This lookup also copies from other requests. A server that has seen more of them than were "
            "replayed will accept more, and one of many replicas less.",
        )
    replayed: list[Replayed] = []
    tables = look_up(rules, [reply for _, reply in chosen])
    for (index, reply), drafts in zip(chosen, tables, strict=False):
        replayed.append(Replayed(index, reply.start, drafts))
        listener().reached((1 + len(replayed) / len(chosen)) / 2)
    return replayed


def _read_with_drafter(
    sample: _Sample, settings: AcceptanceSettings, _method: Method, notes: Notes
) -> list[Replayed]:
    """One pass over each conversation, until the figure is within the margin."""
    require_extra("run", "Replaying with a draft model")
    from specplan.profiler.profile_gpu import choose_device
    from specplan.runner.models.checkpoints import check_tokenizers
    from specplan.runner.reading import Reader
    from specplan.validation.local.models import requested_dtype

    assert settings.draft is not None
    if tokenizer_folder(settings.model):
        check_tokenizers(settings.model, settings.draft)
    device, dtype = choose_device(settings.device), requested_dtype(settings.weight_dtype)
    listener().stage("Loading the draft model")
    reader = Reader(settings.draft, device, dtype)
    listener().stage(f"Replaying until the figure is within {_MARGIN:.0%}")
    replayed: list[Replayed] = []
    tokens, steps, too_long = [], [], 0
    try:
        for done, (index, replies) in enumerate(sample, 1):
            own = []
            for reply in replies:
                if len(reply.ids) > (reader.max_positions or len(reply.ids)):
                    too_long += 1
                    continue
                ranks, confidences = reader.choices(reply.ids, reply.start + 1)
                run = leading(ahead(ranks, 1)[:-1] == 0)
                own.append(Replayed(index, reply.start, chain(SURVEY_DEPTH, run), ranks, confidences))
            if own:
                replayed += own
                starts = walk([one.drafts for one in own]).starts[counts.USUAL_LENGTH - 1]
                tokens.append(len(starts))
                steps.append(starts.sum())
            margin = counts.margin(np.array(tokens), np.array(steps)) or 1
            if margin <= _MARGIN and len(tokens) >= _LEAST_CONVERSATIONS:
                break
            closeness = min((_MARGIN / margin) ** 2, len(tokens) / _LEAST_CONVERSATIONS)
            listener().reached(max(done / len(sample.order), closeness))
    except KeyboardInterrupt:
        if not replayed:
            raise
        notes.warn("rough", "The replay was interrupted. The figures are of the replies before that.")
    if too_long:
        notes.warn(
            "too-long",
            f"Left out {too_long:,} replies that pass the drafter's {reader.max_positions:,} positions.",
        )
    return replayed
