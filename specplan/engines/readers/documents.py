"""Acceptance in JSON: benchmark results, the engines' own responses, and specplan's reports."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from specplan.core.acceptance import MeasuredAcceptance
from specplan.core.errors import SpecplanError
from specplan.core.records import Result
from specplan.core.settings import MAX_DRAFT_LENGTH
from specplan.engines.readers.runs import Runs
from specplan.engines.readers.tally import Tally

OWN_REPORT = "specplan report"
RANDOM_DATASETS = "random|prefix_repetition|generated-shared-prefix"
"""How the names begin of the benchmarks' data sets whose prompts are random tokens."""


@dataclass(frozen=True, slots=True)
class JsonObject:
    """A JSON object whose counts and rates are checked as they are read."""

    values: Mapping[str, Any]
    place: str

    def number(self, key: str) -> float:
        """0 where the key is absent. aiperf wraps a number in an object that also gives its unit."""
        value = self.values.get(key)
        return self._checked(key, (value.get("avg", value) if isinstance(value, dict) else value) or 0)

    def child(self, key: str) -> "JsonObject":
        """The object under `key`, or an empty one."""
        value = self.values.get(key)
        return JsonObject(value if isinstance(value, dict) else {}, self.place)

    def histogram(self, key: str) -> list[float]:
        """The counts for 0, 1, 2, ..., from a list or from a map that leaves out the empty bins."""
        bins = self.child(key).values
        if not bins:
            return self.numbers(key)
        counts = {int(self._checked(key, name)): self._checked(key, count) for name, count in bins.items()}
        if max(counts) > MAX_DRAFT_LENGTH:
            raise SpecplanError(
                f"{self.place}: {key} has drafts of over {MAX_DRAFT_LENGTH} tokens. Check it."
            )
        return [counts.get(index, 0) for index in range(max(counts) + 1)]

    def numbers(self, key: str) -> list[float]:
        values = self.values.get(key) or []
        return [self._checked(key, value) for value in (values if isinstance(values, list) else [None])]

    def _checked(self, key: str, value: Any) -> float:
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not 0 <= number < 2**63:
            raise SpecplanError(f"{self.place}: {key} does not hold a count or a rate. Check the file.")
        return number


def count_at(item: Any, *keys: str) -> int:
    """The positive whole number that `keys` lead to in nested objects, or 0 if there is none."""
    for key in keys:
        item = item.get(key) if isinstance(item, dict) else None
    return item if isinstance(item, int) and item > 0 else 0


ObjectReader = Callable[[JsonObject, "Documents"], bool]
"""Adds a JSON object's acceptance to the documents' pool, and returns whether it knew the object."""


class _OwnReport(Result):
    schema_version: int = 2
    """The newest of any report that holds an acceptance."""


class Documents:
    """Collects the acceptance of every object in some JSON values, however deeply it is nested."""

    def __init__(self, place: str, readers: Sequence[ObjectReader]) -> None:
        self.runs: defaultdict[str, Runs] = defaultdict(Runs)
        """By the kind of object, as messages name it."""
        self.histogram: list[float] = []
        """Rounds by the number of tokens accepted, from responses that do not give their draft length."""
        self.saw_random = False
        self._place, self._readers = place, readers
        self._report: MeasuredAcceptance | None = None

    def read(self, value: Any) -> None:
        if isinstance(value, dict) and not self._read_object(value):
            value = list(value.values())
        for child in value if isinstance(value, list) else ():
            self.read(child)

    def tally(self, draft_length: int | None = None) -> Tally:
        """All the counts, pooled: for the objects of one reply."""
        return sum((runs.tally() for runs in self.runs.values()), self._histogram_tally(draft_length))

    def _histogram_tally(self, draft_length: int | None) -> Tally:
        """A histogram ends at the longest accepted draft, so `draft_length` extends it."""
        depth = max(draft_length or 0, len(self.histogram) - 1)
        return Tally.of_histogram(self.histogram, depth * sum(self.histogram))

    def acceptance(self, place: str, draft_length: int | None) -> MeasuredAcceptance | None:
        if self._report:
            return self._report
        if self.histogram:
            return self.tally(draft_length).acceptance(f"SGLang responses in {place}", draft_length)
        # One run may be in a file twice, as responses and as their summary. The fuller counts are taken.
        totals = {kind: runs.tally() for kind, runs in self.runs.items()}
        for kind in sorted(totals, key=lambda kind: (-totals[kind].drafted, -totals[kind].steps)):
            runs = self.runs[kind]
            if acceptance := runs.acceptance(f"{kind} in {place}", draft_length):
                return acceptance
        return None

    def _read_object(self, values: Mapping[str, Any]) -> bool:
        if isinstance(values.get("schema_version"), int) and "aiperf_version" not in values:
            self._report = self._from_report(values)
            return True
        item = JsonObject(values, self._place)
        self.saw_random = self.saw_random or bool(re.match(RANDOM_DATASETS, str(values.get("dataset_name"))))
        return any(read(item, self) for read in self._readers)

    def _from_report(self, report: Mapping[str, Any]) -> MeasuredAcceptance:
        _OwnReport.parse({"schema_version": report["schema_version"]}, self._place)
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
        named = [report[key] for key in ("method", "draft") if isinstance(report.get(key), str)]
        drafter = " ".join(named) if report.get("method") else measured.drafter
        source = f"{OWN_REPORT} in {self._place}"
        settings = report["scenario"] if isinstance(report.get("scenario"), dict) else report
        found = {"source": source, "drafter": drafter, "model": str(settings.get("model") or "") or None}
        return measured.model_copy(update=found | {"warnings": warnings})
