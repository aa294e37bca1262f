"""Kernel parameters for what was never timed on a GPU, carried over from the GPUs on which it was."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from specplan.core.dtypes import Dtype
from specplan.core.names import Origin
from specplan.hardware.catalogue import fitted_profiles
from specplan.hardware.kernel_fit import FIT_TYPES, SECTIONS, OpFit, Section
from specplan.hardware.profile import Profile
from specplan.hardware.rates import flop_rate

_TRAIT_WEIGHT = 3
"""A donor counts this many times more for each trait that it shares with the GPU."""
_GENERATION_WEIGHT = 200
"""A donor of the same generation runs the very same kernels, and counts for nearly everything."""
_INLINE_ECC_SHARE = 0.88
"""Assumed: the bandwidth that is left when check bits travel on the data bus."""
_SM_FLOPS_PER_S = {9: 7.5e12, 10: 15e12, 11: 15e12}
_AMPERE_SM_FLOPS_PER_S = 2.5e12
"""The 16-bit rate of one whole SM, by major compute capability. Ada and sm120 multiply as Ampere does."""
_SLOWEST_CLOCK = 0.7
"""A lower clock explains an SM's rate down to this share of its generation's. Below, it was cut down."""
_MOST_FLOPS_SHARE = 0.95
_USUAL_FLOPS_SHARE = 0.75

# The kernels that stand in where no GPU has a fit for a type.
_NEAREST_KIND = {"nvfp4": "fp8", "weight_only": "bf16"}


class _Traits(NamedTuple):
    """What decides how a GPU's kernels behave. All three together are its generation."""

    hbm: bool
    asynchronous: bool | None
    """Its tensor cores run beside the warps, as from Hopper on. None: it is not an NVIDIA GPU."""
    major: int | None


class _Recipient(NamedTuple):
    """All that carrying over needs to know of a GPU."""

    traits: _Traits
    ecc_share: float
    slack: float
    """How much nearer to its peak FLOP rate it comes than a full-size GPU does. See `_slack`."""


def resolve_fits(profile: Profile, donors: Sequence[Profile] | None = None) -> dict[Section, OpFit]:
    """Every op's parameters: the profile's own, or else carried over from `donors` (the shipped GPUs)."""
    recipient = _Recipient(_traits(profile), _ecc_share(profile), _slack(profile))
    carried = _carried_from_shipped(recipient) if donors is None else _carried(recipient, donors)
    if factors := profile.kernels and profile.kernels.carried:
        carried = {section: factors.applied(fit) for section, fit in carried.items()}
    fits: dict[Section, OpFit] = {}
    for section in SECTIONS:
        fit = (profile.kernels and profile.kernels.get(section)) or carried.get(section)
        if fit is None and section.kind in _NEAREST_KIND:
            fit = fits[section._replace(kind=_NEAREST_KIND[section.kind])]
        fits[section] = fit or _adjusted(recipient, section, dict(FIT_TYPES[section.op]()))
    return fits


@cache
def _carried_from_shipped(recipient: _Recipient) -> dict[Section, OpFit]:
    return _carried(recipient, fitted_profiles())


def _carried(recipient: _Recipient, donors: Sequence[Profile]) -> dict[Section, OpFit]:
    """The sections that at least one donor has a fit for."""
    carried = {}
    for section in SECTIONS:
        fits = [(donor, fit) for donor in donors if donor.kernels and (fit := donor.kernels.get(section))]
        if fits:
            carried[section] = _adjusted(recipient, section, _weighted_mean(recipient.traits, fits))
    return carried


def _adjusted(recipient: _Recipient, section: Section, values: dict[str, float]) -> OpFit:
    if "bandwidth_share" in values:
        values["bandwidth_share"] = min(values["bandwidth_share"] * recipient.ecc_share, 1)
        share = values["flops_share"]
        values["flops_share"] = max(share, min(share * recipient.slack, _MOST_FLOPS_SHARE))
    return FIT_TYPES[section.op].model_construct(None, **values)


def _weighted_mean(ours: _Traits, fits: Sequence[tuple[Profile, OpFit]]) -> dict[str, float]:
    """Each parameter's geometric mean over the donors, as it would be on memory without inline ECC."""
    weights = [_donor_weight(ours, _traits(donor)) for donor, _ in fits]
    logs: dict[str, float] = {}
    for weight, (donor, fit) in zip(weights, fits, strict=True):
        for name, value in fit:
            plain = value / _ecc_share(donor) if name == "bandwidth_share" else value
            logs[name] = logs.get(name, 0) + weight / sum(weights) * math.log(plain)
    return {name: math.exp(log) for name, log in logs.items()}


def _donor_weight(ours: _Traits, theirs: _Traits) -> float:
    if ours == theirs:
        return _GENERATION_WEIGHT
    return float(_TRAIT_WEIGHT ** ((ours.hbm == theirs.hbm) + (ours.asynchronous == theirs.asynchronous)))


def _traits(profile: Profile) -> _Traits:
    if profile.compute_capability is None:
        return _Traits(hbm=True, asynchronous=None, major=None)
    major = profile.compute_capability[0]
    asynchronous = major in _SM_FLOPS_PER_S
    return _Traits(asynchronous or profile.compute_capability == (8, 0), asynchronous, major)


def _ecc_share(profile: Profile) -> float:
    return _INLINE_ECC_SHARE if profile.inline_ecc else 1


def _slack(profile: Profile) -> float:
    """How much nearer to its peak a GPU comes because its tensor cores were cut down.

    What holds a whole SM below its peak (power, feeding the tensor cores) allows a cut-down SM the same
    FLOPs a second, which are a larger share of its peak. The H20 and the GeForce cards are such GPUs.
    """
    if profile.compute_capability is None:
        return 1
    rate = flop_rate(profile, Dtype.BF16)
    peak = rate.value / (_USUAL_FLOPS_SHARE if rate.origin is Origin.MEASURED else 1)
    whole = _SM_FLOPS_PER_S.get(profile.compute_capability[0], _AMPERE_SM_FLOPS_PER_S)
    return max(1, _SLOWEST_CLOCK * whole * profile.sm_count.value / peak)
