"""Invented results of the commands that measure, so that their pages can be tested without a run."""

from specplan.core.settings import Scenario
from specplan.hardware.profile import Profile
from specplan.validation.report import Baseline, Validation
from specplan.validation.verdict import Prediction, conclude, judged_run


def validation(**changes):
    """Two batch sizes. At the second, a server did not report its acceptance and gave one sample."""
    baselines = [
        Baseline(batch=1, context=120, tokens_per_s=10, step_s=0.1, predicted_step_s=0.095),
        Baseline(batch=8, context=120, tokens_per_s=50, step_s=0.16),
    ]

    def run(baseline, length, predicted, measured, accept_length, samples=(0.98, 1, 1.02), **evidence):
        tokens = 1 + 0.6 * length
        return judged_run(
            Prediction(length, predicted, tokens, tokens * baseline.step_s / predicted),
            baseline,
            tokens_per_s=measured * baseline.tokens_per_s,
            accept_length=accept_length,
            speedup_samples=[measured * sample for sample in samples],
            tolerance=0.15,
            **evidence,
        )

    runs = [
        run(baselines[0], 2, 1.52, 1.47, 2.15),
        run(baselines[0], 4, 1.71, 1.63, 3.3),
        run(baselines[0], 6, 1.60, 1.66, 4.5),
        run(baselines[0], 6, 1.75, 1.80, 3.9, dynamic=True),
        run(baselines[1], 2, 0.95, 0.91, None, samples=[1]),
    ]
    verdict, reason = conclude(runs, {1: 4}, True, 0.15)
    fields = {
        "verdict": verdict,
        "reason": reason,
        "lossless": True,
        "recommended_draft_length": 4,
        "baseline_tokens_per_s": 10,
        "tolerance": 0.15,
        "method": "draft-model",
        "acceptance_origin": "measured",
        "scenario": Scenario(model="large-model", draft="small-model"),
        "conditions": {"Device": "An invented CPU"},
        "baselines": baselines,
        "runs": runs,
    }
    return Validation(**fields | changes)


def profile(name="Invented GPU", kernel="cublas", tile_rows=64):
    """1 TB/s and 100 TFLOP/s, with kernels that pay for whole tiles of 64 rows."""
    rows = [1, 2, 4, 8, 16, 32, 64, 65, 128, 129, 256]

    def curve(weights):
        time_s = [5e-6 + max(2 * weights / 1e12, 128 * -(-count // 64) * weights / 1e14) for count in rows]
        return {"rows": rows, "time_s": time_s, "spread_s": [0.1 * one for one in time_s], "samples": 9}

    def measured(value):
        return {"value": value, "origin": "measured"}

    linear = {"kernel": kernel, "tile_rows": tile_rows, "by_weights": {n: curve(n) for n in (2**20, 2**26)}}
    contexts = {context: curve(8192 * context) for context in (512, 8192)}
    return Profile(
        name=name,
        sm_count=measured(100),
        memory_bytes=measured(2**35),
        bandwidth_bytes_per_s=measured(1e12),
        flops_per_s={"bf16": measured(1e14)},
        tile_rows=measured(64),
        measurements={
            "date": "2026-01-01",
            "torch_version": "2.13.0",
            "launch_s": 2e-6,
            "copy_bytes_per_s": 9e11,
            "bandwidth_spread": 0.01,
            "linear": {"bf16": linear},
            "attention": {"heads": 32, "head_dim": 128, "call_s": 5e-6, "by_context": contexts},
            "tile": {"kernel": kernel, "tile_rows": tile_rows, "curve": curve(2**26)},
        },
    )
