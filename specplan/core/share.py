"""A setting that is a share of something, written as 0.15 or as 15%."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator


def _share(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a share, such as 0.15 or 15%")
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?\s*%", value.strip()):
        return float(value.strip().removesuffix("%")) / 100
    return value


Share = Annotated[float, BeforeValidator(_share)]
