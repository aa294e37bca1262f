"""Score an architecture under every load, with the planner's own cost model."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from specplan.core.errors import SpecplanError
from specplan.core.notes import Notes
from specplan.cost.attention_kernel import AttentionKernel
from specplan.cost.device import Array, Device
from specplan.cost.layout import Layout
from specplan.cost.memory import sequence_bytes
from specplan.cost.routing import active_experts
from specplan.cost.tiles import padded_rows
from specplan.designs.buildable import GROUP_SIZES, LATENT_HEADS
from specplan.designs.cached_device import CachedDevice
from specplan.designs.gain import gpu_s_by_part
from specplan.designs.result import Score, ServingLoad, TileFill, TileFills
from specplan.designs.settings import DesignSettings
from specplan.engines.build import build, costing_of
from specplan.engines.layouts import smallest_layout
from specplan.models.architecture import Architecture
from specplan.planning import caveats, explain
from specplan.planning.ceiling import attention_tile, group_size
from specplan.setup.gates import with_best_gate
from specplan.setup.inputs import Inputs, read_inputs
from specplan.setup.resolve import deploy, specify
from specplan.setup.setup import DraftingSetup
from specplan.speculation.lengths import verified_tokens


class Scored(NamedTuple):
    setup: DraftingSetup
    """As deployed for the first load."""
    scores: list[Score]
    gpu_s: Array
    """[part, load]: the GPU-seconds of an output token."""


class Scorer:
    """Scores a model under each load, always at the original's acceptance.

    With a request's shape and no `tp`, each variant takes the GPUs that it needs. Otherwise all get one `tp`.
    """

    def __init__(self, inputs: list[Inputs]) -> None:
        first = inputs[0].scenario
        self.notes = Notes()
        setups = [deploy(one, needs_method=True) for one in inputs]
        self.with_prefill = setups[0].load.has_shape
        self.tp = max(setup.layout.tp for setup in setups)
        if first.tp is None:
            self._note_tp(free := self.with_prefill and first.kv_tokens is None)
            if not free:
                setups = [
                    one
                    if one.layout.gpus > self.tp
                    else deploy(one.inputs.changed(tp=self.tp), needs_method=True)
                    for one in setups
                ]
        by_load = {_load(setup): setup for setup in setups}
        self.loads, self.setups = list(by_load), list(by_load.values())
        self.longest_context = max(load.context for load in self.loads)
        # Loads that share a GPU and an acceptance are evaluated together, on the heaviest one's placement.
        self._groups: dict[object, list[ServingLoad]] = defaultdict(list)
        for load, setup in by_load.items():
            self._groups[load.gpu, setup.require_expectation().curve].append(load)
            self.notes.extend(setup.notes.without("tp"))
            caveats.note_memory(setup, explain.memory(setup, setup.predict([1]), 0), self.notes)
        grouped = [load for group in self._groups.values() for load in group]
        self._places = [grouped.index(load) for load in self.loads]
        heaviest = (max(group, key=lambda load: load.batch * load.context) for group in self._groups.values())
        self._heaviest = [by_load[load] for load in heaviest]
        self._devices = [cast(Device, CachedDevice(one.server.placement.device)) for one in self._heaviest]
        caveats.note_tile(self.setups[0], attention_tile(self.setups[0]), self.notes)
        self._whole = replace(self.setups[0].server.placement, layout=Layout())
        self._cache_bytes = self._layer_cache_bytes(self.setups[0].target)

    def _note_tp(self, free: bool) -> None:
        if free:
            text = "Each variant runs on the fewest GPUs that hold its heaviest load (--tp)."
        else:
            text = f"Tensor parallelism: {self.tp}, the fewest GPUs that can serve the original (--tp)."
        self.notes.assume("tp", text)

    def score(self, model: Architecture) -> Scored:
        deployed = [
            _deployed(original, device, model)
            for original, device in zip(self._heaviest, self._devices, strict=True)
        ]
        scores, times_s = zip(*map(_scores, deployed, self._groups.values()), strict=True)
        grouped, first = [score for group in scores for score in group], self.loads[0]
        return Scored(
            deployed[0].with_load(batch=first.batch, context=first.context),
            [grouped[place] for place in self._places],
            np.hstack(times_s)[:, self._places],
        )

    def cache_share(self, model: Architecture) -> float:
        """A layer's mean KV cache for one sequence at the longest context, as a share of the original's."""
        return self._layer_cache_bytes(model) / self._cache_bytes if self._cache_bytes else 1.0

    def _layer_cache_bytes(self, model: Architecture) -> float:
        return float(sequence_bytes(self._whole, model, self.longest_context)) / len(model.layers)


def read_loads(loads: list[DesignSettings], original: Architecture) -> list[Inputs]:
    """The loads share their files, which are read once."""
    first = read_inputs(loads[0], target=original, one_card=False)
    shared = {key: getattr(first, key) for key in ("draft", "acceptance", "traffic")}
    return [first, *(read_inputs(load, target=original, one_card=False, **shared) for load in loads[1:])]


def _deployed(original: DraftingSetup, device: Device, model: Architecture) -> DraftingSetup:
    """`model` under the original's settings, acceptance and logged capacity, on the same `device`."""
    notes, inputs = Notes(), replace(original.inputs, target=model)
    spec, load = specify(inputs, notes, needs_method=True)
    spec = replace(spec, cache_correction_bytes=original.spec.cache_correction_bytes)
    layout = smallest_layout(spec, original.sequences, spec.context, notes)
    server = build(spec, layout, notes, costing_of(spec, layout, notes)._replace(device=device))
    for note in notes:
        if note.key == "engine-refuses":
            raise SpecplanError(note.text)
    # A given drafter stands for one of its size that is trained for the variant, so it need not match.
    if server.obstacle:
        server = replace(server, obstacle=None)
    return with_best_gate(replace(original, inputs=inputs, spec=spec, server=server, load=load, notes=notes))


