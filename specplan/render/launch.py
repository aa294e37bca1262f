"""The parts of a validation's page that only `--launch` has."""

from pathlib import Path

from specplan.core.settings import ACCEPTANCE_KEYS
from specplan.core.units import seconds, times
from specplan.render.engine import show_engine_settings, specplan_command
from specplan.render.terminal import Page
from specplan.validation.report import Baseline, Launch, Run, Validation

_SHOWN_ESTIMATES = 12


def best_lengths_sentence(report: Validation) -> str:
    best = report.best_lengths
    if not any(one.draft_length for one in best):
        return "As measured, do not speculate: no draft length beat plain decoding."
    if len({one.draft_length for one in best}) == 1:
        gains = ", ".join(f"{times(one.speedup)} at batch {one.batch}" for one in best)
        return f"As measured, the best draft length is {best[0].draft_length}: {gains}."
    parts = (
        f"{one.draft_length} tokens at batch {one.batch} ({times(one.speedup)})"
        if one.draft_length
        else f"none at batch {one.batch}"
        for one in best
    )
    return f"As measured, it is best to draft {', '.join(parts)}."


def show_latencies(page: Page, baseline: Baseline, runs: list[Run]) -> None:
    if baseline.shape is None:
        return
    shape = f"{baseline.shape.prompt_tokens:,} tokens in and {baseline.shape.output_tokens:,} out"
    page.text(f"Under load, with {shape} (predicted → measured):", prefix="  ")
    named = [("plain", baseline.latency), *((str(run.draft_length), run.latency) for run in runs)]
    rows = [
        (
            name,
            f"{seconds(one.predicted_time_per_token_s)} → {seconds(one.time_per_token_s)}",
            f"{seconds(one.predicted_time_to_first_token_s)} → {seconds(one.time_to_first_token_s)}",
        )
        for name, one in named
        if one
    ]
    page.table(("Length", "Time per token", "Time to first token"), rows, ">>>")


def show_launches(page: Page, report: Validation) -> None:
    if report.runs and report.estimates:
        _show_estimates(page, report)
    if report.launches:
        page.heading("Launches" if report.baselines else "The first launches")
    causes: dict[str, int] = {}
    for number, launch in enumerate(report.launches, 1):
        page.text(_outcome(launch), prefix=f"  {number}. ")
        if not report.baselines:
            page.verbatim(f"     {launch.command}")
        cause = (launch.failure or "").replace(launch.log or "", "")
        if cause and (first := causes.setdefault(cause, number)) != number:
            page.text(f"As launch {first} did.", prefix=" " * 5)
            continue
        for line in (launch.failure or "").splitlines():
            page.text(line.strip(), prefix=" " * (7 if line.startswith(" ") else 5))
    if log := next((launch.log for launch in report.launches if launch.log), None):
        page.verbatim(f"  Their logs are in {Path(log).parent}")


def show_next_steps(page: Page, report: Validation) -> None:
    if report.engine_settings:
        show_engine_settings(page, report.engine_settings)
    if report.fitted_profile:
        fitted: dict[str, object] = {
            "gpu": report.fitted_profile,
            "method": report.method,
            "draft_length": None,
        }
        if report.saved_acceptance:
            fitted |= dict.fromkeys((*ACCEPTANCE_KEYS, "accept_length_at"))
            fitted["acceptance_from"] = report.saved_acceptance
        elif report.scenario.draft_length and (
            report.scenario.accept_length or report.scenario.accepted_share
        ):
            fitted["accept_length_at"] = report.scenario.accept_length_at or report.scenario.draft_length
        page.verbatim()
        page.text(
            "To plan other loads with what was measured here, change this, or give its flags to schedule:"
        )
        page.verbatim(specplan_command(["recommend"], report.scenario.model_copy(update=fitted)))


def _outcome(launch: Launch) -> str:
    facts = [f"Draft length {launch.draft_length}" if launch.draft_length else "Plain"]
    if launch.startup_s is not None:
        facts.append(f"ready in {launch.startup_s:.0f} s")
    if launch.kv_tokens:
        facts.append(f"a KV cache of {launch.kv_tokens:,} tokens")
    if launch.resumed:
        facts.append("resumed from an earlier run")
    if launch.failure:
        facts.append("failed")
    return f"{', '.join(facts)}."


def _show_estimates(page: Page, report: Validation) -> None:
    speedups = {(one.batch, one.draft_length): one.speedup for one in report.estimates}
    measured = {(run.batch, run.draft_length) for run in report.runs}
    batches = list(dict.fromkeys(batch for batch, _ in speedups))
    last = min(max(length for _, length in measured) + 2, _SHOWN_ESTIMATES)
    lengths = sorted({length for batch, length in speedups if length <= last or (batch, length) in measured})

    def cell(batch: int, length: int) -> str:
        return times(speedups[batch, length]) + ("*" if (batch, length) in measured else " ")

    page.heading("Speedups after the fit (* measured)")
    rows = [(str(length), *(cell(batch, length) for batch in batches)) for length in lengths]
    page.table(("Length", *(f"Batch {batch}" for batch in batches)), rows, ">" * (1 + len(batches)))
