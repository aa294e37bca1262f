"""JSON: benchmark results, the engines' own responses, and specplan's reports."""

import math
from collections import defaultdict
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

from specplan.core.acceptance import MeasuredAcceptance
from specplan.core.errors import SpecplanError
from specplan.core.records import Result
from specplan.engines.metrics.averages import Averages
from specplan.engines.metrics.tally import Tally

_SGLANG_RESPONSES = "SGLang responses"


class Documents:
    """Pools every object that holds acceptance, wherever in a document it is nested."""

    def __init__(self, place: str) -> None:
        self._place = place
        self._tallies: defaultdict[str, Tally] = defaultdict(Tally)
        self._histogram: list[float] = []  # of responses that do not say their draft length
        self._averages = Averages()
        self._report: MeasuredAcceptance | None = None

    def read(self, value: Any) -> None:
        if isinstance(value, dict) and not self._read_object(value):
            value = list(value.values())
        for child in value if isinstance(value, list) else ():
            self.read(child)

    def tally(self, draft_length: int | None = None) -> Tally:
        """A histogram stops at the most that was accepted, which may be less than `draft_length`."""
        depth = max(draft_length or 0, len(self._histogram) - 1)
        return sum(self._tallies.values(), Tally.of_histogram(self._histogram, depth * sum(self._histogram)))

    def acceptance(self, place: str, draft_length: int | None) -> MeasuredAcceptance | None:
        if self._report:
            return self._report
        if self._tallies:
            source = f"{' and '.join(self._tallies)} in {place}"
            return self.tally(draft_length).acceptance(source, draft_length)
        if self._averages.weight:
            return self._averages.acceptance(f"SGLang result in {place}", draft_length)
        return None

    def _read_object(self, item: Mapping[str, Any]) -> bool:
        if "schema_version" in item:
            self._report = self._from_report(item)
        elif item.get("spec_decode_num_drafts") is not None:
            self._tallies["vllm bench serve result"] += self._from_vllm_bench(item)
        elif "acceptance_histogram" in item:
            histogram = self._numbers(item, "acceptance_histogram")
            drafted = self._number(item, "num_draft_tokens") or None
            self._tallies["vLLM responses"] += Tally.of_histogram(histogram, drafted)
        elif item.get("spec_correct_drafts_histogram") or item.get("spec_num_proposed_drafts"):
            self._tallies[_SGLANG_RESPONSES] += self._from_sglang(item)
        elif "draft_n" in item:
            accepted = self._number(item, "draft_n_accepted")
            steps = max(self._number(item, "predicted_n") - accepted - 1, 0)  # the first token is prefill's
            self._tallies["llama.cpp timings"] += Tally(self._number(item, "draft_n"), accepted, steps=steps)
        else:
            return self._read_average(item)
        return True

    def _read_average(self, item: Mapping[str, Any]) -> bool:
        for key in ("spec_accept_length", "avg_spec_accept_length", "accept_length"):
            if length := self._number(item, key):
                weight = self._number(item, "spec_verify_ct") or 1
                self._averages.add(length, self._number(item, "spec_accept_rate"), weight)
                settings = item["server_info"] if isinstance(item.get("server_info"), dict) else item
                self._averages.num_steps = int(self._number(settings, "speculative_num_steps"))
                self._averages.num_draft_tokens = int(self._number(settings, "speculative_num_draft_tokens"))
                return True
        return False

    def _from_vllm_bench(self, item: Mapping[str, Any]) -> Tally:
        """Its own acceptance rate is a percentage and follows from the counts, so it is not read."""
        accepted = self._number(item, "spec_decode_accepted_tokens")
        tally = Tally.of_rates(
            self._numbers(item, "spec_decode_per_position_acceptance_rates"),
            self._number(item, "spec_decode_num_drafts"),
            self._number(item, "spec_decode_draft_tokens"),
            accepted,
        )
        tally.steps = max(
            self._number(item, "total_output_tokens") - accepted - self._number(item, "completed"), 0
        )
        return tally

    def _from_sglang(self, item: Mapping[str, Any]) -> Tally:
        histogram = self._numbers(item, "spec_correct_drafts_histogram")
        drafted = self._number(item, "spec_num_proposed_drafts")
        if not histogram:
            accepted = self._number(item, "spec_num_correct_drafts")
            return Tally(drafted, accepted, self._number(item, "spec_verify_ct"))
        if drafted:
            return Tally.of_histogram(histogram, drafted)
        self._histogram = [sum(pair) for pair in zip_longest(self._histogram, histogram, fillvalue=0)]
        return Tally()

    def _from_report(self, report: Mapping[str, Any]) -> MeasuredAcceptance:
        Result.parse({"schema_version": report["schema_version"]}, self._place)
        stored = report.get("acceptance")
        if not isinstance(stored, dict) or "source" not in stored:
            raise SpecplanError(
                f"{self._place} is a specplan file with no measured acceptance. Give a report of "
                "`specplan acceptance`, or of `specplan validate` with speculation."
            )
        known = {key: value for key, value in stored.items() if key in MeasuredAcceptance.model_fields}
        measured = MeasuredAcceptance.parse(known, self._place)
        warnings = list(measured.warnings)
        if report.get("acceptance_origin") == "forced":
            warnings.append("That report's acceptance was forced on random weights, not earned by a drafter.")
        return measured.model_copy(
            update={"source": f"specplan report in {self._place}", "warnings": warnings}
        )

    def _number(self, item: Mapping[str, Any], key: str) -> float:
        """0 where the key is absent."""
        return self._checked(key, item.get(key) or 0)

    def _numbers(self, item: Mapping[str, Any], key: str) -> list[float]:
        values = item.get(key) or []
        return [self._checked(key, value) for value in (values if isinstance(values, list) else [None])]

    def _checked(self, key: str, value: Any) -> float:
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not 0 <= number < 2**63:
            raise SpecplanError(f"{self._place}: {key} does not hold a count or a rate. Check the file.")
        return number
