"""What a vLLM server is doing: its log's settings and lines of throughput, and what its address adds."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from specplan.core.activity import Fallback
from specplan.engines.readers.formats import Ask
from specplan.engines.readers.logs import LONGEST_INTERVAL_S, USUAL_INTERVAL_S, clock_s, figures
from specplan.engines.readers.meter import Meter, Watcher
from specplan.engines.readers.printed import printed_settings
from specplan.engines.readers.prometheus import Scrape

KV_CAPACITY = r"KV cache size: (\d[\d,]{0,15}) tokens"
_ARGUMENTS = re.compile(r"\b(?:non-default args: (?=\{)|args: (?=Namespace\())")
_CONFIG = re.compile(r"Initializing an? (?:V\d )?LLM engine \(v?([\w.+]{1,60})\) with config: ")
_BANNER = re.compile(r"(?:API server|[█▀]|api_utils\.py:\d+\]) +version (\d[\w.+]{0,60})\s*$")
_BACKEND = re.compile(r"Using (?:AttentionBackendEnum\.)?([A-Z][A-Z_\d]{2,40}) (?:attention )?backend")
_GRAPHS = re.compile(
    r"(?:setting cudagraph_mode=|Overriding cudagraph_mode (?:from )?(?:\w+ )?to )(PIECEWISE|NONE)"
)
_WORKER = re.compile(r"Engine \d+")
_RESOLVED = (
    *("model", "kv_cache_dtype", "enforce_eager"),
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
)
_COUNTS_COMPUTED = (0, 16)
"""From this release the prompt throughput leaves out the cached tokens."""
_STEADY_BATCH = 4
"""With fewer requests, an interval in which one arrived may have been idle in part."""
_IDLE_WEIGHT = 0.001


class _Interval(NamedTuple):
    at_s: int | None
    running: float
    prompt_per_s: float
    output_per_s: float
    only_decoded: bool = False
    """The same few requests seem to have decoded throughout."""


class VllmWatcher(Watcher):
    keywords: Sequence[str] = (
        *("Avg gen", "args: ", "LLM engine", " version ", "KV cache size", " backend"),
        *("cudagraph_mode", "Async scheduling", "tensor_parallel_size"),
    )

    def __init__(self) -> None:
        super().__init__()
        self._last: dict[str, _Interval] = {}
        """By worker."""
        self._interval_s = USUAL_INTERVAL_S
        self._counted = 0

    def start(self) -> None:
        super().start()
        self._last, self._counted = {}, self.replies

    def read(self, line: str) -> bool:
        if "Avg generation throughput:" in line:
            return self._read_interval(line)
        if match := _ARGUMENTS.search(line):
            return self._read_arguments(
                printed_settings(line[match.end() :]), whole=line.rstrip()[-1] in "})"
            )
        if match := _CONFIG.search(line):
            self._read_config(match[1], printed_settings(line[match.end() :]))
        elif match := _BANNER.search(line):
            self.start()
            self.meter.version = _tagged(match[1])
        elif match := re.search(KV_CAPACITY, line):
            self.meter.kv_tokens = int(match[1].replace(",", "")) or None
        elif (match := _BACKEND.search(line)) and not re.search(r"(?i)\bvit\b|moe", line):
            self.meter.backend = self.meter.backend or match[1]  # the drafter's comes later
        elif match := re.match(r"\s*tensor_parallel_size=([1-9]\d{0,2})\b", line):  # cut from the config
            self.meter.options["tensor_parallel_size"] = int(match[1])
        else:
            return self._read_fallback(line)
        return True

    def _read_arguments(self, options: dict[str, Any], *, whole: bool) -> bool:
        if not {"model", "model_tag"} & options.keys() or "dataset_name" in options:  # a benchmark's
            return False
        if self.meter.has_served or self.meter.all_options:
            self.start()
        options["model"] = options.pop("model_tag", None) or options.get("model")
        self._add_options({"tensor_parallel_size": 1} | options if whole else options, whole=whole)
        return True

    def _read_config(self, version: str, config: dict[str, Any]) -> None:
        """What the engine resolved. It repeats only a few keys of the speculative config."""
        if self.meter.has_served:
            self.start()
        self.meter.version = _tagged(version)
        options = {key: config[key] for key in (*_RESOLVED, "enable_prefix_caching") if key in config}
        if config.get("quantization") == "fp8":  # any other is the checkpoint's own
            options["quantization"] = "fp8"
        options["max_model_len"] = config.get("max_seq_len") or self.meter.options.get("max_model_len")
        if isinstance(drafting := config.get("speculative_config"), dict):
            given, draft = self.meter.options.get("speculative_config"), drafting.get("model")
            resolved = {
                "method": drafting.get("method"),
                "model": None if draft == config.get("model") else draft,
                "num_speculative_tokens": drafting.get("num_spec_tokens"),
            }
            options["speculative_config"] = (given if isinstance(given, dict) else {}) | resolved
        self._add_options(options, whole="speculative_config" in config)

    def _add_options(self, options: dict[str, Any], *, whole: bool) -> None:
        """A terminal or a paste may have cut the line short."""
        meter = self.meter
        meter.options |= options
        meter.all_options |= whole
        meter.speculates = any(value for key, value in meter.options.items() if key.startswith("spec"))

    def _read_fallback(self, line: str) -> bool:
        if match := _GRAPHS.search(line):
            mode = "piecewise CUDA graphs" if match[1] == "PIECEWISE" else "no CUDA graphs"
            cause, remedy = "", "Its warning on cudagraph_mode names the setting to change."
            if backend := re.search(r"not supported with .*?\b(\w{1,40})Backend\b", line):
                cause = f", as {backend[1]} cannot capture its steps whole"
                remedy = "Choose another --attention-backend, or upgrade vLLM."
            elif "Dynamic speculative" in line:
                cause, remedy = ", as the draft length follows a schedule", "Use one length, or upgrade vLLM."
            self.meter.fallbacks["graphs"] = Fallback("graphs", f"vLLM fell back to {mode}{cause}.", remedy)
        elif match := re.search(r"Async scheduling (not supported|is not compatible) with .*spec", line):
            self.meter.fallbacks["overlap"] = Fallback(
                "overlap",
                "vLLM turned asynchronous scheduling off for this drafter, so the GPU waits between steps.",
                "Use a method that keeps it, such as eagle3 or mtp.",
            )
        return bool(match)

    def _read_interval(self, line: str) -> bool:
        found = figures(line[line.index("Avg ") :])
        running, output_per_s = found.get("Running"), found.get("Avg generation throughput")
        if running is None or output_per_s is None:
            return False
        worker = " ".join(_WORKER.findall(line))
        count = int(match[1]) or 1 if (match := re.search(r"(\d{1,3}) Engines Aggregated", line)) else 1
        self.meter.workers.update(map(str, range(1, count)))
        now = _Interval(clock_s(line), running / count, found.get("Avg prompt throughput", 0), output_per_s)
        last = self._last.get(worker)
        # Nothing is logged while the server is idle, and time stamps are whole seconds.
        if last and last.running and now.running and now.at_s and last.at_s:
            gap_s = now.at_s - last.at_s
            if 0 < gap_s <= LONGEST_INTERVAL_S and abs(gap_s - self._interval_s) > 1:
                self._interval_s = gap_s
        self._count_tokens(now, found.get("Prefix cache hit rate"))
        self._count_load(worker, now, last, found, count)
        self._last[worker] = self._count_time(now, last, count)
        return True

    def _count_tokens(self, now: _Interval, hit_percent: float | None) -> None:
        meter, hit_share = self.meter, min((hit_percent or 0) / 100, 0.999)
        prompt, output = now.prompt_per_s * self._interval_s, now.output_per_s * self._interval_s
        if not meter.version or tuple(map(int, meter.version.split(".")[:2])) >= _COUNTS_COMPUTED:
            prompt /= 1 - hit_share
        if hit_percent is not None and prompt + output:
            meter.hit_history.add(hit_share * (prompt + output), prompt + output)
            meter.hits_are_smoothed = now.running >= _STEADY_BATCH
        # In a snippet, the replies before the first line of throughput may be of any earlier time.
        replies, self._counted = self.replies - self._counted, self.replies
        if self._last or meter.all_options or not replies:
            meter.requests += replies
            meter.prompt_tokens += prompt
            meter.output_tokens += output
            meter.duration_s += bool(prompt + output) * self._interval_s / max(len(self._last), 1)

    def _count_load(
        self, worker: str, now: _Interval, last: _Interval | None, found: dict[str, float], count: int
    ) -> None:
        """A line that finds the server idle says little of the load that made its tokens."""
        meter, tokens = self.meter, now.output_per_s * self._interval_s
        meter.preemptions += found.get("Preemptions", 0)
        if running := now.running or (last and last.running):
            meter.add_load(worker, tokens, running, found.get("Waiting", found.get("Pending", 0)) / count)
        elif tokens:
            meter.add_load(worker, tokens * _IDLE_WEIGHT, 1)
        if now.running and (usage := found.get("GPU KV cache usage") or found.get("CPU KV cache usage")):
            meter.kv_usage.add(usage / 100, tokens)

    def _count_time(self, now: _Interval, last: _Interval | None, count: int) -> _Interval:
        """A prompt is counted when its prefill ends, so only the next line shows that there was none."""
        if last is None or not (now.output_per_s and last.output_per_s):
            return now
        if last.only_decoded and not now.prompt_per_s:
            time_s = last.running * count / last.output_per_s
            self.meter.add_time("token", time_s, last.output_per_s * self._interval_s, last.running)
        if min(last.running, now.running) < _STEADY_BATCH:
            return now._replace(only_decoded=0 < now.running == last.running and not now.prompt_per_s)
        running, tokens = (last.running + now.running) / 2, now.output_per_s * self._interval_s
        self.meter.add_time("token with prefill", running * count / now.output_per_s, tokens, running)
        return now


def _tagged(version: str) -> str | None:
    """A build from a checkout without tags calls itself 0.1.dev, which is no release."""
    return version if re.fullmatch(r"(?!0\.0\.)\d{1,4}\.\d{1,4}\.\d[\w.+]{0,60}", version) else None


def read_labels(scrape: Scrape, meter: Meter) -> None:
    cache = scrape.labels("cache_config_info")
    meter.options |= {
        "kv_cache_dtype": cache.get("cache_dtype"),
        "gpu_memory_utilization": cache.get("gpu_memory_utilization"),
        "enable_prefix_caching": False if cache.get("enable_prefix_caching") == "False" else None,
    }


def ask_server(ask: Ask, model: dict[str, Any], meter: Meter) -> None:
    meter.options |= {"model": model.get("root"), "max_model_len": model.get("max_model_len")}
    meter.version = _tagged(str(ask("/version").get("version")))
