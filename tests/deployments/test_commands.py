"""The server that each command costs is the user's."""

import json
from pathlib import Path

import pytest

import specplan
from specplan import SpecplanError

LOAD = {"gpu": "h100", "method": "eagle3", "alpha": 0.7}
DRAFTS = """-sc '{"method": "eagle3", "model": "/x/head", "num_speculative_tokens": %d}'"""


def plan(flags="", **settings):
    return specplan.recommend(deployment=f"vllm serve m.json {flags}", **LOAD | settings)


def test_flags_cost_what_the_same_settings_do():
    theirs = plan("-tp 2 -q fp8 --kv-cache-dtype fp8 --gpu-memory-utilization 0.5", batch=8)
    same = {"tp": 2, "weight_dtype": "fp8", "kv_dtype": "fp8", "memory_fraction": 0.5, "batch": 8}
    ours = specplan.recommend(model="m.json", engine="vllm", **LOAD, **same)
    assert (theirs.candidates, theirs.memory) == (ours.candidates, ours.memory)


def test_an_unstated_tp_is_one_and_is_not_searched():
    assert not specplan.recommend(deployment="vllm serve big.json", **LOAD).memory.fits


def test_the_servers_limits_are_costed():
    assert plan("--enforce-eager").baseline_step_s > plan().baseline_step_s
    wide = {"batch": 16, "draft_length": 3}
    small_graphs = plan("--max-cudagraph-capture-size 16", **wide)
    assert small_graphs.baseline_step_s == plan(**wide).baseline_step_s
    assert small_graphs.speedup < plan(**wide).speedup
    assert plan("--max-num-batched-tokens 131072").memory.kv_tokens < plan().memory.kv_tokens
    long = plan("--max-model-len 4096", prompt_tokens=8000, output_tokens=10)
    assert long.diff is None
    assert any("the deployment's limit of 4,096" in warning for warning in long.warnings)


def test_schedule_compare_and_capacity_keep_the_limit_on_requests():
    settings = LOAD | {"deployment": "vllm serve m.json --max-num-seqs 12"}
    assert specplan.schedule(**settings).ranges[-1].max_batch == 12
    fleet = specplan.capacity(**settings, requests_per_s=100)
    assert max(one.batch for one in fleet.frontier) <= 12
    assert fleet.best.tp == 1
    assert "+vllm serve m.json --max-num-seqs 12 --speculative-config" in fleet.engine_settings.diff
    ranking = specplan.compare(**settings | {"method": ["eagle3", "ngram"]})
    assert (
        next(one for one in ranking.entries if one.method == "eagle3").speedup
        == specplan.recommend(**settings).speedup
    )


def test_a_launch_has_the_servers_limits_and_none_of_its_other_flags():
    command = "vllm serve m.json --max-num-seqs 12 --max-model-len 9000 --enforce-eager --middleware a.b"
    report = specplan.validate(deployment=command, launch=True, dry_run=True, **LOAD)
    for launch in report.launches:
        assert "--max-model-len 9000 --max-num-seqs 12" in launch.command
        assert ("--enforce-eager" in launch.command, "middleware" in launch.command) == (True, False)
    assert len(report.launches) > 1


def test_check_guards_the_manifests_own_length(cli, write):
    Path("ci").mkdir()
    write("run.sh", f"vllm serve m.json --max-num-seqs 256 {DRAFTS % 2}")
    load = ["--gpu", "h100", "--batch", 128, "--alpha", 0.7, "--context", 256]
    assert cli("init", "ci/specplan.yaml", "--deployment", "run.sh", *load).code == 0
    assert "model" not in Path("ci/specplan.yaml").read_text().partition("checks:")[0]
    assert specplan.check("ci/specplan.yaml").scenarios[0].draft_length == 2
    assert cli("check", "ci/specplan.yaml").code == 0
    for flags in (
        f"--max-num-seqs 256 {DRAFTS % 12}",
        "--max-num-seqs 256",
        f"--max-num-seqs 8 {DRAFTS % 2}",
    ):
        write("run.sh", f"vllm serve m.json {flags}")
        assert cli("check", "ci/specplan.yaml").code == 1


def test_a_design_file_names_no_address(write):
    design = {"deployment": "http://127.0.0.1:9", "checks": {"fits_memory": True}}
    with pytest.raises(SpecplanError, match="a check depends on files alone"):
        specplan.check(write("specplan.yaml", json.dumps(design)))


