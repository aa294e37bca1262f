"""What a llama.cpp server is doing: the settings and the requests in its log, and what its address adds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from specplan.core.activity import Activity, Fallback
from specplan.engines.readers.documents import count_at
from specplan.engines.readers.formats import Ask
from specplan.engines.readers.logs import NUMBER
from specplan.engines.readers.meter import Meter, Watcher

_PORT = re.compile(r"(?:^|\s)\[ ?(\d{4,5})\] ")
_SLOT = re.compile(r"\bslot .{0,20}: id +(\d{1,4}) \| task")
_TIME = re.compile(rf"(prompt )?eval time = *({NUMBER}) ms / *({NUMBER}) (?:tokens|runs)")
_RELEASE = re.compile(r"stop processing: n_(?:tokens|past) = (\d{1,9}), truncated = (\d)")
_BUILD = re.compile(r"\bbuild(?:_info)?(?: ?[:=])? b?(\d{4,6})[ -]\(?[0-9a-f]{7}")
_GPU = re.compile(
    r"Device 0: ([^,(]{3,60})[,(]|using device \w+0 \(([^()]{3,60})[()]"
    r"|- (?:CUDA|ROCm|Vulkan|SYCL|MTL)0 *: ([^()]{3,60}) \("
)
_SETTINGS = {
    "parallel": r"\bn_slots = (\d{1,4})",
    "slot_tokens": r"\bn_slots = .*n_ctx_slot = (\d{1,9})",
    "kv_unified": r"\bkv_unified += '?(true)",
    "cache_type_k": r"\bK \((\w{2,8})\):",
    "cache_type_v": r"\bV \((\w{2,8})\):",
    "ctx_size": r"llama_\w+: +n_ctx += (\d{1,9})",
    "spec_draft_model": r"loading draft model '([^']{1,1000})'",
    "spec_draft_n_max": r"- n_max ?= ?(\d{1,4})",
    "spec_draft_p_min": rf"- n_max.*\bp_min ?= ?({NUMBER})",
}
"""The first of each holds, since the drafter's lines repeat some after the target's."""
_MOST_SERVERS = 64


@dataclass(slots=True)
class _Request:
    company: int = 1
    """The most requests that ran at once during it."""
    prefilled: float = 0
    generated: float = 0
    held: float | None = None
    """The tokens in its slot at the end, which include those that the cache already had."""


class _Server(Watcher):
    """Older builds release a slot before they print its times, and newer ones after."""

    keywords: Sequence[str] = ()

    def __init__(self) -> None:
        super().__init__()
        self._requests: dict[str, _Request] = {}
        """The latest in each slot."""
        self._slot = ""
        """The times may stand on lines of their own, after one that names the slot."""

    def start(self) -> None:
        self._finish_all()
        build, gpu = self.meter.version, self.meter.gpu
        super().start()
        self.meter.version, self.meter.gpu = build, gpu  # both are printed before the model is named

    def read(self, line: str) -> bool:
        if match := _SLOT.search(line):
            self._slot = match[1]
        if match and "processing task" in line:
            self._finish(self._slot)
            self._requests[self._slot] = _Request()
            busy = [one for one in self._requests.values() if one.held is None and not one.generated]
            for request in busy:
                request.company = max(request.company, len(busy))
        elif times := _TIME.search(line):
            self._read_time(bool(times[1]), float(times[2]) / 1000, float(times[3]))
        elif released := _RELEASE.search(line):
            self._requests.setdefault(self._slot, _Request()).held = float(released[1]) * (released[2] == "0")
        else:
            return self._read_setting(line)
        return True

    def _read_time(self, is_prompt: bool, time_s: float, tokens: float) -> None:
        if self._slot in self._requests and self._requests[self._slot].generated:
            self._finish(self._slot)  # a paste may lack the lines that start a request
        meter, request = self.meter, self._requests.setdefault(self._slot, _Request())
        if is_prompt:
            request.prefilled = tokens
            meter.first_token_s.add(time_s)
        elif tokens > 1:
            request.generated = tokens
            meter.add_load("", tokens, request.company)
            meter.add_time("token", time_s / (tokens - 1), tokens, request.company)

    def _finish(self, slot: str) -> None:
        meter, request = self.meter, self._requests.pop(slot, None)
        if not (request and request.generated and request.prefilled):
            return
        prompt = max((request.held or 0) + 1 - request.generated, request.prefilled)
        meter.prompts.add(prompt)
        meter.outputs.add(request.generated)
        if request.held:
            meter.hit_history.add(prompt - request.prefilled, prompt)

    def _finish_all(self) -> None:
        for slot in list(self._requests):
            self._finish(slot)

    def _read_setting(self, line: str) -> bool:
        meter = self.meter
        if match := re.search(r"\bload_model: loading model '([^']{1,1000})'", line):
            self.start()
            self.meter.options["model"] = match[1]
        elif match := _BUILD.search(line):
            meter.version = f"b{match[1]}"
        elif match := _GPU.search(line):
            meter.gpu = match[match.lastindex or 0].strip()
        elif match := re.search(r"offloaded (\d{1,4})/(\d{1,4}) layers to GPU", line):
            meter.options.setdefault("gpu_layers", None if match[1] == match[2] else match[1])
        elif match := re.search(r"speculative (?:implementation|type) '([\w-]{1,30})'", line):
            types = [*str(meter.options.get("spec_type", match[1])).split(","), match[1]]
            meter.options["spec_type"], meter.speculates = ",".join(dict.fromkeys(types)), True
        elif match := re.search(r"[Ff]lash [Aa]ttention was auto, set to disabled", line):
            meter.fallbacks["kernel"] = Fallback(
                "kernel",
                "llama.cpp turned flash attention off, as the device has no kernel for this model or cache.",
                "Try an f16 cache, or a build for this GPU.",
            )
        found = {key: one[1] for key, pattern in _SETTINGS.items() if (one := re.search(pattern, line))}
        meter.options = found | meter.options if found else meter.options
        meter.speculates |= "spec_draft_model" in found
        return bool(match or found)

    def activity(self, source: str) -> Activity:
        self._finish_all()
        options = self.meter.options
        if (each := options.pop("slot_tokens", None)) and "parallel" in options:
            options.setdefault(
                "ctx_size", int(each) * (1 if "kv_unified" in options else int(options["parallel"]))
            )
        return replace(super().activity(source), states_length="spec_draft_n_max" in options)


class LlamaCppWatcher(Watcher):
    """A router mixes the lines of its servers, and puts each one's port before them."""

    keywords: Sequence[str] = (
        *("slot ", "eval time", "loading", "n_slots", "n_ctx ", "kv_unified", "K (", "n_max", "speculative "),
        *("build", "evice", "MiB free", "offloaded", "ttention was"),
    )

    def __init__(self) -> None:
        super().__init__()
        self._servers: dict[str, _Server] = {}

    def read(self, line: str) -> bool:
        port = match[1] if (match := _PORT.search(line)) else ""
        if port not in self._servers and len(self._servers) < _MOST_SERVERS:
            self._servers[port] = _Server()
        return port in self._servers and self._servers[port].read(line)

    def activity(self, source: str) -> Activity:
        served = [one for one in self._servers.values() if one.meter.running.weight]
        named = [one for one in self._servers.values() if one.meter.options]
        busiest = max(served or named or self._servers.values(), key=lambda one: one.meter.running.weight)
        found = busiest.activity(source)
        if len(served) < 2:
            return found
        several = (
            f"{source} shows {len(served)} servers, and the busiest is used. For another, keep its lines."
        )
        return replace(found, warnings=[*found.warnings, several])


def ask_server(ask: Ask, model: dict[str, Any], meter: Meter) -> None:
    props = ask("/props")
    meter.options |= {"model": props.get("model_path"), "parallel": count_at(props, "total_slots") or None}
    if build := re.match(r"b\d{4,6}", str(props.get("build_info"))):
        meter.version = build[0]
