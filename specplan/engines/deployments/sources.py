"""Sort a source into what starts a server and what a server is doing, and read it."""

import os
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from specplan.core.deployment import Reading
from specplan.core.errors import SpecplanError
from specplan.core.files import at_home
from specplan.engines.readers.sources import as_stored, open_source

_HEAD_LINES = 200
_STARTS = (".sh", ".bash", ".yaml", ".yml", ".service")
_PRINTED = re.compile(
    r"# (HELP|TYPE) |[a-z_]+[:_]\w+(\{.*\})? [-+\d.eE]+( \d+)?$"  # Prometheus
    r"|(?!\s*(#|-? ?[\w./\"-]+[:=] ?[\"']?\d{4}-|echo\b)).{0,80}?(\d\d:\d\d:\d\d|\b(INFO|WARNING)\b[ :]{2})"
    r"|([\d.]+ [IWED] )?((srv|slot) +\w+|llama_\w+|load_tensors|print_info|ggml_\w+) *: "  # llama.cpp
)
_PASTED = re.compile(
    r"Avg generation throughput: \d|Mean acceptance length: \d|#running-req: \d|eval time = +\d"
    r"|non-default args: |LLM engine \(v|server_args=[S{]|\[TRT-LLM\]"
    r"|\"__name__\": ?\"(vllm|sglang|llamacpp|trtllm)"
)
"""Lines that lost their prefix, or that a cloud console or Prometheus wrapped in JSON."""


def read_source(source: str, *, stored: bool) -> Reading:
    """An address, a log or metrics show what a server is doing. Anything else starts one."""
    if re.match(r"(?i)https?://", source):
        return _read_address(as_stored(source) if stored else source)
    if re.search(r"\s", source.strip()) and not os.path.lexists(at_home(source)):
        raise SpecplanError("A command is not read yet.")
    lines, place = open_source(source)
    head = list(islice(lines, _HEAD_LINES))
    if Path(source).suffix.lower() not in _STARTS and _is_printed(head):
        return _read_doing(chain(head, lines), place)
    raise SpecplanError(f"{place} is not a server's log or metrics.")


def _is_printed(head: list[str]) -> bool:
    signs = (_PRINTED.match(line.strip()) or _PASTED.search(line) for line in head)
    return not head[0].startswith("#!") and any(signs)


def _read_doing(lines: Iterator[str], place: str) -> Reading:
    from specplan.engines.deployments.doing import as_reading
    from specplan.engines.readers.activity import read_lines

    activity = read_lines(lines, place)
    if not (activity.engine or activity.acceptance):
        raise SpecplanError(
            activity.acceptance_fault
            or f"{place} shows nothing of a vLLM, SGLang, llama.cpp or TensorRT-LLM server. Give its log "
            "from the start, its /metrics, or what starts it."
        )
    return as_reading(activity)


def _read_address(address: str) -> Reading:
    from specplan.engines.deployments.doing import as_reading
    from specplan.engines.readers.activity import read_activity

    activity = read_activity(address)
    if activity.engine is None:
        raise SpecplanError(
            f"{activity.source} has no metrics of vLLM, SGLang, llama.cpp or TensorRT-LLM. Give the address "
            "of the engine itself, and not of a gateway."
        )
    return as_reading(activity)
