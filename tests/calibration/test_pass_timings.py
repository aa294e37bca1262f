"""Calibrating from llama-bench, llama-batched-bench and plain tables, and the plans that follow them."""

import json
from pathlib import Path

import pytest

import specplan
from specplan import SpecplanError

# Written by build 9222 on a busy machine, in a run for each format.
REAL = Path(__file__).parent.parent / "fixtures/llama-bench"
LLAMA = str(Path(__file__).parent.parent.parent / "examples/llama-3.1-8b.json")
LLAMA_1B = {
    "model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
    "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": True,
}  # fmt: skip
BUMPY_MS = {1: 10, 2: 11, 3: 12, 4: 30, 5: 31, 6: 13, 7: 40, 8: 50}


def bench_rows(times_ms, **changes):
    common = {
        "gpu_info": "NVIDIA GeForce RTX 3090", "backends": "CUDA", "model_filename": "m/llama-Q4_K_M.gguf",
        "model_size": 4912898304, "model_n_params": 8030261312, "n_ubatch": 512, "n_gpu_layers": 99,
        "type_k": "f16", "embeddings": True, "n_gen": 0, "n_depth": 2048,
    }  # fmt: skip
    return [common | {"n_prompt": n, "avg_ts": 1e3 * n / ms} | changes for n, ms in times_ms.items()]


@pytest.fixture
def write(tmp_path):
    def to_file(content, name="timings.txt"):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
        return tmp_path / name

    return to_file


def verify_ms(plan):
    return {one.verified_tokens: 1e3 * one.verify_s for one in plan.candidates}


@pytest.mark.parametrize("suffix", ["json", "jsonl", "csv", "md", "sql"])
def test_every_format_of_llama_bench_is_read(suffix):
    profile = specplan.calibrate(timings=REAL / f"bench.{suffix}")
    (curve,) = profile.pass_curves
    assert (profile.kind, curve.engine, curve.backend) == ("cpu", "llama.cpp", "cpu")
    assert (curve.parameters, curve.weight_bytes) == pytest.approx((134515008, 75785472), rel=1e-3)
    assert [(one.tokens, one.context, one.logits) for one in curve.timings] == [
        (1, 8, 1),
        (2, 8, 1),
        (1, 8, 1),
    ]


def test_a_pass_takes_its_tokens_over_the_speed():
    (curve,) = specplan.calibrate(timings=REAL / "bench.md").pass_curves
    assert [one.time_s for one in curve.timings] == pytest.approx([1 / 6.15, 2 / 6.67, 1 / 4.62])


@pytest.mark.parametrize(("suffix", "speeds"), [("md", (4.36, 5.64)), ("jsonl", (4.701701, 5.803165))])
def test_batched_bench_times_one_token_for_each_sequence(suffix, speeds):
    (curve,) = specplan.calibrate("m4", REAL / f"batched.{suffix}").pass_curves
    assert [(one.tokens, one.sequences, one.context) for one in curve.timings] == [(1, 1, 9), (1, 2, 9)]
    assert [one.time_s for one in curve.timings] == pytest.approx([1 / speeds[0], 2 / speeds[1]])


def test_a_long_prompt_is_timed_by_its_micro_batches(write):
    rows = bench_rows({512: 1280}, n_ubatch=4, n_depth=0, embeddings=False)
    (timing,) = specplan.calibrate(timings=write(rows)).pass_curves[0].timings
    assert (timing.tokens, timing.context, timing.logits, timing.time_s) == (4, 254, 0, pytest.approx(0.01))


def test_a_plan_follows_the_curve_with_its_bumps(write):
    profile = specplan.calibrate(timings=write(bench_rows(BUMPY_MS)))
    plan = specplan.recommend(model=LLAMA, gpu=profile, weight_dtype="Q4_K_M", method="mtp", alpha=0.8)
    assert (plan.gpu, plan.scenario.engine, plan.bench_command) == ("rtx-3090", "llama.cpp", None)
    assert {n: verify_ms(plan)[n] for n in BUMPY_MS} == pytest.approx(BUMPY_MS)
    assert verify_ms(plan)[16] > 60  # it goes on rising past the last timing
    assert plan.draft_length == 5
    assert not any("timings" in warning for warning in plan.warnings)


