"""What an SGLang server is doing: its log's settings and batches, and what its address adds."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from specplan.core.activity import Activity, Fallback
from specplan.engines.readers.formats import Ask
from specplan.engines.readers.logs import figures, number_after
from specplan.engines.readers.meter import Mean, Meter, Watcher
from specplan.engines.readers.printed import printed_settings

KV_CAPACITY = r"max_total_num_tokens['\"]?[=:] ?(\d{1,12})"
STEPS_PER_LINE = 40  # the default of --decode-log-interval
_ARGUMENTS = re.compile(r"\bserver_args=(?=ServerArgs\(|\{)")
_MOSTLY = 0.5


class SglangWatcher(Watcher):
    keywords: Sequence[str] = ("#running-req", "server_args=", "max_total_num_tokens", "Retract requests")

    def __init__(self) -> None:
        super().__init__()
        self._busy: dict[str, bool] = {}
        """Whether each worker has had requests to decode ever since its last line of decoding."""
        self._chunked: dict[str, bool] = {}
        self._without_graph = Mean()

    def start(self) -> None:
        super().start()
        self._busy, self._chunked, self._without_graph = {}, {}, Mean()

    def read(self, line: str) -> bool:
        if batch := re.search(r"(Decode|Prefill) batch", line):
            ranks = dict(re.findall(r"\b(DP|TP|PP)(\d{1,4})\b", line[: batch.start()]))
            if ranks.get("PP", "0") == "0" and ("DP" in ranks or ranks.get("TP", "0") == "0"):
                read = self._read_decode if batch[1] == "Decode" else self._read_prefill
                read(ranks.get("DP", ""), figures(line[line.find("#", batch.end()) :]), line)
        elif match := _ARGUMENTS.search(line):
            self.start()
            _set_options(self.meter, printed_settings(line[match.end() :]))
        elif match := re.search(KV_CAPACITY, line):
            self.meter.kv_tokens = int(match[1]) or None
        elif "Retract requests" in line:
            self.meter.preemptions += number_after("#retracted_reqs:", line) or 1
        else:
            return False
        return True

    def _read_prefill(self, worker: str, found: dict[str, float], line: str) -> None:
        """A prompt that fills the chunk goes on in the next batch, which counts it as new again."""
        meter, new, cached = self.meter, found.get("#new-token", 0), found.get("#cached-token", 0)
        if not found.get("#running-req"):
            self._busy[worker] = False
        if new + cached <= 1:  # a health check
            return
        meter.prompt_tokens += new + cached
        meter.hit_history.add(cached, new + cached)
        meter.requests += max(found.get("#new-seq", 0) - self._chunked.get(worker, False), 0)
        chunk = meter.options.get("chunked_prefill_size")
        usual = new >= 2048 and int(new).bit_count() == 1
        self._chunked[worker] = new >= chunk > 0 if isinstance(chunk, int) else usual

    def _read_decode(self, worker: str, found: dict[str, float], line: str) -> None:
        meter, running = self.meter, found.get("#running-req", 0)
        if not running:
            return
        steps = meter.options.get("decode_log_interval")
        tokens = (steps if isinstance(steps, int) else STEPS_PER_LINE) * running * found.get("accept len", 1)
        meter.output_tokens += tokens
        meter.add_load(worker, tokens, running, found.get("#queue-req", 0))
        if usage := found.get("token usage") or found.get("full token usage"):
            meter.kv_usage.add(usage, tokens)
        if held := found.get("#token") or found.get("#full token"):
            meter.kv_tokens_each.add(held / running, tokens)
        if self._busy.get(worker) and (per_s := found.get("gen throughput (token/s)")):
            meter.add_time("token", running / per_s, tokens, running)
        if graph := re.search(r"cuda graph: (True|False)", line):
            self._without_graph.add(graph[1] == "False", tokens)
        self._busy[worker] = True

    def activity(self, source: str) -> Activity:
        found, share = super().activity(source), self._without_graph.value or 0
        if share < _MOSTLY or self.meter.options.get("disable_cuda_graph"):
            return found
        lost = Fallback(
            "graphs",
            f"SGLang decoded {share:.0%} of its tokens without a CUDA graph.",
            "Raise --cuda-graph-max-bs to the requests that run.",
        )
        return replace(found, fallbacks=[*found.fallbacks, lost])


def _set_options(meter: Meter, options: dict[str, Any]) -> None:
    meter.options |= options
    if meter.options.get("speculative_draft_model_path") == meter.options.get("model_path"):
        meter.options.pop("speculative_draft_model_path", None)  # the target's own layers
    chosen = [meter.options.pop(f"{stage}attention_backend", None) for stage in ("decode_", "")]
    meter.backend = next((one for one in chosen if isinstance(one, str)), None)
    meter.all_options = "speculative_algorithm" in options
    meter.speculates = bool(options.get("speculative_algorithm"))
    if meter.speculates and options.get("disable_overlap_schedule"):
        meter.fallbacks["overlap"] = Fallback(
            "overlap",
            "SGLang speculates with its overlap scheduler off, so the GPU waits between steps.",
            "Leave out --disable-overlap-schedule, or upgrade SGLang.",
        )


def ask_server(ask: Ask, model: dict[str, Any], meter: Meter) -> None:
    info = ask("/server_info") or ask("/get_server_info")
    _set_options(meter, {key: value for key, value in info.items() if not isinstance(value, dict | list)})
    meter.version = str(meter.options.pop("version", None) or "") or None
    if isinstance(tokens := meter.options.pop("max_total_num_tokens", None), int) and tokens > 0:
        meter.kv_tokens = tokens
