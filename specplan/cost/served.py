"""A GPU while it serves a model, which differs in two ways from one that times a single kernel."""

from collections.abc import Mapping

from specplan.core.dtypes import Dtype, WeightFormat
from specplan.cost.ops import FittedDevice
from specplan.hardware.kernel_fit import LinearFit, OpFit, Section
from specplan.hardware.profile import Profile
from specplan.hardware.rates import flop_rate

# Tensor cores denser than this (H100, B200; not A100, H20 or consumer cards) meet the board's power limit.
_POWER_BOUND_FLOPS_PER_SM = 5e12


class ServedDevice(FittedDevice):
    """Kernels follow each other in one graph, some fused, and pay `launch_share` of a lone kernel's launch.

    A power-bound GPU holds only `sustained_share` of the FLOP rate that it reaches in a burst of a few runs.
    """

    def __init__(
        self,
        profile: Profile,
        fits: Mapping[Section, OpFit],
        launch_share: float,
        sustained_share: float,
        portable_bytes_per_s: float,
    ) -> None:
        self.portable_bytes_per_s = portable_bytes_per_s
        per_sm = flop_rate(profile, Dtype.BF16).value / profile.sm_count.value
        sustained = sustained_share if per_sm > _POWER_BOUND_FLOPS_PER_SM else 1.0
        super().__init__(profile, {key: _served(fit, launch_share, sustained) for key, fit in fits.items()})
        self._burst = FittedDevice(profile, fits)

    def ridge_rows(self, weight: WeightFormat) -> float:
        """The ridge at the burst rate, since clocks fall only once the layers are compute-bound."""
        return self._burst.ridge_rows(weight)


def _served(fit: OpFit, launch_share: float, sustained_share: float) -> OpFit:
    changes = {"launch_s": fit.launch_s * launch_share}
    if isinstance(fit, LinearFit):
        changes["flops_share"] = fit.flops_share * sustained_share
    return fit.model_copy(update=changes)
