"""Judge a design file's rules, for CI."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from specplan.checks.baseline import USUAL_REGRESSION_PERCENT, StoredPlan, stored_plans
from specplan.checks.case import Case
from specplan.checks.design_file import DEFAULT_FILE, CaseReader, DeclaredScenario, naming, read_design
from specplan.checks.fixes import Fixer
from specplan.checks.result import CheckReport, Finding, Fix, Outcome
from specplan.checks.rules import RULES, RuleResult
from specplan.core.errors import SpecplanError
from specplan.core.files import as_path, at_home, keep_inputs, write_text
from specplan.core.names import Workload
from specplan.core.notes import Note, Notes
from specplan.core.progress import listener
from specplan.core.setting_types import as_list
from specplan.setup.input_files import input_files

_REGRESSION = "max_regression_percent"
_FLATTERED_BY_MORE_GPUS = {"min_speedup", "max_time_per_token_ms", "min_kv_tokens"}
_QUIET_SCENARIOS = 5
_STAGE_SCENARIOS = 25
_PathLike = str | os.PathLike[str]


def check(
    path: _PathLike = DEFAULT_FILE,
    *,
    baseline: _PathLike | None = None,
    save_baseline: _PathLike | None = None,
    deployment: _PathLike | list[_PathLike] | None = None,
) -> CheckReport:
    """Judge each rule of a design file in each of its scenarios.

    `baseline` is a saved result to compare with, in place of the one that the file names. `save_baseline`
    saves this result as the new baseline, and skips the comparison. `deployment` replaces the file's.

    Example:
        report = specplan.check("examples/check/passing.yaml")
        print(report.passed)
    """
    report = judge(path, baseline, save_baseline, [str(one) for one in as_list(deployment)])
    if save_baseline:
        write_text(Path(save_baseline), report.model_dump_json(indent=2) + "\n")
    return report


def judge(
    path: _PathLike, baseline: _PathLike | None, save_baseline: _PathLike | None, deployment: Sequence[str]
) -> CheckReport:
    """The report, not yet saved. A `save_baseline` that is one of the inputs is refused first."""
    file, notes = _design_path(path), Notes()
    scenarios, stored = read_design(file, deployment)
    for declared in scenarios:
        if not declared.checks:
            with naming(file, declared.name):
                raise SpecplanError(
                    f"There is nothing to check. Under `checks`, add any of {', '.join(RULES)}."
                )
    if baseline and save_baseline:
        raise SpecplanError(
            "--save-baseline writes a new baseline without comparing with the old one: leave out --baseline."
        )
    if save_baseline:
        named = (one for declared in scenarios for one in input_files(dict(declared.scenario), file.parent))
        keep_inputs(as_path(save_baseline, "save_baseline"), {file, *named})
    scenarios, plans = _with_baseline(
        scenarios, as_path(baseline, "baseline") if baseline else stored, bool(save_baseline), notes
    )

    reader, fixer = CaseReader(file), Fixer()
    findings, outcomes, plan_notes = [], [], {}
    for declared in _with_progress(scenarios):
        with naming(file, declared.name):
            case = reader.read(declared.name, declared.scenario, plans.get(declared.name))
            if "max_time_per_token_ms" in declared.checks:  # users wait for other requests' prefill too
                case = replace(case, inputs=replace(case.inputs, usual_workload=Workload.CHAT))
            findings += _findings(declared, case, fixer)
            if case.plannable:
                outcomes.append(_outcome(case))
                plan_notes[case.name] = _plan_notes(declared, case)
    if fixer.unsearched:
        notes.assume(
            "fix-search",
            f"The search for fixes stopped before the last {fixer.unsearched:,} failures, for which only "
            "earlier fixes were tried. Mend the first failures, and check again.",
        )
    notes.extend(_merged_notes(plan_notes))
    return CheckReport(
        passed=all(finding.passed for finding in findings),
        findings=findings,
        scenarios=outcomes,
        file=str(file),
        assumptions=notes.assumptions,
        warnings=notes.warnings,
    )


def _with_progress(scenarios: list[DeclaredScenario]) -> Iterator[DeclaredScenario]:
    """A stage for each group of scenarios, so that a log shows progress too. A short file shows none."""
    for index, declared in enumerate(scenarios):
        start = index - index % _STAGE_SCENARIOS
        end = min(start + _STAGE_SCENARIOS, len(scenarios))
        if len(scenarios) > _QUIET_SCENARIOS:
            if index == start:
                listener().stage(f"Checking scenarios {start + 1} to {end} of {len(scenarios)}")
            listener().reached((index - start) / (end - start))
        yield declared


def _design_path(path: _PathLike) -> Path:
    file = at_home(as_path(path, "path"))
    file = file / DEFAULT_FILE if os.path.isdir(file) else file  # noqa: PTH112 (Path's raises for a long name)
    if not os.path.lexists(file):
        raise SpecplanError(
            f"There is no design file at {file}. Name yours, or write one with `specplan init`."
        )
    return file


def _with_baseline(
    scenarios: list[DeclaredScenario], path: Path | None, saving: bool, notes: Notes
) -> tuple[list[DeclaredScenario], dict[str, StoredPlan]]:
    """Switch the regression rule on or off as the baseline requires, and read the baseline's plans."""
    if saving:
        notes.assume("baseline", "This result is the new baseline. It was not checked for a regression.")
        rules = [
            {rule: limit for rule, limit in one.checks.items() if rule != _REGRESSION} for one in scenarios
        ]
        return [replace(one, checks=own) for one, own in zip(scenarios, rules, strict=True)], {}
    if path and not any(_REGRESSION in one.checks for one in scenarios):
        notes.assume(
            "baseline",
            f"The time per token may rise {USUAL_REGRESSION_PERCENT:g}% above the baseline's "
            f"({_REGRESSION}).",
        )
        scenarios = [
            replace(one, checks=one.checks | {_REGRESSION: USUAL_REGRESSION_PERCENT}) for one in scenarios
        ]
    names = [one.name for one in scenarios if _REGRESSION in one.checks]
    return scenarios, stored_plans(path, names) if names else {}


