"""Profile, predict and confirm on this CPU, and race transformers. Writes reports/cpu-loop.md.

Run `python -m benchmarks.cpu_loop` on an idle machine. It takes about ten minutes and 16 GB of memory.
"""

import time

import torch
from transformers import AutoModelForCausalLM

import specplan
from benchmarks.local_runs import DRAFT, TARGET, table, this_cpu, write_page
from specplan.core.methods import Method
from specplan.core.units import seconds, times
from specplan.render.progress import showing_progress
from specplan.runner.decoder import generate
from specplan.runner.pair import load_pair
from specplan.runner.records import Options
from specplan.validation.local.models import tokenize
from specplan.validation.prompts import read_prompts
from specplan.validation.report import Validation

LENGTHS = (2, 3, 4, 5, 6, 7, 15)
RACE_PROMPTS = 3
NEW_TOKENS = 64


def main() -> None:
    with showing_progress():
        start = time.perf_counter()
        profile = specplan.profile_gpu("cpu")
        profile_s = time.perf_counter() - start
        report = specplan.validate(
            model=TARGET, draft=DRAFT, device="cpu", draft_lengths=LENGTHS, max_new_tokens=NEW_TOKENS
        )
    kernel = profile.measurements.linear[report.scenario.weight_dtype].kernel
    ours, theirs = race(report.recommended_draft_length, kernel)
    baseline = report.baselines[0]
    write_page(
        "cpu-loop",
        "Profile, predict, confirm on a CPU",
        this_cpu(),
        f"{TARGET} drafted by {DRAFT}, batch 1. Prompts: {report.conditions['Prompts']}. Acceptance was "
        f"{report.conditions['Acceptance']}. The profile took {profile_s:.0f} s, and found "
        f"{profile.bandwidth_bytes_per_s.value / 1e9:.1f} GB/s.",
        table(("Figure", "Measured"), figures(report, ours / theirs)),
        f"Plain decoding ran at {baseline.tokens_per_s:.1f} tokens/s: {seconds(baseline.step_s)} a step, "
        f"against a predicted {seconds(baseline.predicted_step_s)}. Lossless: {report.lossless}. "
        f"Verdict: {report.verdict}.",
        table(
            (
                "Length",
                "Predicted",
                "Measured",
                "95% interval",
                "Error",
                "From acceptance",
                "From cost",
                "Tokens/s",
            ),
            [
                (
                    run.draft_length,
                    times(run.predicted_speedup),
                    times(run.measured_speedup),
                    "{:.2f} to {:.2f}".format(*run.measured_range),
                    f"{run.error:+.1%}",
                    f"{1 / run.acceptance_factor - 1:+.1%}",
                    f"{1 / run.cost_factor - 1:+.1%}",
                    f"{run.tokens_per_s:.1f}",
                )
                for run in report.runs
            ],
        ),
        f"Against transformers, the two take turns on the first {RACE_PROMPTS} built-in prompts, "
        f"{NEW_TOKENS} new tokens each, by the wall clock with prefill counted. Its assisted generation, "
        f"with float32 weights and its default settings, gave {theirs:.1f} tokens/s. specplan, with 16-bit "
        f"weights and float32 arithmetic, gave {ours:.1f}.",
    )


def figures(report: Validation, lead: float) -> list[tuple[str, ...]]:
    speedups = {0: 1.0} | {run.draft_length: run.measured_speedup for run in report.runs}
    recommended, best = report.recommended_draft_length, max(speedups, key=speedups.get)
    if recommended not in speedups:
        raise SystemExit(f"The recommended length here is {recommended}: add it to LENGTHS.")
    worst, regret = max(abs(run.error) for run in report.runs), 1 - speedups[recommended] / speedups[best]
    return [
        ("Predicted speedup against measured, at the worst length", f"{worst:.1%}"),
        (f"The recommended length ({recommended}) against the best ({best})", f"{regret:.1%}"),
        ("Speculative against plain decoding", times(speedups[recommended])),
        ("Tokens/s against transformers' assisted generation", times(lead)),
    ]


def race(draft_length: int, kernel: str) -> tuple[float, float]:
    """Our tokens/s, and transformers'."""
    pair = load_pair(TARGET, Method.DRAFT_MODEL, DRAFT, device=torch.device("cpu"), kernel_name=kernel)
    target, assistant = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in (TARGET, DRAFT)
    )

    def ours(prompt: list[int], tokens: int) -> int:
        return generate(pair.target, pair.drafter, [prompt], Options(tokens, draft_length)).tokens

    def theirs(prompt: list[int], tokens: int) -> int:
        ids = torch.tensor([prompt])
        output = target.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            assistant_model=assistant,
            max_new_tokens=tokens,
            do_sample=False,
        )
        return output.shape[1] - len(prompt)

    prompts = tokenize(TARGET, read_prompts(None)[:RACE_PROMPTS])
    written, took_s = dict.fromkeys((ours, theirs), 0), dict.fromkeys((ours, theirs), 0.0)
    for side in (ours, theirs):
        side(prompts[0], 4)  # warm up
    for prompt in prompts:
        for side in (ours, theirs):
            start = time.perf_counter()
            written[side] += side(prompt, NEW_TOKENS)
            took_s[side] += time.perf_counter() - start
    return written[ours] / took_s[ours], written[theirs] / took_s[theirs]


if __name__ == "__main__":
    main()
