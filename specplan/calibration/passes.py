"""Store timings of whole passes in a profile, so that plans follow them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from math import inf

from specplan.calibration.pass_timings import Timed
from specplan.calibration.predict_timings import Gpu, profile_of
from specplan.core.errors import SpecplanError
from specplan.core.names import ComputeBackend
from specplan.core.units import seconds
from specplan.hardware.catalogue import load_profile, match_nvml_name, shipped_name
from specplan.hardware.local import CPU, saved_profile
from specplan.hardware.pass_curve import PassCurve
from specplan.hardware.profile import Profile, usual_cpu
from specplan.hardware.reachable import require_reachable

_USUAL_THREADS = 8
_UNLIKE = 1.5
"""Two times of one test that differ by this factor are not repeats."""
_LEAST_ACTIVE_SHARE = 0.02
"""Of its weights, the sparsest mixture of experts reads more than this in a pass."""
_TINY_BYTES = 70e6
"""A model of 135M parameters in 4 bits."""


@dataclass(frozen=True)
class PassCalibration:
    profile: Profile
    curves: list[PassCurve]
    """Those that were read now. The profile may hold earlier ones too."""
    warnings: list[str]


def calibrate_passes(gpu: Gpu | None, timed: Sequence[Timed]) -> PassCalibration:
    profile = _profile_for(gpu, timed)
    curves = [_on(profile, curve) for curve in _merged(timed)]
    for curve in curves:
        _require_reachable(curve, profile, timed)
    # A curve that names no model stands for any target, so it neither keeps earlier ones nor is kept.
    named = {_model_of(curve) for curve in curves if curve.parameters}
    earlier = [
        old for old in profile.pass_curves or () if named and old.parameters and _model_of(old) not in named
    ]
    warnings = list(_warnings(profile, curves, timed))
    fitted = profile.model_copy(update={"pass_curves": [*curves, *earlier], "engine_fits": None})
    return PassCalibration(fitted, curves, warnings)


def _model_of(curve: PassCurve) -> tuple[str, str]:
    """Its parameters and size, to the digits that every output format gives."""
    return f"{curve.parameters or 0:.2g}", f"{curve.weight_bytes or 0:.2g}"


def _merged(timed: Sequence[Timed]) -> list[PassCurve]:
    """One curve for each model. Timings that name none are taken to be of the largest that is named."""
    largest = max((one.curve for one in timed), key=lambda curve: curve.parameters or 0)
    groups: dict[tuple[str, str], list[Timed]] = {_model_of(largest): []}
    for one in sorted(timed, key=lambda one: not one.curve.parameters):
        groups.setdefault(_model_of(one.curve if one.curve.parameters else largest), []).append(one)
    merged = []
    for group in groups.values():
        for one, other in combinations(group, 2):
            _require_alike(one, other)
        sources = " and ".join(dict.fromkeys(one.curve.source for one in group))
        _require_one_speed(group, sources)
        timings = [timing for one in group for timing in one.curve.timings]
        merged.append(group[0].curve.model_copy(update={"source": sources, "timings": timings}))
    return merged


def _require_alike(one: Timed, other: Timed) -> None:
    ours, theirs = ({"program": each.curve.engine or "unknown", **each.settings} for each in (one, other))
    keys = (
        ours.keys() | theirs.keys() if one.omits_defaults and other.omits_defaults else ours.keys() & theirs
    )
    for key in sorted(keys):
        if (values := [each.get(key, "the default") for each in (ours, theirs)])[0] != values[1]:
            raise SpecplanError(
                f"{one.curve.source} and {other.curve.source} time one model with a different {key} "
                f"({' and '.join(values)}). Give the timings of the one that you serve with."
            )


def _require_one_speed(group: list[Timed], sources: str) -> None:
    """Runs may differ in what no column shows."""
    by_test = defaultdict(list)
    for one in group:
        for test, timing in zip(one.tests, one.curve.timings, strict=True):
            by_test[test].append(timing.time_s)
    for test, times_s in by_test.items():
        if max(times_s) > _UNLIKE * min(times_s):
            raise SpecplanError(
                f"In {sources}, the test of {test} takes both {seconds(min(times_s))} and "
                f"{seconds(max(times_s))}, so these are runs of unlike setups, or of a busy machine. "
                "Keep those of the one that you serve with."
            )


def _require_reachable(curve: PassCurve, profile: Profile, timed: Sequence[Timed]) -> None:
    """Whatever the model is. A plan, which knows the model, checks again."""
    reported = _named_gpu(timed)
    if (
        reported
        and shipped_name(profile.name)
        and reported.bandwidth_bytes_per_s != profile.bandwidth_bytes_per_s
    ):
        raise SpecplanError(
            f"{curve.source} times the {reported.name}, not the {profile.name}. Leave out --gpu."
        )
    least_bytes = max(
        (curve.weight_bytes or 0) * _LEAST_ACTIVE_SHARE, min(curve.weight_bytes or inf, _TINY_BYTES)
    )
    fastest_s = min(timing.time_s for timing in curve.timings)
    require_reachable(profile, curve.source, fastest_s, least_bytes, "even a small model")


def _on(profile: Profile, curve: PassCurve) -> PassCurve:
    """A build without a GPU ignores -ngl, and still reports it."""
    if profile.kind == "cpu":
        return curve.model_copy(update={"gpu_layers": None, "cpu_moe_layers": None})
    if curve.backend is ComputeBackend.CPU:
        return curve.model_copy(update={"gpu_layers": 0, "backend": None})
    return curve


def _named_gpu(timed: Sequence[Timed]) -> Profile | None:
    """The shipped device that llama-bench reports first. Vulkan adds its driver's name in brackets."""
    reported = next((one.gpu_name for one in timed if one.gpu_name), "").split(", ")[0].split(" (")[0]
    name = shipped_name(reported)
    return load_profile(name) if name else match_nvml_name(reported) if reported else None


def _profile_for(gpu: Gpu | None, timed: Sequence[Timed]) -> Profile:
    on_cpu = all(one.curve.backend is ComputeBackend.CPU for one in timed)
    if (gpu is None and on_cpu) or (isinstance(gpu, str) and gpu.strip().lower() == CPU):
        threads = next((one.threads for one in timed if one.threads), _USUAL_THREADS)
        return saved_profile(CPU) or usual_cpu(threads)
    if profile := (_named_gpu(timed) if gpu is None else profile_of(gpu)):
        return profile
    raise SpecplanError(
        f"{timed[0].curve.source} does not name a device that specplan knows. Give it, or the most similar "
        "one in `specplan gpus`, with --gpu."
    )


def _warnings(profile: Profile, curves: list[PassCurve], timed: Sequence[Timed]) -> Iterator[str]:
    for curve in curves:
        if curve.widest <= 1:
            yield (
                f"{curve.source} times no pass of 2 to 64 tokens, so it says how fast plain decoding is, but "
                "not what a draft costs. With llama-bench, add -p 1-17."
            )
        elif all(timing.rows > 1 for timing in curve.timings):
            yield f"{curve.source} times no pass of one token, against which a speedup is measured. Add one."
    if any(one.noisy for one in timed):
        yield "Repeats of the same test differ by over 15%. Time it again on an idle machine, with more -r."
    if profile.engine_fits:
        yield "The profile's fitted deployment rested on other pass times, and was dropped. Fit it again."
