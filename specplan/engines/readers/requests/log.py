"""Traffic from a log with a row for each request, or for each minute's totals. Only counts are kept."""

import gc
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from specplan.core.errors import SpecplanError
from specplan.core.settings import MAX_TOKENS
from specplan.core.tables import Floats, split_table
from specplan.core.traffic import Lengths, Traffic
from specplan.engines.readers.requests.arrivals import Arrivals, Histogram
from specplan.engines.readers.requests.clocks import Clock, NoRateError, find_clock
from specplan.engines.readers.requests.columns import OTHER_HEADER, Chunk, Mask, object_chunks, table_chunks
from specplan.engines.readers.requests.dates import Readings
from specplan.engines.readers.requests.models import ModelFilter
from specplan.engines.readers.requests.names import TEXTS, Kind, bare, count_kinds, named
from specplan.engines.readers.requests.repeats import Keys, parents, repeats, request_keys
from specplan.engines.readers.requests.token_counts import Counts, TokenCounts

_SAMPLE_SIZE = 256
_MOST_UNREAD = 0.05
_MOST_HELD = 2**19
"""A request's repeats are looked for among this many rows."""
_FAILED = re.compile(
    r"[45]\d\d(\.0)?$|false$|.*(fail|error|time.?out|timed|cancel|abort|reject|refus|limit|\.chunk)"
    # Langfuse's observations that call no model, and the other lines of an agent's transcript
    r"|(span|event|chain|tool|agent|retriever|embedding|evaluator|guardrail|user|system|summary)$"
)
_TOTALS = re.compile(r"bucket|window|period|interval|minute|hour|startingat|^total|^sum")


def read_table(lines: Iterator[str], place: str, models: ModelFilter) -> Traffic:
    return _Log(place, models).read(table_chunks(split_table(lines, count_kinds, ",;\t| ")))


def read_objects(chunks: Iterable[list[Any]], place: str, models: ModelFilter) -> Traffic:
    return _Log(place, models).read(object_chunks(chunks))


def lengths_of(values: Floats, counts: Floats) -> Lengths:
    """`values` rise, and each occurs `counts` times."""
    mean = float(np.average(values, weights=counts))
    deviation = math.sqrt(np.average((values - mean) ** 2, weights=counts))
    p50, p90, p99 = values[np.searchsorted(counts.cumsum(), np.array([0.5, 0.9, 0.99]) * counts.sum())]
    return Lengths(mean=mean, p50=p50, p90=p90, p99=p99, variation=deviation / mean if mean else 0)


class _Requests:
    """What is kept of the rows that count: a count for each length and each second, and a sample."""

    def __init__(self) -> None:
        self.arrivals = Arrivals()
        self.rows, self.count, self.repeats = 0, 0.0, 0
        self._held: list[tuple[Counts, Readings, Mask, Keys]] = []
        self._held_rows = 0
        self._lengths = {key: Histogram() for key in ("prompt_tokens", "output_tokens", "uncached_tokens")}
        self._random = np.random.default_rng(0)
        self._sample = np.empty((0, 3))  # a random key, the prompt, the output

    def add(self, counts: Counts, times: Readings, rows: Mask, keys: Keys) -> None:
        """A row of totals may have the id of a user or a key."""
        self._held.append((counts, times, rows, np.where(rows & (counts.requests == 1), keys, 0)))
        self._held_rows += len(rows)
        if self._held_rows >= _MOST_HELD or not self._held[0][-1].any():
            self.count_held()

    def count_held(self) -> None:
        held, self._held, self._held_rows = self._held, [], 0
        if held:
            again = repeats(np.hstack([one[-1] for one in held]), np.hstack([one[0].output for one in held]))
            self.repeats += int(again.sum())
            for counts, times, rows, _ in held:
                self._count(counts, times, rows & ~again[: len(rows)])
                again = again[len(rows) :]

    def _count(self, counts: Counts, times: Readings, rows: Mask) -> None:
        requests, prompts, outputs = counts.requests[rows], counts.prompt[rows], counts.output[rows]
        uncached = np.maximum(prompts - counts.cached[rows], 0)
        for histogram, tokens in zip(self._lengths.values(), (prompts, outputs, uncached), strict=True):
            histogram.add(tokens / requests, requests)
        self.arrivals.add({reading: times_s[rows] for reading, times_s in times.items()}, requests)
        self.rows, self.count = self.rows + len(requests), self.count + requests.sum()
        drawn = np.vstack(
            [self._sample, np.column_stack([self._random.random(len(prompts)), prompts, outputs])]
        )
        self._sample = drawn[drawn[:, 0].argsort()[:_SAMPLE_SIZE]]

    @property
    def are_totals(self) -> bool:
        return self.count > self.rows

    def lengths(self, has_cache: bool) -> dict[str, Any]:
        """The fields of `Traffic` that follow from the tokens. Totals give only the means."""
        prompt, output, uncached = (lengths_of(*histogram.merged()) for histogram in self._lengths.values())
        fields = {"cached_share": max(1 - uncached.mean / prompt.mean, 0) if has_cache else None}
        if self.are_totals:
            return fields | {
                "prompt_tokens": Lengths(mean=prompt.mean),
                "output_tokens": Lengths(mean=output.mean),
            }
        return fields | {
            "prompt_tokens": prompt,
            "output_tokens": output,
            "uncached_tokens": uncached if has_cache else None,
            "sample": [(round(prompt), round(output)) for _, prompt, output in self._sample.tolist()],
        }


