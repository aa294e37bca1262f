"""Prompts of a chosen length, made without a tokenizer: a real prompt, after as much padding as it needs."""

import random
import re
from dataclasses import dataclass, replace
from functools import cache

from specplan.validation.prompts import Prompt, read_prompts
from specplan.validation.server.client import Server
from specplan.validation.server.reply import reply_of
from specplan.validation.server.requests import after

_PROBE_CHARACTERS = 1000
USUAL_CHARACTERS_PER_TOKEN = 4.5


@cache
def _vocabulary() -> list[str]:
    return re.findall(r"\b[a-z]{2,}\b", " ".join(prompt.text for prompt in read_prompts(None)))


def _padding(characters: float, seed: str) -> str:
    """Words in random order, which no cache holds and no lookup can copy a phrase from."""
    count = max(round(characters), 0)
    return " ".join(random.Random(seed).choices(_vocabulary(), k=count // 3 + 1))[:count]


@dataclass(frozen=True, slots=True)
class PromptSizer:
    characters_per_token: float
    template_tokens: int
    """What the chat template adds to every prompt."""

    @classmethod
    def of(cls, server: Server) -> "PromptSizer":
        """Learn the server's tokenizer from the token counts that it reports for two prompts."""

        def tokens(characters: int) -> int:
            prompt = Prompt([{"role": "user", "content": f"A {_padding(characters, 'probe')}"}])
            sent_s, events = server.stream(prompt, max_tokens=1)
            return reply_of(events, sent_s, server.name).prompt_tokens

        short, long = tokens(0), tokens(_PROBE_CHARACTERS)
        return cls(_PROBE_CHARACTERS / (long - short) if long > short else USUAL_CHARACTERS_PER_TOKEN, short)

    def padded(self, prompt: Prompt, tokens: int, name: str) -> Prompt:
        """`prompt` at no less than about `tokens`. It starts with `name`, which also seeds the padding."""
        missing = self._characters(tokens) - len(prompt.text) - len(name)
        return after(f"{name} {_padding(missing, name)}\n\n", prompt)

    def resized(self, prompt: Prompt, tokens: int, name: str) -> Prompt:
        """As `padded`, but a prompt that is too long keeps only its end."""
        room = max(round(self._characters(tokens)) - len(name), 1)
        if len(prompt.text) > room:
            prompt = replace(prompt, messages=[{"role": "user", "content": prompt.text[-room:]}])
        return self.padded(prompt, tokens, name)

    def with_prefix(self, prompt: Prompt, tokens: int, name: str) -> Prompt:
        """`prompt` after `tokens` of text that is the same for the same `name`, so that a cache holds it."""
        if not tokens:
            return prompt
        return after(f"{name} {_padding(tokens * self.characters_per_token, name)}\n\n", prompt)

    def _characters(self, tokens: int) -> float:
        return (tokens - self.template_tokens) * self.characters_per_token
