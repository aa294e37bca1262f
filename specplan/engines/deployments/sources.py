"""Sort a source into what starts a server and what a server is doing, and read it."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from specplan.core.deployment import Reading
from specplan.core.errors import SpecplanError
from specplan.core.files import at_home, read_text
from specplan.core.names import EngineName
from specplan.core.secrets import remember_secrets
from specplan.core.syntax import unwrapped
from specplan.engines.deployments.text import LARGEST_FILE_BYTES, PASTED, Document
from specplan.engines.readers.sources import as_stored, open_source, whole_text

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


def read_sources(
    sources: Sequence[str], engine: EngineName | None, model: Any, *, stored: bool
) -> list[Reading]:
    """A source such as TP=2 gives a variable its value. `engine` and `model` are the user's, if given."""
    variables = [one for one in sources if re.fullmatch(r"\w+=(\S*|-.*)", one) and not _exists(one)]
    pinned = dict(one.split("=", 1) for one in variables)
    remember_secrets(variables)

    def read_start(document: Document, chosen: str | None) -> Reading:
        from specplan.engines.deployments import sites, start

        return start.read_start(sites.Files(document, pinned, engine), chosen, model)

    others = [one for one in dict.fromkeys(sources) if one not in variables]
    if others or not variables:
        return [_read_source(one, read_start, stored=stored) for one in others]
    raise SpecplanError(
        f"{variables[0]} sets a variable. Give the file that uses it as another --deployment."
    )


def _exists(name: str) -> bool:
    return os.path.lexists(at_home(name))


def _read_source(
    source: str, read_start: Callable[[Document, str | None], Reading], *, stored: bool
) -> Reading:
    """An address, a log or metrics show what a server is doing. Anything else starts one."""
    if re.match(r"(?i)https?://", source):
        return _read_address(as_stored(source) if stored else source)
    if re.fullmatch(r"[\w.-]+:\d+(/\S*)?", source) and not _exists(source):
        raise SpecplanError(f"There is no file {source}. For a server's address, write http://{source}.")
    name, _, chosen = source.rpartition("#")
    if _exists(source) or not (name and _exists(name)):
        name, chosen = source, ""
    is_path = (
        "\n" not in name and " -" not in name and Path(name).suffix.lower() in (*_STARTS, ".log", ".txt")
    )
    if re.search(r"\s", name.strip()) and not is_path and not _exists(name):
        command = re.sub(r"^\$ ", "", unwrapped(name).strip().replace("\r\n", "\n"))
        return read_start(Document(PASTED, command), None)
    lines, place = open_source(name)
    head = list(islice(lines, _HEAD_LINES))
    if Path(name).suffix.lower() not in _STARTS and _is_printed(head):
        return _read_doing(chain(head, lines), place)
    if (path := at_home(name)).is_file() and not name.startswith("/dev/"):
        document = Document(name, read_text(path, LARGEST_FILE_BYTES), Path(os.path.normpath(path)))
    else:  # a pipe, which can be read only once
        document = Document(name, whole_text(chain(head, lines), place) + "\n")
    return read_start(document, chosen or None)


def _is_printed(head: list[str]) -> bool:
    signs = (_PRINTED.match(line.strip()) or _PASTED.search(line) for line in head)
    is_manifest = any(re.match(r"apiVersion:|services:|\[Service\]", line) for line in head)
    return not (head[0].startswith("#!") or is_manifest) and any(signs)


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
