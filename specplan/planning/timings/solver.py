"""Fit an op's parameters to timings, by damped least squares on logarithms."""

from collections.abc import Callable

import numpy as np

from specplan.cost.device import Array
from specplan.hardware.kernel_fit import OpFit, Spread

_NOISE = 0.08
"""The usual error of one row. Beyond it a row's pull stops growing, so that stray spikes count for little."""
_MOST_ROWS = 200
"""A table's rows share their errors, so that together they count as at most this many independent rows."""
_CEILING_SPREAD = 0.015
_STEPS = 40
_NUDGE = 1e-4
_SETTLED = 1e-4


def fit_parameters(start: OpFit, predict: Callable[[OpFit], Array], measured_s: Array) -> OpFit:
    """The parameters that best explain `measured_s`, within their bounds and held towards `start`."""
    fit_type, names = type(start), list(type(start).model_fields)
    spread, ceiling, low, high = np.array([_prior(fit_type, name) for name in names]).T
    prior = np.clip(np.log([getattr(start, name) for name in names]), low, high)
    row_weight = min(1, _MOST_ROWS / len(measured_s))

    def errors(logs: Array) -> Array:
        trial = fit_type.model_construct(None, **dict(zip(names, np.exp(logs).tolist(), strict=True)))
        return np.asarray(np.log(predict(trial) / measured_s) / _NOISE)

    def loss(logs: Array) -> float:
        doubt = ((logs - prior) / spread) ** 2 + (np.maximum(logs - ceiling, 0) / _CEILING_SPREAD) ** 2
        return float(row_weight * np.hypot(1, errors(logs)).sum() + doubt.sum() / 2)

    logs, best, damping = prior, loss(prior), 1.0
    for _ in range(_STEPS):
        error = errors(logs)
        slopes = np.stack([(errors(logs + nudge) - error) / _NUDGE for nudge in np.eye(len(names)) * _NUDGE])
        weighted = slopes * (row_weight / np.hypot(1, error))
        gradient = weighted @ error + (logs - prior) / spread**2
        gradient += np.maximum(logs - ceiling, 0) / _CEILING_SPREAD**2
        curvature = weighted @ slopes.T + np.diag(spread**-2 + (logs > ceiling) / _CEILING_SPREAD**2)
        pinned = ((logs <= low) & (gradient > 0)) | ((logs >= high) & (gradient < 0))
        for _ in range(10):
            step = np.linalg.solve(curvature + np.diag(damping + 1e12 * pinned), gradient)
            trial = np.clip(logs - step, low, high)
            if (trial_loss := loss(trial)) < best:
                break
            damping *= 5
        else:
            break
        logs, gain, best, damping = trial, best - trial_loss, trial_loss, damping / 3
        if gain < _SETTLED * best:
            break
    return fit_type(**{name: float(f"{value:.3g}") for name, value in zip(names, np.exp(logs), strict=True)})


def _prior(fit_type: type[OpFit], name: str) -> tuple[float, ...]:
    """A parameter's spread, and its ceiling and bounds as logarithms."""
    notes = fit_type.model_fields[name].metadata[::-1]  # a later note overrides an earlier one
    low, high = (
        next(getattr(note, bound) for note in notes if hasattr(note, bound)) for bound in ("ge", "le")
    )
    spread = next(note for note in notes if isinstance(note, Spread))
    return spread.log, *np.log([spread.ceiling, low, high])
