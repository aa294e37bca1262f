"""What a TensorRT-LLM server is doing: its log's settings and iterations, and the labels of its metrics."""

import re
from collections.abc import Sequence
from typing import Any

from specplan.engines.readers.logs import NUMBER
from specplan.engines.readers.meter import Meter, Watcher
from specplan.engines.readers.printed import printed_settings
from specplan.engines.readers.prometheus import Scrape

KV_CAPACITY = r"max tokens in paged KV cache \((\d{1,12})\)"
_FIGURE = re.compile(rf"\b(\w++)'? ?[=:] ({NUMBER})")
_KEPT = (
    *("model", "max_batch_size", "max_num_tokens", "max_seq_len", "enable_attention_dp"),
    *("tensor_parallel_size", "pipeline_parallel_size", "moe_expert_parallel_size"),
)
_OF_DRAFTING = ("decoding_type", "max_draft_len", "speculative_model", "speculative_model_dir")


class TrtllmWatcher(Watcher):
    """Iterations are logged only with `print_iter_log: true`."""

    keywords: Sequence[str] = ("num_scheduled_requests", "paged KV cache", "LLM version", "kv_cache_config=")

    def read(self, line: str) -> bool:
        if "num_scheduled_requests" in line and "iter = " in line:
            self._read_iteration({name: float(number) for name, number in _FIGURE.findall(line)})
        elif match := re.search(KV_CAPACITY, line):
            self.meter.kv_tokens = int(match[1]) or None  # the first is of a trial that measures the memory
        elif match := re.search(r"TensorRT.LLM version: (\d[\w.+]{0,40})", line):
            if self.meter.has_served:
                self.start()
            self.meter.version = match[1]
        elif "kv_cache_config=KvCacheConfig(" in line and (match := re.search(r"\bmodel=", line)):
            self._read_arguments(printed_settings(line[match.start() :]), line)
        else:
            return False
        return True

    def _read_arguments(self, given: dict[str, Any], line: str) -> None:
        if self.meter.has_served:
            self.start()
        meter, cache, drafting = self.meter, given.get("kv_cache_config"), given.get("speculative_config")
        meter.options = {key: given.get(key) for key in _KEPT}
        meter.all_options = "speculative_config" in given
        if isinstance(cache, dict):
            meter.options["kv_cache_dtype"] = cache.get("dtype")
            meter.options["free_gpu_memory_fraction"] = cache.get("free_gpu_memory_fraction")
        if isinstance(drafting, dict) and (
            kind := re.search(r"speculative_config=(\w+)DecodingConfig", line)
        ):
            kept = {key: drafting[key] for key in _OF_DRAFTING if drafting.get(key)}
            meter.options["speculative_config"], meter.speculates = {"decoding_type": kind[1]} | kept, True

    def _read_iteration(self, found: dict[str, float]) -> None:
        """A step in which nothing decodes may have waited for its requests."""
        meter, running = self.meter, found.get("num_scheduled_requests", 0)
        split = meter.options.get("enable_attention_dp")
        decoding = running - found.get("num_ctx_requests", 0)
        if decoding <= 0 or (found.get("rank") and not split):
            return
        meter.add_load(f"{found.get('rank', 0):g}", decoding, running)
        if usage := found.get("kv_cache_util"):
            meter.kv_usage.add(usage, decoding)
        if held := found.get("cached_kv_len") or found.get("cached_kv_tokens"):
            meter.kv_tokens_each.add(held / running, decoding)
        if time_s := found.get("host_step_time", 0) / 1000 or found.get("elapsed_time"):
            meter.add_time("round", time_s, decoding, running)


def read_labels(scrape: Scrape, meter: Meter) -> None:
    model, layout, drafting, cache = (
        scrape.labels(f"{name}_config_info") for name in ("model", "parallel", "speculative", "kv_cache")
    )
    meter.gpu, meter.all_options = model.get("gpu_type"), bool(model)
    meter.options |= {
        "model": model.get("model") or meter.options.get("model"),
        "max_seq_len": model.get("max_model_len"),
        "tensor_parallel_size": layout.get("tensor_parallel_size"),
        "pipeline_parallel_size": layout.get("pipeline_parallel_size"),
        "moe_expert_parallel_size": layout.get("expert_parallel_size"),
        "kv_cache_dtype": cache.get("cache_dtype"),
        "free_gpu_memory_fraction": cache.get("free_gpu_memory_fraction"),
    }
    names = {
        "decoding_type": "spec_method",
        "max_draft_len": "spec_num_tokens",
        "speculative_model": "spec_draft_model",
    }
    meter.options["speculative_config"] = {
        key: drafting[name] for key, name in names.items() if name in drafting
    }
