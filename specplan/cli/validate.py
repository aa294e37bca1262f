"""`specplan validate`."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from specplan.cli.options import FORMAT, Output, PageFormat, with_settings
from specplan.cli.output import deliver
from specplan.core.errors import SpecplanError
from specplan.core.settings import ARRIVAL_KEYS
from specplan.validation.report import Verdict
from specplan.validation.settings import ValidationSettings


class _Terminated(KeyboardInterrupt):
    """SIGTERM, raised as Ctrl-C is, so that both keep what was measured."""


@contextmanager
def _interrupted_by_sigterm() -> Iterator[None]:
    def stop(*_: object) -> None:
        raise _Terminated("Stopped by SIGTERM.")

    if threading.current_thread() is not threading.main_thread():  # only it may handle signals
        yield
        return
    previous = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    except _Terminated:  # nothing had been measured
        raise typer.Exit(128 + signal.SIGTERM) from None
    finally:
        signal.signal(signal.SIGTERM, previous)


@with_settings(ValidationSettings, without=ARRIVAL_KEYS, repeatable=("audio", "batch"))
def command(
    more_audio: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,
    *,
    output_format: Annotated[PageFormat, FORMAT] = PageFormat.TERMINAL,
    output: Output = None,
    **settings: Any,
) -> None:
    """Predict, then run plain and speculative decoding and compare.

    With --launch it starts your own engine a few times, and also finds the best draft length on it. It can
    instead use two OpenAI-compatible servers that you started, or specplan's own runner. With no --model,
    the runner downloads a pair: SmolLM2-1.7B drafted by SmolLM2-135M on a CPU, and on a GPU one that fits
    and is predicted to gain.
    Exits with 1 if the run refutes the prediction or changes the output. After Ctrl-C it reports what it had
    measured, and exits with 2.

    \b
    Examples:
      specplan validate --launch --engine vllm --model Qwen/Qwen3-32B \\
          --draft my/eagle3-head --batch 1,8,32 --prompts mine.jsonl
      specplan validate
      specplan validate --model Qwen/Qwen3-8B --draft Qwen/Qwen3-0.6B \\
          --prompts mine.jsonl --batch 1,8 --output report.json
      specplan validate --model config.json --method eagle3 --random-weights
      specplan validate --model Qwen/Qwen3-32B --method eagle3 --batch 1,8,32 \\
          --baseline-url http://a:8000 --speculative-url http://b:8000
    """
    from specplan.render.progress import showing_progress
    from specplan.render.validate import print_validation
    from specplan.validation.validate import run_validation

    if more_audio and not settings["audio"]:
        raise SpecplanError(f"{more_audio[0]!r} has no flag before it. For a model, write --model first.")
    if more_audio:  # --audio a.wav b.wav
        settings["audio"] += more_audio
    with _interrupted_by_sigterm(), showing_progress():
        report = run_validation(settings, output)
    deliver(report, output_format, output, print_validation)
    if report.interrupted:
        raise SpecplanError(report.interrupted)
    raise typer.Exit(1 if report.verdict is Verdict.REFUTED else 0)
