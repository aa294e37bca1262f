"""Reading a server's traffic from a request log, a benchmark's result or an engine's metrics."""

import math
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np

from specplan.core.errors import SpecplanError
from specplan.core.files import at_home
from specplan.core.stored_rows import stored_rows
from specplan.core.tables import TITLE_LINES, decimal_mark, numbers, split_table
from specplan.core.traffic import Lengths, Traffic
from specplan.engines.readers.activity import read_lines
from specplan.engines.readers.documents import JsonObject
from specplan.engines.readers.requests.columns import parsed_lines
from specplan.engines.readers.requests.log import read_objects, read_table
from specplan.engines.readers.requests.models import ModelFilter
from specplan.engines.readers.served import is_server_log, require_traffic
from specplan.engines.readers.sources import (
    first_line,
    json_values,
    open_source,
    starts_json_document,
    whole_text,
)

_PROMETHEUS_SAMPLE = re.compile(
    r"\s*[a-zA-Z_][\w:]*(\{.*\}\s*|\s+)([-+]?[\d.]+(e[-+]?\d+)?|NaN|\+Inf)( \d+)?\s*$"
)
_BENCHMARK_KEYS = ("total_input_tokens", "benchmarks", "input_sequence_length", "last_ttft")
# An object on a line of its own, perhaps behind a logger's prefix. In a table, a quote or a tab is before it.
_LOGGED_JSON = re.compile(r"""\s*\{|(?!\s*(\[\s*\{|/\*))[^{"\t]*\s\{["']""")
_PRINTED_LINES = 2000
_PRINTED_ROWS = {
    "Successful requests": "completed",
    "Maximum request concurrency": "max_concurrency",
    "Max request concurrency": "max_concurrency",
    "Concurrency": "concurrency",
    "Benchmark duration (s)": "duration",
    "Total input tokens": "total_input_tokens",
    "Total generated tokens": "total_output_tokens",
    "Request throughput (req/s)": "request_throughput",
}
_CHOSEN_LOAD = "A benchmark's load is the one that it was run with, which may not be that of your users."


def read_traffic(location: str, model: str | None = None, planned: str = "") -> Traffic:
    """The traffic in a file or at a URL, whose format is recognised by its content.

    Of a log of several models, it is that of `model`, or else that of the `planned` one.
    """
    models = ModelFilter(model, planned)
    if stored := stored_rows(at_home(location)):
        return read_objects(parsed_lines(stored), location, models)
    source, place = open_source(location)
    start = list(islice(source, TITLE_LINES))
    first = first_line(start)[0]
    is_log, lines = is_server_log(chain(start, source))
    if _PROMETHEUS_SAMPLE.match(first) or is_log:
        return require_traffic(read_lines(lines, place))
    has_arrays = sum(line.startswith("[{") and line.endswith("}]") for line in start) > 1
    if not first.lstrip().startswith(("{", "[", "/*")):
        if sum(map(bool, map(_LOGGED_JSON.match, start))) <= len(start) / 2:
            return _from_text(lines, place, models)
    elif starts_json_document(first.rstrip(", ")) or not (_LOGGED_JSON.match(first) or has_arrays):
        values = json_values(whole_text(first_line(lines)[1], place), place)
        is_array = len(values) == 1 and isinstance(values[0], list)
        return _from_json(iter(values if is_array else [values]), place, models)
    return _from_json(parsed_lines(lines), place, models)


def _from_json(chunks: Iterator[list[Any]], place: str, models: ModelFilter) -> Traffic:
    first = next(chunks)
    wrapped = (
        first[0].values() if first and isinstance(first[0], dict) and not _is_benchmark(first[0]) else ()
    )
    runs = next(
        (runs for runs in wrapped if isinstance(runs, list) and any(map(_is_benchmark, runs[:1]))), first
    )
    if runs and _is_benchmark(runs[0]):
        return _from_benchmarks(
            [JsonObject(run, place) for run in chain(runs, *chunks) if _is_benchmark(run)], place
        )
    return read_objects(chain([first], chunks), place, models)


def _from_text(lines: Iterator[str], place: str, models: ModelFilter) -> Traffic:
    """The tables that a benchmark prints, if the text starts with one, else a request log."""
    start, size = [], 0
    for line in islice(lines, _PRINTED_LINES):
        start.append(line)
        if (size := size + len(line)) > 2**20:
            break
    results = _printed_results(start) or _aiperf_summary(start)
    if results:
        return _from_benchmarks([JsonObject(result, place) for result in results], place)
    return read_table(chain(start, lines), place, models)


def _printed_results(lines: list[str]) -> list[dict[str, Any]]:
    results: list[dict[str, Any]] = []
    for line in lines:
        if "Serving Benchmark Result" in line:
            results.append({})
        label, _, number = line.partition(":")
        if results and (key := _PRINTED_ROWS.get(label.strip())) and number.strip() != "not set":
            results[-1][key] = number
    return [result for result in results if "total_input_tokens" in result]


