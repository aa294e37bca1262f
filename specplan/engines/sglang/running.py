"""How SGLang runs a step, by release. Read from the source of 0.5.10, 0.5.11, 0.5.16 and 1.0.1."""

from dataclasses import replace

from specplan.engines import kernels
from specplan.engines.spec import Running, ServerSpec

# The first release in which we have read each.
_OVERLAPS = (0, 5, 11)
_TRITON_SPLITS_A_CHAIN = (1, 0)


def as_run(spec: ServerSpec, usual: Running) -> Running:
    profile = spec.profile
    if (
        usual.kernel is kernels.TRITON_EXTEND
        and usual.since(_TRITON_SPLITS_A_CHAIN)
        and spec.scenario.tree_tokens is None
        and (profile.compute_capability or profile.architecture == "gfx950")
    ):
        usual = usual._replace(kernel=kernels.TRITON_VERIFY)
    if not usual.since(_OVERLAPS):
        usual = usual._replace(serving=replace(usual.serving, overlaps=False))
    return usual
