"""Setups on which the commands could most easily disagree, or give a figure that does not hold."""

import csv
import json
import shlex
from pathlib import Path

import pytest

import specplan
from specplan import SpecplanError, capacity, compare, recommend, schedule

STORED = Path(__file__).parents[1] / "fixtures" / "v1"


@pytest.fixture
def qwen(examples):
    return {"model": examples / "qwen3-32b.json", "gpu": "h200", "engine": "vllm"}


@pytest.fixture
def llama(examples):
    return {"model": examples / "llama-3.1-8b.json"}


def flags(settings):
    return [word for key, value in settings.items() for word in (f"--{key.replace('_', '-')}", value)]


def words(plan):
    return shlex.split(plan.engine_settings.command.replace("\\\n", " "))


def test_plain_decoding_keeps_the_layouts_that_the_method_cannot_use(data):
    load = {"prompt_tokens": "1k", "output_tokens": "8k", "requests_per_s": 20}
    server = {"model": data / "configs/deepseek-ai--DeepSeek-R1.json", "gpu": "h200", "engine": "sglang"}
    ngram, mtp = (capacity(**server, **load, method=method) for method in ("ngram", "mtp"))
    assert ngram.baseline == mtp.baseline
    assert ngram.baseline.attention_dp > 1
    assert ngram.best == ngram.baseline
    assert "--attn-dp-size" in words(ngram)


def test_following_a_bare_plans_advice_gives_what_it_promised(qwen):
    load = qwen | {"prompt_tokens": "8k", "output_tokens": 128, "batch": 16}
    promised = {one.method: one for one in recommend(**load).methods}["draft-model"]
    plan = recommend(**load, method="draft-model")
    assert promised.speedup == plan.speedup == plan.end_to_end.speedup < 1.2 < 1.5 < plan.decode_speedup
    assert compare(**load).entries[0].speedup < 1.3


def test_a_variant_is_costed_with_its_own_experts(examples, tmp_path):
    mac = {"gpu": "m4-max", "weight_dtype": "Q4_K_M", "batch": 4}
    search = specplan.design(model=examples / "new-moe.yaml", **mac, vary="experts", emit=tmp_path)

    def tokens_per_s(variant):
        plan = recommend(model=variant.config, **mac, method=search.method)
        return plan.speedup / plan.baseline_step_s

    original, *variants = (one for one in search.variants if one.config)
    assert variants
    for one in variants:
        assert one.gain == pytest.approx(tokens_per_s(one) / tokens_per_s(original))


def test_a_variant_that_is_written_as_another_family_keeps_its_acceptance(llama, tmp_path):
    server = {"gpu": "h200", "batch": 16, "context": "32k", "method": "eagle3", "tp": 1}
    search = specplan.design(**llama, **server, vary="linear_layers", emit=tmp_path)
    variant = next(one for one in search.variants[1:] if one.config)
    assert specplan.inspect_model(model=variant.config).model_type != "llama"
    assert recommend(model=variant.config, **server).speedup == pytest.approx(variant.speedup, rel=0.002)


@pytest.mark.parametrize("cards", [{"gpu": "3090", "layer_split": 4}, {"gpu": "g6e.12xlarge"}])
def test_every_card_of_a_layer_split_is_counted_and_paid_for(examples, cards):
    server = {"model": examples / "llama-3.1-70b.json", "weight_dtype": "Q4_K_M", "method": "draft-model"}
    fleet = capacity(**server, **cards, requests_per_s=0.03, gpu_price=1).best
    assert fleet.gpus == 4 * fleet.replicas == recommend(**server, **cards).gpus * fleet.replicas
    assert fleet.cost_per_million_tokens == pytest.approx(1e6 * fleet.gpus / (3600 * 0.03 * 512))