def test_verifying_pays_the_output_head_that_llama_bench_skips(write):
    profile = specplan.calibrate(timings=write(bench_rows({1: 10, 8: 20}, embeddings=False)))
    times = verify_ms(specplan.recommend(model=LLAMA, gpu=profile, weight_dtype="Q4_K_M"))
    assert times[1] == pytest.approx(10)
    assert 20.3 < times[8] < 23


def test_timings_at_two_contexts_give_attention_its_own_speed(write):
    rows = [*bench_rows({1: 10}, n_depth=0), *bench_rows({1: 42}, n_depth=32000)]
    profile = specplan.calibrate(timings=write(rows))
    plan = specplan.recommend(model=LLAMA, gpu=profile, weight_dtype="Q4_K_M", context=16000)
    assert verify_ms(plan)[1] == pytest.approx(26, rel=0.01)


@pytest.mark.parametrize(
    ("table", "steps"),
    [
        ("tokens,tokens_per_s\n1,30.0\n2,50.0\n3,75.0\n", {1: 1.2, 2: 1.2}),
        ("tokens,pass_ms\n1,8.0\n2,13.0\n3,15.5\n5,20.5\n8,28.0\n", {1: 1.625, 2: 1.9375, 4: 2.5625, 7: 3.5}),
        ("```csv\ntokens,ms\n1,8\n2,13\n```\n", {1: 1.625}),
        ('[{"tokens": 1, "pass_ms": 8}, {"tokens": 2, "pass_ms": 13,}]', {1: 1.625}),
        ("Tokens;Pass (ms)\n1;8,0\n2;13,0\n", {1: 1.625}),
        ("| tokens | time_s |\n|---|---|\n| 1 | 0.008 |\n| 2 | 0.013 |\n", {1: 1.625}),
    ],
)
@pytest.mark.parametrize("engine", [None, "llama.cpp"])
def test_a_plain_table_gives_the_cost_of_verifying_in_steps(write, table, steps, engine):
    plan = specplan.recommend(model=LLAMA, gpu=specplan.calibrate("a100", write(table)), engine=engine)
    costs = {one.draft_length: one.verify_s / plan.baseline_step_s for one in plan.candidates}
    assert {length: costs[length] for length in steps} == pytest.approx(steps)


def test_a_draft_model_follows_its_own_timings(write):
    small = {"model_filename": "d.gguf", "model_n_params": 1235814432, "model_size": 1313251456}
    rows = [*bench_rows(BUMPY_MS), *bench_rows({1: 5, 2: 5, 3: 7}, **small)]
    plan = specplan.recommend(
        model=LLAMA, draft=LLAMA_1B, gpu=specplan.calibrate(timings=write(rows)),
        weight_dtype="Q4_K_M", draft_dtype="Q8_0", alpha=0.8, draft_length=2,
    )  # fmt: skip
    assert plan.chosen.draft_s == pytest.approx(2 * 5e-3 + 7e-3)  # two drafts, and then the verified tokens


@pytest.mark.parametrize(
    ("changes", "settings", "warning"),
    [
        ({}, {"weight_dtype": "bf16"}, "4.58 GiB of weights"),
        ({"type_k": "q8_0"}, {"weight_dtype": "Q4_K_M"}, "a cache of q8_0"),
        ({"n_gpu_layers": 20}, {"weight_dtype": "Q4_K_M"}, "-ngl 20"),
        ({"model_n_params": 3e9}, {}, "not of llama-3.1-8b"),
        ({}, {"engine": "vllm"}, "are not used"),
    ],
)
def test_a_plan_that_differs_from_what_was_timed_says_so(write, changes, settings, warning):
    profile = specplan.calibrate(timings=write(bench_rows(BUMPY_MS, **changes)))
    assert any(warning in text for text in specplan.recommend(model=LLAMA, gpu=profile, **settings).warnings)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([*bench_rows({1: 9}), *bench_rows({1: 90}, n_gpu_layers=0)], "several values of n_gpu_layers"),
        (bench_rows({1: 9}, gpu_info="Adreno 750"), "with --gpu"),
        (bench_rows({1: 9}, n_gen=4), "-p 1-17"),
        (bench_rows({1: 9}) + bench_rows({2: 9}, avg_ts=None), "line 1: avg_ts"),
        ("tokens,pass_ms\n1,0.008\n", "line 2.*unit"),
        ("tokens,pass_ms\n1,8\n0,9\n", "line 3: tokens"),
        ("tokens,pass_ms\n1,fast\n", "line 2: pass_ms"),
        ("tokens,pass_ms\n", "no rows"),
        ("tokens,sequences,pass_ms\n3,2,9\n", "multiple"),
    ],
)
def test_faulty_timings_name_their_fault(write, content, message):
    with pytest.raises(SpecplanError, match=message):
        specplan.calibrate(timings=write(content))


