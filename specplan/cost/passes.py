"""The size of a forward pass, and its time by part."""

from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from specplan.cost.device import Numbers, OpTime
from specplan.cost.routing import busiest_group


class Part(StrEnum):
    LINEAR = "linear layers"
    EXPERTS = "experts"
    ATTENTION = "attention"
    STATE = "recurrent state"
    HEAD = "output head"
    COMMUNICATION = "all-reduce"
    SMALL_OPS = "small ops"


@dataclass(frozen=True, slots=True)
class Prefill:
    """Other requests' prompt tokens, which a pass carries beside the sequences that it decodes."""

    prompts: Numbers
    """On each data-parallel group that has any."""
    tokens: Numbers
    """New tokens of each prompt."""
    context: Numbers
    """Tokens of each prompt that are already cached."""
    groups: Numbers = 1.0
    """The data-parallel groups that have any. The others wait for them."""


@dataclass(frozen=True, slots=True)
class PassSize:
    """The sequences and tokens in a pass. Sizes may be arrays, which broadcast."""

    batch: Numbers
    """Sequences, over all data-parallel groups."""
    tokens: Numbers
    """New tokens in each sequence."""
    context: Numbers
    """Tokens already cached in each sequence."""
    logits: Numbers
    """Positions in each sequence that go through the output head, and to which it may be rolled back."""
    prefill: Prefill | None = None
    reads_prompts: bool = False
    """The sequences themselves are prompts, which engines give to their prefill kernels."""

    @property
    def prompt_tokens(self) -> Numbers:
        """Over all data-parallel groups."""
        return self.prefill.groups * self.prefill.prompts * self.prefill.tokens if self.prefill else 0.0

    @property
    def rows(self) -> Numbers:
        return self.batch * self.tokens + self.prompt_tokens

    def busiest_group(self, groups: int) -> "PassSize":
        """The part that falls to the busiest of `groups` data-parallel groups, for which the others wait."""
        if groups == 1:
            return self
        batch = np.ceil(self.batch / groups) if self.reads_prompts else busiest_group(self.batch, groups)
        prefill = self.prefill and replace(self.prefill, groups=1.0)
        return replace(self, batch=batch, prefill=prefill)


@dataclass(frozen=True)
class PassTime:
    parts: dict[Part, OpTime]

    @cached_property
    def total_s(self) -> Numbers:
        return sum(part.total_s for part in self.parts.values())

    def part_s(self, part: Part) -> Numbers:
        return self.parts[part].total_s if part in self.parts else 0.0

    def at_least_first(self, where: NDArray[np.bool_]) -> "PassTime":
        """These times, with the first along the last axis in place of any that is shorter and in `where`."""
        total_s = np.atleast_1d(self.total_s)
        shorter = where & (total_s < total_s[..., :1])
        if not shorter.any():
            return self

        def raised(time_s: Numbers) -> Numbers:
            return np.where(shorter, np.broadcast_to(time_s, shorter.shape)[..., :1], time_s)

        return PassTime(
            {
                part: OpTime(raised(op.total_s), raised(op.memory_s), raised(op.compute_s))
                for part, op in self.parts.items()
            }
        )
