"""The errors that the data-centre engines' fit leaves, by class of deployment."""

from typing import NamedTuple

import numpy as np

from specplan.cost.device import Numbers


class Widths(NamedTuple):
    """Each is a log ratio that one run in ten exceeds on its side."""

    added: float
    """In what a round adds to a plain step. The others are in the speedup as a whole."""
    any_server: float
    sparse: float
    """For experts or recurrent layers, whose kernels differ the most between engines and releases."""
    several_gpus: float
    amd: float

    def whole(self, sparse: Numbers, several_gpus: Numbers, amd: Numbers) -> Numbers:
        """For a server that is in each class, or not. Independent errors add as squares."""
        squares = sparse * self.sparse**2 + several_gpus * self.several_gpus**2 + amd * self.amd**2
        return np.sqrt(self.any_server**2 + squares)
