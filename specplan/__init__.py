"""Plan speculative decoding for real hardware.

The names in `__all__` are the public interface. The modules under this package are not.
"""

from importlib import import_module
from typing import Any

from specplan.core.errors import SpecplanError
from specplan.core.version import __version__

# Loaded on first use, so that one command does not pay for the others' imports.
_FUNCTIONS = {
    "acceptance": "validation.acceptance",
    "calibrate": "planning.calibrate",
    "check": "planning.check",
    "chunk": "planning.chunk",
    "compare": "planning.compare",
    "design": "planning.design",
    "inspect_model": "planning.inspect_model",
    "predict_timings": "planning.predict_timings",
    "profile_gpu": "validation.profile_gpu",
    "recommend": "planning.recommend",
    "schedule": "planning.schedule",
    "validate": "validation.validate",
}

__all__ = ["SpecplanError", "__version__"]


def __getattr__(name: str) -> Any:
    if name not in _FUNCTIONS:
        raise AttributeError(f"module 'specplan' has no attribute {name!r}")
    return getattr(import_module(f"specplan.{_FUNCTIONS[name]}"), name)
