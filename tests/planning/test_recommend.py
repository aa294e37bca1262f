import csv

import pytest

from specplan import SpecplanError, recommend, schedule
from specplan.core.settings import Scenario
from specplan.hardware.catalogue import load_profile


@pytest.fixture
def plan(examples):
    def make(model="llama-3.1-8b.json", **settings):
        return recommend(model=examples / model, **{"gpu": "h100-sxm"} | settings)

    return make


def mentions(texts, *words):
    return any(all(word in text for word in words) for text in texts)


class TestHardwareBasis:
    @pytest.mark.parametrize(
        ("heads", "kv_heads", "length"), [(32, 4, 15), (32, 1, 3), (28, 4, 17), (32, 32, 127), (256, 1, 0)]
    )
    def test_one_tile(self, plan, config, heads, kv_heads, length):
        result = plan(config(num_attention_heads=heads, num_key_value_heads=kv_heads, head_dim=128))
        assert (result.draft_length, result.basis, result.speedup) == (length, "hardware", None)
        assert (result.tile.rows, result.tile.group_size) == (128, heads // kv_heads)

    def test_a_large_batch_meets_the_ridge_first(self, plan):
        result = plan(batch=32, context=128)
        assert 200 < result.ridge.rows < 300  # 989 TFLOP/s over 3.35 TB/s is 295 on paper
        assert result.draft_length == result.ridge.rows // 32 - 1 < result.tile.draft_length == 31

    def test_the_ridge_does_not_cap_a_step_that_is_mostly_attention(self, plan):
        assert plan(batch=32, context="64k", tp=1).draft_length == 31

    def test_weight_only_formats_bring_the_ridge_sooner(self, plan):
        assert plan(weight_dtype="int4").ridge.rows < plan().ridge.rows / 2.5

    def test_the_tile_is_the_flags_else_the_engines(self, plan):
        assert plan(tile=64, engine="sglang").draft_length == 15
        assert plan(engine="llama.cpp", weight_dtype="Q8_0").tile.rows == 8
        unpacked = plan(engine="vllm", gpu="a100-sxm-80gb", attention_backend="flash_attn").tile
        assert (unpacked.rows, unpacked.group_size, unpacked.draft_length) == (64, 1, 63)

    def test_replicated_kv_heads_lower_the_group_size(self, plan, config):
        model = config(num_attention_heads=64, num_key_value_heads=4)
        assert [plan(model, tp=tp).tile.group_size for tp in (4, 8)] == [16, 8]

    def test_mtp_layers_are_suggested_and_nothing_is_exported(self, plan, config):
        result = plan(config(num_nextn_predict_layers=1), engine="vllm")
        assert (result.basis, result.methods[0].method, result.engine_settings) == ("hardware", "mtp", None)

    def test_the_least_tp_that_leaves_a_usable_cache_is_chosen(self, plan):
        assert [plan("llama-3.1-70b.json", gpu=gpu).tp for gpu in ("b200", "l40s")] == [1, 4]
        # 92% of two 80 GB cards holds the 141 GB of weights and one short sequence, but little else.
        tight = {"gpu": "h100-sxm", "engine": "vllm", "memory_fraction": 0.92}
        assert 2048 < plan("llama-3.1-70b.json", tp=2, **tight).memory.kv_tokens < 32_768
        assert plan("llama-3.1-70b.json", **tight).tp == 4
        too_small = plan("llama-3.1-70b.json", gpu="t4")
        assert (too_small.tp, too_small.memory.fits) == (8, False)
        assert mentions(too_small.warnings, "does not fit")


class TestSpeedupBasis:
    def test_the_answer_is_the_shortest_near_tie(self, plan):
        result = plan(method="eagle3", alpha=0.8)
        best = max(one.speedup for one in result.candidates)
        assert result.draft_length == min(
            one.draft_length for one in result.candidates if one.speedup >= 0.99 * best
        )
        for one in result.candidates:
            assert one.accept_length == pytest.approx(sum(0.8**i for i in range(one.draft_length + 1)))
            assert one.speedup == pytest.approx(one.accept_length * result.baseline_step_s / one.round_s)
        assert sum(share.time_s for share in result.breakdown) == pytest.approx(result.chosen.round_s)

    def test_a_drafter_as_slow_as_the_target_gives_zero(self, plan, examples):
        result = plan(draft=examples / "llama-3.1-8b.json", alpha=0.9)
        assert (result.draft_length, result.speedup, result.break_even_batch) == (0, 1, 1)

    def test_the_break_even_batch_is_where_the_length_starts_to_lose(self, plan):
        settings = {"method": "eagle3", "alpha": 0.6, "draft_length": 5, "context": 256, "tp": 1}
        batch = plan(**settings).break_even_batch
        assert plan(batch=batch - 1, **settings).speedup > 1 >= plan(batch=batch, **settings).speedup

    @pytest.mark.parametrize("tree_tokens", [None, 6, 32])
    def test_a_given_accept_length_is_the_one_used(self, plan, tree_tokens):
        result = plan(method="eagle3", accept_length=3.0, draft_length=5, tree_tokens=tree_tokens)
        assert result.chosen.accept_length == pytest.approx(3.0)
        assert result.chosen.verified_tokens == (tree_tokens or 6)

    def test_a_trees_nodes_count_against_the_tile(self, plan):
        assert plan(method="eagle3", tree_tokens=32).tile.utilization == 1
        assert plan(method="eagle3", tree_tokens=33).tile.utilization == 4 * 33 / 256

    def test_the_engine_is_given_the_tree_that_was_costed(self, plan):
        result = plan(method="eagle3", tree_tokens=64, draft_length=1, engine="sglang")
        assert result.chosen.verified_tokens == 17
        assert "--speculative-num-draft-tokens 17" in result.engine_settings.text

    def test_acceptance_alone_assumes_mtp_else_eagle3(self, plan, config):
        assert plan(alpha=0.7).method == "eagle3"
        assert plan(config(num_nextn_predict_layers=1), alpha=0.7).method == "mtp"

    def test_with_no_published_acceptance_it_gives_the_break_even(self, plan):
        result = plan(method="layer-skip", exit_layer=8)
        assert (result.speedup, result.draft_length) == (None, 0)
        assert (
            1.25 < result.candidates[1].break_even_accept_length < 1.7
        )  # a quarter of the layers, and the head

    def test_the_range_widens_with_each_unknown(self, plan):
        def width(**settings):
            low, high = (result := plan(method="eagle3", draft_length=3, **settings)).speedup_range
            assert low < result.speedup < high
            return high / low - 1

        assert width(accept_length=2.6) < width(accept_length=2.6, gpu="h100-nvl") < width() / 1.5

    def test_the_drafter_costs_cache(self, plan, examples):
        memory = plan("llama-3.1-70b.json", draft=examples / "llama-3.1-8b.json", gpu="h200", tp=2).memory
        free_bytes = memory.baseline_kv_tokens * 160 * 1024  # 320 KiB a token, and 128 for the drafter
        assert memory.kv_tokens == pytest.approx((free_bytes - 8.03e9 - 2**30) / (224 * 1024), rel=0.01)

    def test_sequences_that_the_drafter_displaces_slow_everyone(self, plan, examples):
        settings = {
            "draft": examples / "llama-3.1-8b.json",
            "draft_length": 3,
            "batch": 12,
            "tp": 1,
            "gpu": "b200",
        }
        roomy, tight = (plan("llama-3.1-70b.json", memory_fraction=share, **settings) for share in (1, 0.88))
        assert tight.memory.kv_tokens < 12 * 2048 < tight.memory.baseline_kv_tokens
        assert tight.speedup < 0.8 * roomy.speedup
        assert mentions(tight.warnings, "KV cache does not fit")

    def test_flash_attention_2_turns_a_long_context_into_a_loss(self, plan):
        settings = {"method": "eagle3", "alpha": 0.6, "engine": "vllm", "gpu": "rtx-3090", "context": "32k"}
        theirs, ours = plan(attention_backend="flash_attn", **settings), plan(**settings)
        assert theirs.draft_length == 0
        assert mentions(theirs.warnings, "--attention-backend FLASHINFER")
        assert ours.speedup > 1.5
        assert ours.baseline_step_s <= theirs.baseline_step_s
        assert "--attention-backend FLASHINFER" in ours.engine_settings.command
        ran = {"alpha": None, "draft_length": 3, "accept_length": 2.2}
        for own in ({"engine_version": "0.28.0"}, {"measured_time_per_token_ms": 25}, ran):
            assert "--attention-backend" not in plan(**settings | own).engine_settings.command

    def test_pcie_makes_verifying_dearer_than_nvlink(self, plan):
        def reduce_s(gpu):
            shares = plan(method="ngram", draft_length=7, batch=32, tp=4, gpu=gpu).breakdown
            return next(share.time_s for share in shares if share.part == "all-reduce")

        assert reduce_s("l40s") > 5 * reduce_s("h100-sxm")

    def test_prefill_dilutes_a_short_reply(self, plan):
        short, long = (plan(method="eagle3", context="16k", output_tokens=tokens) for tokens in (16, 16_000))
        flops = 2 * 7e9 * 16_384 + 32 * 2 * 4096 * 16_384**2
        assert flops / 989e12 < short.end_to_end.prefill_s < 2.5 * flops / 989e12
        assert short.end_to_end.speedup < 1.15
        assert long.end_to_end.speedup == pytest.approx(long.speedup, rel=0.02)

    def test_acceptance_is_read_from_an_engines_log(self, plan, tmp_path):
        log = tmp_path / "server.log"
        log.write_text("Decode batch. accept len: 1.05, accept rate: 0.0167\n")
        result = plan(method="eagle3", acceptance_from=log, accept_length_at=3)
        assert result.acceptance.accept_length == pytest.approx(1.05, abs=0.01)
        assert mentions(result.warnings, "setup fault")


class TestWorkloads:
    def test_a_preset_is_shown_and_yields_to_a_flag(self, plan):
        result = plan(method="ngram", workload="agent", output_tokens=64)
        assert (result.scenario.context, result.end_to_end.output_tokens) == (32_768, 64)
        assert mentions(result.assumptions, "agent", "32,768")
        assert result.decode_speedup > plan(method="ngram", context="32k").speedup
        assert result.end_to_end.speedup == result.speedup < result.decode_speedup

    def test_guidance_doubles_the_rows(self, plan):
        image = plan(workload="image", batch=64)
        assert image.baseline_step_s == plan(batch=128, context=image.scenario.context).baseline_step_s


class TestMismatches:
    def test_a_head_for_another_target(self, plan, config):
        head = config(
            "head",
            architectures=["LlamaForCausalLMEagle3"],
            num_hidden_layers=1,
            max_position_embeddings=2048,
        )
        result = plan("qwen3-32b.json", draft=head, method="eagle", context=4096)
        assert "contradicts" in result.obstacle
        assert mentions(result.warnings, "drafter's position limit")
        assert "hidden size of 4,096" in plan("qwen3-32b.json", draft=head).obstacle
        assert not plan(draft=head).warnings

    @pytest.mark.parametrize("key", ["exit_layer", "draft_experts", "accept_length_at"])
    def test_a_setting_that_does_nothing(self, plan, key):
        assert mentions(plan(method="eagle3", **{key: 2}).warnings, key, "does nothing")

    def test_a_context_past_the_targets_limit(self, plan, config):
        model = config(max_position_embeddings=1024)
        assert plan(model).scenario.context == 1024
        assert mentions(plan(model, context=1025).warnings, "position limit")

    @pytest.mark.parametrize(
        ("settings", "message"),
        [
            ({"tp": 3}, "one of 1, 2, 4, 8, 16, 32"),
            ({"accept_length": 2.5}, "accept_length_at"),
            ({"alpha": 0.5, "accept_length": 2, "draft_length": 3}, "only one"),
            ({"alpha": float("nan")}, "alpha"),
            ({"batch": 0}, "batch"),
            ({"contxt": 5}, "Did you mean context"),
            ({"method": "eagle4"}, "eagle3"),
            ({"method": "ngram", "tree_tokens": 8}, "only chains"),
            ({"method": "eagle3", "tree_tokens": 4, "draft_length": 4}, "cannot be 4 deep"),
            ({"tree_tokens": 8}, "--method"),
            ({"method": "medusa", "engine": "vllm"}, "It has"),
        ],
    )
    def test_refusals(self, plan, settings, message):
        with pytest.raises(SpecplanError, match=message):
            plan(**settings)

    def test_a_block_drafters_depth_limit(self, plan, config):
        draft = config("dflash", architectures=["DFlashDraftModel"], num_hidden_layers=5, block_size=8)
        assert plan(draft=draft, alpha=0.99).draft_length == 7
        with pytest.raises(SpecplanError, match="at most 7"):
            plan(draft=draft, draft_length=8)


def test_every_decoder_in_the_corpus_is_planned(data):
    rows = list(csv.DictReader((data / "configs/expected.csv").open()))
    files = [next(iter(row.values())) for row in rows if row["kind"].endswith("decoder")]
    assert len(files) > 30
    for file in files:
        result = recommend(
            model=data / "configs" / file, gpu="h200", method="mtp", alpha=0.8, output_tokens=100
        )
        assert 0 < result.baseline_step_s < 0.1, file
        # A step of under a millisecond is mostly the engine's overhead, which drafting only adds to.
        assert 1 < result.speedup < result.chosen.accept_length or result.baseline_step_s < 1e-3, file


def test_a_cpu_profile_does_not_vouch_for_another_engines_kernels(plan, examples):
    settings = {"gpu": examples.parent / "tests/fixtures/v1/cpu-profile.yaml", "method": "ngram"}
    assert mentions(plan(**settings, engine="llama.cpp").warnings, "llama.cpp", "llama-bench")
    assert not mentions(plan(**settings).warnings, "--from-validation")


def test_a_saved_plan_drops_the_query_of_a_metrics_url():
    scenario = Scenario(model="m", acceptance_from="http://host:8000/metrics?token=secret")
    assert scenario.model_dump(mode="json")["acceptance_from"] == "http://host:8000/metrics"
    assert (
        Scenario(model="m", acceptance_from="a?.log").model_dump(mode="json")["acceptance_from"] == "a?.log"
    )


def test_a_profile_plans_as_its_file_does(examples, tmp_path):
    profile = load_profile("l4").model_copy(update={"name": "h200"})  # not the shipped one of that name
    (path := tmp_path / "mine.json").write_text(profile.model_dump_json())
    settings = {"model": examples / "llama-3.1-8b.json", "method": "eagle3"}
    assert recommend(**settings, gpu=profile).candidates == recommend(**settings, gpu=path).candidates
    assert schedule(**settings, gpu=profile).points == schedule(**settings, gpu=path).points
