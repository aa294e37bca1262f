import itertools
import json

import numpy as np
import pytest

from specplan import SpecplanError, compare, recommend, schedule
from specplan.core.methods import Method
from specplan.hardware.catalogue import load_profile, save_profile
from specplan.planning.ranges import smooth_choices
from specplan.planning.schedule import Schedule


@pytest.fixture
def qwen(examples):
    """The published run: EAGLE-3 at length 6 falls from 1.96 at batch 1 to 0.79 at batch 128."""
    return {
        "model": examples / "qwen3-32b.json",
        "method": "eagle3",
        "gpu": "h100-sxm-94gb",
        "context": 250,
        "accept_length": 2.33,
        "accept_length_at": 6,
    }


def test_ranges_cover_every_batch_and_shorten_to_zero(qwen):
    ranges = schedule(**qwen, max_batch=512).ranges
    assert (ranges[0].min_batch, ranges[-1].max_batch, ranges[-1].draft_length) == (1, 512, 0)
    assert 3 <= len(ranges) <= 6
    for before, after in itertools.pairwise(ranges):
        assert after.min_batch == before.max_batch + 1
        assert after.draft_length < before.draft_length


def test_each_range_is_near_the_best_length_at_both_ends(qwen):
    for one in schedule(**qwen).ranges:
        for batch in (one.min_batch, one.max_batch):
            settings = qwen | {"batch": batch, "tp": 1}
            scheduled = recommend(**settings, draft_length=one.draft_length).speedup
            assert scheduled >= max(0.92 * recommend(**settings).speedup, 1)


def test_differences_too_small_to_tell_are_merged():
    noise = np.random.default_rng(0).normal(0, 0.004, (256, 2))
    assert len(set(smooth_choices(np.column_stack([np.ones(256), 2 + noise])))) == 1


def test_a_long_context_keeps_speculation_worthwhile(qwen):
    result = schedule(**qwen | {"gpu": "b200", "tp": 8})
    short, long = (plan.points[-1] for plan in (result.contexts[0], result.contexts[-1]))
    assert len(result.contexts) == 8
    assert long.speedup > 1.2 * short.speedup
    assert result.contexts[0].kv_batch > 100 * result.contexts[-1].kv_batch


def test_the_latency_goal_is_met_at_its_batch_and_not_beyond(qwen):
    result = schedule(**qwen, max_time_per_token_ms=25)
    batch = result.latency_goal.max_batch

    def time_s(batch):
        length = next(one.draft_length for one in result.ranges if batch <= one.max_batch)
        plan = recommend(**qwen, batch=batch, draft_length=length, tp=1, workload="chat")
        return plan.end_to_end.time_per_token_s

    assert time_s(batch) <= 0.025 < time_s(batch + 1)
    assert result.latency_goal.baseline_max_batch == 0  # reading 64 GB takes longer than that


def test_vllm_is_given_the_same_table(qwen):
    result = schedule(**qwen, engine="vllm", max_batch=512)
    table = json.loads(result.engine_settings.text)["num_speculative_tokens_per_batch_size"]
    assert table == [[one.min_batch, one.max_batch, one.draft_length] for one in result.ranges]


def test_dynamic_depth_is_simulated_against_the_best_fixed_length(qwen):
    (gain,) = schedule(**qwen, max_batch=4, dynamic=True).dynamic
    assert gain.dynamic_speedup > 0.97 * gain.fixed_speedup > 1.5


def test_a_schedule_needs_an_acceptance(examples):
    with pytest.raises(SpecplanError, match="--alpha"):
        schedule(model=examples / "qwen3-32b.json", method="lookahead")


def test_a_stored_schedule_opens_whole(opens_whole):
    assert opens_whole(Schedule, "v1/schedule.json")


