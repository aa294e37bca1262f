"""How near real kernels come to a device's peak rates."""

from specplan.core.records import Record


class KernelFit(Record):
    """Named parameters of the op formulas."""
