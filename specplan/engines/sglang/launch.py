"""Starting SGLang's server."""

from dataclasses import replace

from specplan.engines.flags import Command
from specplan.engines.launcher import Launcher, RandomWeights


def _force_acceptance(command: Command, accept_length: float) -> Command:
    forced = {"SGLANG_SIMULATE_ACC_LEN": f"{accept_length:g}"}
    return replace(command, environment={**command.environment, **forced})


LAUNCHER = Launcher(
    metrics_flags={"--enable-metrics": True},
    stages={
        "loading the weights": r"Load weight begin",
        "allocating the KV cache": r"KV Cache is allocated",
        "capturing CUDA graphs": r"(?i)Capture .*graph begin",
        "warming up": r"Uvicorn running on",
    },
    random_weights=RandomWeights(
        flags={"--load-format": "dummy"},
        tokenizer_flag="--tokenizer-path",
        force_acceptance=_force_acceptance,
    ),
)