def test_no_command_plans_a_batch_that_the_engine_refuses(llama):
    server = llama | {"gpu": "h200", "engine": "transformers", "method": "ngram", "alpha": 0.8}
    need = capacity(**server, requests_per_s=5, max_time_per_token_ms=30)
    assert all(one.batch == 1 for one in [need.best, *need.frontier] if one.draft_length)
    assert [one.max_batch for one in schedule(**server).ranges if one.draft_length] == [1]


def test_every_command_searches_the_same_lengths(llama):
    server = llama | {"method": "mtp", "gpu": "4070 Ti Super", "weight_dtype": "IQ4_XS", "gpu_layers": 20}
    assert schedule(**server, max_batch=1).ranges[0].draft_length == recommend(**server).draft_length


def test_requests_in_prefill_elsewhere_are_among_the_batch(qwen):
    load = {"batch": 32, "prompt_tokens": "16k", "output_tokens": 64, "disaggregated": True, "tp": 2}
    request = recommend(**qwen, **load, method="eagle3").end_to_end
    requests_per_s = request.tokens_per_s_per_gpu * (2 + request.prefill_gpus) / 64
    assert requests_per_s * request.request_s == pytest.approx(32)


def test_a_decode_server_is_costed_and_exported_at_the_batch_that_decodes(qwen):
    server = qwen | {
        "method": "eagle3",
        "prompt_tokens": "16k",
        "output_tokens": 64,
        "disaggregated": True,
        "tp": 2,
    }
    plan = recommend(**server, batch=64)
    request = plan.end_to_end
    assert plan.memory.kv_tokens < 64 * 16_384
    assert plan.engine_settings
    assert plan.baseline_step_s == pytest.approx(request.baseline_time_per_token_s)
    assert plan.decode_speedup == pytest.approx(request.baseline_time_per_token_s / request.time_per_token_s)
    assert capacity(**server, requests_per_s=50).engine_settings

    table = schedule(**server | {"prompt_tokens": "4k"})
    exported = json.loads(table.engine_settings.text)["num_speculative_tokens_per_batch_size"]
    point = recommend(
        **server | {"prompt_tokens": "4k"}, batch=table.ranges[0].max_batch, draft_length=exported[0][2]
    )
    decoding = point.scenario.batch * (
        1 - point.end_to_end.time_to_first_token_s / point.end_to_end.request_s
    )
    assert exported[0][1] == pytest.approx(decoding, abs=2)


def test_an_assumed_mtp_layer_costs_what_a_real_one_does(llama, config):
    server = {"method": "mtp", "gpu": "g6e.12xlarge", "weight_dtype": "Q4_K_M", "draft_length": 5}
    real = recommend(model=config(num_nextn_predict_layers=1), **server)
    assert recommend(**llama, **server).speedup == pytest.approx(real.speedup, rel=0.005)


def test_a_bare_plan_for_images_says_that_its_acceptance_is_of_text(llama):
    assert "acceptance is for text" in " ".join(recommend(**llama, gpu="h100", workload="image").warnings)


def test_past_a_full_cache_a_step_is_that_of_the_requests_that_run(qwen):
    plan = recommend(**qwen, method="eagle3", batch=128, context="32k")
    running = plan.memory.baseline_kv_tokens // 32_768
    assert running < 128
    alone = recommend(**qwen, batch=running, context="32k", tp=plan.tp)
    assert plan.baseline_step_s == pytest.approx(alone.baseline_step_s)
    assert "a speedup counts the wait" in " ".join(plan.warnings)


def test_compare_takes_the_methods_of_the_engine_that_a_type_implies(llama):
    methods = {one.method for one in compare(**llama, gpu="4090", weight_dtype="Q4_K_M").entries}
    assert methods == {"draft-model", "eagle3", "mtp", "dflash", "dspark", "ngram"}


def test_a_latency_goal_in_a_check_is_judged_on_chat(qwen, tmp_path):
    server = qwen | {"model": str(qwen["model"]), "method": "ngram", "batch": 64}
    (tmp_path / "specplan.yaml").write_text(json.dumps(server | {"checks": {"max_time_per_token_ms": 25}}))
    (finding,) = specplan.check(tmp_path).findings
    assert finding.value == pytest.approx(
        1e3 * recommend(**server, workload="chat").end_to_end.time_per_token_s
    )