class _Log:
    """Sorts a log's rows into requests, rows that are none, and rows that cannot be read."""

    def __init__(self, place: str, models: ModelFilter) -> None:
        self._place, self._models = place, models
        self._tokens, self._requests = TokenCounts(place), _Requests()
        self._clock: Clock | None = None
        self._names: list[str] = []
        self._rows: Counter[str] = Counter()
        self._first_unread = ""

    def read(self, chunks: Iterable[Chunk]) -> Traffic:
        with _no_collection():
            for chunk in chunks:
                self._add(chunk)
        columns, requests = self._tokens.columns, self._requests
        requests.count_held()
        self._check(columns)
        warnings = self._left_out() + self._models.warnings(self._place)
        fields = requests.lengths(Kind.CACHED in columns)
        if self._clock is None:
            warnings.append(f"{self._place} gives no request rate. For one, add a column named timestamp.")
        else:
            fields |= self._rates(self._clock, columns, fields["output_tokens"].mean)
            warnings += filter(None, [fields.get("rate_problem")])
        source = f"{'usage totals' if requests.are_totals else 'request log'} {self._place}"
        return Traffic(
            source=source, requests=round(requests.count), columns=columns, warnings=warnings, **fields
        )

    def _add(self, chunk: Chunk) -> None:
        self._names = self._names or list(chunk.columns)
        counts = self._tokens.read(chunk)
        least, most = np.minimum(counts.prompt, counts.output), np.maximum(counts.prompt, counts.output)
        whole = (least >= np.maximum(counts.requests, 1)) & (most <= MAX_TOKENS * counts.requests)
        if not self._rows["whole"]:
            self._clock = find_clock(chunk, whole)
        times = self._clock.read(chunk) if self._clock and not self._clock.problem else {}
        # A row of totals has no time. In a log of no times, it holds half of the tokens.
        timed = np.isfinite(list(times.values())).any(axis=0) if times else ~_is_sum(counts)
        whole &= timed
        self._rows["whole"] += int(whole.sum())
        is_idle = timed & (Kind.REQUESTS in self._tokens.columns) & ~(counts.prompt > 0)
        self._leave_out(chunk, counts, ~whole & ~is_idle & (timed | bool(times)))
        hits = whole & _gateway_hits(chunk, counts)
        self._rows["gateway"] += int(hits.sum())
        had_model = self._models.is_found
        around = whole & parents(chunk)
        self._rows["parents"] += int(around.sum())
        rows = self._models.keep(chunk, whole & ~hits & ~around, counts.requests)
        if self._models.is_found and not had_model:
            self._requests = _Requests()
        self._requests.add(counts, times, rows, request_keys(chunk, counts, times))

    def _leave_out(self, chunk: Chunk, counts: Counts, rows: Mask) -> None:
        outcomes = [chunk.columns[name] for name in named(Kind.OUTCOME, chunk.columns)]
        errors = [cells for name, cells in chunk.columns.items() if "error" in name.lower()]
        for row in np.flatnonzero(rows).tolist():
            if (fault := chunk.fault(row)) is None:
                continue
            if fault == OTHER_HEADER and self._rows["whole"]:
                raise SpecplanError(f"{self._place}, {chunk.place(row)} {fault}. Give them the same order.")
            if any(_FAILED.match(str(cells[row])[:100].strip().lower()) for cells in outcomes) or any(
                bare(str(cells[row])[:100]) not in ("", "none", "null", "nan", "false", "0")
                for cells in errors
            ):
                self._rows["failed"] += 1
            elif counts.output[row] == 0:
                self._rows["empty"] += 1
            else:
                self._rows["unread"] += 1
                if not self._first_unread:
                    self._first_unread = f"{chunk.place(row)} {fault or _lack(chunk, counts, row)}"

    def _check(self, columns: dict[str, str]) -> None:
        place, rows = self._place, self._rows
        for kind in (Kind.PROMPT, Kind.OUTPUT):
            if (
                kind not in columns
                and self._names
                and all(bare(name) in TEXTS for name in named(kind, self._names))
            ):
                found = ", ".join(name[:30] for name in self._names[:12])
                raise SpecplanError(
                    f"{place} has no {kind} lengths (it has: {found}). Give a request "
                    "log with whole numbers under prompt_tokens and output_tokens, a benchmark's result, "
                    "or an engine's /metrics."
                )
        meant = rows["whole"] + rows["empty"] + rows["unread"]
        if rows["unread"] > max(_MOST_UNREAD * meant, min(rows["whole"], 1)):
            raise SpecplanError(
                f"{rows['unread']:,} of the {meant:,} rows of {place} cannot be read: {self._first_unread}. "
                "Correct or remove them."
            )
        if not self._requests.count:
            raise SpecplanError(f"{place} has no request with both a prompt and an output. Check the file.")
        if rows["empty"] > meant / 2:
            raise SpecplanError(
                f"{rows['empty']:,} of the {meant:,} rows of {place} have 0 output tokens. Log the usage of "
                "streamed replies too, or remove the rows that failed."
            )

    def _left_out(self) -> list[str]:
        rows, warnings = self._rows, []
        if lost := rows["failed"] + rows["empty"] + rows["unread"]:
            warnings.append(
                f"Left out {lost:,} of {lost + rows['whole']:,} rows, which failed or are incomplete."
            )
        if again := rows["parents"] + self._requests.repeats:
            warnings.append(f"Left out {again:,} rows that repeat a request: under its id, or as its parent.")
        if rows["gateway"]:
            warnings.append(
                f"Left out {rows['gateway']:,} requests that a gateway answered from its own cache."
            )
        return warnings

    def _rates(self, clock: Clock, columns: dict[str, str], output_tokens: float) -> dict[str, Any]:
        """The fields of `Traffic` that follow from the times, whose column is added to `columns`."""
        requests = self._requests
        try:
            reading, series = requests.arrivals.settled(clock)
            columns["time"] = f"{clock.title} in {reading}" if len(clock.units) > 1 else clock.title
            bucket_s = clock.bucket_s or series.step_s
            if requests.are_totals and bucket_s >= 10:
                return series.rates_of_totals(bucket_s, self._place)
            if requests.are_totals and series.span_s:
                raise SpecplanError(
                    f"{self._place} counts several requests in a row ({columns[Kind.REQUESTS]}), but its "
                    "times are not whole minutes apart. If each row is one request, remove that column."
                )
            by_name = any(_TOTALS.search(bare(name)) for name in (clock.name, columns[Kind.OUTPUT]))
            like_totals = clock.bucket_s or by_name or output_tokens > 2**14
            if bucket_s >= 60 and like_totals and Kind.REQUESTS not in columns:
                raise SpecplanError(
                    f"{self._place} seems to total the tokens of every {bucket_s:,.0f} s, but does not count "
                    "their requests. Add a column named requests. If each row is one, fill it with 1."
                )
            return series.rates()
        except NoRateError as error:
            return {"rate_problem": f"{self._place} gives no request rate: {error}"}


