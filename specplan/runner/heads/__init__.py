"""Trained drafting heads, which read the target's hidden states."""

from collections.abc import Callable

from specplan.core.names import Method
from specplan.runner.drafter import Drafter
from specplan.runner.heads.block import BlockHead
from specplan.runner.heads.eagle import Eagle, Eagle3
from specplan.runner.heads.medusa import Medusa
from specplan.runner.heads.mtp import Mtp
from specplan.runner.heads.parts import Parts
from specplan.runner.heads.source import HeadSource
from specplan.runner.model import Model

HEADS: dict[Method, Callable[[Parts], Drafter]] = {
    Method.MEDUSA: Medusa,
    Method.EAGLE: Eagle,
    Method.EAGLE3: Eagle3,
    Method.MTP: Mtp,
    Method.DFLASH: BlockHead,
    Method.DSPARK: BlockHead,
}


def build_head(source: HeadSource, target: Model) -> Drafter:
    parts = Parts(source, target)
    head = HEADS[source.method](parts)
    parts.refuse_leftovers()
    return head
