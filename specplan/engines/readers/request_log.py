"""Traffic from a log with a row for each request. It is read in chunks, and only counts are kept."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specplan.core.errors import SpecplanError
from specplan.core.settings import MAX_TOKENS
from specplan.core.syntax import parse_value
from specplan.core.tables import table_rows
from specplan.core.traffic import Lengths, Traffic

_SAMPLE_SIZE = 256
_MOONCAKE_KEY = "hash_ids"
_CHUNK_ROWS, _CHUNK_CHARACTERS = 2**11, 2**21
_MOST_TICKS = 2**17
_TICKS_S = (1, 10, 60, 3600, 86_400)
"""Arrivals are counted by the first of these that gives few enough counts."""
_PEAK_WINDOWS_S = (60, 10)
"""The peak is taken over the first of these that fits into the log twice."""
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_NAIVE_EPOCH = _EPOCH.replace(tzinfo=None)
# Patterns for the columns' names in lower case, without separators. Earlier ones are preferred.
_COLUMNS = {
    "prompt": (
        r"(number|num|n)?(prompt|input|context|request|prefill)(tokens?(count)?|len(gth)?|sequencelength)",
        r"isl|tokensin|promptevalcount|promptn|promptsize|tokensprompt",
    ),
    "output": (
        r"(number|num|n)?(output|completion|generated|generation|response|decode)"
        r"(tokens?(count)?|len(gth)?|sequencelength)",
        r"osl|tokensout|evalcount|predictedn|tokensize|tokenscompletion|candidatestokencount",
    ),
    "time": (
        r"(arriv(al|ed)|(request)?start(ed)?|sent|received)(time|at|timestamp)?(s|ms|us|ns)?",
        r"(timestamp|time|ts|created(at)?|datetime|date)(s|ms|us|ns|utc)?",
    ),
    "model": (r"model(name|id)?",),
    "requests": (r"(num|n|total)(model)?requests|requests|requestcount",),
    # Anthropic's input_tokens leaves these out, though they are part of the context.
    "cache read": (r"cachereadinputtokens",),
    "cache write": (r"cache(creation|write)inputtokens",),
}

Floats = NDArray[np.float64]
Keys = tuple[Any, ...]
"""The keys that lead to a value in a row."""


def read_table(lines: Iterator[str], place: str) -> Traffic:
    def names(cells: list[str]) -> dict[Keys, str]:
        return {(index,): name.strip() for index, name in enumerate(cells)}

    with table_rows(lines, place, lambda cells: bool(_find("prompt", names(cells)))) as (header, rows):
        return _read(_chunks(filter(None, rows), lambda row: len("".join(row))), names(header), place)


def read_json_lines(lines: Iterator[str], place: str) -> Traffic:
    rows = (line for line in lines if line.lstrip().startswith(("{", "[")))
    return _read_object_chunks(map(_parsed, _chunks(rows, len)), place)


def read_objects(rows: Sequence[Any], place: str) -> Traffic:
    return _read_object_chunks(_chunks(rows, lambda _: 0), place)


def _read_object_chunks(chunks: Iterator[list[Any]], place: str) -> Traffic:
    """The fields are those of the first rows, since a request that failed lacks some."""
    first: list[Any] = []
    for chunk in chunks:
        first += map(_without_texts, chunk)
        if len(first) >= _CHUNK_ROWS:
            break
    return _read(chain([first], chunks), dict(leaf for row in first for leaf in _leaves(row)), place)


def _without_texts(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_texts(child) for key, child in value.items()}
    return [] if isinstance(value, list) else value[:100] if isinstance(value, str) else value


def lengths_of(values: Floats, counts: Floats) -> Lengths:
    """`values` rise, and each occurs `counts` times."""
    mean = float(np.average(values, weights=counts))
    deviation = math.sqrt(np.average((values - mean) ** 2, weights=counts))
    p50, p90, p99 = values[np.searchsorted(counts.cumsum(), np.array([0.5, 0.9, 0.99]) * counts.sum())]
    return Lengths(mean=mean, p50=p50, p90=p90, p99=p99, variation=deviation / mean)


def _chunks(rows: Iterable[Any], characters: Callable[[Any], int]) -> Iterator[list[Any]]:
    """Rows that hold their prompts are long, so a chunk has fewer of them."""
    rest = iter(rows)
    chunk: list[Any] = []
    size = 0
    while few := list(islice(rest, 16)):
        chunk += few
        size += sum(map(characters, few))
        if len(chunk) >= _CHUNK_ROWS or size > _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _parsed(lines: list[str]) -> list[Any]:
    """The values of JSON lines. A line that was cut off gives None."""

    def one(line: str) -> Any:
        try:
            return parse_value(line.rstrip(", "), "")
        except SpecplanError:
            return None

    try:
        return list(json.loads(f"[{','.join(lines)}]"))
    except (ValueError, RecursionError):
        return list(map(one, lines))


def _leaves(value: Any, path: Keys = ()) -> Iterator[tuple[Keys, str]]:
    """Each field of a nested object, with its name. aiperf keeps a metric's number under `value`."""
    for key, child in value.items() if isinstance(value, dict) else ():
        if isinstance(child, dict):
            yield from _leaves(child, (*path, key))
        elif key == _MOONCAKE_KEY or not isinstance(child, list):
            yield (*path, key), path[-1] if key == "value" and path else key


