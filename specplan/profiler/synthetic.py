"""The runner's own costs, from whole rounds of small models with random weights.

The time that a round takes beyond its measured kernels is linear in those costs, so least squares finds
them. The models are made up here, and are unrelated to any model that a prediction is later checked on.
"""

import math
import statistics
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from specplan.core.methods import Method
from specplan.core.names import EngineName
from specplan.cost.measured import MeasuredDevice, runner_overheads
from specplan.cost.placement import Placement
from specplan.engines.kernels import RUNNER
from specplan.engines.table import get_engine
from specplan.hardware.carry_over import resolve_fits
from specplan.hardware.measurements import RunnerCosts
from specplan.hardware.profile import Profile
from specplan.models.reader import read_config
from specplan.profiler.sizes import Sizes
from specplan.profiler.timing import MOST_SWEEPS, Series, Trial, rounded
from specplan.runner.decoder import Decoder
from specplan.runner.drafters.untrained import DraftModel
from specplan.runner.kernels.choice import Kernel
from specplan.runner.models.checkpoints import config_from
from specplan.runner.models.loading import random_model
from specplan.runner.records import Forced, Options
from specplan.speculation.drafter import Draft, DrafterInputs
from specplan.speculation.methods.table import METHODS
from specplan.speculation.round import speculative_round
from specplan.speculation.server import Server

_PROMPT_TOKENS = 48
_NEW_TOKENS = 1 + 2 * MOST_SWEEPS
_HEAD_DIM = 64
_VOCABULARY_STEP = 256
_RIDGE = 0.1
"""A cost that takes a whole round counts as this much error in one case.

Every layer has four matrices, so a cost for each layer and a saving on each call cancel. Without a penalty,
noise can make both of them large, and they no longer cancel for a model of another width.
"""


@dataclass(frozen=True, slots=True)
class _Case:
    target: str
    batch: int
    drafter: str | None = None
    draft_length: int = 0


_KINDS = {
    "deep": "Llama-family models",
    "shallow": "Llama-family models",
    "experts": "MoE models",
    "unfused": "models outside the Llama family",
}
_CASES = (
    *(_Case(target, batch) for target in ("deep", "shallow", "experts") for batch in (1, 8)),
    _Case("unfused", 1),
    _Case("shallow", 1, "deep", 1),
    _Case("shallow", 1, "deep", 3),
    _Case("deep", 1, "shallow", 1),
    _Case("deep", 1, "shallow", 6),
    _Case("deep", 8, "shallow", 1),
    _Case("deep", 8, "shallow", 5),
    _Case("shallow", 8, "deep", 3),
)


