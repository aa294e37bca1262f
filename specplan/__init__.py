"""Plan speculative decoding for real hardware.

The names in `__all__` are the public interface. The modules under this package are not.
`python -m scripts.write_stub` writes their types into `__init__.pyi`.
"""

from importlib import import_module
from typing import Any

from specplan.core.errors import SpecplanError
from specplan.core.version import __version__

_MODULES = {
    "acceptance": "validation.acceptance",
    "calibrate": "calibration.calibrate",
    "capacity": "planning.capacity",
    "check": "checks.check",
    "chunk": "planning.chunk",
    "compare": "planning.compare",
    "design": "designs.design",
    "inspect_model": "planning.inspect_model",
    "predict_timings": "calibration.predict_timings",
    "profile_gpu": "profiler.profile_gpu",
    "recommend": "planning.recommend",
    "schedule": "planning.schedule",
    "validate": "validating",
    "AcceptanceReport": "validation.acceptance_report",
    "Capacity": "planning.capacity",
    "CheckReport": "checks.result",
    "Chunking": "planning.chunk",
    "Comparison": "planning.compare",
    "Design": "designs.result",
    "Inspection": "planning.inspect_model",
    "Profile": "hardware.profile",
    "Recommendation": "planning.recommendation",
    "Schedule": "planning.schedule",
    "Validation": "validation.report",
}

__all__ = ["SpecplanError", "__version__", *_MODULES]


def __getattr__(name: str) -> object:
    """Load a name on first use, so that one command does not pay for the others' imports."""
    if name not in _MODULES:
        raise AttributeError(f"module 'specplan' has no attribute {name!r}")
    from specplan.core.records import Result

    Result.notebook_page = _notebook_page
    return getattr(import_module(f"specplan.{_MODULES[name]}"), name)


def _notebook_page(result: Any) -> str:
    from specplan.render.notebook import notebook_html

    return notebook_html(result)


def __dir__() -> list[str]:
    return __all__
