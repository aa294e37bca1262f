"""What a server is asked to do."""

from dataclasses import dataclass

import numpy as np

from specplan.cost.device import Array, Numbers
from specplan.cost.passes import Prefill


@dataclass(frozen=True, slots=True)
class Load:
    """`batch` and `context` may be arrays, which broadcast, so that one prediction covers many loads."""

    batch: Numbers
    """Requests in flight. A new one arrives when one ends."""
    context: Numbers
    """Tokens cached for each running sequence, on average."""
    prompt_tokens: int | None = None
    """With those that hit the prefix cache. None means the whole context."""
    output_tokens: int | None = None
    """None for decoding alone, which leaves prefill out of every figure."""
    prompt_spread: float = 0.0
    """The standard deviation of the prompts' lengths over their mean."""
    streams: int = 1
    """Sequences that each request keeps in the batch."""
    all_run: bool = False
    """The whole batch runs, whatever the cache holds."""
    cached_share: float = 0.0
    """Of the prompt, without speculation."""
    requests_per_s: Numbers | None = None
    """Random arrivals, in place of `batch`."""

    @property
    def has_shape(self) -> bool:
        return self.output_tokens is not None

    def requests(self, context: Array) -> "Requests | None":
        """The part of `context` that is neither the prompt nor half of the reply is a cached prefix."""
        if self.output_tokens is None:
            return None
        prompt = context if self.prompt_tokens is None else np.minimum(self.prompt_tokens, context)
        prefix = np.maximum(context - prompt - self.output_tokens / 2, 0)
        # The last token is always computed, for its logits.
        new = np.maximum(prompt * (1 - self.cached_share), 1)
        return Requests(new, self.output_tokens, prefix + prompt - new, self.prompt_spread)


@dataclass(frozen=True, slots=True)
class Requests:
    """The mean shape of the requests."""

    prompt_tokens: Numbers
    """Tokens to prefill."""
    output_tokens: float
    prefix_tokens: Numbers = 0.0
    """Tokens before the prompt, which the prefix cache already holds."""
    prompt_spread: float = 0.0

    @property
    def decoded_tokens(self) -> float:
        """Prefill gives the first token. A reply of one token is given a second, so that it has a speed."""
        return max(self.output_tokens - 1, 1)

    def chunk(self, tokens: Numbers, groups: Numbers = 1.0) -> Prefill:
        """The average chunk of `tokens`: a part of one prompt, or several whole ones."""
        # A prompt token is more likely to belong to a long prompt, whose attention costs more.
        length = self.prompt_tokens * (1 + self.prompt_spread**2)
        each = np.minimum(tokens, length)
        return Prefill(tokens / each, each, self.prefix_tokens + (length - each) / 2, groups)
