"""Whisper drafted by a smaller Whisper, predicted and measured. Writes reports/speech.md.

Run `python -m benchmarks.speech` on an idle machine. It needs espeak-ng to speak its texts, uses the saved
profile of this CPU or else makes one, and takes about three minutes.
"""

import shutil
import subprocess
import tempfile
from pathlib import Path

import specplan
from benchmarks.local_runs import table, write_report
from specplan.core.units import seconds, times
from specplan.render.progress import showing_progress
from specplan.render.speech import speedups
from specplan.validation.report import Validation

LENGTHS = (2, 4, 6, 8)
TEXTS = (
    "The train to the coast leaves early in the morning, and it stops in every small town along the river. "
    "Most of the passengers are students, but in the summer there are many families with bags and bicycles.",
    "Put the flour in a large bowl and add the warm water slowly. Work the dough by hand until it is "
    "smooth, cover it with a cloth, and leave it somewhere warm until it has doubled in size.",
    "Thank you all for coming. Sales were better than we expected last month, although our costs "
    "went up as well. We will open the new office in the spring, if we can find enough people for it.",
    "Tomorrow will start cold and cloudy, with some rain in the north. The wind will drop in the afternoon, "
    "and most of the country can look forward to a dry and pleasant evening under clear skies.",
    "When a star has burned its fuel, it can no longer hold up its own weight. The centre falls in, the "
    "outer layers are thrown into space, and what remains is smaller than a city but heavier than the sun.",
    "I am calling about the order that I placed last week. The box came this morning, but one of the parts "
    "is missing and another is broken. Could you send me new ones, or should I return the whole thing?",
    "The old man walked down to the harbour every evening to watch the boats come in. He knew each one by "
    "the sound of its engine, and he could tell from the birds whether the day had been a good one.",
    "Before you install the update, save your work and close every other program. The computer will restart "
    "several times. Do not turn off the power until you see a message saying that everything is complete.",
    "The museum is closed on Mondays, but on every other day it opens at nine. Children may enter for free, "
    "and there is a guided tour of the main hall each afternoon, which lasts a little less than an hour.",
    "Our team played well in the first half and scored twice. After the break we grew tired, gave the ball "
    "away too often, and were lucky that the other side could not find the goal before the final whistle.",
    "Plant the seeds in early spring, in a place that gets plenty of sun. Water them lightly every morning, "
    "and when the young plants are as tall as your hand, move the strongest ones into the open garden.",
    "The doctor told her to rest for a week and to drink plenty of water. If the fever had not gone by "
    "Friday, she was to come back for a blood test, and to stay away from work until the results came.",
    "To reach the station, walk past the bank and turn left at the second corner. Cross the bridge, keep "
    "the park on your right, and you will see the entrance at the end of the street, beside the hotel.",
    "The council met last night to discuss the new road. Several people spoke against the plan, saying that "
    "it would bring more noise to the village, and the vote was put off until the end of next month.",
    "Bees find their way by the position of the sun. When one of them has found flowers, she returns to the "
    "hive and performs a dance that tells the others how far they must fly, and in which direction.",
    "I learned to play the piano from my grandmother, who lived in the house next to ours. She never raised "
    "her voice, but she would make me repeat a single line until I could play it with my eyes closed.",
)


def speak(folder: Path) -> list[str]:
    files = [str(folder / f"{number}.wav") for number in range(len(TEXTS))]
    for file, text in zip(files, TEXTS, strict=True):
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "160", "-w", file, text], check=True)
    return files


def both(predicted: float, measured: float, show) -> str:
    return f"{show(predicted)} → {show(measured)}"


def decoding(report: Validation) -> str:
    rows = [
        (
            run.draft_length,
            both(run.predicted_accept_length, run.accept_length, "{:.2f}".format),
            both(run.predicted_round_s, run.round_s, seconds),
            both(run.predicted_speedup, run.measured_speedup, times),
            "{:.2f} to {:.2f}".format(*run.measured_range),
            f"{run.error:+.0%}",
        )
        for run in report.runs
    ]
    return table(("Length", "Tokens a round", "Round time", "Speedup", "95% interval", "Error"), rows)


def whole_clips(report: Validation) -> str:
    rows = [
        (
            one.draft_length or "plain",
            both(one.predicted_encoders_s, one.encoders_s, seconds),
            both(one.predicted_total_s, one.total_s, seconds),
            both(*speedups(report.speech, one), times),
        )
        for one in report.speech.whole_clip
    ]
    return table(("Length", "Encoders", "Total", "Speedup"), rows)


def main() -> None:
    if not shutil.which("espeak-ng"):
        raise SystemExit("Skipped: this needs espeak-ng to make its audio. Install it with apt or brew.")
    with tempfile.TemporaryDirectory() as folder, showing_progress():
        report = specplan.validate(audio=speak(Path(folder)), device="cpu", draft_lengths=LENGTHS)
    baseline, clips = report.baselines[0], report.speech.transcripts
    same = all(run.outputs == baseline.outputs for run in report.runs)
    write_report(
        "speech",
        "Speculative decoding of speech",
        report,
        f"{report.scenario.model} drafted by {report.scenario.draft}, batch 1, greedy. espeak-ng spoke "
        f"{len(TEXTS)} texts. {len(clips)} were timed, {sum(clip.duration_s for clip in clips):.0f} s in "
        "all, and acceptance was predicted from the others. A synthetic voice is not a person's, so measure "
        "acceptance on your own audio.",
        f"Every speculative transcript equals plain decoding's: {'yes' if same else '**no**'}. Recommended "
        f"length: {report.recommended_draft_length}. Verdict: {report.verdict}. {report.reason}",
        "## Decoding (predicted → measured)",
        f"A plain step: {both(baseline.predicted_step_s, baseline.step_s, seconds)}.",
        decoding(report),
        "## A whole clip (predicted → measured)",
        "The encoders take the same time for any clip up to 30 s, and speculation adds the drafter's. That "
        "column also holds the mel features, the projection into the cross-attention cache and the prompt.",
        whole_clips(report),
    )


if __name__ == "__main__":
    main()
