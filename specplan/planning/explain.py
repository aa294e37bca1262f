"""Turn a prediction at one load into the records of a result, and say what set its draft length."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from specplan.core import units
from specplan.cost.device import Array, Numbers, OpTime
from specplan.planning.recommendation import (
    Acceptance,
    Candidate,
    EndToEnd,
    Memory,
    TimeShare,
    Working,
)
from specplan.planning.sources import sources
from specplan.setup.setup import Setup
from specplan.setup.workloads import chat_load
from specplan.speculation.acceptance import Expectation, through_accept_length
from specplan.speculation.lengths import longest_useful
from specplan.speculation.prediction import TIE, Prediction, predict
from specplan.speculation.round import at

SEARCHED_BATCHES = 1024


def candidates(prediction: Prediction, lengths: Iterable[int]) -> list[Candidate]:
    one, known = prediction.round, prediction.acceptance is not None
    columns: dict[str, Numbers] = {
        "draft_s": one.draft_s,
        "verify_s": one.verify.total_s,
        "round_s": prediction.round_s,
        "break_even_accept_length": prediction.round_s / prediction.step_s,
        "verified_tokens": prediction.verified.round(),
    }
    if known:
        columns["accept_length"] = prediction.accept_length
        columns |= {"speedup": prediction.speedup, "decode_speedup": prediction.decode_speedup}
    zeros = np.zeros(len(prediction.lengths))
    values = {key: (column + zeros).tolist() for key, column in columns.items()}
    if known:
        values["speedup_range"] = np.transpose(prediction.speedup_range).tolist()
        values["decode_speedup_range"] = np.transpose(prediction.decode_speedup_range).tolist()
    if prediction.arrivals:  # a speedup needs both servers to keep up
        both = prediction.carried & prediction.carried[0]
        for key in [key for key in values if "speedup" in key]:
            values[key] = [value if kept else None for value, kept in zip(values[key], both, strict=True)]
    rows = dict(zip(prediction.lengths, zip(*values.values(), strict=True), strict=True))
    return [
        Candidate(draft_length=length, **dict(zip(values, rows[length], strict=True))) for length in lengths
    ]


def breakdown(prediction: Prediction, length: int) -> list[TimeShare]:
    """Drafting, then the target's parts from the largest, then the engine's."""
    index, one = prediction.lengths.index(length), prediction.round
    target = [
        TimeShare(part=part, time_s=at(op.total_s, index), bound=_bound(op, index))
        for part, op in one.verify.parts.items()
    ]
    shares = [
        TimeShare(part="drafting", time_s=at(one.draft_s, index)),
        *sorted(target, key=lambda share: -share.time_s),
        TimeShare(part="engine overhead", time_s=at(one.overhead_s, index)),
        TimeShare(part="waiting for cache", time_s=at(prediction.queue_s, index)),
    ]
    return [share for share in shares if share.time_s > 0]


def _bound(op: OpTime, index: int) -> Literal["memory", "compute", "latency"]:
    total_s, memory_s, compute_s = (at(time_s, index) for time_s in (op.total_s, op.memory_s, op.compute_s))
    if max(memory_s, compute_s) < total_s / 2:
        return "latency"
    return "memory" if memory_s >= compute_s else "compute"


def break_even_batch(setup: Setup, length: int) -> int | None:
    """The first batch above the scenario's at which `length` loses, or where its present losses began."""
    now = setup.batch

    def losses(batches: Array) -> NDArray[np.bool_]:
        return setup.predict([length], batches).speedup[:, 1] <= 1

    # A coarse grid finds two batches between which the gain ends, and a fine one the batch itself.
    batches = np.array(sorted({now, *np.geomspace(1, max(4 * now, SEARCHED_BATCHES), 96).round()}), float)
    loses = losses(batches)
    wins_below = np.flatnonzero(~loses & (batches <= now))
    if not wins_below.size:
        return 1
    first_loss = wins_below[-1] + loses[wins_below[-1] :].argmax()
    if not loses[first_loss]:
        return None
    if batches[first_loss] == batches[first_loss - 1] + 1:
        return int(batches[first_loss])
    between = np.array(sorted({*np.linspace(batches[first_loss - 1] + 1, batches[first_loss], 96).round()}))
    return int(between[losses(between).argmax()])


