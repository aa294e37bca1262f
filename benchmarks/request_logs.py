"""The ordinary ways to save a request log, drawn from a seed, and how many of them are read right.

`python -m benchmarks.request_logs` writes reports/request-logs.md. Each file holds traffic of its own, whose
figures are known before it is written.
"""

import csv
import gzip
import io
import json
import math
import random
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone
from itertools import accumulate
from pathlib import Path
from statistics import mean
from typing import Any

from specplan import SpecplanError
from specplan.engines.readers.traffic import read_traffic

FILES = 3000


@dataclass(frozen=True)
class Request:
    at: datetime
    after_s: float
    prompt: int
    cached: int
    output: int
    reasoning: int


def _ms(at: datetime) -> str:
    return f"{at.microsecond // 1000:03}"


# A column's names, and its cell. A float is written as the file's country writes it.
TIMES: dict[str, tuple[str, Callable[[Request], Any]]] = {
    "ISO 8601": ("", lambda r: r.at.isoformat()),
    "ISO 8601 with Z": ("", lambda r: f"{r.at:%FT%T}.{_ms(r.at)}Z"),
    "an offset": ("", lambda r: str(r.at.astimezone(timezone(timedelta(hours=-5))))),
    "BigQuery": ("", lambda r: f"{r.at:%F %T.%f} UTC"),
    "Python's logging": ("", lambda r: f"{r.at:%F %T},{_ms(r.at)}"),
    "Go": ("", lambda r: f"{r.at:%F %T.%f} +0000 UTC"),
    "year first": ("", lambda r: f"{r.at:%Y/%m/%d %T}"),
    "US": ("", lambda r: f"{r.at:%m/%d/%Y %T}.{_ms(r.at)}"),
    "US, 12 hours": ("", lambda r: f"{r.at.month}/{r.at.day}/{r.at:%Y, %I:%M:%S %p}"),
    "US, short year": ("", lambda r: f"{r.at.month}/{r.at.day}/{r.at:%y %T}"),
    "British": ("", lambda r: f"{r.at:%d/%m/%Y %T}"),
    "German": ("", lambda r: f"{r.at:%d.%m.%Y %T},{_ms(r.at)}"),
    "Dutch": ("", lambda r: f"{r.at:%d-%m-%Y %T}"),
    "Oracle": ("", lambda r: f"{r.at:%d-%b-%y %T}".upper()),
    "Kibana": ("", lambda r: f"{r.at:%b} {r.at.day}, {r.at:%Y @ %T}.{_ms(r.at)}"),
    "Apache": ("", lambda r: f"{r.at:%d/%b/%Y:%T %z}"),
    "HTTP": ("", lambda r: f"{r.at:%a, %d %b %Y %T} GMT"),
    "JavaScript": ("", lambda r: f"{r.at:%a %b %d %Y %T} GMT+0000 (Coordinated Universal Time)"),
    "ctime": ("", lambda r: r.at.ctime()),
    "time of day": ("time", lambda r: f"{r.at:%T}.{_ms(r.at)}"),
    "epoch s": ("", lambda r: int(r.at.timestamp())),
    "epoch s, with fractions": ("", lambda r: r.at.timestamp()),
    "epoch ms": ("", lambda r: round(r.at.timestamp() * 1e3)),
    "epoch µs": ("", lambda r: round(r.at.timestamp() * 1e6)),
    "epoch ns": ("", lambda r: round(r.at.timestamp() * 1e6) * 1000),
    "Excel serial": ("", lambda r: round(r.at.timestamp() / 86400 + 25569, 9)),
    "s from the start": ("time_s|Time (s)|arrival_sec|timestamp_seconds", lambda r: r.after_s),
    "ms from the start": ("time_ms|Timestamp [ms]|arrivalMs", lambda r: round(r.after_s * 1000)),
    "s with no unit": ("timestamp|time|arrival_time", lambda r: r.after_s),
    "ms with no unit": ("timestamp|time|arrival_time", lambda r: round(r.after_s * 1000)),
}
_TIME_NAMES = (
    "timestamp|Timestamp|time|ts|created_at|startTime|@timestamp|Date|datetime|request_time|Time (UTC)"
)
_LENGTH_NAMES = (
    ("prompt_tokens", "output_tokens"),
    ("prompt_tokens", "completion_tokens"),
    ("Input Tokens", "Output Tokens"),
    ("inputTokens", "outputTokens"),
    ("input_length", "output_length"),
    ("ContextTokens", "GeneratedTokens"),
    ("tokens_in", "tokens_out"),
    ("ISL", "OSL"),
    ("Prompt (tokens)", "Completion (tokens)"),
    ("n_prompt_tokens", "n_generated_tokens"),
    ("gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens"),
    ("llm.token_count.prompt", "llm.token_count.completion"),
)
DECOYS: dict[str, Callable[[Request], Any]] = {
    "context_length": lambda r: 32768,
    "max_tokens": lambda r: 4096,
    "max_output_tokens": lambda r: 8192,
    "total_tokens": lambda r: r.prompt + r.output,
    "date": lambda r: f"{r.at:%F}",
    "time_ms": lambda r: 25 * r.output + r.prompt // 9,
    "Latency, ms": lambda r: 25 * r.output,
    "time_to_first_token": lambda r: r.prompt / 7000,
    "response_length": lambda r: 4 * r.output + 3,
    "input_cost": lambda r: r.prompt * 3e-6,
    "account_created_at": lambda r: "2021-05-06 07:08:09",
    "id": lambda r: r.prompt * 7919 % 10007,
    "model": lambda r: "house-32b",
    "status": lambda r: 200,
    "prompt": lambda r: ('Say "hé", then; stop', "One\ntwo, three\n", "12", "")[r.prompt % 4],
}


