"""The requests of a run. They depend only on the settings, so that a stored baseline can be reused."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from itertools import cycle, islice

from specplan.core.notes import Notes
from specplan.validation.prompts import Prompt, read_prompts, split_prompts
from specplan.validation.settings import ValidationSettings

_FEWEST_WAVES = 4
_WARM_UP_REQUESTS = 4


@dataclass(frozen=True, slots=True)
class RequestSet:
    timed: list[Prompt]
    held_out: list[Prompt]
    """For the warm-up, whose acceptance the prediction may use. Empty when there is only one prompt."""
    repeats: int
    description: str
    """Equal for two runs exactly when they were given the same prompts, lengths and sampling."""
    most_waves: int = 8
    notes: Notes = field(default_factory=Notes, repr=False)
    """From reading the prompts."""

    @property
    def distinct_prompts(self) -> int:
        return len({prompt.text for prompt in self.timed})

    @classmethod
    def of(cls, settings: ValidationSettings) -> "RequestSet":
        notes = Notes()
        prompts = read_prompts(settings.prompts, notes)
        timed, held_out = split_prompts(prompts, (len(prompts) + 1) // 2)
        sampling = [settings.top_k, settings.top_p, settings.seed] if settings.temperature else []
        sent = [sampling, *(one.messages for one in timed), *(one.tools for one in timed if one.tools)]
        digest = hashlib.sha256(json.dumps(sent).encode()).hexdigest()
        description = (
            f"up to {settings.max_new_tokens} new tokens, temperature {settings.temperature:g}, "
            f"repeats {settings.repeats}, prompts {digest[:8]}"
        )
        return cls(timed, held_out, settings.repeats, description, notes=notes)

    def waves(self, batch: int) -> list[list[Prompt]]:
        count = min(max(len(self.timed) // batch, _FEWEST_WAVES), self.most_waves)
        return self._deal(self.timed, batch, count) * self.repeats

    def warnings(self, batch: int) -> list[str]:
        if batch <= self.distinct_prompts:
            return []
        return [
            f"At batch {batch} the requests are copies of only {self.distinct_prompts} prompts. Similar "
            "replies choose the same experts and accept alike, so the server may look faster than on real "
            f"traffic. Give at least {2 * batch} different --prompts."
        ]

    def warm_up(self, batch: int) -> list[list[Prompt]]:
        return self._deal(self.held_out or self.timed, batch, -(-_WARM_UP_REQUESTS // batch))

    def _deal(self, prompts: list[Prompt], batch: int, count: int) -> list[list[Prompt]]:
        supply = cycle(prompts)
        return [_made_distinct(list(islice(supply, batch))) for _ in range(count)]


def _made_distinct(wave: list[Prompt]) -> list[Prompt]:
    """Identical prompts would share one KV cache and choose the same experts, which flatters a server."""
    seen: set[str] = set()
    distinct = []
    for number, prompt in enumerate(wave, 1):
        distinct.append(after(f"Request {number}. ", prompt) if prompt.text in seen else prompt)
        seen.add(prompt.text)
    return distinct


def after(text: str, prompt: Prompt) -> Prompt:
    """`prompt` with `text` in front. It goes after any system prompt, which real requests do share."""
    messages = list(prompt.messages)
    index = next((i for i, message in enumerate(messages) if message["role"] == "user"), 0)
    messages[index] = {**messages[index], "content": text + messages[index]["content"]}
    return replace(prompt, messages=messages)
