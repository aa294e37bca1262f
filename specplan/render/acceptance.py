"""The page of `specplan acceptance`."""

from collections.abc import Sequence
from itertools import accumulate

from specplan.render.terminal import Page
from specplan.validation.acceptance_report import AcceptanceReport, GroupAcceptance

_BAR_WIDTH = 30
_TASK_LENGTHS = (1, 2, 3, 5, 8, 16)
_NAME_WIDTH = 20


def print_acceptance(report: AcceptanceReport) -> None:
    page, overall, curve = Page(), report.tasks[0], report.acceptance
    depth = min(4, len(overall.accept_lengths))
    positions, accepted_shares = overall.acceptance.per_position, _accepted_shares(overall)
    margin = "" if report.margin is None else f" (± {report.margin:.1%})"
    page.text(
        f"The first drafted token is accepted {positions[0]:.0%} of the time, and drafts of {depth} "
        f"give {overall.accept_lengths[depth - 1]:.2f} tokens a round{margin}.",
        "bold",
    )
    page.text(
        f"{report.model} drafted by {report.draft or report.method}, {report.sampling}: {curve.source}."
    )
    if curve.drafting_share < 1:
        page.text(f"{curve.drafting_share:.0%} of rounds have a draft. Accepted shares are of those rounds.")
    page.heading("By draft length")
    rows = [
        (
            str(length),
            f"{accept_length:.2f}",
            f"{accepted_shares[length - 1]:.0%}",
            f"{share:.0%}",
            "█" * round(share * _BAR_WIDTH),
        )
        for length, (accept_length, share) in enumerate(
            zip(overall.accept_lengths, positions, strict=True), 1
        )
    ]
    page.table(("Length", "Accept length", "Accepted/drafted", "Position", ""), rows, ">>>><")
    if len(report.tasks) > 1:
        tasks = sorted(report.tasks[1:], key=lambda task: -task.accept_lengths[-1])
        _groups(page, "Category", [(" ".join(str(task.category).split()), task) for task in tasks])
    if len(report.contexts) > 1:
        _groups(page, "Context", [(f"up to {one.context_up_to:,}", one) for one in report.contexts])
    page.notes(report.warnings)
    page.verbatim()
    page.text("To plan with it, give the file of --output to `specplan recommend` as --acceptance-from.")


def _accepted_shares(group: GroupAcceptance) -> list[float]:
    """Accepted / drafted at each length."""
    if not group.steps:
        return [total / length for length, total in enumerate(accumulate(group.acceptance.per_position), 1)]
    by_length = zip(group.accept_lengths, group.steps, group.drafted, strict=True)
    return [min((length - 1) * steps / max(drafted, 1), 1) for length, steps, drafted in by_length]


def _groups(page: Page, title: str, groups: Sequence[tuple[str, GroupAcceptance]]) -> None:
    depth = max(len(group.accept_lengths) for _, group in groups)
    lengths = [length for length in _TASK_LENGTHS if length <= depth]
    page.heading(f"Accept length by {title.lower()}")
    rows = [
        (
            name[:_NAME_WIDTH],
            f"{group.tokens:,}",
            *(f"{group.accept_lengths[:length][-1]:.2f}" for length in lengths),
        )
        for name, group in groups
    ]
    page.table((title, "Tokens", *(f"D = {length}" for length in lengths)), rows)
