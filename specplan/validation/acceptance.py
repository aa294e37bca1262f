"""How often a drafter is accepted on the user's own prompts, at every draft length."""

from collections.abc import Sequence
from typing import Any

from specplan.core.errors import require_extra
from specplan.core.keywords import takes
from specplan.core.notes import Notes
from specplan.core.settings import Scenario
from specplan.validation.acceptance_report import AcceptanceReport, CategoryAcceptance
from specplan.validation.prompts import read_prompts, split_prompts
from specplan.validation.settings import AcceptanceSettings

_FEW_TOKENS = 500


@takes(AcceptanceSettings)
def acceptance(**settings: Any) -> AcceptanceReport:
    """Measure how often a drafter is accepted, at every draft length, without timing anything.

    The target answers `prompts`. With `replies`, its logged answers are replayed, and it does not run.

    Example:
        report = specplan.acceptance(model="HuggingFaceTB/SmolLM2-135M-Instruct", method="ngram")
        print(report.tasks[0].accept_lengths)
    """
    parsed = AcceptanceSettings.parse(settings)
    if parsed.replies:
        from specplan.validation.replies.replay import replay_log

        return replay_log(parsed, parsed.replies)
    require_extra("run", "Measuring acceptance")
    from specplan.profiler.profile_gpu import choose_device
    from specplan.validation.local.models import describe_sampling, load_models, read_configs, tokenize
    from specplan.validation.local.survey import survey

    prompt_notes = Notes()
    everything = read_prompts(parsed.prompts, prompt_notes)
    prompts = split_prompts(everything, parsed.max_prompts)[0]
    configs = read_configs(Scenario.parse(parsed.model_dump(include=set(Scenario.model_fields) - {"engine"})))
    tokens = tokenize(parsed.model, prompts)
    pair = load_models(configs, parsed, choose_device(parsed.device), None)
    surveyed = survey(pair, tokens, "prompts" if parsed.prompts else "built-in prompts")

    def task(category: str | None, indices: Sequence[int]) -> CategoryAcceptance:
        curve = surveyed.acceptance(indices)
        depths = range(1, len(curve.per_position) + 1)
        return CategoryAcceptance(
            category=category,
            prompts=len(indices),
            tokens=sum(surveyed.tokens[index] for index in indices),
            accept_lengths=[1 + curve.drafting_share * sum(curve.per_position[:depth]) for depth in depths],
            acceptance=curve,
        )

    tasks = [task(None, range(len(prompts)))]
    for category in dict.fromkeys(prompt.category for prompt in prompts if prompt.category is not None):
        tasks.append(task(category, [index for index, one in enumerate(prompts) if one.category == category]))
    warnings = prompt_notes.warnings
    if len(prompts) < len(everything):
        warnings.append(
            f"Only {len(prompts):,} of the {len(everything):,} prompts were used (--max-prompts)."
        )
    if tasks[0].tokens < _FEW_TOKENS:
        warnings.append(
            f"{tasks[0].tokens} tokens give only a rough curve. Add prompts, or raise --max-new-tokens."
        )
    return AcceptanceReport(
        model=parsed.model,
        draft=parsed.draft,
        method=pair.method,
        sampling=describe_sampling(pair.sampling),
        acceptance=tasks[0].acceptance,
        tasks=tasks,
        warnings=warnings,
    )