def test_a_diff_needs_what_starts_the_server(cli):
    run = cli("recommend", "--model", "m.json", "--engine", "vllm", "--method", "ngram", "--format", "diff")
    assert (run.code, "as --deployment" in run.err) == (2, True)


@pytest.mark.parametrize(
    ("flags", "settings", "is_said"),
    [
        ("", {}, True),
        ("--max-num-seqs 1", {}, False),
        ("", {"batch": 1}, False),
        ("", {"requests_per_s": 1}, False),
        ("", {"measured_time_per_token_ms": 7}, False),
    ],
)
def test_a_file_alone_gives_no_load(flags, settings, is_said):
    assert any("one request at a time" in one for one in plan(flags, **settings).warnings) is is_said


def test_compare_ranks_the_running_drafter_among_the_others():
    settings = {"deployment": f"vllm serve m.json {DRAFTS % 5}", "gpu": "h100", "batch": 8}
    ranking = specplan.compare(**settings)
    speedups = {one.method: one.speedup for one in ranking.entries}
    assert speedups["eagle3"] == specplan.recommend(**settings).speedup
    assert speedups["ngram"] == specplan.recommend(**settings, method="ngram").speedup
    best = specplan.recommend(**settings, method=ranking.entries[0].method)
    assert ranking.engine_settings.diff == best.diff
    assert len(specplan.compare(**settings, method="eagle3").entries) == 1


def test_a_source_in_the_wrong_form_is_told_the_right_one(write):
    with pytest.raises(SpecplanError, match="Pass it as --deployment"):
        specplan.recommend(model=write("compose.yaml", "services:\n  llm:\n    image: vllm/vllm-openai\n"))
    with pytest.raises(SpecplanError, match="write http://localhost:8000"):
        specplan.recommend(deployment="localhost:8000")


TREE = (
    "sglang serve --model m.json --speculative-algorithm EAGLE3 --speculative-draft-model-path head.json "
    "--speculative-num-steps 5 --speculative-eagle-topk 8 --speculative-num-draft-tokens 32"
)


def test_a_tree_becomes_a_chain_where_that_is_faster(write):
    head = {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1, "draft_vocab_size": 32000}
    write("head.json", json.dumps(json.loads(Path("m.json").read_text()) | head))
    chain = TREE.replace("topk 8", "topk 1").replace("tokens 32", "tokens 6")
    busy, load = {"gpu": "h100", "batch": 64}, {"gpu": "h100", "requests_per_s": 100}
    ours, named = (
        specplan.recommend(deployment=TREE, **busy, **more) for more in ({}, {"draft": "head.json"})
    )
    assert ours.speedup == specplan.recommend(deployment=chain, **busy).speedup > 1.1
    assert ours.current.speedup == named.current.speedup < 0.9
    assert "--speculative-eagle-topk 1 " in ours.engine_settings.command
    assert specplan.recommend(deployment=TREE, **busy, tree_tokens=32).draft_length == 0
    fleets = [specplan.capacity(deployment=one, **load) for one in (TREE, chain)]
    assert fleets[0].best == fleets[1].best
    assert "--speculative-eagle-topk 1 " in fleets[0].engine_settings.command
    assert "chain in place of your tree" in " ".join(fleets[0].warnings)


def test_a_server_with_no_deepep_keeps_its_usual_token_budget(examples):
    def planned(flags):
        command = f"vllm serve {examples / 'new-moe.yaml'} -dp 8 -ep {flags}"
        return specplan.recommend(deployment=command, **LOAD, batch=64, prompt_tokens=4000, output_tokens=500)

    usual, stated = planned(""), planned("--max-num-batched-tokens 8192")
    assert ("batched-tokens" in usual.engine_settings.command, usual.speedup) == (False, stated.speedup)
    assert planned("--all2all-backend deepep_low_latency").speedup != usual.speedup


def test_compare_leaves_out_a_method_that_the_layout_rules_out(examples):
    server = {
        "model": examples / "new-moe.yaml",
        "engine": "sglang",
        "tp": 8,
        "attention_dp": 8,
        "gpu": "h200",
    }
    methods = {one.method for one in specplan.compare(**server, batch=64).entries}
    assert ("mtp" in methods, "draft-model" in methods) == (True, False)


