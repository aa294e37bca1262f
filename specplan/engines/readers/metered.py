"""What an engine's metrics say of its load. The engines name the same figures a little differently."""

import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

import numpy as np

from specplan.core.activity import Activity, Flow, Hits, Running, Shape, Timing
from specplan.core.names import EngineName
from specplan.core.traffic import Lengths
from specplan.engines.readers.prometheus import Scrape

_RUNNING = ("num_requests_running", "num_running_reqs", "requests_processing")
_WAITING = ("num_requests_waiting", "num_queue_reqs", "requests_deferred")
_KV_USAGE = ("kv_cache_usage_perc", "gpu_cache_usage_perc", "token_usage", "kv_cache_utilization")
_REQUESTS = ("request_success", "num_requests")
_OUTPUT = ("generation_tokens", "tokens_predicted")
_CACHED = ("prompt_tokens_cached", "cached_tokens", "prompt_cached_tokens")
_HISTOGRAMS = (
    ("request_prompt_tokens", "prompt_tokens_histogram"),
    ("request_generation_tokens", "generation_tokens_histogram"),
)
_SAME_WORKER = ("tp_rank", "pp_rank", "moe_ep_rank", "priority")


def with_metrics(known: Activity, scrape: Scrape) -> Activity:
    """Counters hold all that the server did since it started, and gauges one instant."""
    source, prompt, output = known.source, _count(scrape, "prompt_tokens"), _count(scrape, *_OUTPUT)
    if EngineName.LLAMA_CPP in scrape.engines:  # it counts only the tokens that it prefilled
        prompt += _count(scrape, *_CACHED)
    mean = _mean_running(scrape)
    running = _running(scrape, source, mean)
    time_s = _time_per_token_s(scrape, output)
    return replace(
        known,
        has_metrics=True,
        kv_tokens=scrape.kv_tokens or known.kv_tokens,
        running=running,
        preemptions=_count(scrape, "num_preemptions", "num_retracted_requests"),
        shape=_shape(scrape, source, prompt, output),
        flow=Flow(source, prompt, output) if prompt and output else None,
        longest_context=_count(scrape, "n_tokens_max") or None,
        hits=_hits(scrape, source, prompt),
        timing=Timing(source, time_s, "token", mean or (running.requests if running else None), not mean)
        if time_s
        else None,
        time_to_first_token_s=_mean(scrape, "time_to_first_token_seconds"),
    )


def _count(scrape: Scrape, *names: str) -> float:
    """The total of the first of `names` that has a usable one, or 0."""
    return next((total for name in names if 0 < (total := scrape.total(name)) < 2**63), 0)


def _ratio(top: float, bottom: float) -> float | None:
    return top / bottom if top > 0 and bottom >= 1 else None


def _mean(scrape: Scrape, histogram: str) -> float | None:
    return _ratio(_count(scrape, f"{histogram}_sum"), _count(scrape, f"{histogram}_count"))


def _by_worker(scrape: Scrape, names: tuple[str, ...]) -> list[float]:
    """A gauge's values. The ranks of one worker repeat theirs."""
    workers: defaultdict[object, float] = defaultdict(float)
    for labels, value in next(filter(None, (scrape.series[name] for name in names)), {}).items():
        worker = frozenset(label for label in labels if label[0] not in _SAME_WORKER)
        workers[worker] = max(workers[worker], value if value < 2**31 else 0)
    return list(workers.values()) or [0]


def _mean_running(scrape: Scrape) -> float | None:
    """Requests in the mean step. vLLM times each request's share of each step, and counts its steps."""
    steps = _count(scrape, "iteration_tokens_total_count", "iteration_tokens_count")
    shares = _count(scrape, "inter_token_latency_seconds_count", "time_per_output_token_seconds_count")
    mean = _ratio(shares, steps) or _count(scrape, "n_busy_slots_per_decode")
    return max(mean, 1) if mean else None


def _running(scrape: Scrape, source: str, mean: float | None) -> Running | None:
    """The requests that run now, unless the metrics were read at a quieter time than is usual."""
    each = _by_worker(scrape, _RUNNING)
    now = sum(each) / len(each)
    if now < (mean or 0) or not now:
        return Running(source, mean, workers=len(each)) if mean else None
    waiting, usage, held = (
        sum(_by_worker(scrape, names)) / len(each)
        for names in (_WAITING, _KV_USAGE, ("decode_sum_seq_lens",))
    )
    return Running(source, now, waiting, len(each), usage or None, held / now or None)


def _time_per_token_s(scrape: Scrape, output: float) -> float | None:
    """vLLM's and SGLang's gaps are between chunks of several tokens, so only their sum is of use."""
    finished = _count(scrape, "request_generation_tokens_sum") or output
    requests = _count(scrape, *_REQUESTS, "request_generation_tokens_count")
    by_request = "" if EngineName.TRTLLM in scrape.engines else "request_"
    gaps_s = _count(
        scrape,
        "inter_token_latency_seconds_sum",
        "time_per_output_token_seconds_sum",
        "tokens_predicted_seconds",
    )
    return (
        _ratio(_count(scrape, "request_decode_time_seconds_sum"), finished - requests)
        or _mean(scrape, f"{by_request}time_per_output_token_seconds")
        or _ratio(gaps_s, output - requests)
    )


def _hits(scrape: Scrape, source: str, prompt: float) -> Hits | None:
    """A request that waits asks the cache again at every step, so the tokens served from it are preferred."""
    for hits, asked in (
        *((name, prompt) for name in _CACHED),
        ("prefix_cache_hits", _count(scrape, "prefix_cache_queries")),
        ("gpu_prefix_cache_hits", _count(scrape, "gpu_prefix_cache_queries")),
        (
            "kv_cache_reused_blocks",
            scrape.total("kv_cache_reused_blocks") + scrape.total("kv_cache_missed_blocks"),
        ),
    ):
        if scrape.series[hits] and 0 < asked < math.inf:
            return Hits(source, min(_count(scrape, hits) / asked, 1))
    return None


def _shape(scrape: Scrape, source: str, *totals: float) -> Shape | None:
    lengths = []
    for histograms, total in zip(_HISTOGRAMS, totals, strict=True):
        name = next((name for name in histograms if _mean(scrape, name)), None)
        count = _count(scrape, f"{name}_count") if name else _count(scrape, *_REQUESTS)
        if not (mean := _mean(scrape, name) if name else _ratio(total, count)):
            return None
        lengths.append(_from_buckets(scrape, f"{name}_bucket", mean))
    return Shape(source, round(count), *lengths)


def _from_buckets(scrape: Scrape, name: str, mean: float) -> Lengths:
    """A histogram's buckets are cumulative. Lengths are taken to be even within each, on a log scale."""
    below: defaultdict[float, float] = defaultdict(float)
    for labels, count in scrape.series[name].items():
        with suppress(KeyError, ValueError):
            below[float(dict(labels)["le"])] += count
    edges = sorted(edge for edge in below if 1 <= edge < 2**63)
    total = max(below.values(), default=0)
    if not edges or not 0 < total < math.inf or any(map(math.isnan, below.values())):
        return Lengths(mean=mean)
    shares = [0, *(below[edge] / total for edge in edges), 1]
    grid = (np.arange(1000) + 0.5) / 1000
    values = np.exp(np.interp(grid, shares, np.log([max(edges[0] / 2, 1), *edges, 2 * edges[-1]])))
    p50, p90, p99 = values[[499, 899, 989]]
    return Lengths(mean=mean, p50=p50, p90=p90, p99=p99, variation=values.std() / values.mean())
