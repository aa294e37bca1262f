"""Plan speculative decoding for real hardware.

The names in `__all__` are the public interface. The modules under this package are not.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from specplan.core.errors import SpecplanError
from specplan.core.version import __version__

__all__ = [
    "SpecplanError",
    "__version__",
    "acceptance",
    "calibrate",
    "check",
    "chunk",
    "compare",
    "design",
    "inspect_model",
    "predict_timings",
    "profile_gpu",
    "recommend",
    "schedule",
    "validate",
]

if TYPE_CHECKING:
    from specplan.planning.calibrate import calibrate
    from specplan.planning.check import check
    from specplan.planning.chunk import chunk
    from specplan.planning.compare import compare
    from specplan.planning.design import design
    from specplan.planning.inspect_model import inspect_model
    from specplan.planning.predict_timings import predict_timings
    from specplan.planning.recommend import recommend
    from specplan.planning.schedule import schedule
    from specplan.validation.acceptance import acceptance
    from specplan.validation.profile_gpu import profile_gpu
    from specplan.validation.validate import validate
else:
    _MEASURING = ("acceptance", "profile_gpu", "validate")

    def __getattr__(name: str) -> object:
        """Load a function on first use, so that one command does not pay for the others' imports."""
        if name not in __all__:
            raise AttributeError(f"module 'specplan' has no attribute {name!r}")
        layer = "validation" if name in _MEASURING else "planning"
        return getattr(import_module(f"specplan.{layer}.{name}"), name)

    def __dir__() -> list[str]:
        return __all__