def test_an_old_release_gets_only_what_it_has(apply, write):
    name = write("run.sh", "docker run vllm/vllm-openai:v0.11.0 --model m.json\n")
    assert "draft-model" not in [
        one.method for one in specplan.recommend(deployment=name, gpu="h100").methods
    ]
    assert "Upgrade it to 0.20" in specplan.recommend(deployment=name, gpu="h100", method="dflash").obstacle
    assert "per_batch_size" not in specplan.schedule(deployment=name, **LOAD).engine_settings.diff
    apply(name, method="eagle3", attention_backend="flashinfer")
    assert "-e VLLM_ATTENTION_BACKEND=FLASHINFER" in Path(name).read_text()
    small = {"model": "m.json", "engine": "vllm", "gpu": "l4", "method": "ngram", "engine_version": "0.11.0"}
    result = specplan.recommend(**small)
    limit = int(result.engine_settings.command.split("--max-model-len ")[1].split()[0])
    assert 2048 < limit < result.memory.kv_tokens


@pytest.mark.parametrize(
    ("flags", "settings", "words"),
    [
        ("-dp 4", {"batch": 8}, "one of the 4 replicas"),
        ("", {"gpu": None}, "names no GPU"),
        ("--no-async-scheduling", {}, "the GPU waits for"),
        ("", {"traffic": "log.csv"}, "2 requests/s may be a whole fleet's"),
        ("--max-model-len 512", {"workload": "chat"}, "passes the deployment's limit of 512"),
    ],
)
def test_what_the_plan_could_not_settle_is_on_its_first_screen(write, flags, settings, words):
    write("log.csv", "time_s,isl,osl\n" + "".join(f"{at / 2},900,100\n" for at in range(40)))
    assert words in " ".join(plan(flags, **settings).warnings)


def test_check_judges_another_manifest_by_the_same_rules(cli, write):
    write("ci/specplan.yaml", json.dumps({"model": "../m.json", "gpu": "h100", "checks": {"max_gpus": 1}}))
    for tp, code in ((1, 0), (2, 1)):
        name = write("run.sh", f"vllm serve m.json -tp {tp}")
        assert cli("check", "ci", "--deployment", name).code == code
        assert specplan.check("ci", deployment=Path(name)).passed is (code == 0)


@pytest.mark.parametrize(("key", "value"), [("method", "eagle3"), ("tp", 2), ("draft_length", 2)])
def test_check_refuses_a_design_that_describes_another_server(write, key, value):
    write("specplan.yaml", json.dumps({"model": "m.json", key: value, "checks": {"fits_memory": True}}))
    with pytest.raises(SpecplanError, match=f"differs from this file in {key}"):
        specplan.check(deployment="vllm serve m.json -tp 1")


@pytest.mark.parametrize(
    "drafts", ["", DRAFTS.replace("/x/head", "RedHatAI/Qwen3-32B-speculator.eagle3") % 3]
)
def test_the_limits_that_init_writes_for_a_deployment_pass(cli, write, examples, drafts):
    name = write("run.sh", f"vllm serve {examples / 'qwen3-32b.json'} {drafts}")
    assert cli("init", "--deployment", name, "--gpu", "h200", "--batch", "32").code == 0
    assert ("\n  min_speedup" in Path("specplan.yaml").read_text()) is bool(drafts)
    assert cli("check").code == 0


@pytest.mark.parametrize("key", ["model", "traffic", "deployment"])
def test_check_shows_no_secret_of_a_url_in_its_file(cli, write, key):
    url = "https://bob:planted-1@127.0.0.1:9/x.csv?token=planted-2"
    write("specplan.yaml", json.dumps({"model": "m.json", key: url, "checks": {"fits_memory": True}}))
    run = cli("check", "--format", "github")
    assert (run.code, "planted" in run.out + run.err) == (2, False)


def test_another_methods_saving_is_what_capacity_answers_with_it(examples):
    load = {"gpu": "h100", "requests_per_s": 200, "max_time_per_token_ms": 15, "workload": "chat"}
    drafts = """-sc '{"method": "ngram", "num_speculative_tokens": 3}'"""
    load["deployment"] = f"vllm serve {examples / 'qwen3-32b.json'} -tp 2 {drafts}"
    savings = [one for one in specplan.capacity(**load).savings if one.change.startswith("--method")]
    assert len(savings) > 1
    for one in savings:
        assert specplan.capacity(**load, method=one.change.split()[1]).best.gpus == one.gpus