@contextmanager
def _no_collection() -> Iterator[None]:
    """Rows hold no cycles, and searching them for some would take a fifth of the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _lack(chunk: Chunk, counts: Counts, row: int) -> str:
    """Of a cell, only a figure is ever quoted."""
    for kind, lengths in ((Kind.PROMPT, counts.prompt), (Kind.OUTPUT, counts.output)):
        if not 1 <= lengths[row] <= MAX_TOKENS:
            cell = str(chunk.first_of(named(kind, chunk.columns))[row])
            figure = (
                f" ({cell} is no count of tokens)" if re.fullmatch(r"[-\d][\d., ]{0,20}\w{0,6}", cell) else ""
            )
            return f"lacks its {kind} length{figure}"
    return "lacks a time in the form of the others"


def _is_sum(counts: Counts) -> Mask:
    prompts, outputs = np.nan_to_num(counts.prompt), np.nan_to_num(counts.output)
    is_half: Mask = (2 * prompts == prompts.sum()) & (2 * outputs == outputs.sum())
    return is_half & (prompts > 0) & (len(prompts) > 4)


def _gateway_hits(chunk: Chunk, counts: Counts) -> Mask:
    """LiteLLM marks the replies from its own cache, which reached no GPU.

    Where just the rows with cached tokens have the mark, it is that of the prefix cache.
    """
    hits = np.zeros(len(chunk.places), bool)
    for name in named(Kind.GATEWAY_HIT, chunk.columns):
        hits |= [str(cell).lower() in ("true", "t", "1", "yes") for cell in chunk.columns[name]]
    for name in named(Kind.CACHED, chunk.columns):  # Cloudflare's `cached` is such a switch, and no count
        if str(chunk.columns[name][0]).lower() in ("true", "false"):
            hits |= [str(cell).lower() == "true" for cell in chunk.columns[name]]
    return hits & (not np.array_equal(hits, counts.cached > 0))