def _findings(declared: DeclaredScenario, case: Case, fixer: Fixer) -> list[Finding]:
    if not case.plannable and "divisible_by_tp" not in declared.checks:
        _ = case.setup  # raises the planner's error for a tp that does not divide the heads
    results = {
        rule: RULES[rule].judge(case, limit)
        for rule, limit in declared.checks.items()
        if case.plannable or not RULES[rule].needs_plan
    }
    passing = [rule for rule, result in results.items() if result.passed]
    unjudged = RuleResult(
        False, None, f"Not judged: nothing can be planned until tp = {case.tp} divides the heads."
    )
    findings = []
    for rule in declared.checks:
        result = results.get(rule, unjudged)
        failed = rule in results and not result.passed
        fixes = fixer.fixes(declared, case, rule, result, passing) if failed else []
        file, line = _place(declared, case, rule, result, fixes)
        message = result.text
        if fixes:
            message += f" To pass, {'; or '.join(fix.description for fix in fixes)}."
        elif failed and not fixer.unsearched:
            message += " No single nearby change passes."
        findings.append(
            Finding(
                rule=rule,
                scenario=declared.name,
                passed=result.passed,
                message=message,
                value=result.value,
                limit=declared.checks[rule],
                file=file,
                line=line,
                fixes=fixes,
            )
        )
    return findings


def _place(
    declared: DeclaredScenario, case: Case, rule: str, result: RuleResult, fixes: list[Fix]
) -> tuple[str, int | None]:
    """The file and line to report: those of the first fix, or of the config for a rule about sizes."""
    source = case.source
    written = [(edit.file, edit.line) for fix in fixes for edit in fix.edits if edit.line]
    if result.fault and not result.passed and source.file:
        line = source.place(source.template.keys[result.fault])[1]
        in_config = [place for place in written if place[0] == str(source.file)]
        written = [*in_config, *([(str(source.file), line)] if line else []), *written]
    return next(
        iter(written), (str(declared.file), declared.line(f"checks.{rule}") or declared.line("checks"))
    )


def _outcome(case: Case) -> Outcome:
    speed = case.usable_speed
    return Outcome(
        name=case.name,
        model=case.target.name,
        gpu=case.setup.profile.name,
        tp=case.tp,
        draft_length=case.draft_length,
        speedup=speed.speedup if speed and case.setup.drafter else None,
        decode_speedup=speed.decode_speedup if speed and case.setup.drafter else None,
        time_per_token_s=speed.time_per_token_s if speed else None,
        tokens_per_s_per_gpu=speed.tokens_per_s_per_gpu if speed else None,
        with_prefill=case.with_prefill,
        gpus=case.gpus,
        layer_split=case.setup.layout.layer_split,
        kv_tokens=case.memory.kv_tokens,
    )


def _plan_notes(declared: DeclaredScenario, case: Case) -> Notes:
    notes, stored, gpu = Notes(), case.baseline, case.setup.profile.name
    if not case.scenario.gpu:
        notes.assume("gpu", f"No gpu is given, so this is checked on {gpu}, whatever GPU this machine has.")
    if stored and stored.gpu and stored.gpu != gpu:
        notes.warn("baseline", f"The baseline was saved for {stored.gpu}, and this is checked on {gpu}.")
    count_is_held = case.scenario.tp or stored or "max_gpus" in declared.checks
    if not count_is_held and declared.checks.keys() & _FLATTERED_BY_MORE_GPUS:
        notes.warn(
            "tp-not-set",
            f"Nothing holds the GPU count, so a design that grows would move to more GPUs and pass. "
            f"Set tp: {case.tp}, or add max_gpus.",
        )
    notes.assume("plan", *map(_with_keys, case.plan.assumptions))
    notes.warn("plan", *map(_with_keys, case.plan.warnings))
    return notes


def _merged_notes(by_scenario: dict[str, Notes]) -> Iterator[Note]:
    """Each note once. One that applies to only some scenarios starts with their names."""
    names: defaultdict[Note, list[str]] = defaultdict(list)
    for name, notes in by_scenario.items():
        for note in notes:
            names[note].append(name)
    for note, own in names.items():
        listed = ", ".join(own) if len(own) <= 6 else f"{', '.join(own[:5])} and {len(own) - 5} more"
        yield note._replace(text=f"{listed}: {note.text}") if len(own) < len(by_scenario) else note


def _with_keys(text: str) -> str:
    """Spell the flags in the planner's advice as design-file keys: --kv-dtype becomes kv_dtype."""
    return re.sub(r"(?<![\w-])--([a-z-]+)", lambda flag: flag[1].replace("-", "_"), text)
