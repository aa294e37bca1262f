"""Starting vLLM's server."""

import json
from dataclasses import replace

from specplan.engines.flags import Command
from specplan.engines.launcher import Launcher, RandomWeights


def _force_acceptance(command: Command, accept_length: float) -> Command:
    config = json.loads(str(command.flags["--speculative-config"]))
    config |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": accept_length}
    forced = {"--speculative-config": json.dumps(config, separators=(",", ":"))}
    return replace(command, flags=command.flags | forced)


LAUNCHER = Launcher(
    stages={
        "starting the engine": r"Initializing a V\d LLM engine",
        "loading the weights": r"Starting to load model|Loading model from scratch|Loading safetensors",
        "compiling": r"Dynamo bytecode transform|torch\.compile t",
        "allocating the KV cache": r"KV cache size:|Available KV cache memory",
        "capturing CUDA graphs": r"Capturing CUDA graphs",
        "starting the API server": r"init engine .* took|Starting vLLM (API )?server",
    },
    random_weights=RandomWeights(
        flags={"--load-format": "dummy"}, tokenizer_flag="--tokenizer", force_acceptance=_force_acceptance
    ),
)
