"""Acceptance from TensorRT-LLM: its metrics, iteration statistics, responses and benchmark report."""

from collections.abc import Sequence

from specplan.core.acceptance import MeasuredAcceptance
from specplan.engines.readers.documents import Documents, JsonObject
from specplan.engines.readers.formats import Formats
from specplan.engines.readers.logs import number_after
from specplan.engines.readers.prometheus import read_counters
from specplan.engines.readers.runs import Runs
from specplan.engines.readers.tally import Tally
from specplan.engines.trtllm import activity


class BenchmarkReport:
    """What `trtllm-bench` prints: the draft acceptance rate (DAR), then the acceptance length (AL)."""

    keywords: Sequence[str] = ("] AVERAGE",)

    def __init__(self) -> None:
        self._runs = Runs()
        self._rate = 0.0

    def read(self, line: str) -> None:
        self._rate = number_after(r"\[DAR\] AVERAGE\s*:", line) or self._rate
        if length := number_after(r"\[AL\] AVERAGE\s*:", line):
            self._runs.averages().add(length, self._rate)

    def acceptance(self, place: str, draft_length: int | None) -> MeasuredAcceptance | None:
        return self._runs.acceptance(f"trtllm-bench report in {place}", draft_length)


def _read_object(item: JsonObject, pool: Documents) -> bool:
    """A response's `acceptance_histogram` has the same form as vLLM's, whose reader takes it."""
    if "specDecodingStats" in item.values or "numRequestsWithDraftTokens" in item.values:
        stats = item.child("specDecodingStats") if "specDecodingStats" in item.values else item
        tally = Tally(
            drafted=stats.number("numDraftTokens"),
            accepted=stats.number("numAcceptedTokens"),
            rounds=stats.number("numRequestsWithDraftTokens"),
            steps=item.child("inflightBatchingStats").number("numGenRequests"),
        )
        pool.runs["TensorRT-LLM iteration statistics"].add(tally)
        return True
    if "total_accepted_draft_tokens" in item.values:
        drafted, accepted = item.number("total_draft_tokens"), item.number("total_accepted_draft_tokens")
        pool.runs["TensorRT-LLM responses"].add(Tally(drafted, accepted, item.number("num_spec_steps")))
        return True
    if length := item.child("acceptance_length_percentiles").number("average"):
        rate = item.child("draft_acceptance_rate_percentiles").number("average")
        pool.runs["trtllm-bench report"].averages().add(length, rate)
        return True
    if length := item.number("avg_decoded_tokens_per_iter"):
        # Replies of one length take steps in inverse proportion to their accept length.
        pool.runs["TensorRT-LLM responses"].averages().add(length, weight=1 / length)
    return False  # the same choice may hold counts too


FORMATS = Formats(
    keywords=("ccept", "spec", "trtllm_", "avg_decoded", "FORCE_NUM"),
    logs=(BenchmarkReport,),
    read_object=_read_object,
    read_metrics=read_counters,
    watcher=activity.TrtllmWatcher,
    read_labels=activity.read_labels,
    metrics_switch="return_perf_metrics: true",
    kv_capacity=activity.KV_CAPACITY,
    forced=r"FORCE_NUM_ACCEPTED_TOKENS\W{1,4}(?:[1-9]|0\.\d*[1-9])",
    no_metrics_hint=" Its config also needs return_perf_metrics: true.",
)
