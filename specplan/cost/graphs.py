"""CUDA graphs, and how long the GPU waits for the host in a pass that is not one whole graph."""

import math
from enum import StrEnum
from typing import NamedTuple

from specplan.cost.device import Numbers
from specplan.models.architecture import Architecture, Recurrent

_EAGER_LAUNCHES = 3
"""Assumed: with no graph, a layer's products, norms and activations triple the host's work for it."""


class GraphMode(StrEnum):
    FULL = "full"
    """The host launches the whole pass at once."""
    PIECEWISE = "piecewise"
    """It launches each attention or recurrent block itself, and one graph for what lies between two."""
    NONE = "none"


class Graphs(NamedTuple):
    """The mode of each kind of step."""

    plain: GraphMode = GraphMode.FULL
    verify: GraphMode = GraphMode.FULL
    prefill: GraphMode = GraphMode.FULL
    """Of a step that carries a chunk of a prompt."""
    draft: GraphMode = GraphMode.FULL
    most_tokens: float = math.inf
    """The engine's default for the largest step that it captures. A larger one has no graph."""
    raised: bool = True
    """The limit is raised to hold every step that only decodes, as in the commands that specplan writes."""
    most_requests: float = math.inf
    """The largest batch that has a graph, where the user's server limits that."""


def launches_s(mode: GraphMode, network: Architecture, layer_s: Numbers, state_s: Numbers) -> Numbers:
    """The host's time to launch one pass. A recurrent block is many kernels, and costs `state_s` more."""
    if mode is GraphMode.FULL:
        return 0.0
    states = sum([count for block, count in network.blocks.items() if type(block) is Recurrent])
    layers = len(network.layers) * (_EAGER_LAUNCHES if mode is GraphMode.NONE else 1)
    return layers * layer_s + states * state_s


def wait_s(pass_s: Numbers, launching_s: Numbers) -> Numbers:
    """The host launches layers while the GPU runs them, so a pass takes a smooth maximum of the two."""
    return (pass_s**4 + launching_s**4) ** 0.25 - pass_s
