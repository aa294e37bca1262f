"""What `specplan validate --audio` adds to its page."""

from specplan.core.units import seconds, times
from specplan.render.terminal import Page
from specplan.validation.report import Speech, WholeClip


def speedups(speech: Speech, clip: WholeClip) -> tuple[float, float]:
    """The predicted and the measured speedup of a whole clip, over plain decoding at the same batch size."""
    plain = next(one for one in speech.whole_clip if one.batch == clip.batch)
    return plain.predicted_total_s / clip.predicted_total_s, plain.total_s / clip.total_s


def with_encoders(speech: Speech) -> str:
    drafted = [
        one for one in speech.whole_clip if one.draft_length and one.batch == speech.whole_clip[0].batch
    ]
    best = min(drafted, key=lambda one: one.total_s)
    predicted, measured = speedups(speech, best)
    return (
        f"With the encoders counted, a clip ran at {times(measured)} at length {best.draft_length} "
        f"(predicted {times(predicted)})."
    )


def show_speech(page: Page, speech: Speech) -> None:
    page.heading("A whole clip, encoders included (predicted → measured)")
    rows = [
        (
            str(one.batch),
            str(one.draft_length or "plain"),
            f"{seconds(one.predicted_encoders_s)} → {seconds(one.encoders_s)}",
            f"{seconds(one.predicted_total_s)} → {seconds(one.total_s)}",
            " → ".join(map(times, speedups(speech, one))) if one.draft_length else "-",
        )
        for one in speech.whole_clip
    ]
    page.table(("Batch", "Length", "Encoders", "Total", "Speedup"), rows, ">>>>>")


def show_transcripts(page: Page, speech: Speech) -> None:
    """For the terminal alone: a page gets saved and shared."""
    page.bullets(
        "Transcripts",
        [
            f"{one.file}, {one.start_s:.0f} to {one.start_s + one.duration_s:.0f} s: {one.text}"
            for one in speech.transcripts
        ],
    )