def _configs(sizes: Sizes, dtype: str) -> dict[str, dict[str, Any]]:
    hidden, heads = sizes.hidden, sizes.hidden // _HEAD_DIM
    # The output head alone overfills the cache. cuBLAS's fast kernels need an aligned number of outputs.
    vocabulary = _VOCABULARY_STEP * math.ceil(sizes.cache_bytes / hidden / _VOCABULARY_STEP)
    llama = {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": 3 * hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": max(heads // 3, 1),
        "vocab_size": vocabulary,
        "tie_word_embeddings": True,
        "dtype": dtype,
    }
    routed = {
        "model_type": "mixtral",
        "intermediate_size": hidden,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }
    gpt2 = {
        "model_type": "gpt2",
        "n_embd": hidden,
        "n_head": heads,
        "n_positions": 1024,
        "vocab_size": vocabulary,
    }
    return {
        "deep": {**llama, "num_hidden_layers": 12},
        "shallow": {**llama, "num_hidden_layers": 2},
        "experts": {**llama, **routed, "num_hidden_layers": 4},
        "unfused": {**gpt2, "n_layer": 6, "dtype": dtype},
    }


class SyntheticRounds:
    """Plain and speculative rounds of the synthetic models, and the runner's costs that explain them."""

    def __init__(self, kernel: Kernel, sizes: Sizes, weight: float) -> None:
        self._configs = _configs(sizes, kernel.weight_dtype.torch_name)
        models = {
            name: random_model(config_from(config, name), kernel) for name, config in self._configs.items()
        }
        prompts = np.random.default_rng(0).integers(256, size=(8, _PROMPT_TOKENS)).tolist()
        self._decoders = [
            Decoder(
                models[case.target],
                DraftModel(models[case.drafter]) if case.drafter else None,
                prompts[: case.batch],
                Options(_NEW_TOKENS, case.draft_length, batch=case.batch, forced=Forced(survival=())),
            )
            for case in _CASES
        ]
        for decoder in self._decoders:  # prefill, compile and capture now, outside the time budget
            decoder.step()
        self.series = Series([second_round(decoder) for decoder in self._decoders], weight)

    @property
    def eager_models(self) -> list[str]:
        """The kinds of model that had to run without CUDA graphs. On a CPU that is all of them."""
        pairs = zip(_CASES, self._decoders, strict=True)
        return list(dict.fromkeys(_KINDS[case.target] for case, decoder in pairs if not decoder.uses_graphs))

    def fit(self, profile: Profile) -> RunnerCosts:
        """Fit the costs to what the kernel curves in `profile` leave unexplained."""
        measured_s, known = np.array(self.series.medians_s), _known_costs(profile)
        fitted = [name for name in RunnerCosts.model_fields if name not in {*known, "fit_error"}]
        kernels_s = self._predict(profile, RunnerCosts(**known))
        unit = 1e-6
        columns = [
            self._predict(profile, RunnerCosts(**known, **{name: unit})) - kernels_s for name in fitted
        ]
        design, excess = np.stack(columns, axis=1) / measured_s[:, None], 1 - kernels_s / measured_s
        graphed = np.array([one.uses_graphs for one in self._decoders])
        values = map(rounded, fit_costs(design, excess, graphed) * unit)
        costs = RunnerCosts(**known, **dict(zip(fitted, values, strict=True)))
        # The error is that of real predictions, which are linear in the costs only while those are small.
        errors = (self._predict(profile, costs) / measured_s - 1)[_main_cases(graphed)]
        return costs.model_copy(update={"fit_error": rounded(float(np.sqrt(np.mean(errors**2))))})

    def _predict(self, profile: Profile, costs: RunnerCosts) -> NDArray[np.float64]:
        assert profile.measurements
        measurements = profile.measurements.model_copy(update={"runner": costs})
        profile = profile.model_copy(update={"measurements": measurements})
        models = {name: read_config(config, name) for name, config in self._configs.items()}
        device = MeasuredDevice(profile, resolve_fits(profile))
        times_s = []
        for case, decoder in zip(_CASES, self._decoders, strict=True):
            overheads = runner_overheads(profile, fused=case.target != "unfused")
            serving = replace(get_engine(EngineName.SPECPLAN).serving, overheads=overheads)
            placement = Placement(device, RUNNER, serving)
            target = models[case.target]
            request = DrafterInputs(target, models[case.drafter or case.target], redrafts_verified=False)
            drafter, draft = (
                METHODS[Method.DRAFT_MODEL](request),
                Draft(case.draft_length, 1 + case.draft_length),
            )
            context = statistics.median(one.contexts[0] for one in decoder.generation.rounds)
            server = Server(target=target, placement=placement, drafter=drafter, draft_placement=placement)
            times_s.append(speculative_round(server, draft, case.batch, context).total_s)
        return np.array(times_s, dtype=float)


def _known_costs(profile: Profile) -> dict[str, float]:
    """On a GPU, activations move at the rate of a copy.

    The synthetic rounds move theirs in microseconds, so a fit would find only noise, and a verify pass of a
    thousand rows would multiply that noise into milliseconds.
    """
    assert profile.measurements
    if profile.kind == "cpu":
        return {}
    return {"activation_s_per_byte": rounded(1 / profile.measurements.copy_bytes_per_s)}


def second_round(decoder: Decoder) -> Trial:
    """Times the second of two rounds: the first brings the runner's code back into the caches."""

    def trial() -> float:
        decoder.step()
        return decoder.step().time_s

    return trial


def _main_cases(graphed: NDArray[np.bool_]) -> NDArray[np.bool_]:
    return graphed if graphed.any() else ~graphed


def fit_costs(
    design: NDArray[np.float64], wanted: NDArray[np.float64], graphed: NDArray[np.bool_]
) -> NDArray[np.float64]:
    """Non-negative least squares over [case, cost], which prefers small costs.

    A case that ran eagerly on a GPU pays the host for every launch, which would inflate the costs that it
    shares with graphed cases. So it sets only the costs that no graphed case has, such as MoE routing.
    """
    main = _main_cases(graphed)
    shared, costs = design[main].any(axis=0), np.zeros(design.shape[1])
    for cases, columns in ((main, shared), (~main, ~shared)):
        if cases.any() and columns.any():
            part = design[np.ix_(cases, columns)]
            scale = np.where(part.any(axis=0), np.abs(part).max(axis=0), 1)  # the costs' units differ widely
            rows = np.vstack([part / scale, _RIDGE * np.eye(len(scale))])
            targets = np.append((wanted - design @ costs)[cases], np.zeros(len(scale)))
            costs[columns] = nnls(rows, targets)[0] / scale
    return costs
