"""Tell a machine that changed speed from a prediction that erred."""

from statistics import median

from specplan.validation.report import Bandwidth

_MOST_CHANGE = 1.35
"""The ratio of two medians that counts as a change of speed. docs/dev/runner.md has an idle machine's."""
_LEAST_SAMPLES = 3
"""For a median that one slow moment does not decide."""


def change_of_speed(bandwidth: Bandwidth) -> str | None:
    """Sentences with the figures and the remedy, or None if the machine kept its speed.

    The lengths take turns, so a drift reaches them all alike. What spoils a verdict is a stretch of the run
    far from the speed that the prediction was made for.
    """
    samples, profiled = bandwidth.samples_bytes_per_s, bandwidth.profiled_bytes_per_s
    if len(samples) < _LEAST_SAMPLES:
        return None
    whole, half = median(samples), len(samples) // 2
    if profiled and _differ(profiled, whole):
        return (
            f"The machine changed speed: it read memory at {_rate(profiled)} when it was profiled, and at "
            f"{_rate(whole)} in this run. Stop other work, run `specplan profile-gpu`, and validate again."
        )
    early, late, usual = median(samples[:half]), median(samples[half:]), profiled or whole
    if half >= _LEAST_SAMPLES and (_differ(early, usual) or _differ(late, usual)):
        return (
            f"The machine changed speed: it read memory at {_rate(early)} in the first half of the run, and "
            f"at {_rate(late)} in the second. Stop other work, let it cool, and validate again."
        )
    return None


def describe_bandwidth(bandwidth: Bandwidth) -> str:
    text, profiled = (
        f"{_rate(median(bandwidth.samples_bytes_per_s))} in this run",
        bandwidth.profiled_bytes_per_s,
    )
    return f"{text}, {_rate(profiled)} in the profile's" if profiled else text


def _differ(first: float, second: float) -> bool:
    return max(first, second) > _MOST_CHANGE * min(first, second)


def _rate(bytes_per_s: float) -> str:
    return f"{bytes_per_s / 1e9:,.1f} GB/s"
