"""Fit a few parameters to timings, by robust least squares on the logarithms of both."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from specplan.core.records import Record
from specplan.cost.device import Array
from specplan.hardware.kernel_fit import Spread

Fit = TypeVar("Fit", bound=Record)

_NOISE = 0.08
"""The usual relative error of a row. Larger errors count linearly, so that outliers matter little."""
_MOST_ROWS = 200
"""The errors of a table's rows are correlated, so they count as at most this many independent rows."""
_CEILING_ROWS = 12
"""Exceeding a parameter's ceiling is penalised this many times as much as the same error in one row."""
_TOLERANCE = 1e-5


def fit_parameters(start: Fit, predict: Callable[[Fit], Array], measured_s: Array) -> Fit:
    """The parameters that best explain `measured_s`, within their bounds, with `start` as the prior.

    Every field must be a positive number, annotated with `ge`, `le` and a `Spread`. One with no spread
    takes its default.
    """
    from scipy.optimize import least_squares

    fit_type = type(start)
    names = [name for name in fit_type.model_fields if _prior_of(fit_type, name)[0]]
    spread, ceiling, low, high = np.array([_prior_of(fit_type, name) for name in names]).T
    prior = np.clip(np.log([getattr(start, name) for name in names]), low, high)
    weights = np.concatenate(
        [np.full(len(measured_s), min(1, _MOST_ROWS / len(measured_s))), np.ones(len(names))]
    )

    # The solver's first step is as long as its starting point, so each parameter starts at 1.
    origin = prior - 1

    def residuals(point: Array) -> Array:
        logs = origin + point
        trial = fit_type.model_construct(None, **dict(zip(names, np.exp(logs).tolist(), strict=True)))
        excess = _CEILING_ROWS * np.maximum(logs - ceiling, 0)
        errors = np.concatenate([np.log(predict(trial) / measured_s), excess]) / _NOISE
        # Squared, this is the soft L1 loss. scipy's own would soften the prior's terms too.
        softened = errors * np.sqrt(2 * weights / (1 + np.hypot(1, errors)))
        return np.concatenate([softened, (logs - prior) / spread])

    bounds = (np.minimum(low - origin, 1), np.maximum(high - origin, 1))
    solution = least_squares(residuals, np.ones(len(names)), bounds=bounds, method="dogbox", ftol=_TOLERANCE)
    logs = origin + solution.x
    return fit_type(**{name: float(f"{value:.3g}") for name, value in zip(names, np.exp(logs), strict=True)})


def _prior_of(fit_type: type[Record], name: str) -> tuple[float, ...]:
    """The prior's standard deviation, the ceiling and the bounds of a parameter, all on the log scale."""
    notes = fit_type.model_fields[name].metadata[::-1]  # a later note overrides an earlier one
    low, high = (next(getattr(note, end) for note in notes if hasattr(note, end)) for end in ("ge", "le"))
    spread = next(note for note in notes if isinstance(note, Spread))
    return spread.log, *np.log([spread.ceiling, low, high])