def test_decoding_alone_gives_the_figure_for_chat_beside_it(qwen):
    server = qwen | {"method": "eagle3", "batch": 64}
    plan = recommend(**server)
    chat = recommend(**server, workload="chat", draft_length=plan.draft_length)
    assert plan.chat_speedup == chat.speedup < plan.speedup
    assert chat.chat_speedup is recommend(**server | {"batch": 1}).chat_speedup is None


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm", "transformers"])
@pytest.mark.parametrize("weight_dtype", ["fp8", "int4"])
def test_a_command_never_serves_other_weights_than_those_costed(llama, engine, weight_dtype):
    plan = recommend(**llama, gpu="h200", engine=engine, method="draft-model", weight_dtype=weight_dtype)
    command = plan.engine_settings.command
    converted = weight_dtype == "fp8" and engine in ("vllm", "sglang")
    assert ("--quantization fp8" in command) == (str(llama["model"]) in command) == converted
    assert (f"YOUR_MODEL_IN_{weight_dtype.upper()}" in command) != converted


@pytest.mark.parametrize("batch", [2, 16])
def test_llama_cpp_is_given_room_for_the_longest_requests_of_the_traffic(llama, tmp_path, batch):
    lengths = [(200, 100)] * 150 + [(1500, 400)] * 49 + [(30_000, 2000)]
    with (tmp_path / "log.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("prompt_tokens", "output_tokens"), *lengths])
    server = llama | {"gpu": "4090", "weight_dtype": "Q4_K_M", "method": "ngram", "batch": batch}
    plan = recommend(**server, traffic=tmp_path / "log.csv")
    command = words(plan)
    tokens = int(command[command.index("-c") + 1])
    assert tokens / (1 if "--kv-unified" in command else batch) >= 32_000
    assert tokens <= plan.memory.baseline_kv_tokens


def test_traffic_that_partly_passes_the_position_limit_is_counted(qwen, tmp_path):
    (tmp_path / "log.csv").write_text("prompt_tokens,output_tokens\n" + "60000,100\n" * 20 + "500,100\n" * 80)
    assert "20% of the traffic's requests" in " ".join(
        recommend(**qwen, traffic=tmp_path / "log.csv").warnings
    )


@pytest.mark.parametrize("key", ["prompt_tokens", "context", "traffic"])
def test_requests_that_a_server_refuses_get_no_fleet_and_no_command(qwen, tmp_path, key):
    (tmp_path / "log.csv").write_text("prompt_tokens,output_tokens\n" + "100000,512\n" * 9)
    long = {key: str(tmp_path / "log.csv") if key == "traffic" else "100k"}
    load = qwen | long | {"model": str(qwen["model"]), "output_tokens": 512, "method": "eagle3"}
    (tmp_path / "specplan.yaml").write_text(json.dumps(load | {"checks": {"min_speedup": 0.5}}))
    assert not specplan.check(tmp_path).passed
    with pytest.raises(SpecplanError, match="limit of 40,960 positions"):
        capacity(**load, requests_per_s=1)
    assert recommend(**load).engine_settings is None


@pytest.mark.parametrize(
    "command",
    [
        ["recommend", "--gpu", "l4", "--tp", 1],
        ["schedule", "--gpu", "l4", "--tp", 1],
        ["compare", "--gpu", "l4", "--tp", 1],
        ["schedule", "--gpu", "h200", "--max-time-per-token-ms", 0.1],
        ["capacity", "--gpu", "h200", "--requests-per-s", 1, "--max-time-per-token-ms", 0.1],
    ],
)
def test_a_table_of_what_cannot_be_had_is_refused(cli, qwen, command):
    done = cli(*command, "--model", qwen["model"], "--method", "eagle3", "--format", "csv")
    assert (done.code, done.out) == (2, "")
    assert "There is no table" in done.err


@pytest.mark.parametrize("how", [["--format", "csv"], []])
def test_a_file_named_csv_holds_csv(cli, qwen, tmp_path, how):
    cli("recommend", *flags(qwen), "--method", "eagle3", *how, "--output", tmp_path / "plan.csv")
    with (tmp_path / "plan.csv").open(newline="") as file:
        assert next(csv.DictReader(file))["draft_length"] == "0"


def test_a_check_fails_once_the_design_loses_the_layers_that_draft(config, tmp_path):
    def passes(layers):
        design = {"model": str(config(num_nextn_predict_layers=layers)), "method": "mtp"}
        (tmp_path / "specplan.yaml").write_text(json.dumps(design | {"checks": {"min_speedup": 1.2}}))
        return specplan.check(tmp_path).passed

    assert passes(1)
    assert not passes(0)


@pytest.mark.parametrize(
    "blank", ["  min_speedup:", "  min_speedup:   # later", "  {min_speedup: , max_gpus: 1}"]
)
def test_a_check_with_no_limit_is_refused(config, tmp_path, blank):
    start = f"model: {config()}\nmethod: eagle3\nchecks:\n"
    (tmp_path / "specplan.yaml").write_text(f"{start}{blank}\n")
    with pytest.raises(SpecplanError, match="line 4: min_speedup has no limit"):
        specplan.check(tmp_path)
    (tmp_path / "specplan.yaml").write_text(f"{start}  min_speedup: null\n  max_gpus: 1\n")
    assert specplan.check(tmp_path).passed


def test_an_engines_version_is_read_as_it_is_printed_or_refused(llama):
    def plan(version):
        mac = llama | {"gpu": "m4-max", "weight_dtype": "Q4_K_M", "method": "eagle3"}
        return recommend(**mac, engine_version=version).candidates

    assert plan("version: 13000 (abc1234)") == plan("b13000") == plan(None) != plan("version: 9430 (1.2abc3)")
    for settings in ({"gpu": "m4-max"}, {"gpu": "h200", "engine": "vllm"}):
        with pytest.raises(SpecplanError, match="'garbage' names no build"):
            recommend(**llama, **settings, engine_version="garbage")


def test_a_stored_plan_of_version_1_keeps_both_of_its_speedups():
    stored = json.loads((STORED / "recommendation.json").read_text())
    plan = specplan.Recommendation.parse(stored)
    read = plan.model_dump(mode="json")
    assert (plan.schema_version, plan.gpus) == (2, stored["tp"])
    assert plan.speedup == stored["end_to_end"]["speedup"]
    for then, now in [(stored, read), *zip(stored["candidates"], read["candidates"], strict=True)]:
        assert (now["decode_speedup"], now["decode_speedup_range"]) == (
            then["speedup"],
            then["speedup_range"],
        )
    moved = {"schema_version", "speedup", "speedup_range", "candidates"}
    for key in stored.keys() - moved:
        assert read[key] == stored[key] or read[key].items() >= stored[key].items()
    assert specplan.Recommendation.parse(read) == plan


@pytest.mark.parametrize(("name", "loaded"), [("comparison.json", False), ("comparison-loaded.json", True)])
def test_a_stored_comparison_of_version_1_opens(name, loaded):
    stored = json.loads((STORED / name).read_text())
    ranking = specplan.Comparison.parse(stored)
    assert ranking.with_prefill is loaded
    for then, now in zip(stored["entries"], ranking.entries, strict=True):
        assert now.decode_speedup == then["speedup"]
        assert now.speedup == (None if loaded else then["speedup"])
        assert now.tokens_per_s_per_user == then["tokens_per_s_per_user"]


@pytest.mark.parametrize(
    ("result", "name"), [("Recommendation", "recommendation"), ("Comparison", "comparison")]
)
def test_a_stored_result_of_version_2_opens_whole(opens_whole, result, name):
    assert opens_whole(getattr(specplan, result), f"v2/{name}.json")
