"""How often a drafter is accepted on the user's own prompts, at every draft length."""

from collections.abc import Sequence
from typing import Any

from specplan.core.acceptance import MeasuredAcceptance
from specplan.core.errors import require_extra
from specplan.core.keywords import takes
from specplan.core.methods import Method
from specplan.core.notes import Notes
from specplan.core.records import Record, Result
from specplan.core.rows import Row
from specplan.core.settings import Scenario
from specplan.validation.prompts import read_prompts, split_prompts
from specplan.validation.settings import AcceptanceSettings

_FEW_TOKENS = 500


class CategoryAcceptance(Record):
    category: str | None
    """None for all the prompts together."""
    prompts: int
    tokens: int
    accept_lengths: list[float]
    """Tokens per round, the bonus included, at draft lengths 1, 2, ..."""
    acceptance: MeasuredAcceptance


class AcceptanceReport(Result):
    model: str
    draft: str | None
    method: Method
    sampling: str
    acceptance: MeasuredAcceptance
    """The acceptance over all the prompts. `--acceptance-from` reads this."""
    tasks: list[CategoryAcceptance]
    """All the prompts, then each category."""
    warnings: list[str]

    def _table(self, data: Row) -> list[Row]:
        return [
            {"category": task["category"], "draft_length": length, "accept_length": tokens}
            for task in data["tasks"]
            for length, tokens in enumerate(task["accept_lengths"], 1)
        ]


@takes(AcceptanceSettings)
def acceptance(**settings: Any) -> AcceptanceReport:
    """Measure how often a drafter is accepted, at every draft length, without timing anything.

    Example:
        report = specplan.acceptance(model="HuggingFaceTB/SmolLM2-135M-Instruct", method="ngram")
        print(report.tasks[0].accept_lengths)
    """
    parsed = AcceptanceSettings.parse(settings)
    require_extra("run", "Measuring acceptance")
    from specplan.profiler.profile_gpu import choose_device
    from specplan.validation.local.models import describe_sampling, load_models, read_configs, tokenize
    from specplan.validation.local.survey import survey

    prompt_notes = Notes()
    everything = read_prompts(parsed.prompts, prompt_notes)
    prompts = split_prompts(everything, parsed.max_prompts)[0]
    configs = read_configs(Scenario.parse(parsed.model_dump(include=set(Scenario.model_fields))))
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
