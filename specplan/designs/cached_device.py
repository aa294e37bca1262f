"""A device that times each distinct op once. Nearby variants share most of their matrices and heads."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from specplan.cost.device import Device


class CachedDevice:
    def __init__(self, device: Device) -> None:
        self._device = device
        for name in ("linear", "attention", "experts", "small_ops"):
            setattr(self, name, _cached(getattr(device, name)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._device, name)


def _cached(op: Callable[..., Any]) -> Callable[..., Any]:
    """As functools.cache, for arguments that may be arrays."""
    results: dict[Hashable, Any] = {}

    def timed(*arguments: Any, **keywords: Any) -> Any:
        values = (*arguments, *keywords.values())
        key = (*keywords, *[(one.shape, one.tobytes()) if type(one) is np.ndarray else one for one in values])
        if (result := results.get(key)) is None:
            result = results[key] = op(*arguments, **keywords)
        return result

    return timed
