"""Server logs and the summaries that benchmarks print. A line may have any prefix."""

import re
from dataclasses import replace

from specplan.core.acceptance import MeasuredAcceptance
from specplan.engines.metrics.averages import Averages
from specplan.engines.metrics.tally import Tally

_NUMBER = r"\d{1,18}(?:\.\d+)?"
_LIST = rf"{_NUMBER}(?:,\s*{_NUMBER})*"


def _after(label: str, line: str, pattern: str = _NUMBER) -> list[float]:
    """The numbers that follow a label, or none."""
    match = re.search(rf"{label}\s*({pattern})", line)
    return [float(number) for number in match[1].split(",")] if match else []


def _rounds(drafted: float, accepted: float, accept_length: float, positions: int) -> float:
    """A line's rounds, exactly where every draft was of full length, else from its rounded mean."""
    if positions and abs(1 + accepted * positions / drafted - accept_length) <= 0.0051:
        return drafted / positions
    return accepted / (accept_length - 1) if accept_length > 1 else 0


class VllmLog:
    """Each line covers one interval of one engine, so the lines add up."""

    def __init__(self) -> None:
        self._tally = Tally()
        self._averages = Averages()

    def read(self, line: str) -> None:
        length = _after("Mean acceptance length:", line)
        accepted, drafted = _after("Accepted:", line), _after("Drafted:", line)
        if not length:
            return
        self._averages.add(length[0])
        if accepted and drafted and drafted[0]:
            rates = _after("Per-position acceptance rate:", line, _LIST)
            rounds = _rounds(drafted[0], accepted[0], length[0], len(rates))
            if not rates or sum(rates) >= length[0] - 1.02:  # else the line was cut off
                self._tally += Tally.of_rates(rates, rounds, drafted[0], accepted[0])

    def acceptance(self, place: str, draft_length: int | None) -> MeasuredAcceptance | None:
        counts = self._tally if self._tally.drafted else self._averages
        return counts.acceptance(f"vLLM log in {place}", draft_length) if self._averages.weight else None


class VllmBenchSummary:
    """The table that `vllm bench serve` prints. Of several, the last stands."""

    def __init__(self) -> None:
        self._rows: dict[str, float] = {}

    def read(self, line: str) -> None:
        if match := re.search(rf"\b(Drafts|(?:Draft|Accepted) tokens|Position \d+):\s+({_NUMBER})\s*$", line):
            if match[1] == "Drafts":
                self._rows.clear()
            self._rows[match[1]] = float(match[2])

    def acceptance(self, place: str, draft_length: int | None) -> MeasuredAcceptance | None:
        counts = [self._rows.get(label) for label in ("Drafts", "Draft tokens", "Accepted tokens")]
        if None in counts:
            return None
        rates = [percent / 100 for label, percent in self._rows.items() if label.startswith("Position")]
        tally = Tally.of_rates(rates, *(count or 0 for count in counts))
        return tally.acceptance(f"vllm bench serve summary in {place}", draft_length)


class SglangLog:
    """Each line covers the same number of steps, so it counts for as many requests as were running."""

    def __init__(self) -> None:
        self._averages = Averages()

    def read(self, line: str) -> None:
        if length := _after("(?:accept len|Accept length):", line):
            rate, running = _after("accept rate:", line) or [0], _after("#running-req:", line) or [1]
            self._averages.add(length[0], rate[0], max(running[0], 1))
        elif steps := _after("speculative_num_steps['\"]?[=:]", line):
            tokens = _after("speculative_num_draft_tokens['\"]?[=:]", line) or [0]
            settings = int(steps[0]), int(tokens[0])
            # Means at two draft lengths cannot be pooled, so a restart with other settings starts afresh.
            if settings != (self._averages.num_steps, self._averages.num_draft_tokens):
                self._averages = Averages(num_steps=settings[0], num_draft_tokens=settings[1])

    def acceptance(self, place: str, draft_length: int | None) -> MeasuredAcceptance | None:
        if not self._averages.weight:
            return None
        return self._averages.acceptance(f"SGLang log in {place}", draft_length)


class LlamaCppLog:
    """A line for each request. Older builds leave out its mean length, but keep a running total of drafts."""

    def __init__(self) -> None:
        self._requests = Tally()
        self._last_rounds = 0.0
        self._totals: dict[str, Tally] = {}

    def read(self, line: str) -> None:
        if match := re.search(rf"\(\s*({_NUMBER}) accepted /\s*({_NUMBER}) generated\)", line):
            self._read_request(
                float(match[2]), float(match[1]), _after("mean (?:acceptance )?len(?:gth)? =", line)
            )
        elif rates := _after(r"acc per pos = \(", line, _LIST):
            self._requests += replace(Tally.of_rates(rates, self._last_rounds, 0, 0), rounds=0)
        elif match := re.search(r"statistics\s+([\w-]+): #calls\(b,g,a\) =\s*\d+\s+(\d+)", line):
            counts = [_after(f"#{name} =", line) for name in ("gen tokens", "acc tokens", "gen drafts")]
            if all(counts):
                self._totals[match[1]] = Tally(counts[0][0], counts[1][0], counts[2][0], float(match[2]))

    def _read_request(self, drafted: float, accepted: float, length: list[float]) -> None:
        rounds = _rounds(drafted, accepted, length[0], 0) if length else 0
        if length and not rounds:  # nothing was accepted: take its drafts to be as long as the others'
            seen = self._requests
            rounds = drafted * seen.rounds / seen.drafted if seen.drafted else drafted
        self._last_rounds = rounds
        self._requests += Tally(drafted, accepted, rounds)

    def acceptance(self, place: str, draft_length: int | None) -> MeasuredAcceptance | None:
        tally = self._requests
        total = sum(self._totals.values(), Tally())
        if total.drafted and not tally.rounds:
            tally = total if total.drafted >= tally.drafted else tally  # else the server was restarted
        elif total.drafted == tally.drafted:
            tally.steps = total.steps
        return tally.acceptance(f"llama.cpp log in {place}", draft_length) if tally.drafted else None