def _aiperf_summary(lines: list[str]) -> list[dict[str, Any]]:
    """aiperf's and GenAI-Perf's CSV or printed table, with a metric in each row, as their JSON would be."""
    if not any(re.match(r"(?i)\W*input sequence length.*\d", line) for line in lines):
        return []
    plain = (re.sub("[│┃]", "|", line).strip(" |").lower() for line in lines)
    table = split_table(plain, lambda cells: "avg" in map(str.strip, cells))
    rows = [[cell.strip() for cell in row] for _, row in table.rows() if len(row) > 1]
    mark = decimal_mark(row[1] for row in rows) or ("," if table.delimiter == ";" else ".")
    metrics = {re.sub(r"\s*\(.*", "", row[0]).replace(" ", "_"): numbers(row[1:], mark) for row in rows}
    # Below the first table, a metric has one value.
    return [
        {
            name: dict(zip(table.header[1:], np.nan_to_num(values), strict=False))
            for name, values in metrics.items()
        }
    ]


def _is_benchmark(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    per_request = isinstance(value.get("input_sequence_length"), int | float)
    is_totals = "total_input_tokens" in value and "completed" not in value
    return any(key in value for key in _BENCHMARK_KEYS) and not (per_request or is_totals)


def _from_benchmarks(results: list[JsonObject], place: str) -> Traffic:
    if isinstance(sweep := results[-1].values.get("benchmarks"), list) and sweep:
        results = [JsonObject(run, place) for run in sweep if isinstance(run, dict)] or results
    result = results[-1]
    if "total_input_tokens" in result.values:
        fields = _serving_benchmark(result)
    elif "input_sequence_length" in result.values:
        fields = _aiperf(result)
    elif "last_ttft" in result.values:
        fields = _batch_benchmark(result)
    else:
        fields = _guidellm(result.child("metrics"))
    if not (fields["prompt_tokens"].mean and fields["output_tokens"].mean):
        raise SpecplanError(f"{place} is a benchmark in which no request completed. Run it again.")
    warnings = [_CHOSEN_LOAD]
    if len(results) > 1:
        warnings.append(f"{place} holds {len(results)} runs, of which only the last is used.")
    known = {key: value for key, value in fields.items() if value}
    return Traffic.parse({"source": f"benchmark result {place}", "warnings": warnings, **known}, place)


def _serving_benchmark(result: JsonObject) -> dict[str, Any]:
    """vLLM's and SGLang's. With their detailed output, they list each request's lengths."""
    completed = result.number("completed")
    fields: dict[str, Any] = {
        "requests": round(completed),
        "prompt_tokens": Lengths(mean=result.number("total_input_tokens") / (completed or math.inf)),
        "output_tokens": Lengths(mean=result.number("total_output_tokens") / (completed or math.inf)),
        "duration_s": result.number("duration"),
        "requests_per_s": result.number("request_throughput"),
        "concurrency": result.number("max_concurrency") or result.number("concurrency"),
    }
    pairs = zip(result.numbers("input_lens"), result.numbers("output_lens"), strict=False)
    if rows := [{"input_len": prompt, "output_len": output} for prompt, output in pairs if prompt and output]:
        detailed = read_objects([rows], result.place, ModelFilter())
        fields |= {key: getattr(detailed, key) for key in ("prompt_tokens", "output_tokens", "sample")}
    return fields


def _batch_benchmark(result: JsonObject) -> dict[str, Any]:
    """SGLang's benchmark of one batch, whose requests are all alike."""
    return {
        "requests": round(result.number("batch_size")),
        "prompt_tokens": Lengths(mean=result.number("input_len"), variation=0),
        "output_tokens": Lengths(mean=result.number("output_len"), variation=0),
        "concurrency": result.number("batch_size"),
    }


def _aiperf(result: JsonObject) -> dict[str, Any]:
    prompt, output = (result.child(f"{side}_sequence_length") for side in ("input", "output"))
    config = result.child("input_config")
    return {
        "requests": round(result.number("request_count")),
        "prompt_tokens": _summary(prompt.number("avg"), prompt.number("std"), prompt),
        "output_tokens": _summary(output.number("avg"), output.number("std"), output),
        "duration_s": result.number("benchmark_duration"),
        "requests_per_s": result.number("request_throughput"),
        "concurrency": _nested_number(config.values, "concurrency"),
        "cached_share": min(
            result.number("overall_usage_prompt_cache_read_pct")
            or result.number("overall_usage_prompt_cache_read_%"),
            100,
        )
        / 100,
    }


def _guidellm(metrics: JsonObject) -> dict[str, Any]:
    prompt, output, rate, concurrency = (
        metrics.child(name).child("successful")
        for name in ("prompt_token_count", "output_token_count", "requests_per_second", "request_concurrency")
    )
    return {
        "requests": round(prompt.number("count")),
        "prompt_tokens": _summary(
            prompt.number("mean"), prompt.number("std_dev"), prompt.child("percentiles")
        ),
        "output_tokens": _summary(
            output.number("mean"), output.number("std_dev"), output.child("percentiles")
        ),
        "requests_per_s": rate.number("mean"),
        "concurrency": concurrency.number("mean"),
    }


def _summary(mean: float, deviation: float, percentiles: JsonObject) -> Lengths:
    p50, p90, p99 = (percentiles.number(key) or None for key in ("p50", "p90", "p99"))
    known = mean and (deviation or p50)
    return Lengths(mean=mean, p50=p50, p90=p90, p99=p99, variation=deviation / mean if known else None)


def _nested_number(value: Any, key: str) -> float:
    """The last number under `key` at any depth, or 0. aiperf's releases keep their settings differently."""
    if isinstance(value, dict):
        if isinstance(value.get(key), int | float):
            return float(value[key])
        value = list(value.values())
    found = [_nested_number(child, key) for child in value] if isinstance(value, list) else []
    return next(filter(None, reversed(found)), 0)
