"""The time of a pass whose layers lie on several cards, or partly in host memory."""

from dataclasses import dataclass, replace

import numpy as np

from specplan.cost.device import Device, Numbers, OpTime
from specplan.cost.forward import forward
from specplan.cost.layout import Layout
from specplan.cost.passes import Part, PassSize, PassTime
from specplan.cost.placement import Placement
from specplan.models.architecture import Architecture, Moe

_EXPERT_TRIP_S = 60e-6
"""Assumed: a layer's hidden states go to its experts on the CPU and come back."""
_COPIED_FROM_ROWS = 32
"""From this many tokens, llama.cpp copies the host's weights to the GPU and multiplies them there."""


@dataclass(frozen=True, slots=True)
class Offload:
    hosts: tuple[Device, ...]
    """The CPU for a pass of one token and, if its threads differ, for wider ones."""
    host_over_link: float
    """The host's reached bandwidth over that of a copy to the GPU, which is no faster than the host reads."""
    only_prompts_move: bool
    """On a Mac nothing crosses a link, and neither side of the switch was timed: no draft may rely on it."""
    handover_s: float
    """Passing the hidden states from one device to the next, and waiting for it."""

    def __call__(self, placement: Placement, model: Architecture, load: PassSize, time: PassTime) -> PassTime:
        layers, parts = len(model.layers), dict(time.parts)
        on_cpu = min(placement.layout.cpu_layers, layers)
        moe_layers = [any(isinstance(block, Moe) for block in layer) for layer in model.layers]
        experts_only = sum(moe_layers[on_cpu : placement.layout.cpu_moe_layers])

        if on_cpu or experts_only:
            alone = replace(placement, layout=Layout(), offload=None, correction=None)
            on_host = [forward(replace(alone, device=host), model, load).parts for host in self.hosts]
            shares = dict.fromkeys(Part, on_cpu / layers)
            shares[Part.EXPERTS] = (sum(moe_layers[:on_cpu]) + experts_only) / max(sum(moe_layers), 1)
            shares[Part.HEAD] = float(placement.layout.cpu_layers > layers)
            rows = self._sure_rows(load)
            for part, wide in on_host[-1].items():
                pairs = zip(on_host[0][part], wide, strict=True)
                host = OpTime(*(np.where(np.greater(load.rows, 1), two, one) for one, two in pairs))
                parts[part] = self._mixed(parts[part], host, shares[part], rows)

        handovers = placement.layout.layer_split - 1 + (on_cpu > 0)
        return _with_waiting(PassTime(parts), handovers * self.handover_s + experts_only * _EXPERT_TRIP_S)

    def _sure_rows(self, load: PassSize) -> Numbers:
        """Several short drafts are not summed: as requests come and go, their pass falls back to the CPU."""
        if load.reads_prompts:
            return load.rows
        if self.only_prompts_move:
            return load.prompt_tokens
        return np.maximum(load.batch, load.tokens) + load.prompt_tokens

    def _mixed(self, gpu: OpTime, host: OpTime, share: float, rows: Numbers) -> OpTime:
        copied_s = gpu.total_s + host.memory_s * self.host_over_link
        host_s: Numbers = np.where(np.less(rows, _COPIED_FROM_ROWS), host.total_s, copied_s)
        return OpTime(
            (1 - share) * gpu.total_s + share * host_s,
            (1 - share) * gpu.memory_s + share * host.memory_s,
            (1 - share) * gpu.compute_s + share * host.compute_s,
        )


def _with_waiting(time: PassTime, waiting_s: Numbers) -> PassTime:
    communication = OpTime(time.part_s(Part.COMMUNICATION) + waiting_s, 0.0, 0.0)
    return PassTime(time.parts | {Part.COMMUNICATION: communication})