def _openai(r: Request) -> dict[str, Any]:
    return {
        "prompt_tokens": r.prompt,
        "completion_tokens": r.output,
        "total_tokens": r.prompt + r.output,
        "prompt_tokens_details": {"cached_tokens": r.cached, "audio_tokens": 0},
        "completion_tokens_details": {"reasoning_tokens": r.reasoning},
    }


def _langfuse(r: Request) -> dict[str, Any]:
    return {
        "input": r.prompt - r.cached,
        "input_cached_tokens": r.cached,
        "output": r.output - r.reasoning,
        "output_reasoning_tokens": r.reasoning,
        "total": r.prompt + r.output,
    }


APIS: dict[str, Callable[[Request], dict[str, Any]]] = {
    "OpenAI's chat": lambda r: {"choices": [{"message": {"content": "Hi"}}], "usage": _openai(r)},
    "OpenAI's batch": lambda r: {
        "response": {"status_code": 200, "body": {"usage": _openai(r)}},
        "error": None,
    },
    "OpenAI's responses": lambda r: {
        "output": [{"type": "message"}],
        "usage": {
            "input_tokens": r.prompt,
            "input_tokens_details": {"cached_tokens": r.cached},
            "output_tokens": r.output,
            "output_tokens_details": {"reasoning_tokens": r.reasoning},
            "total_tokens": r.prompt + r.output,
        },
    },
    "xAI": lambda r: {"usage": _openai(r) | {"completion_tokens": r.output - r.reasoning}},
    "DeepSeek": lambda r: {
        "usage": {
            "prompt_tokens": r.prompt,
            "completion_tokens": r.output,
            "prompt_cache_hit_tokens": r.cached,
            "prompt_cache_miss_tokens": r.prompt - r.cached,
        }
    },
    "Anthropic": lambda r: {
        "type": "message",
        "usage": {
            "input_tokens": r.prompt - r.cached - (written := (r.prompt - r.cached) // 2),
            "cache_creation_input_tokens": written,
            "cache_creation": {"ephemeral_5m_input_tokens": written, "ephemeral_1h_input_tokens": 0},
            "cache_read_input_tokens": r.cached,
            "output_tokens": r.output,
        },
    },
    "Bedrock": lambda r: {
        "usage": {
            "inputTokens": r.prompt - r.cached,
            "cacheReadInputTokens": r.cached,
            "outputTokens": r.output,
            "totalTokens": r.prompt + r.output,
        }
    },
    "Gemini": lambda r: {
        "usageMetadata": {
            "promptTokenCount": r.prompt,
            "candidatesTokenCount": r.output - r.reasoning,
            "totalTokenCount": r.prompt + r.output,
        }
        | ({"cachedContentTokenCount": r.cached} if r.cached else {})
        | ({"thoughtsTokenCount": r.reasoning} if r.reasoning else {})
    },
    "LiteLLM": lambda r: {
        "prompt_tokens": r.prompt,
        "completion_tokens": r.output,
        "total_tokens": r.prompt + r.output,
        "cache_hit": "False",
        "metadata": {
            "additional_usage_values": {"cache_read_input_tokens": r.cached},
            "usage_object": _openai(r),
        },
    },
    "Langfuse": lambda r: {
        "type": "GENERATION",
        "input": "Why?",
        "usageDetails": _langfuse(r),
        "costDetails": {"input": 0.001, "output": 0.002},
    },
    "Langfuse, with sums": lambda r: {
        "usageDetails": _langfuse(r),
        "usage": {"input": r.prompt, "output": r.output, "total": r.prompt + r.output},
        "inputUsage": r.prompt,
        "outputUsage": r.output,
    },
    "LangChain": lambda r: {
        "usage_metadata": {
            "input_tokens": r.prompt,
            "output_tokens": r.output,
            "input_token_details": {"cache_read": r.cached},
            "output_token_details": {"reasoning": r.reasoning},
        }
    },
    "OpenTelemetry": lambda r: {
        "attributes": {
            "gen_ai.usage.cache_read.input_tokens": r.cached,
            "gen_ai.usage.input_tokens": r.prompt,
            "gen_ai.usage.output_tokens": r.output,
            "gen_ai.request.max_tokens": 4096,
        }
    },
    "llama.cpp": lambda r: {
        "timings": {"cache_n": r.cached, "prompt_n": r.prompt - r.cached, "predicted_n": r.output}
    },
}


def draw_requests(draw: random.Random, cached: bool) -> list[Request]:
    """Over a minute or more. Half of the logs pass midnight."""
    rate, hits, thinks = (
        draw.choice((0.05, 0.5, 2)),
        cached * draw.choice((0, 0.3, 0.95)),
        draw.random() < 0.5,
    )
    start = datetime(2026, draw.randint(1, 12), draw.randint(1, 28), draw.choice((9, 23)), 59, 30, tzinfo=UTC)
    requests = []
    for after_s in accumulate(draw.expovariate(rate) for _ in range(draw.randint(130, 200))):
        prompt, output = (round(draw.lognormvariate(size, 1)) + 4 for size in (7.5, 5.5))
        at = start + timedelta(seconds=round(after_s, 3))
        hit, thought = int(prompt * hits * (draw.random() < 0.8)), int(output * draw.random() * thinks)
        requests.append(Request(at, round(after_s, 3), prompt, hit, output, thought))
    return requests


def _flat(row: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in row.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def _delimited(rows: list[dict[str, Any]], draw: random.Random) -> str:
    delimiter, mark, group = draw.choice(
        [(",", ".", "")] * 3
        + [(",", ".", ","), ("\t", ".", ""), ("\t", ",", "."), ("|", ".", ""), (";", ".", "\u2019")]
        + [(";", ",", ""), (";", ",", "."), (";", ",", "\xa0")]
    )

    def cell(value: Any) -> str:
        if isinstance(value, int | float):
            return f"{value:_}".replace(".", mark).replace("_", group)
        return json.dumps(value) if isinstance(value, dict | list) else value or ""

    rows = list(map(_flat, rows)) if draw.random() < 0.7 else rows
    names = list(dict.fromkeys(name for row in rows for name in row))
    draw.shuffle(names)
    body = [[cell(row.get(name)) for name in names] for row in rows]
    if draw.random() < 0.15:  # two files, joined
        body[60:60] = [[], names]
    blank = [""] * (len(names) - 1)
    above = draw.choice(
        [[]] * 3 + [[["Requests; May, 2026"], []], [["Usage", *blank], ["", *blank]], [["# export"]]]
    )
    below = draw.choice(
        [[]] * 3 + [[[], ["Exported on 5 March 2026"]], [["", *blank]] * 30, [["Total", *blank]]]
    )
    text = io.StringIO()
    quoting, end = draw.choice((csv.QUOTE_MINIMAL, csv.QUOTE_ALL)), draw.choice(("\n", "\r\n"))
    csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator=end).writerows(
        [*above, names, *body, *below]
    )
    return text.getvalue()


_JSON: dict[str, Callable[[list[dict[str, Any]]], str]] = {
    "JSON Lines": lambda rows: "\n".join(map(json.dumps, rows)),
    "A JSON array": lambda rows: json.dumps(rows, indent=len(rows) % 3 or None),
    "An API's page": lambda rows: json.dumps({"object": "list", "data": rows}, indent=len(rows) % 2 or None),
    "Pages, appended": lambda rows: "\n".join(
        json.dumps({"items": rows[at : at + 50]}) for at in range(0, len(rows), 50)
    ),
    "Elasticsearch's hits": lambda rows: json.dumps({"hits": {"hits": [{"_source": row} for row in rows]}}),
    "Printed Python dicts": lambda rows: "\n".join(map(repr, rows)),
}


def write_log(seed: int, path: Path) -> tuple[list[Request], dict[str, str]]:
    """The requests that were saved at `path`, and the choices made in saving them."""
    draw = random.Random(seed)
    apis = draw.sample(list(APIS), draw.choice((0, 0, 0, 1, 1, 1, 2)))
    requests, time = draw_requests(draw, bool(apis)), draw.choice(list(TIMES))
    time_name, lengths = draw.choice((TIMES[time][0] or _TIME_NAMES).split("|")), draw.choice(_LENGTH_NAMES)
    decoys = [
        name
        for name in draw.sample(list(DECOYS), draw.choice((0, 2, 5)))
        if name.lower() != time_name.lower()
    ]
    rows = [
        {name: DECOYS[name](request) for name in decoys}
        | {time_name: TIMES[time][1](request)}
        | (
            draw.choice([APIS[api] for api in apis])(request)
            if apis
            else {lengths[0]: request.prompt, lengths[1]: request.output}
        )
        for request in requests
    ][:: draw.choice((1, 1, -1))]
    container = draw.choice(["Delimited text"] * 9 + [*_JSON, "JSON Lines", "Parquet"])
    if container == "Parquet":
        import duckdb

        path.with_suffix(".json").write_text(json.dumps(rows))
        query = "FROM read_json(?, field_appearance_threshold = 0, map_inference_threshold = -1)"
        duckdb.sql(query, params=[str(path.with_suffix(".json"))]).write_parquet(str(path))
    else:
        text = _JSON[container](rows) if container in _JSON else _delimited(rows, draw)
        data = text.encode(draw.choice(("utf-8", "utf-8", "utf-8-sig", "utf-16", "cp1252")))
        path.write_bytes(gzip.compress(data, 1) if draw.random() < 0.1 else data)
    return requests, {
        "container": container,
        "time": time,
        "name": time_name,
        "fields": " and ".join(apis) or lengths[0],
        "decoys": ", ".join(decoys),
    }


def judge(path: Path, requests: list[Request]) -> tuple[str, str]:
    """ "right", "refused" or "misread", and the message or the figures."""
    try:
        found = read_traffic(str(path))
    except SpecplanError as error:
        return "refused", str(error)
    prompts, span_s = [request.prompt for request in requests], requests[-1].after_s - requests[0].after_s
    pairs = [
        (found.requests, len(requests)),
        (found.prompt_tokens.mean, mean(prompts)),
        (found.output_tokens.mean, mean(request.output for request in requests)),
        (found.cached_share or 0, sum(request.cached for request in requests) / sum(prompts)),
    ]
    in_time = (
        found.rate_problem or abs((len(requests) - 1) / (found.requests_per_s or math.inf) - span_s) < 1.01
    )
    if not (in_time and all(math.isclose(*pair) for pair in pairs)):
        return "misread", f"{pairs}, {found.duration_s} s for {span_s}, {found.columns}"
    return ("refused", found.rate_problem) if found.rate_problem else ("right", "")


def main() -> None:
    from benchmarks.local_runs import table, this_cpu, write_page

    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    causes: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(FILES):
            requests, choices = write_log(seed, path := Path(folder) / "log")
            verdict, _ = judge(path, requests)
            counts[choices["container"]][verdict] += 1
            causes["no unit" in choices["time"]] += verdict == "refused"
    counts = defaultdict(Counter, sorted(counts.items())) | {"All": sum(counts.values(), Counter())}
    write_page(
        "request-logs",
        "Request logs as people save them",
        this_cpu(),
        f"Each of {FILES:,} files draws from {len(TIMES)} ways to write a time, {len(APIS)} layouts of "
        f"usage, {len(DECOYS)} columns that could mislead, and delimiters, countries, encodings, titles "
        "and gzip. "
        "It is right if its requests, mean lengths and cached share are exact, and its duration is within a "
        f"second. A refusal names its cause: {causes[True]} are of times with no unit. The generator "
        "was written beside the reader, so other files may fare worse.",
        table(
            ("Saved as", "Right", "Refused", "Misread"),
            [
                (name, *(f"{count[key]:,}" for key in ("right", "refused", "misread")))
                for name, count in counts.items()
            ],
        ),
    )


if __name__ == "__main__":
    main()
