"""What a server is asked to do."""

from dataclasses import dataclass, replace

import numpy as np

from specplan.core.traffic import Lengths
from specplan.cost.device import Array, Numbers
from specplan.cost.passes import Prefill
from specplan.speculation.tails import lognormal_quantile

COLD_SHARE = 0.5
"""Assumed: of the prompt tokens that miss the prefix cache, the share in requests that hit nothing."""


@dataclass(frozen=True, slots=True)
class Load:
    """`batch`, `requests_per_s` and `context` may be arrays, so that one prediction covers many loads."""

    batch: Numbers
    """Requests in flight. A new one arrives when one ends."""
    context: Numbers
    """Tokens cached for each running sequence, on average."""
    prompt_tokens: int | None = None
    """With those that hit the prefix cache. None means the whole context."""
    output_tokens: int | None = None
    """None for decoding alone, which leaves prefill out of every figure."""
    prompt_spread: float = 0.0
    """The standard deviation over the mean, of the tokens that a request prefills."""
    streams: int = 1
    """Sequences that each request keeps in the batch."""
    all_run: bool = False
    """The whole batch runs, whatever the cache holds."""
    cached_share: float = 0.0
    """Of the prompt, without speculation."""
    requests_per_s: Numbers | None = None
    """Random arrivals, in place of `batch`. They need a shape."""
    output_spread: float = 0.0
    prefilled: Lengths | None = None
    """The tokens that logged requests prefilled, whose percentiles give the shape of the tail."""

    @property
    def has_shape(self) -> bool:
        return self.output_tokens is not None

    def requests(self, context: Array) -> "Requests | None":
        """The part of `context` that is neither the prompt nor the reply so far is a cached prefix too."""
        if self.output_tokens is None:
            return None
        prompt = context if self.prompt_tokens is None else np.minimum(self.prompt_tokens, context)
        earlier = np.maximum(context - prompt - written_tokens(self.output_tokens, self.output_spread), 0)
        new = np.maximum(prompt * (1 - self.cached_share), 1)  # the last token always runs, for its logits
        # Hits that are known only as a share are not even: a conversation's first turn has none.
        uneven = 0 if self.prefilled else COLD_SHARE * (prompt / new - 1)
        return Requests(
            new,
            self.output_tokens,
            earlier + prompt - new,
            self.prompt_spread,
            self.output_spread,
            np.sqrt((1 + self.prompt_spread**2) * (1 + uneven) - 1),
            self.prefilled,
        )


def written_tokens(output_tokens: int, spread: float) -> int:
    """By a running request, on average. Long replies stay in the batch for longer, so they count for more."""
    return int(output_tokens * (1 + spread**2) / 2)


@dataclass(frozen=True, slots=True)
class Requests:
    """The shape of the requests: means, and standard deviations over them."""

    prompt_tokens: Numbers
    """Tokens to prefill."""
    output_tokens: float
    prefix_tokens: Numbers = 0.0
    """Tokens before those, which the prefix cache already holds."""
    prompt_spread: float = 0.0
    output_spread: float = 0.0
    tail_spread: Numbers = 0.0
    """`prompt_spread`, with the requests that miss the cache altogether."""
    prefilled: Lengths | None = None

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

    def prefilling(self, tokens: Numbers) -> "Requests":
        """The same, with `tokens` to prefill. What that adds comes out of the cached prefix."""
        prefix = np.maximum(self.prefix_tokens - np.maximum(tokens - self.prompt_tokens, 0), 0)
        return replace(self, prompt_tokens=tokens, prefix_tokens=prefix)

    def at_quantile(self, share: float) -> "Requests":
        """The one request that prefills more tokens than `share` of them do."""
        logged = self.prefilled
        if logged and logged.p50 and logged.p90 and logged.p99:
            known = np.array([logged.p50, logged.p90, logged.p99]) / logged.mean
            ratio = np.interp(-np.log10(1 - share), [np.log10(2), 1, 2], known)
            # Past the last logged percentile, the tail grows as a lognormal one would.
            far, last = (lognormal_quantile(self.prompt_spread, one) for one in (max(share, 0.99), 0.99))
            tokens = self.prompt_tokens * ratio * far / last
        else:
            whole = (self.prompt_tokens + self.prefix_tokens) * lognormal_quantile(self.prompt_spread, share)
            tokens = np.minimum(self.prompt_tokens * lognormal_quantile(self.tail_spread, share), whole)
        return replace(self.prefilling(np.maximum(tokens, 1)), prompt_spread=0.0)