def _load(setup: DraftingSetup) -> ServingLoad:
    return ServingLoad(gpu=setup.profile.name, batch=setup.batch, context=setup.context)


def _scores(setup: DraftingSetup, loads: list[ServingLoad]) -> tuple[list[Score], Array]:
    """Score all the loads of one server in a single prediction, and give its time by part."""
    batches, contexts = np.array([(load.batch, load.context) for load in loads]).T
    prediction, layout = setup.predict(setup.lengths(), batches, contexts), setup.layout
    served, per_gpu = prediction.served, prediction.tokens_per_s_per_gpu
    chosen = prediction.best() if setup.scenario.draft_length is None else np.full(len(loads), -1)
    verified = prediction.verified[chosen].round()
    kv_tokens = contexts * setup.server.memory.sequences(contexts, verified - 1, batches)
    group, kernel = group_size(setup), setup.server.placement.kernel
    scores = [
        Score(
            draft_length=prediction.lengths[index],
            tokens_per_s=served.tokens_per_s[row, index],
            speedup=prediction.speedup[row, index],
            tile_utilization=group and tile_fill(kernel, group, int(verified[row])).utilization,
            kv_tokens=int(kv_tokens[row]),
            fits=prediction.fits_with_drafter[row, index],
            tp=layout.tp,
            gpus=layout.gpus,
            tokens_per_s_per_gpu=per_gpu[row, index],
            experts_read=experts_read(setup, served.running[row, index], verified[row]),
        )
        for row, index in enumerate(chosen)
    ]
    return scores, gpu_s_by_part(prediction, chosen)


def experts_read(setup: DraftingSetup, requests: float, tokens: float) -> float | None:
    """The distinct routed experts in one layer, for a verify pass of `tokens` in each of the requests."""
    moe, novelty = setup.target.main_experts, setup.server.placement.serving.routing_novelty
    if moe is None:
        return None
    return float(active_experts(moe.experts, moe.top_k, requests * setup.load.streams, tokens, novelty))


def tile_fill(kernel: AttentionKernel, group_size: int, verified_tokens: int) -> TileFill:
    rows, padded = (
        group_size * verified_tokens,
        round(float(padded_rows(kernel, group_size, verified_tokens))),
    )
    return TileFill(group_size=group_size, rows=rows, padded_rows=padded, utilization=rows / padded)


def tile_fills(setup: DraftingSetup, draft_length: int) -> TileFills | None:
    """The largest buildable G in one tile, in two and in three. None for a model with no attention."""
    if (main := setup.target.main_attention) is None:
        return None
    kernel, tokens = (
        setup.server.placement.kernel,
        verified_tokens(setup.server, draft_length, setup.expectation),
    )
    usual = (*GROUP_SIZES, *LATENT_HEADS) if main.value_in_key else GROUP_SIZES
    limits = [tiles * kernel.tiles[-1] // tokens for tiles in (1, 2, 3) if kernel.packs]
    groups = sorted({max((group for group in usual if group <= most), default=1) for most in limits})
    return TileFills(draft_length=draft_length, groups=[tile_fill(kernel, group, tokens) for group in groups])
