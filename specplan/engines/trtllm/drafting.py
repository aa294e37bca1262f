"""Where TensorRT-LLM drafts otherwise than the other engines."""

from dataclasses import replace

from specplan.core.methods import Method
from specplan.core.settings import Scenario
from specplan.models.architecture import Architecture
from specplan.speculation.drafter import Drafter


def own_drafting(drafter: Drafter, _target: Architecture, _scenario: Scenario) -> Drafter:
    """PARD's target is given the 2 D tokens of the drafter's pass, masks included, and not 1 + D."""
    return replace(drafter, rows_per_position=2, root_rows=0) if drafter.method is Method.PARD else drafter
