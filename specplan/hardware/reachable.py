"""Refuse a timing that a device cannot physically reach."""

from specplan.core.errors import SpecplanError
from specplan.core.units import seconds, size
from specplan.hardware.profile import Profile

_MARGIN = 1.5
"""For an overclocked card, and for weights that stay in its cache."""
_FASTEST_CPU_BYTES_PER_S = 1e12
"""A CPU's profile may hold only an assumed bandwidth, or that of fewer threads."""
_UNIT = "Check the unit, and write numbers with no point between the thousands."
_SETUP = "Was it timed on other GPUs, or with a smaller model or type? Check --gpu, --tp and --weight-dtype."


def require_reachable(
    profile: Profile, source: str, time_s: float, weight_bytes: float, whose: str, gpus: int = 1
) -> None:
    """A pass reads `weight_bytes`, which `gpus` devices share."""
    peak = _FASTEST_CPU_BYTES_PER_S if profile.kind == "cpu" else profile.bandwidth_bytes_per_s.value
    if _MARGIN * time_s < (least_s := weight_bytes / (gpus * peak)):
        cause = _UNIT if least_s > 100 * time_s or time_s < 1e-4 else _SETUP
        raise SpecplanError(
            f"{source} has a pass of {seconds(time_s)}, but the {profile.name} needs {seconds(least_s)} just "
            f"to read the weights of {whose} ({size(weight_bytes)}). {cause}"
        )