def _find(kind: str, names: Mapping[Keys, str]) -> Keys | None:
    """The column of that kind. Of a dotted name, as in OpenTelemetry, the last part counts."""
    bare = {path: re.sub(r"[\w.]+\.(?=\w)|[^a-z]", "", name.lower()) for path, name in names.items()}
    found = (path for pattern in _COLUMNS[kind] for path in bare if re.fullmatch(pattern, bare[path]))
    return next(found, None)


def _column(rows: list[Any], path: Keys) -> list[Any]:
    def cell(row: Any, key: Any) -> Any:
        try:
            return row[key]
        except (LookupError, TypeError):
            return None

    for key in path:
        try:
            rows = [row[key] for row in rows]
        except (LookupError, TypeError):
            rows = [cell(row, key) for row in rows]
    return rows


def _numbers(cells: list[Any], convert: Callable[[Any], float]) -> Floats:
    """The cells as numbers, by `convert` where they are not plain ones. NaN stands for any other cell."""

    def number(cell: Any) -> float:
        try:
            return convert(cell)
        except (ValueError, TypeError, AttributeError, OverflowError):
            return math.nan

    try:
        return np.fromiter(map(float, cells), float, len(cells))
    except (ValueError, TypeError, OverflowError):
        return np.fromiter(map(number, cells), float, len(cells))


def _count(cell: Any) -> float:
    """U+FFFD stands for the no-break space of a file in a Windows code page."""
    return float(re.sub(r"[, \xa0\ufffd](?=\d{3}\b)", "", str(cell)))


def _times(cells: list[Any]) -> Floats:
    """A column of numbers as it is, or one of ISO 8601 dates in seconds."""
    dates = any(re.match(r"\s*\d{4}[-/]", str(cell)) for cell in cells[:10])
    return _numbers(cells, _date_s if dates else lambda cell: float(str(cell).replace(",", ".")))


def _date_s(cell: str) -> float:
    """A date without a zone is taken as UTC."""
    moment = datetime.fromisoformat(cell.strip().replace("/", "-"))
    return (moment - (_EPOCH if moment.tzinfo else _NAIVE_EPOCH)).total_seconds()


