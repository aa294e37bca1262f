"""A server's traffic, from what its log or its metrics show."""

import re
from collections.abc import Iterator
from itertools import chain

from specplan.core.activity import Activity
from specplan.core.errors import SpecplanError
from specplan.core.traffic import Lengths, Traffic

_HEAD_CHARACTERS = 2**18
_SERVER_LINE = re.compile(
    r"Avg generation throughput: |Initializing a V\d LLM engine|#running-req: |server_args=[S{]"
    r"|\bslot .{0,20}: id +\d+ \| task|load_model: loading model '|\[TRT-LLM\] "
)


def is_server_log(lines: Iterator[str]) -> tuple[bool, Iterator[str]]:
    """From its first lines, which are given back. A log with a benchmark's result is taken as that."""
    head, size = [], 0
    while size < _HEAD_CHARACTERS and (line := next(lines, None)) is not None:
        head.append(line)
        size += len(line) + 1
    text = "\n".join(line for line in head if not line.startswith(("{", "[{")) or line.startswith('{"log"'))
    return bool(_SERVER_LINE.search(text)) and "Serving Benchmark Result" not in text, chain(head, lines)


def held_context(activity: Activity, *, tokens_only: bool) -> float | None:
    """The tokens that a running request holds. A share of the cache tells that if it has `tokens_only`."""
    running = activity.running
    if running and not running.kv_tokens_each and tokens_only and running.kv_usage and activity.kv_tokens:
        return running.kv_usage * activity.kv_tokens / running.requests
    return running and running.kv_tokens_each


def served_traffic(activity: Activity, context: float | None) -> Traffic | None:
    """Where no requests were counted, their lengths follow from `context` and the tokens in and out."""
    shape, flow, running = activity.shape, activity.flow, activity.running
    if shape:
        source, prompt, output = shape.source, shape.prompt, shape.output
    elif flow and context:
        # A running request holds its prompt and half of its reply.
        ratio = flow.prompt_tokens / flow.output_tokens
        output = Lengths(mean=context / (ratio + 0.5))
        source, prompt = flow.source, Lengths(mean=ratio * output.mean)
    else:
        return None
    timed = flow and flow.duration_s and flow.output_tokens / flow.duration_s
    return Traffic(
        source=source,
        requests=shape.requests if shape else None,
        prompt_tokens=prompt,
        output_tokens=output,
        cached_share=activity.hits and activity.hits.share,
        duration_s=flow and flow.duration_s,
        requests_per_s=timed / output.mean if timed else None,
        concurrency=running and running.requests * running.workers,
        kv_tokens=activity.kv_tokens,
        activity=activity,
    )


def require_traffic(activity: Activity) -> Traffic:
    if found := served_traffic(activity, held_context(activity, tokens_only=True)):
        return found.model_copy(update={"warnings": list(activity.warnings)})
    raise SpecplanError(
        f"{activity.source} does not count finished requests and their tokens. Read the server's metrics or "
        "its whole log after it has served some, or give a request log. --deployment takes what it does show."
    )
