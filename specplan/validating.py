"""`specplan.validate`. It stands above the packages, since it saves its report as the command does."""

import warnings
from pathlib import Path
from typing import Any

from specplan.core.errors import SpecplanError
from specplan.core.keywords import takes
from specplan.core.settings import ARRIVAL_KEYS
from specplan.render.save import save_result
from specplan.validation.report import Validation
from specplan.validation.settings import ValidationSettings
from specplan.validation.validate import run_validation


@takes(ValidationSettings, without=ARRIVAL_KEYS, optional=("model",))
def validate(*, output: str | Path | None = None, **settings: Any) -> Validation:
    """Predict a speedup, measure it with our runner or on a serving engine, and compare the two.

    `output` gets JSON, or CSV or HTML by its suffix. If that fails, the report is returned with a warning.

    Example:
        report = specplan.validate(model="HuggingFaceTB/SmolLM2-135M-Instruct", method="ngram")
        print(report.verdict, report.reason)
    """
    report = run_validation(settings, Path(output) if output else None)
    if output:
        try:
            save_result(report, Path(output))
        except SpecplanError as error:
            warnings.warn(f"The report was not saved. {error}", stacklevel=2)
            return report.model_copy(
                update={"warnings": [f"The report was not saved. {error}", *report.warnings]}
            )
    return report
