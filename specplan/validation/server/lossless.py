"""Whether two servers' greedy texts agree, and where they do not, whether rounding explains it."""

import hashlib
from collections.abc import Sequence

from specplan.validation.prompts import Prompt
from specplan.validation.report import Divergence
from specplan.validation.server.client import Server

NEAR_TIE = 0.5
"""The widest gap in logits that rounding explains.

An engine's kernels change with the batch, and a 16-bit logit near 30 moves in steps of 1/8.
"""
_MOST_ASKED = 16
_CHARACTERS_PER_FLIP = 400
"""Without logits, texts that diverge more than once in this many characters are not put down to rounding."""

_PIECE_CHARACTERS = 32
_PIECE_DIGITS = 4
"""16 bits for each piece: enough to find where two texts part, and too few to tell what the piece says."""

Choices = Sequence[tuple[str, dict[str, float]]]


def reply_hash(text: str) -> str:
    """A short hash of the text up to the end of each piece, and then a longer one of it all."""
    running, digits = hashlib.sha256(), []
    for start in range(0, len(text), _PIECE_CHARACTERS):
        running.update(text[start : start + _PIECE_CHARACTERS].encode(errors="replace"))
        digits.append(running.hexdigest()[:_PIECE_DIGITS])
    return "".join(digits) + running.hexdigest()[: 2 * _PIECE_DIGITS]


def compare_replies(
    prompts: Sequence[Prompt],
    speculative: Sequence[str],
    plain_hashes: Sequence[str],
    plain_texts: Sequence[str],
    judge: Server | None,
) -> tuple[list[Divergence], bool | None]:
    """Where the texts differ, once for each distinct pair, and whether speculation was lossless.

    A stored baseline has no `plain_texts`. Where they are known, `judge` is asked for its logits.
    """
    first_seen: dict[tuple[str, str], int] = {}
    for index, pair in enumerate(zip(plain_hashes, map(reply_hash, speculative), strict=False)):
        first_seen.setdefault(pair, index)
    found: list[Divergence] = []
    agreed = 0
    for (ours, theirs), index in first_seen.items():
        text, gap = speculative[index], None
        position = min(_agreed(ours, theirs) // _PIECE_DIGITS * _PIECE_CHARACTERS, len(text))
        if ours != theirs:
            if plain_texts:
                position = _agreed(plain_texts[index], text)
            if plain_texts and judge and len(found) < _MOST_ASKED:
                gap = logit_gap(judge.choices(prompts[index]), plain_texts[index], text)
            near_tie = None if gap is None else gap <= NEAR_TIE
            found.append(Divergence(prompt=index, position=position, logit_gap=gap, near_tie=near_tie))
        agreed += position
    return found, _is_lossless(found, len(first_seen), agreed)


def _agreed(one: str, other: str) -> int:
    """The length of their common prefix."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))


def logit_gap(choices: Choices, plain: str, speculative: str) -> float | None:
    """The gap between the texts' first different tokens, or None if `choices` leaves them before that."""
    offset = 0
    for token, likeliest in choices:
        ours, theirs = (_next_token(likeliest, text[offset:]) for text in (plain, speculative))
        if ours != theirs:
            # A token that is not listed is at least as far down as the last that is.
            last = min(likeliest.values())
            gap = abs(likeliest.get(ours or "", last) - likeliest.get(theirs or "", last))
            ended = offset in (len(plain), len(speculative))  # a stop token has no text to match
            return gap if (ours and theirs) or (gap > NEAR_TIE and not ended) else None
        if not (plain.startswith(token, offset) and speculative.startswith(token, offset)):
            return None
        offset += len(token)
    return None


def _next_token(likeliest: dict[str, float], text: str) -> str | None:
    return max((token for token in likeliest if token and text.startswith(token)), key=len, default=None)


def _is_lossless(divergences: Sequence[Divergence], pairs: int, agreed: int) -> bool | None:
    """None where the texts differ, but neither logits nor the number of differences can say why."""
    if all(divergence.near_tie for divergence in divergences):
        return True
    if any(divergence.near_tie is False for divergence in divergences):
        return False
    unexplained = all(divergence.near_tie is None for divergence in divergences)
    frequent = 2 * len(divergences) > pairs and agreed < _CHARACTERS_PER_FLIP * len(divergences)
    return False if unexplained and frequent else None
