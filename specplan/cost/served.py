"""A GPU while it serves a model, which differs in two ways from one that times a single kernel."""

from typing import Any

from specplan.core.dtypes import Dtype, WeightFormat
from specplan.cost.ops import FittedDevice
from specplan.hardware.kernel_fit import Section
from specplan.hardware.profile import Profile
from specplan.hardware.rates import flop_rate

# Tensor cores denser than this (H100, B200; not A100, H20 or consumer cards) meet the board's power limit.
_POWER_BOUND_FLOPS_PER_SM = 5e12


class ServedDevice(FittedDevice):
    """Kernels follow each other in one graph, some fused, and pay `launch_share` of a lone kernel's launch.

    A power-bound GPU holds only `sustained_share` of the FLOP rate that it reaches in a burst of a few runs.
    """

    def __init__(self, profile: Profile, launch_share: float, sustained_share: float) -> None:
        super().__init__(profile)
        per_sm = flop_rate(profile, Dtype.BF16).value / profile.sm_count.value
        self._launch_share = launch_share
        self._sustained_share = sustained_share if per_sm > _POWER_BOUND_FLOPS_PER_SM else 1.0
        self._served: dict[Section, Any] = {}

    def ridge_rows(self, weight: WeightFormat) -> float:
        """The burst's ridge: clocks fall only once the layers are past it."""
        return FittedDevice(self.profile).ridge_rows(weight)

    def _fit(self, section: Section) -> Any:
        if section not in self._served:
            alone = super()._fit(section)
            changes = {"launch_s": alone.launch_s * self._launch_share}
            if section.op == "linear":
                changes["flops_share"] = alone.flops_share * self._sustained_share
            self._served[section] = alone.model_copy(update=changes)
        return self._served[section]
