"""The search behind `capacity`: every layout, batch and draft length of one replica on one card."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from specplan.core.notes import Notes
from specplan.core.records import Record
from specplan.cost.device import Array
from specplan.setup.setup import Setup
from specplan.speculation.prediction import TIE

_LARGEST_BATCH = 16_384
_BATCH_STEP = 1.03
_FRONTIER_STEP = 1.12
"""Neighbouring points of the frontier differ by about this factor, in one speed or the other."""


_Mask = NDArray[np.bool_]


class Fleet(Record):
    """Equal replicas of one server, and what they achieve."""

    gpu: str
    gpus: int
    """All of them, with those that only prefill."""
    prefill_gpus: int
    replicas: int
    tp: int
    layer_split: int = 1
    """A replica has `tp` times `layer_split` GPUs."""
    ep: int
    attention_dp: int
    batch: int
    """Concurrent requests on one replica."""
    draft_length: int
    time_per_token_s: float
    time_to_first_token_s: float
    tokens_per_s_per_gpu: float
    """Output tokens. At a given request rate, GPUs that rounding up leaves partly idle count in full."""
    cost_per_million_tokens: float | None
    """Dollars for a million output tokens, their prompts included. None with no price."""


@dataclass(frozen=True, slots=True)
class OperatingPoints:
    """Every way to run one replica on a card: a layout, a batch that fits, and a draft length."""

    setups: Sequence[Setup]
    price: float | None
    layout: Array
    """An index into `setups`."""
    batch: Array
    length: Array
    token_s: Array
    first_token_s: Array
    tokens_per_s: Array
    decode_gpus: Array
    prefill_gpus: Array

    def gpus_for(self, demand: float) -> tuple[Array, Array, Array]:
        """The replicas, prefill GPUs and all GPUs that give `demand` tokens a second."""
        load = demand / self.tokens_per_s
        replicas = np.ceil(load)
        prefill = np.ceil(load * self.prefill_gpus / self.decode_gpus) * self.decode_gpus
        return replicas, prefill, replicas * self.decode_gpus + prefill

    def fleet(self, index: int, demand: float | None) -> Fleet:
        """With no `demand`, one replica at full load, and its share of the prefill GPUs."""
        setup = self.setups[int(self.layout[index])]
        layout = setup.layout
        if demand is None:
            replicas, prefill = 1.0, np.ceil(self.prefill_gpus[index])
            per_gpu = self.tokens_per_s[index] / (layout.gpus + self.prefill_gpus[index])
        else:
            replicas, prefill, gpus = (values[index] for values in self.gpus_for(demand))
            per_gpu = demand / gpus
        return Fleet(
            gpu=setup.profile.name,
            gpus=int(replicas * self.decode_gpus[index] + prefill),
            prefill_gpus=int(prefill),
            replicas=int(replicas),
            tp=layout.tp,
            layer_split=layout.layer_split,
            ep=layout.ep,
            attention_dp=layout.attention_dp,
            batch=int(self.batch[index]),
            draft_length=int(self.length[index]),
            time_per_token_s=self.token_s[index],
            time_to_first_token_s=self.first_token_s[index],
            tokens_per_s_per_gpu=per_gpu,
            cost_per_million_tokens=self.price and 1e6 * self.price / (3600 * per_gpu),
        )

    def cheapest(self, allowed: _Mask, demand: float | None) -> Fleet | None:
        """The fewest GPUs among the `allowed` points, and of those the fastest whole request."""
        indices = np.flatnonzero(allowed)
        if not indices.size:
            return None
        output = self.setups[0].load.output_tokens or 1
        # As in `recommend`, a longer draft must gain something to be chosen.
        request_s = self.first_token_s + output * self.token_s * (1 + TIE / 2 * self.length)
        gpus = self.gpus_for(demand)[2] if demand else self.decode_gpus
        return self.fleet(indices[np.lexsort((request_s[indices], gpus[indices]))[0]], demand)

    def frontier(self, allowed: _Mask) -> list[Fleet]:
        """From the fastest for each user to the most tokens for each GPU."""
        per_gpu = self.tokens_per_s / (self.decode_gpus + self.prefill_gpus)
        order = np.flatnonzero(allowed)[np.argsort(self.token_s[allowed], kind="stable")]
        if not order.size:
            return []
        record = np.maximum.accumulate(per_gpu[order])
        front = order[np.append(True, record[1:] > record[:-1])]
        # Both speeds change monotonically along the front, so their product measures the distance on it.
        steps = np.floor(np.log(per_gpu[front] * self.token_s[front]) / np.log(_FRONTIER_STEP**2))
        shown = front[np.append(steps[1:] > steps[:-1], True)]
        return [self.fleet(index, None) for index in dict.fromkeys([front[0], *shown])]

    def setup_of(self, fleet: Fleet) -> Setup:
        """One of its replicas."""
        wanted = fleet.tp, fleet.ep, fleet.attention_dp, fleet.draft_length > 0
        return next(
            one.with_load(batch=fleet.batch)
            for one in self.setups
            if (one.layout.tp, one.layout.ep, one.layout.attention_dp, one.drafter is not None) == wanted
        )


def operating_points(setups: Sequence[Setup], price: float | None, notes: Notes) -> OperatingPoints | None:
    """None, with a warning, where no layout holds one request."""
    steps = np.arange(np.log(_LARGEST_BATCH) / np.log(_BATCH_STEP))
    all_batches = np.unique(np.round(_BATCH_STEP**steps))
    columns = []
    for index, setup in enumerate(setups):
        room = setup.server.memory.sequences(setup.context) // setup.load.streams
        # Requests in prefill elsewhere take no room.
        most = min(_LARGEST_BATCH if setup.layout.disaggregated and room else room, _LARGEST_BATCH)
        if not most:
            continue
        batches = np.append(all_batches[all_batches < most], most)
        prediction = setup.predict(setup.lengths() if setup.drafter else [], batches)
        served = prediction.served
        values = np.broadcast_arrays(
            index,
            served.concurrent,
            prediction.lengths,
            served.time_per_token_s,
            served.time_to_first_token_s,
            served.tokens_per_s,
            setup.layout.gpus,
            served.prefill_gpus,
        )
        # Plain decoding has setups of its own.
        wanted = prediction.runs & (np.greater(prediction.lengths, 0) == bool(setup.drafter))
        columns.append(np.stack(values)[:, wanted])
    if not any(column.size for column in columns):
        largest = max(setups, key=lambda one: one.layout.gpus)
        notes.warn(
            "weights-too-large",
            f"{largest.target.name} and one request of {largest.context:,} tokens do not fit on "
            f"{largest.layout.gpus} × {largest.profile.name}. Quantise it (--weight-dtype), raise "
            "--tp or choose a larger GPU.",
        )
        return None
    return OperatingPoints(setups, price, *np.hstack(columns))
