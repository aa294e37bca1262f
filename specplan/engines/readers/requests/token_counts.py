"""Each request's tokens, counted as its API means them."""

import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import chain, product
from typing import Any

import numpy as np

from specplan.core.errors import SpecplanError
from specplan.core.tables import EITHER_MARK, Floats, decimal_mark, numbers, other_mark
from specplan.engines.readers.requests.columns import Chunk
from specplan.engines.readers.requests.names import TEXTS, Kind, bare, named

_KINDS = (Kind.TOTAL, Kind.PROMPT, Kind.OUTPUT, Kind.CACHED, Kind.CACHE_WRITE, Kind.REASONING, Kind.REQUESTS)
_WHOLES = {Kind.CACHED: Kind.PROMPT, Kind.CACHE_WRITE: Kind.PROMPT, Kind.REASONING: Kind.OUTPUT}
# The lengths that leave a part out, and that part. All others include theirs, as OpenAI's and LiteLLM's do.
_APART = (
    (r"^(?!.*genai).*inputtokens$", r"cache(read|creation|write)inputtokens(count)?$"),  # Anthropic, Bedrock
    (r"uncachedinputtokens$", r""),  # Anthropic's usage report
    (r"promptn$", r"cachen$"),  # llama.cpp
    (r"candidatestokencount$", r""),  # Gemini
    (r"usagedetails(input|output)$", r"usagedetails"),  # Langfuse
)
_LIMIT_RANKS = 3.5
"""A column that is 4,096 in every row loses to any other, unless that may count characters."""
_AGREE = 0.05
"""Two columns that differ by less are the same count, such as the client's and the server's."""

Found = dict[str, Floats]
"""By column, the counts of the rows that are read from it. The other rows have NaN."""


@dataclass(frozen=True, slots=True)
class Counts:
    """A value for each row. A length is NaN where the row gives none."""

    prompt: Floats
    output: Floats
    cached: Floats
    requests: Floats