class TestCompare:
    def test_entries_are_recommends_answers_on_one_tp_fastest_first(self, examples):
        model = examples / "llama-3.1-70b.json"
        result = compare(model=model, method=["ngram", "eagle3"], gpu=["h100-sxm", "b200"])
        assert (result.tp, len(result.entries)) == (recommend(model=model, method="eagle3", gpu="h100").tp, 4)
        assert (result.entries[0].gpu, result.entries[0].method) == ("b200", "eagle3")
        for entry in result.entries:
            assert (
                entry.speedup
                == recommend(model=model, method=entry.method, gpu=entry.gpu, tp=result.tp).speedup
            )

    def test_the_break_even_accept_length_breaks_even(self, examples):
        settings = {
            "model": examples / "llama-3.1-70b.json",
            "draft": examples / "llama-3.1-8b.json",
            "gpu": "h200",
        }
        (entry,) = compare(**settings).entries
        even = recommend(
            **settings, draft_length=entry.break_even_at, accept_length=entry.break_even_accept_length
        )
        assert even.speedup == pytest.approx(1)

    def test_by_default_it_takes_every_method_that_can_apply(self, examples):
        entries = compare(model=examples / "llama-3.1-8b.json", gpu="h200").entries
        assert len(entries) == len(Method) - 1  # all but expert-skip
        unknown = [entry.speedup is None for entry in entries]
        assert unknown == sorted(unknown)
        assert {"lookahead", "layer-skip"} <= {entry.method for entry in entries if entry.speedup is None}

    def test_training_is_six_flops_a_weight_and_pays_back_from_the_time_saved(self, examples):
        (entry,) = compare(
            model=examples / "llama-3.1-70b.json",
            draft=examples / "llama-3.1-8b.json",
            gpu="h200",
            tp=2,
            training_tokens="1e12",
        ).entries
        gpu_s = 6 * 8.03e9 * 1e12 / (0.4 * 989e12)
        saved_s = 2 * (1 / entry.baseline_tokens_per_s_per_user - 1 / entry.tokens_per_s_per_user)
        assert entry.training.gpu_hours == pytest.approx(gpu_s / 3600, rel=0.002)
        assert entry.training.payback_tokens == pytest.approx(gpu_s / saved_s, rel=0.002)

    def test_a_head_also_pays_for_the_targets_forward_pass(self, examples):
        (entry,) = compare(
            model=examples / "llama-3.1-8b.json", method="eagle3", gpu="h200", training_tokens=10**9
        ).entries
        flops = 1e9 * (6 * (243 + 131 + 50) * 1e6 + 2 * 8.03e9)
        assert entry.training.gpu_hours == pytest.approx(flops / (0.4 * 989e12) / 3600, rel=0.002)


def test_a_schedule_says_which_settings_it_does_not_follow(qwen):
    warnings = " ".join(schedule(**qwen, batch=64, max_time_per_token_ms=20).warnings)
    assert "covers batches 1 to 256 (--max-batch)" in warnings
    assert "batch 1 only" in " ".join(schedule(**qwen | {"method": "ngram"}, engine="transformers").warnings)


def test_a_drafter_of_another_model_never_wins_a_comparison(config):
    stranger = config("stranger", num_hidden_layers=1, draft_vocab_size=32000, vocab_size=151936)
    result = compare(model=config(), draft=[stranger, config("own", num_hidden_layers=4)], gpu="h200")
    assert [(one.draft, one.matches) for one in result.entries] == [("own", True), ("stranger", False)]
    assert result.entries[1].speedup is None
    assert "stranger's drafts cannot be verified" in result.warnings[0]


def test_profiles_that_share_a_name_are_told_apart(config, tmp_path):
    save_profile(load_profile("l4").model_copy(update={"name": "h200"}), tmp_path / "mine.yaml")
    result = compare(model=config(), method="eagle3", gpu=iter([tmp_path / "mine.yaml", "h200", "h200"]))
    assert [one.gpu for one in result.entries] == ["h200", str(tmp_path / "mine.yaml")]


def test_one_methods_setting_draws_no_warning_from_the_others(config):
    assert compare(model=config(), gpu="h200", exit_layer=4).warnings == []
    assert "does nothing" in compare(model=config(), gpu="h200", method="ngram", exit_layer=4).warnings[0]