def test_the_command_saves_a_profile_and_warns_of_what_is_missing(cli, write, tmp_path):
    log = "ggml_cuda_init: found 1 CUDA devices:\n" + "\n".join(map(json.dumps, bench_rows({512: 100, 1: 8})))
    done = cli("calibrate", "--timings", write(log), "--output", tmp_path / "mine.yaml")
    assert "add -p 1-17" in " ".join(done.out.split())
    plan = specplan.recommend(model=LLAMA, gpu=tmp_path / "mine.yaml", weight_dtype="Q4_K_M")
    assert verify_ms(plan)[1] == pytest.approx(8)


def markdown(speeds, **columns):
    head = {
        "model": "llama 8B Q4_K - Medium",
        "size": "4.58 GiB",
        "params": "8.03 B",
        "backend": "CUDA",
    } | columns
    rows = [
        [*head, "test", "t/s"],
        *([*head.values(), f"pp{n}", f"{speed} ± 0.1"] for n, speed in speeds.items()),
    ]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


@pytest.mark.parametrize(
    ("one", "other", "message"),
    [
        (markdown({1: 90}, fa="1"), markdown({2: 150}, fa="0"), r"flash_attn \(1 and 0\)"),
        (markdown({1: 90}, fa="1"), markdown({2: 150}), "flash_attn .1 and the default"),
        (markdown({1: 90}, fa="1"), bench_rows({2: 11}, flash_attn=False), "flash_attn"),
        (markdown({1: 90}), markdown({2: 150}, model="llama 8B Q4_0"), "model_type"),
        (bench_rows({1: 9}, build_commit="a"), bench_rows({2: 11}, build_commit="b"), "build_commit"),
        (bench_rows({1: 9}), bench_rows({2: 11}, gpu_info="NVIDIA GeForce RTX 4090"), "gpu_info"),
        (bench_rows({1: 9}), "tokens,pass_ms\n2,11\n", "program"),
        ("tokens,pass_ms\n1,30\n", "tokens,pass_ms\n1,60\n", "unlike setups"),
    ],
)
def test_unlike_runs_are_not_blended_in_two_files_or_in_one(write, one, other, message):
    with pytest.raises(SpecplanError, match=message):
        specplan.calibrate("3090", [write(one), write(other, "other.txt")])
    if type(one) is type(other) and "program" not in message:
        with pytest.raises(SpecplanError, match="that you serve with"):
            specplan.calibrate(
                "3090", write(one + (other.partition("\n")[2] if "unlike" in message else other))
            )


def test_like_runs_are_joined_whatever_their_format(write):
    files = [write(markdown({1: 90}, fa="1")), write(bench_rows({2: 12}, flash_attn=True), "more.json")]
    assert [one.tokens for one in specplan.calibrate("3090", files).pass_curves[0].timings] == [1, 2]


def test_timings_that_the_card_cannot_reach_are_refused(write):
    with pytest.raises(SpecplanError, match="no point between the thousands"):
        specplan.calibrate("3090", write("tokens;pass_us\n1;29.000\n2;31.000\n"))
    with pytest.raises(SpecplanError, match="times the rtx-3090, not the rtx-4090"):
        specplan.calibrate("4090", write(bench_rows(BUMPY_MS)))
    # Its layers are 4.2 GB in Q4_K_M and 14 GB in bf16, which take 4.5 and 15 ms at 936 GB/s.
    profile = specplan.calibrate("3090", write("tokens,pass_ms\n1,7\n"))
    assert specplan.recommend(model=LLAMA, gpu=profile, weight_dtype="Q4_K_M").baseline_step_s < 0.008
    with pytest.raises(SpecplanError, match=r"needs 14.9 ms just to read.*--weight-dtype"):
        specplan.recommend(model=LLAMA, gpu=profile)


def test_a_plan_in_another_type_does_not_take_the_timed_ones_speed(write):
    profile = specplan.calibrate(timings=write(bench_rows(BUMPY_MS)))
    plan = specplan.recommend(model=LLAMA, gpu=profile, weight_dtype="Q8_0")
    assert verify_ms(plan)[1] == pytest.approx(10 * 8.54 / 4.91, rel=0.02)  # the files' sizes in GB