class TokenCounts:
    """Reads a log's chunks in turn, and remembers what their values have shown about its columns."""

    def __init__(self, place: str) -> None:
        self._place = place
        self._mark: str | None = None
        self._used: defaultdict[Kind, dict[str, None]] = defaultdict(dict)
        self._beaten: set[str] = set()
        self._added: set[tuple[str, str]] = set()
        """A length, and a part that was added to it."""
        self._apart: set[tuple[str, str]] = set()
        """Such pairs where the values show that the length never includes the part."""

    @property
    def columns(self) -> dict[str, str]:
        shown = (Kind.PROMPT, Kind.OUTPUT, Kind.CACHED, Kind.REQUESTS)
        return {
            str(kind): " or ".join(map(self._sum, self._used[kind])) for kind in shown if self._used[kind]
        }

    def _sum(self, whole: str) -> str:
        return " + ".join([whole, *sorted(part for name, part in self._added if name == whole)])

    def read(self, chunk: Chunk) -> Counts:
        values, found, counts = self._numbers(chunk), {}, {}
        for kind in _KINDS:
            found[kind] = self._best(kind, values)
            self._used[kind] |= dict.fromkeys(found[kind])
            counts[kind] = np.fmax.reduce([np.full(len(chunk.places), np.nan), *found[kind].values()])
        if buckets := [values[name] for name, rank in named(Kind.CACHE_WRITE, values).items() if rank]:
            written = np.nansum(buckets, axis=0)  # Anthropic's usage report has one for each lifetime
            counts[Kind.CACHE_WRITE] = np.fmax(counts[Kind.CACHE_WRITE], written)
        if not self._used[Kind.OUTPUT] or "−" in next(iter(self._used[Kind.OUTPUT])):
            for total, prompt in product(found[Kind.TOTAL], found[Kind.PROMPT]):
                self._used[Kind.OUTPUT][f"{total} − {prompt}"] = None
            counts[Kind.OUTPUT] = counts[Kind.TOTAL] - counts[Kind.PROMPT]
        prompt, output = (
            counts[kind] + self._left_out(kind, found, counts) for kind in (Kind.PROMPT, Kind.OUTPUT)
        )
        return Counts(
            prompt, output, np.nan_to_num(counts[Kind.CACHED]), np.nan_to_num(counts[Kind.REQUESTS], nan=1)
        )

    def _numbers(self, chunk: Chunk) -> Found:
        """The columns that are named as counts and hold some."""
        cells = {name: chunk.columns[name] for kind in _KINDS for name in named(kind, chunk.columns)}
        if "tokens_evaluated" in cells:
            cells.pop("tokens_cached", None)  # llama.cpp's is what its cache holds after the reply
        if self._mark is None and any(map(_has_marks, cells.values())):
            texts = {cell.strip() for column in cells.values() for cell in column if isinstance(cell, str)}
            self._mark = self._decimal_mark(texts, chunk.delimiter)
        found = {}
        for name, column in cells.items():
            values = numbers(column, self._mark or ".")
            values[~np.isfinite(values) | (values < 0)] = np.nan
            given = np.isfinite(values).sum()
            # A column named `prompt` usually holds the text, of which some may be a number.
            is_text = bare(name) in TEXTS and given < 0.9 * sum(map(bool, column))
            is_index = name == "count" and given > 2 and (np.diff(values) == 1).mean() > 0.9
            if given and not (is_text or is_index or isinstance(column[0], bool)):
                found[name] = values
        return found

    def _decimal_mark(self, cells: set[str], delimiter: str) -> str | None:
        """Counts are whole, so the mark in 4.550 is between thousands. So is that in 4.000, beside 840."""
        marked = {cell for cell in cells if "." in cell or "," in cell}
        either = [match for cell in marked if (match := EITHER_MARK.fullmatch(cell))]
        if (mark := decimal_mark(marked)) or not either:
            return mark
        unmarked = any(cell.isdigit() and cell != "0" for cell in cells)
        if unmarked or not all(match[0].endswith("000") for match in either) or either[0][1] == delimiter:
            return other_mark(either[0][1])
        raise SpecplanError(
            f"{self._place} has a length of {min(match[0] for match in either)} tokens, which may be ones or "
            "thousands. Write lengths as whole numbers, with no mark between the thousands."
        )

    def _best(self, kind: Kind, values: Found) -> Found:
        """A row is read from the best column that it fills: a log may mix the fields of several APIs."""
        if kind in _WHOLES:  # such as a share that was cached, or the seconds of reasoning
            self._beaten.update(name for name in named(kind, values) if (values[name] % 1 > 0).any())
        ranks = {name: rank for name, rank in named(kind, values).items() if name not in self._beaten}
        doubts = {
            name: (name not in self._used[kind], *_doubts(kind, name, rank, values), name.count("."))
            if len(ranks) > 1
            else ()
            for name, rank in ranks.items()
        }
        found: Found = {}
        for name in sorted(ranks, key=doubts.__getitem__):
            mine = values[name].copy()
            for better, theirs in found.items():
                both = ~np.isnan(mine + theirs)
                gap = np.abs(mine - theirs)[both].sum()
                if (
                    gap
                    and not self._differ_by_parts(kind, better, name, values)
                    and gap > _AGREE * theirs[both].sum()
                ):
                    if kind in _WHOLES.values() and doubts[name] == doubts[better]:
                        raise SpecplanError(
                            f"{self._place} has two columns that could be the {kind} length, {better} and "
                            f"{name}, and they disagree. Remove or rename the one that is not."
                        )
                    self._beaten.add(name)
                mine[both] = np.nan
            if name not in self._beaten and not np.isnan(mine).all():
                self._check_column(kind, name, mine[~np.isnan(mine)])
                found[name] = mine
        return found

    def _differ_by_parts(self, kind: Kind, one: str, other: str, values: Found) -> bool:
        """Two lengths may differ by just the cached or reasoning tokens, which the shorter leaves out."""
        parts = [names for part, whole in _WHOLES.items() if whole == kind and (names := named(part, values))]
        gap = np.nansum([np.fmax.reduce([values[name] for name in names]) for names in parts], axis=0)
        if not parts or (np.abs(np.abs(values[one] - values[other]) - gap) > 0).any():
            return False
        shorter = one if np.nansum(values[one] - values[other]) < 0 else other
        self._apart.update(product([shorter], chain(*parts)))
        return True

    def _check_column(self, kind: Kind, name: str, column: Floats) -> None:
        if len(fractions := column[column % 1 > 0]):
            raise SpecplanError(
                f"{self._place} has {fractions[0]:g} under {name}, which is no count. Give each request a "
                "row, and write its lengths as whole numbers."
            )
        is_total = kind == Kind.OUTPUT and bare(name).endswith("total")
        if is_total and len(column) > 8 and np.ptp(column) and (np.diff(column) >= 0).all():
            raise SpecplanError(
                f"{self._place} seems to hold counters: {name} never falls. Give each request a row, or "
                "each minute its own tokens and a column named requests."
            )
        if "contextlen" in bare(name) and len(column) > 2 and np.ptp(column) == 0:
            raise SpecplanError(
                f"{self._place} has no {kind} lengths: {name} is {column[0]:,.0f} in every row, like a "
                "limit. If it is the prompt's length, name it prompt_tokens."
            )

    def _left_out(self, kind: Kind, found: dict[Kind, Found], counts: dict[Kind, Floats]) -> Floats:
        """The cached or reasoning tokens that a length leaves out.

        A row's total tells. So does a part that is larger than its whole. Failing those, the API's names do.
        """
        parts = {part: np.nan_to_num(counts[part]) for part in _WHOLES}
        mine = np.sum([parts[part] for part in _WHOLES if _WHOLES[part] == kind], axis=0)
        others = np.sum(list(parts.values()), axis=0) - mine
        spare = counts[Kind.TOTAL] - counts[Kind.PROMPT] - counts[Kind.OUTPUT]
        in_total = (mine > 0) & (((spare == mine) & (mine != others)) | (spare == mine + others))
        within = (spare == 0) | ((spare == others) & (mine != others))
        added = in_total.copy()
        names = {
            name: column for part in _WHOLES if _WHOLES[part] == kind for name, column in found[part].items()
        }
        for (whole, lengths), (part, column) in product(found[kind].items(), names.items()):
            rows = (column > 0) & ~np.isnan(lengths)
            larger = rows & ~in_total & (mine > lengths) & (lengths > 0)
            by_name = any(re.search(a, bare(whole)) and re.search(b, bare(part)) for a, b in _APART)
            if larger.sum() > 0.02 * rows.sum():
                self._apart.add((whole, part))
            apart = rows if (whole, part) in self._apart else rows & ~within & by_name
            apart |= rows & (spare == mine) & (rows & in_total).any()  # as many cached as reasoned
            if (apart | (rows & in_total)).any():
                self._added.add((whole, part))
            added |= apart
        return np.where(added, mine, 0)


def _has_marks(cells: list[Any]) -> bool:
    try:
        text = "".join(cells)
    except TypeError:
        text = "".join(map(str, cells)) if str in set(map(type, cells)) else ""
    return "." in text or "," in text


def _doubts(kind: Kind, name: str, rank: int, values: Found) -> tuple[float, ...]:
    """What speaks against a column, the gravest first. Its values outrank its name."""
    column = values[name][~np.isnan(values[name])]
    is_limit = len(column) > 2 and np.ptp(column) == 0 and column[0] % 256 == 0
    rest = (
        named(Kind.OUTPUT if kind == Kind.PROMPT else Kind.PROMPT, values) if kind in _WHOLES.values() else {}
    )
    sums = product(named(Kind.TOTAL, values), rest)
    adds_up = any(
        (values[total] == values[name] + values[other]).sum() > 0.9 * len(column) for total, other in sums
    )
    return not column.any(), bool((column % 1).any()), not adds_up, rank + _LIMIT_RANKS * is_limit