def settled(setup: Setup, prediction: Prediction, length: int) -> Setup:
    """Under arrivals, the setup with the batch that a request finds at `length`, for what is sized by it."""
    if prediction.arrivals is None:
        return setup
    index = prediction.lengths.index(length) if prediction.acceptance else 0
    return setup.with_load(batch=round(at(prediction.served.running, index)))


def most_requests_per_s(prediction: Prediction, length: int) -> float | None:
    if prediction.arrivals is None or (length and prediction.acceptance is None):
        return None
    return at(prediction.arrivals.most_per_s, prediction.lengths.index(length))


def memory(setup: Setup, prediction: Prediction, length: int) -> Memory:
    """With the drafter in memory even where the answer is 0, since that may be why."""
    index, use, context = prediction.lengths.index(length), setup.server.memory, setup.context
    drafted = prediction.verified[index] - 1 if setup.drafter else 0
    kv_tokens = plain_tokens = int(context * use.sequences(context, drafted, setup.batch))
    if setup.drafter:
        plain_tokens = int(context * setup.server.plain.memory.sequences(context, 0, setup.batch))
    return Memory(
        fits=prediction.fits_with_drafter[index],
        kv_tokens=kv_tokens,
        baseline_kv_tokens=plain_tokens,
        weight_bytes=round(use.weight_bytes),
        drafter_bytes=round(use.drafter_bytes),
        available_bytes=round(setup.server.placement.budget.available_bytes),
        host_bytes=round(float(use.host_bytes(context, drafted, setup.sequences))),
    )


def chat_speedup(setup: Setup, length: int) -> float | None:
    """For a plan of decoding alone above batch 1: what the same server gains on the `chat` workload."""
    if setup.load.has_shape or setup.batch == 1 or setup.expectation is None:
        return None
    load = replace(chat_load(setup.inputs), batch=setup.batch)
    return float(predict(setup.server, load, [length], setup.expectation).speedup[-1])


def acceptance(expectation: Expectation, length: int) -> Acceptance:
    depth = max(round(expectation.depth or length), 1)
    survival = expectation.curve.survival(depth)
    accepted = float(survival.sum())
    return Acceptance(
        source=expectation.source,
        origin=expectation.origin,
        draft_length=depth,
        alpha=round(through_accept_length(1 + accepted, depth).first, 9),
        accepted_per_drafted=accepted / depth,
        accept_length=1 + accepted,
        per_position=survival.tolist(),
        drafting_share=expectation.curve.drafting_share,
        drafting_share_known=expectation.drafting_share_known,
        guessed=expectation.guessed,
        looks_broken=expectation.looks_broken,
    )


def end_to_end(setup: Setup, prediction: Prediction, chosen: Candidate) -> EndToEnd | None:
    served = prediction.served
    if served.requests is None:
        return None
    index = prediction.lengths.index(chosen.draft_length)

    def planned(values: Numbers) -> float | None:
        return at(values, index) if prediction.acceptance and prediction.carried[index] else None

    def plain(values: Numbers) -> float | None:
        return at(values, 0) if prediction.carried[0] else None

    first_p99_s, token_p99_s = served.times_at(99)
    figures: dict[str, Any] = {
        "request_s": served.request_s,
        "time_per_token_s": served.time_per_token_s,
        "time_to_first_token_s": served.time_to_first_token_s,
        "time_per_token_p99_s": token_p99_s,
        "time_to_first_token_p99_s": first_p99_s,
        "tokens_per_s_per_gpu": prediction.tokens_per_s_per_gpu,
    } | ({"concurrency": served.concurrent} if prediction.arrivals else {})
    both: dict[str, Any] = {key: planned(values) for key, values in figures.items()}
    both |= {f"baseline_{key}": plain(values) for key, values in figures.items()}
    held_s = served.request_s * served.running / served.cached  # without the wait for the cache
    return EndToEnd(
        prompt_tokens=min(setup.load.prompt_tokens or setup.context, setup.context),
        output_tokens=round(served.requests.output_tokens),
        prefill_s=plain(np.maximum(held_s - served.requests.decoded_tokens * prediction.round_s, 0)),
        speedup=chosen.speedup,
        speedup_range=chosen.speedup_range,
        prefill_gpus=at(served.prefill_gpus, index) if setup.layout.disaggregated else None,
        max_requests_per_s=most_requests_per_s(prediction, chosen.draft_length),
        baseline_max_requests_per_s=most_requests_per_s(prediction, 0),
        **both,
    )


