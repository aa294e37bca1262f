"""Starting llama.cpp's server."""

from specplan.engines.launcher import Launcher

LAUNCHER = Launcher(
    metrics_flags={"--metrics": True},
    stages={
        "loading the weights": r"loading model",
        "warming up": r"warming up the model",
    },
    cache_size=r"(?:new slot, n_ctx|n_ctx_slot) = (\d{1,12})",
    settings={
        **dict.fromkeys(("-ngl", "--gpu-layers", "--n-gpu-layers"), "gpu_layers"),
        **dict.fromkeys(("-ncmoe", "--n-cpu-moe"), "cpu_moe_layers"),
        **dict.fromkeys(("-ctk", "--cache-type-k"), "kv_dtype"),
    },
    uncosted_flags=("-ot", "--override-tensor", "-cmoe", "--cpu-moe", "-nkvo", "--no-kv-offload", "--rpc"),
    chosen_flags=r"-md?|-hfd?|--model(-draft)?|--spec-(type|draft-(model|n-max))|--draft(-max)?",
)
