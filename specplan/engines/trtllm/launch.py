"""Starting TensorRT-LLM's server, as its documentation describes it."""

from specplan.engines.launcher import Launcher
from specplan.engines.plan import SettingsFile

_METRICS = SettingsFile(name="specplan-trtllm.yaml", content="return_perf_metrics: true\n")

LAUNCHER = Launcher(
    metrics_flags={"--config": _METRICS.name},
    metrics_file=_METRICS,
    stages={
        "loading the weights": r"Loading (safetensors )?weights",
        "allocating the KV cache": r"paged KV cache",
        "warming up": r"(?i)warmup",
    },
)
