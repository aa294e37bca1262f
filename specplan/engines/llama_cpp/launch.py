"""Starting llama.cpp's server."""

from specplan.engines.launcher import Launcher

LAUNCHER = Launcher(
    metrics_flags={"--metrics": True},
    stages={
        "loading the weights": r"loading model",
        "warming up": r"warming up the model",
    },
    cache_size=r"(?:new slot, n_ctx|n_ctx_slot) = (\d{1,12})",
)