def working(setup: Setup, prediction: Prediction, length: int) -> Working:
    (chosen,) = candidates(prediction, [length])
    return Working(
        chosen=chosen,
        baseline_step_s=float(prediction.round_s[0]),
        breakdown=breakdown(prediction, length),
        baseline_breakdown=breakdown(prediction, 0),
        end_to_end=end_to_end(setup, prediction, chosen),
        memory=memory(setup, prediction, length),
        sources=sources(setup),
    )


def speedup_reason(setup: Setup, prediction: Prediction, length: int) -> str:
    if setup.obstacle:
        return setup.obstacle
    if setup.expectation is None:
        return "No acceptance is published for this method, so only its cost is known."
    best = int(prediction.best())
    if prediction.arrivals:
        return _reason_under_arrivals(prediction, length, best)
    if length != prediction.lengths[best]:
        better = f"{prediction.lengths[best]} ({units.times(prediction.speedup[best])})"
        return f"This length was given. A search would choose {better}."
    if prediction.on_cliff[best + 1 :][:1].any() and prediction.speedup[best + 1] > prediction.speedup[best]:
        return "A longer draft may be faster, but on some such devices it is far slower: time yours first."
    if best + 1 == len(prediction.lengths):
        return "It is the longest draft that this drafter and engine allow, or that was searched."
    if (
        prediction.runs[best]
        and not prediction.runs[best + 1]
        and prediction.merit[best + 1] > prediction.merit[best]
    ):
        return "A longer draft would be faster, but the KV cache would then not hold the batch."
    decoding = prediction.decode_speedup
    if prediction.served.requests and decoding[best + 1] > (1 + TIE) * decoding[best]:
        what = "a longer draft" if length else "a draft"
        return (
            f"Decoding alone would gain from {what}, but a server that also prefills these prompts does not."
        )
    gain = prediction.accept_length[best + 1] / prediction.accept_length[best] - 1
    cost = prediction.round_s[best + 1] / prediction.round_s[best] - 1
    if length >= longest_useful(setup.server, setup.expectation):
        if setup.server.p_min:
            return "It is the longest draft at which a gate has been measured."
        return "A longer draft gives no more tokens a round."
    longer = prediction.lengths[best + 1]
    start = f"Going to {longer}" if length else f"Even a draft of {longer}"
    tie = ", which is a tie that the shorter draft wins" if gain > cost or cost - gain < TIE else ""
    return (
        f"{start} gives {gain:.1%} more tokens a round for {cost:.1%} more time{tie}. "
        f"The largest part of the extra time is {_steepest_part(prediction, best)}."
    )


def _reason_under_arrivals(prediction: Prediction, length: int, best: int) -> str:
    if length != prediction.lengths[best]:
        return f"This length was given. A search would choose {prediction.lengths[best]}."
    if not prediction.carried[best]:
        return "No length keeps up with the arrivals, and this one carries the most."
    if not length:
        return (
            "At this rate no draft ends requests sooner: the load already uses the arithmetic that it needs."
        )
    return "It is the shortest length that ties for the fastest requests, each length at its own concurrency."


def _steepest_part(prediction: Prediction, index: int) -> str:
    one = prediction.round
    parts = {
        "drafting": one.draft_s,
        "the engine's overhead": one.overhead_s,
        "waiting for room in the cache": prediction.queue_s,
        **{f"the target's {part}": op.total_s for part, op in one.verify.parts.items()},
    }
    return max(parts, key=lambda name: at(parts[name], index + 1) - at(parts[name], index))