def _ticks_per_s(time_name: str, names: Collection[str], times: Floats) -> tuple[float, list[str]]:
    """The unit of a column of times, with a warning where it is a guess."""
    if unit := re.search(r"(?:[_ (\[]|(?<=[a-z])(?=[A-Z]))((?i:[mun]?s))[)\]]?$", time_name.strip()):
        return {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[unit[1].lower()], []
    if (latest := times.max()) > 1e9:  # since 1970, so that its size gives the unit
        return 1000.0 ** int(math.log(latest / 1e8, 1000)), []
    if "input_length" in names and not (times % 1).any():  # Bailian's traces have fractions of seconds
        guess = f"{time_name} is read as milliseconds. If it is in seconds, name it {time_name}_s."
        return 1e3, [] if _MOONCAKE_KEY in names else [guess]
    if "Request tokens" in names:  # BurstGPT
        return 1, []
    return 1, [f"{time_name} is read as seconds. If it is in milliseconds, name it {time_name}_ms."]


class _Requests:
    """What is kept of the rows: a count for each length and each second, and a sample."""

    def __init__(self) -> None:
        self.prompts: Counter[float] = Counter()
        self.outputs: Counter[float] = Counter()
        self.by_second: Counter[float] = Counter()
        self._tick_s = 1
        self.first_s, self.last_s = math.inf, -math.inf
        self._random = np.random.default_rng(0)
        self._sample = np.empty((0, 3))  # a random key, the prompt, the output

    def add(self, prompts: Floats, outputs: Floats, times_s: Floats) -> None:
        times_s = times_s[np.isfinite(times_s)]
        self.prompts.update(prompts.tolist())
        self.outputs.update(outputs.tolist())
        self.by_second.update((times_s // self._tick_s * self._tick_s).tolist())
        if len(self.by_second) > _MOST_TICKS and self._tick_s < _TICKS_S[-1]:
            self._tick_s = _TICKS_S[_TICKS_S.index(self._tick_s) + 1]
            fine, self.by_second = self.by_second, Counter()
            for second, count in fine.items():
                self.by_second[second // self._tick_s * self._tick_s] += count
        self.first_s, self.last_s = times_s.min(initial=self.first_s), times_s.max(initial=self.last_s)
        rows = np.vstack(
            [self._sample, np.column_stack([self._random.random(len(prompts)), prompts, outputs])]
        )
        self._sample = rows[rows[:, 0].argsort()[:_SAMPLE_SIZE]]

    @property
    def sample(self) -> list[tuple[int, int]]:
        return [(round(prompt), round(output)) for _, prompt, output in self._sample.tolist()]

    def rates(self) -> dict[str, float]:
        """The fields of `Traffic` that follow from the times. Empty if no time passed."""
        duration_s = self.last_s - self.first_s
        if not duration_s > 0:
            return {}
        seconds, counts = _sorted(self.by_second)
        mean = (counts.sum() - 1) / duration_s
        rates = {"duration_s": duration_s, "requests_per_s": mean}
        if window_s := next((window for window in _PEAK_WINDOWS_S if 2 * window <= duration_s), None):
            if not (seconds % 60).any():  # the times are whole minutes, and may be whole hours or days
                window_s = max(window_s, np.diff(seconds).min())
            before = np.append(0, counts.cumsum())
            busiest = (before[np.searchsorted(seconds, seconds + window_s)] - before[:-1]).max()
            rates |= {"peak_requests_per_s": max(busiest / window_s, mean), "peak_window_s": window_s}
        return rates


def _sorted(counter: Counter[float]) -> tuple[Floats, Floats]:
    values, counts = np.array(sorted(counter.items()), float).T
    return values, counts


def _check_counts(lengths: Floats, place: str) -> None:
    if len(fractions := lengths[lengths % 1 > 0]):
        raise SpecplanError(
            f"{place} has a length of {fractions[0]:g} tokens. Give each request a row, and write its "
            "lengths as whole numbers, with no point between the thousands."
        )


def _no_lengths(place: str, kind: str, names: Mapping[Keys, str]) -> SpecplanError:
    found = ", ".join(name[:30] for name in islice(names.values(), 12))
    return SpecplanError(
        f"{place} has no {kind} lengths (it has: {found}). Give a request log in CSV or JSON Lines with "
        "prompt_tokens, output_tokens and timestamp, a benchmark's JSON result, or an engine's /metrics."
    )


def _read(chunks: Iterable[list[Any]], names: Mapping[Keys, str], place: str) -> Traffic:
    prompt, output, time, model, totalled, *cached = (_find(kind, names) for kind in _COLUMNS)
    if prompt is None or output is None:
        raise _no_lengths(place, "prompt" if prompt is None else "output", names)
    requests, rows, ticks_per_s = _Requests(), 0, 0.0
    warnings: list[str] = []
    models: set[str] = set()
    for chunk in chunks:
        prompts, outputs = (_numbers(_column(chunk, path), _count) for path in (prompt, output))
        for path in filter(None, cached):
            prompts += np.nan_to_num(_numbers(_column(chunk, path), _count))
        if totalled and (_numbers(_column(chunk, totalled), _count) > 1).any():
            raise SpecplanError(
                f"{place} totals several requests in a row ({names[totalled]}). Give a log with a row for "
                "each request, or their mean lengths as --prompt-tokens and --output-tokens."
            )
        times = _times(_column(chunk, time)) if time else np.full(len(chunk), math.nan)
        if time and not ticks_per_s and np.isfinite(times).any():
            ticks_per_s, warnings = _ticks_per_s(names[time], names.values(), times[np.isfinite(times)])
        if model and len(models) < 2:
            models.update(map(str, filter(None, _column(chunk, model))))
        whole = (np.minimum(prompts, outputs) >= 1) & (np.maximum(prompts, outputs) <= MAX_TOKENS)
        if ticks_per_s:
            whole &= np.isfinite(times)  # such as a row of totals
        _check_counts(np.append(prompts[whole], outputs[whole]), place)
        requests.add(prompts[whole], outputs[whole], times[whole] / (ticks_per_s or 1))
        rows += len(chunk)
    count, rates = requests.prompts.total(), requests.rates()
    if not count:
        raise SpecplanError(f"{place} has no request with both a prompt and an output. Check the file.")
    if count < rows:
        warnings.append(
            f"Left out {rows - count:,} of {rows:,} rows, which failed or lack a length or a time."
        )
    if not rates:
        warnings.append(f"{place} gives no request rate. For one, it needs times in seconds or in ISO 8601.")
    if len(models) > 1:
        warnings.append(
            f"The log pools the requests of several models ({', '.join(sorted(models)[:4])}). "
            "To plan for one, keep only its rows."
        )
    return Traffic(
        source=f"request log {place}",
        requests=count,
        prompt_tokens=lengths_of(*_sorted(requests.prompts)),
        output_tokens=lengths_of(*_sorted(requests.outputs)),
        sample=requests.sample,
        warnings=warnings,
    ).model_copy(update={key: float(value) for key, value in rates.items()})
