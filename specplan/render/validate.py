"""The page of `specplan validate`."""

from collections.abc import Callable

from specplan.core.units import seconds, times
from specplan.render.launch import best_lengths_sentence, show_latencies, show_launches, show_next_steps
from specplan.render.speech import show_speech, show_transcripts, with_encoders
from specplan.render.terminal import Page
from specplan.validation.report import REQUESTS, Baseline, Run, TileStep, Validation, Verdict

_STYLES = {
    Verdict.CONFIRMED: "bold green",
    Verdict.REFUTED: "bold red",
    Verdict.INCONCLUSIVE: "bold yellow",
}
_MAX_DIVERGENCES = 8


def print_validation(report: Validation) -> None:
    page = Page()
    verdict = f"{report.verdict.capitalize()}. " if report.baselines else ""  # a dry run has none
    page.text(f"{verdict}{report.reason}", _STYLES[report.verdict])
    for sentence in (headline(report), losslessness(report)):
        if sentence:
            page.text(sentence)
    for baseline in report.baselines:
        show_batch(page, baseline, [run for run in report.runs if run.batch == baseline.batch])
    if report.speech:
        show_transcripts(page, report.speech)
    show_details(page, report)


def show_details(page: Page, report: Validation) -> None:
    if report.runs:
        _misses(page, report)
    page.bullets("The tile's step", [tile_step_sentence(step) for step in report.tile_steps])
    if report.speech:
        show_speech(page, report.speech)
    page.bullets("Where outputs differ", _divergences(report))
    show_launches(page, report)
    if report.conditions:
        page.heading("Conditions")
        page.fields(list(report.conditions.items()))
    page.notes(report.warnings, report.assumptions)
    show_next_steps(page, report)


def headline(report: Validation) -> str:
    if report.best_lengths:
        return best_lengths_sentence(report)
    decoding = _decoding_headline(report)
    return f"{decoding} {with_encoders(report.speech)}" if report.speech else decoding


def _decoding_headline(report: Validation) -> str:
    runs = [run for run in report.runs if run.batch == report.baselines[0].batch and not run.dynamic]
    if not runs:
        return ""
    best = max(runs, key=lambda run: run.measured_speedup)
    chosen = next((run for run in runs if run.draft_length == report.recommended_draft_length), None)
    fastest = f"The fastest length run, {best.draft_length}, gave {times(best.measured_speedup)}."
    if report.recommended_draft_length == 0:
        return f"The plan is not to speculate. {fastest}"
    if chosen is None:
        return fastest
    text = (
        f"The recommended draft length, {chosen.draft_length}, ran at {times(chosen.measured_speedup)} plain "
        f"decoding: {chosen.tokens_per_s:,.1f} tokens/s against {report.baseline_tokens_per_s:,.1f}."
    )
    return text if chosen is best else f"{text} {fastest}"


def losslessness(report: Validation) -> str:
    if report.acceptance_origin == "forced" and report.runs:
        return "Acceptance was forced, so this checks the costs and says nothing of the drafter's quality."
    if report.lossless is None:
        return "Outputs were not compared token for token." if report.runs else ""
    if not report.lossless:
        return "Not lossless: see where the outputs differ, below."
    if any(run.divergences for run in report.runs):
        return "Lossless except for near-ties that rounding decided, listed below."
    return "Lossless: every output equals plain decoding's."


def tile_step_sentence(step: TileStep) -> str:
    answer = {
        True: "The step was seen",
        False: "No step was seen",
        None: "Noise hides whether there is a step",
    }
    spread = ""
    if step.measured_range:
        spread = " (95% interval {:+.0%} to {:+.0%})".format(*(bound - 1 for bound in step.measured_range))
    return (
        f"{answer[step.seen]} at batch {step.batch}. Length {step.draft_length} is the longest that fits a "
        f"tile of {step.tile_rows} rows. With one token more, verifying went from {seconds(step.verify_s)} "
        f"to {seconds(step.next_verify_s)}: {step.measured_step - 1:+.0%}{spread}, against a predicted "
        f"{step.predicted_step - 1:+.0%}. With no tile, one token would add {step.even_step - 1:.0%}."
    )


def _or_dash(value: float | None, show: Callable[[float], str]) -> str:
    return "-" if value is None else show(value)


def length_name(run: Run) -> str:
    return "dynamic" if run.dynamic else str(run.draft_length)


def show_batch(page: Page, baseline: Baseline, runs: list[Run]) -> None:
    page.heading(f"Batch {baseline.batch}, about {baseline.context:,} tokens of context")
    predicted = f" (predicted {seconds(baseline.predicted_step_s)})" if baseline.predicted_step_s else ""
    unit = "a token, prefill included" if baseline.shape else "a step"
    step = f"{seconds(baseline.step_s)} {unit}{predicted}"
    page.text(f"Plain decoding: {baseline.tokens_per_s:,.1f} tokens/s, {step}.", prefix="  ")
    if runs:
        rows = [
            (
                length_name(run),
                times(run.predicted_speedup),
                times(run.measured_speedup),
                "{:.2f} to {:.2f}".format(*run.measured_range) if run.measured_range else "-",
                f"{run.error:+.0%}",
                f"{run.tokens_per_s:,.1f}",
                run.verdict,
            )
            for run in runs
        ]
        header = ("Length", "Predicted", "Measured", "95% interval", "Error", "Tokens/s", "Verdict")
        page.table(header, rows, ">>>>>><")
    show_latencies(page, baseline, runs)


def _misses(page: Page, report: Validation) -> None:
    def share(factor: float) -> str:
        return f"{1 / factor - 1:+.0%}"

    page.heading("Where the error comes from (predicted → measured)")
    rows = [
        (
            str(run.batch),
            length_name(run),
            " → ".join(
                _or_dash(one, "{:.2f}".format) for one in (run.predicted_accept_length, run.accept_length)
            ),
            _or_dash(run.acceptance_factor, share),
            " → ".join(_or_dash(one, seconds) for one in (run.predicted_round_s, run.round_s)),
            _or_dash(run.cost_factor, share),
        )
        for run in report.runs
    ]
    page.table(("Batch", "Length", "Tokens a round", "Acceptance", "Round time", "Cost"), rows, ">>>>>>")


def _divergences(report: Validation) -> list[str]:
    lines = []
    found = [(run, divergence) for run in report.runs for divergence in run.divergences]
    for run, divergence in sorted(found, key=lambda pair: bool(pair[1].near_tie)):
        unit = "character" if REQUESTS in report.conditions else "new token"
        line = (
            f"Batch {run.batch}, length {length_name(run)}, prompt {divergence.prompt + 1}, "
            f"{unit} {divergence.position + 1}"
        )
        if divergence.logit_gap is not None:
            kind = "a near-tie" if divergence.near_tie else "too wide for rounding"
            line += f": logit gap {divergence.logit_gap:.2g}, {kind}"
        lines.append(f"{line}.")
    if len(lines) > _MAX_DIVERGENCES:
        lines[_MAX_DIVERGENCES:] = [f"{len(lines) - _MAX_DIVERGENCES} more are in --format json."]
    return lines
