"""Plans name a drafter that exists, and guess its acceptance from what is known of it."""

import json
import re
from pathlib import Path

import pytest

import specplan
from specplan import SpecplanError
from specplan.core.methods import Method
from specplan.models.catalogue.names import find_drafter, identify
from specplan.models.catalogue.table import drafters, targets
from specplan.models.reader import read_config, read_model
from specplan.setup.listed import listed_architecture

EXAMPLES = Path(__file__).parents[2] / "examples"
QWEN_32B = json.loads((EXAMPLES / "qwen3-32b.json").read_text())
QWEN_8B = QWEN_32B | {
    "num_hidden_layers": 36,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "intermediate_size": 12288,
}
LLAMA_8B = json.loads((EXAMPLES / "llama-3.1-8b.json").read_text())


def named(config, name):
    return config | {"name": name}


def plan(config=QWEN_8B, name="Qwen3-8B", **settings):
    return specplan.recommend(model=named(config, name), **{"gpu": "h200"} | settings)


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.mark.parametrize(
    "location",
    [
        "Qwen/Qwen3-8B",
        "Qwen/Qwen3-8B-AWQ@main",
        "RedHatAI/Qwen3-8B-quantized.w4a16",
        "RedHatAI/Qwen3-8B-FP8-dynamic",
        "unsloth/Qwen3-8B-unsloth-bnb-4bit",
        "unsloth/Qwen3-8B-GGUF:UD-Q4_K_XL",
        "bartowski/Qwen_Qwen3-8B-GGUF:IQ4_XS",
        "https://huggingface.co/Qwen/Qwen3-8B/blob/main/config.json",
        "/models/qwen3-8b/",
        "/models/qwen3-8b/1",
        "RedHatAI/Qwen3-8B-NVFP4A16",
        "amd/Qwen3-8B-w-mxfp4-a-fp8",
        "Intel/Qwen3-8B-int4-mixed-AutoRound",
        "Qwen3-8B-MXFP4_MOE.gguf",
        "Qwen3-8B-Q4_0_4_8.gguf",
        "/models/Qwen3-8B-GPTQ-Int4/config.json",
        "C:\\models\\Qwen3-8B.i1-Q4_K_M-00001-of-00002.gguf",
        "Qwen3-8B-GGUF/Q8_0/model.gguf",
        f"hub/models--Qwen--Qwen3-8B/snapshots/{'a1' * 20}",
    ],
)
def test_a_model_is_known_by_any_of_its_names(location):
    assert identify(read_config(QWEN_8B, "x"), location).target.id == "Qwen/Qwen3-8B"


@pytest.mark.parametrize("location", ["Qwen/Qwen3-8B-Base", "me/Qwen3-8B-roleplay", "Qwen3-8B/mine.json"])
def test_a_relative_is_not_taken_for_the_model(location):
    found = identify(read_config(QWEN_8B, "x"), location)
    assert (found.target, [one.id for one in found.same_shape]) == (None, ["Qwen/Qwen3-8B"])


def test_the_name_is_checked_against_the_shape():
    for change in ({"num_hidden_layers": 30}, {"num_key_value_heads": 4}, {"intermediate_size": 8192}):
        other = plan(QWEN_8B | change, method="eagle3")
        assert other.draft is None
        assert "has other sizes" in " ".join(other.assumptions)


def test_a_shape_lists_its_models_and_the_configs_own_name_settles_it():
    unknown = plan(LLAMA_8B, "mine", method="eagle3", engine="vllm")
    assert "YOUR_DRAFTER" in unknown.engine_settings.command
    assert re.search(
        "Llama-3.1-8B-Instruct.*Distill|Distill.*Llama-3.1-8B-Instruct", " ".join(unknown.assumptions)
    )
    tuned = plan(
        LLAMA_8B | {"_name_or_path": "meta-llama/Meta-Llama-3.1-8B-Instruct"}, "mine", method="eagle3"
    )
    assert "Llama-3.1-8B-Instruct" in find_drafter(tuned.draft).targets
    assert "fine-tune" in " ".join(tuned.assumptions)


@pytest.mark.parametrize("engine", ["vllm", "sglang", "llama.cpp"])
def test_a_bare_plan_ranks_real_drafters_and_each_method_exports_its_own(engine):
    bare = plan(engine=engine)
    assert [row.speedup for row in bare.methods] == sorted(
        (row.speedup for row in bare.methods), reverse=True
    )
    assert {row.method for row in bare.methods if not row.draft} == {Method.NGRAM}
    for row in (row for row in bare.methods if row.draft):
        alone = plan(engine=engine, method=row.method)
        assert (alone.draft, alone.speedup) == (row.draft, row.speedup)
        assert row.draft in alone.engine_settings.command
        assert "trust" not in alone.engine_settings.command


def test_the_drafter_is_one_that_the_engine_loads_from_a_known_publisher():
    for engine in ("vllm", "sglang"):
        chosen = find_drafter(plan(engine=engine, method="eagle3").draft)
        assert engine in chosen.engines
        assert chosen.publisher in ("RedHatAI", "AngelSlim")
    assert plan(engine="trtllm", method="eagle3").draft is None
    assert plan(engine="vllm", method="dflash", draft_length=15).draft == "z-lab/Qwen3-8B-DFlash-b16"


def test_a_drafter_that_the_engine_refuses_is_not_chosen():
    sizes = {
        "num_hidden_layers": 28,
        "hidden_size": 3584,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
    }
    qwen = QWEN_32B | sizes | {"model_type": "qwen2", "vocab_size": 152064}
    padded = {"config": qwen, "name": "Qwen2.5-7B-Instruct", "method": "draft-model"}
    assert plan(**padded, engine="llama.cpp").draft == "Qwen/Qwen2.5-0.5B-Instruct"
    assert plan(**padded, engine="vllm").draft is None  # vLLM wants the very same vocabulary size


def test_the_advice_prefers_a_known_publisher_to_a_faster_third_party(cli, tmp_path):
    sizes = {"num_hidden_layers": 64, "hidden_size": 5120, "vocab_size": 248320, "mtp_num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 24, "num_key_value_heads": 4, "intermediate_size": 17408}
    (tmp_path / "Qwen3.6-27B.json").write_text(json.dumps(QWEN_32B | sizes))
    flags = [
        "--model",
        tmp_path / "Qwen3.6-27B.json",
        "--gpu",
        "h200",
        "--engine",
        "llama.cpp",
        "--task",
        "math",
    ]
    page = " ".join(cli("recommend", *flags).out.split())
    assert re.search("Add --method mtp.* dflash is faster still, but its drafter is a third party's", page)


def test_compare_ranks_them_and_says_why(cli):
    settings = {"model": EXAMPLES / "qwen3-32b.json", "gpu": "h200", "engine": "vllm"}
    ranking = specplan.compare(**settings)
    drafts = [entry.draft for entry in ranking.entries if entry.method.traits.weights]
    assert {"AngelSlim/Qwen3-32B_eagle3", "RedHatAI/Qwen3-32B-speculator.eagle3", "Qwen/Qwen3-0.6B"} <= set(
        drafts
    )
    assert None not in drafts
    for entry in ranking.entries[:3]:
        assert specplan.recommend(**settings, draft=entry.draft, tp=ranking.tp).speedup == entry.speedup
    assert "It leads because" in cli("compare", "--model", settings["model"], "--gpu", "h200").out


def test_a_listed_id_uses_its_own_config_where_there_is_one(tmp_path):
    listed = "AngelSlim/Qwen3-8B_eagle3"
    from_table = plan(draft=listed)
    assert "from specplan's catalogue" in " ".join(from_table.assumptions)
    cached = tmp_path / "hub/models--AngelSlim--Qwen3-8B_eagle3"
    (cached / "snapshots/abc").mkdir(parents=True)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("abc")
    head = QWEN_8B | {"num_hidden_layers": 1, "draft_vocab_size": 32000}
    (cached / "snapshots/abc/config.json").write_text(json.dumps(head))
    assert plan(draft=listed).speedup == pytest.approx(from_table.speedup, rel=0.001)
    (cached / "snapshots/abc/config.json").write_text(json.dumps(head | {"num_hidden_layers": 4}))
    assert plan(draft=listed).memory.drafter_bytes > 2 * from_table.memory.drafter_bytes
    (cached / "snapshots/abc/config.json").write_text(json.dumps(head | {"hidden_size": -1}))
    for draft, cause in ((listed, "hidden_size"), ("someone/Qwen3-8B_eagle3", "HF_HUB_OFFLINE")):
        with pytest.raises(SpecplanError, match=cause):
            plan(draft=draft)


def test_a_head_for_another_model_of_the_same_shape_is_noticed():
    other = plan(LLAMA_8B, "Llama-3.1-8B-Instruct", draft="yuhuili/EAGLE3-DeepSeek-R1-Distill-LLaMA-8B")
    assert "was trained for DeepSeek-R1-Distill-Llama-8B" in " ".join(other.warnings)


def test_gemmas_assistant_is_real_and_minimax_m2s_mtp_is_not():
    gemma = {"model_type": "gemma4_text", "num_hidden_layers": 60, "hidden_size": 5376, "vocab_size": 262144}
    gemma |= {
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "head_dim": 256,
        "intermediate_size": 21504,
    }
    assisted = plan(gemma, "gemma-4-31B-it", method="mtp", engine="vllm")
    assert '"model":"google/gemma-4-31B-it-assistant"' in assisted.engine_settings.command
    assert plan(gemma, "gemma-4-31B-it", method="mtp", engine="llama.cpp").draft == assisted.draft
    minimax = {"model_type": "minimax_m2", "num_hidden_layers": 62, "hidden_size": 3072, "vocab_size": 200064}
    minimax |= {
        "num_attention_heads": 48,
        "num_key_value_heads": 8,
        "num_local_experts": 256,
        "num_mtp_modules": 3,
    }
    for name in ("MiniMax-M2.5", "mine"):
        assert Method.MTP not in [row.method for row in plan(minimax, name).methods]
        assert plan(minimax, name, method="mtp").hypothetical


def test_design_and_check_assume_their_drafter(tmp_path):
    settings = {"gpu": "h200", "method": "eagle3"}
    assumed = plan(QWEN_32B, "mine", **settings).speedup
    settings["model"] = str(EXAMPLES / "qwen3-32b.json")
    (tmp_path / "specplan.yaml").write_text(json.dumps(settings | {"checks": {"min_speedup": 1}}))
    assert specplan.check(tmp_path / "specplan.yaml").scenarios[0].speedup == pytest.approx(assumed)
    assert specplan.recommend(**settings).speedup != pytest.approx(assumed)


def test_every_row_gives_a_drafter_for_a_listed_target():
    names, target = {one.name for one in targets()}, read_model(str(EXAMPLES / "qwen3-32b.json"))
    for listed in drafters():
        assert set(listed.targets) <= names
        assert find_drafter(listed.id) is listed
        built = listed_architecture(listed, target)
        assert (built.drafter.method if built.drafter else Method.DRAFT_MODEL) is listed.method
        assert all(1 <= one.accept_length <= 1 + one.draft_length for one in listed.published)


def test_no_two_targets_have_one_name():
    from specplan.models.catalogue.names import _targets_by_name

    assert set(_targets_by_name().values()) == set(targets())


def accept_length(**settings):
    return plan(**settings).chosen.accept_length


def test_a_head_falls_past_its_training_whatever_limit_it_declares():
    """In DFlash's paper, a head that declares 262,144 positions keeps 59% to 74% at 16k, and 46% at 32k."""
    head = {"draft": "z-lab/Qwen3-8B-DFlash-b16", "draft_length": 15}
    short, trained, longer, longest = (accept_length(**head, context=n) for n in ("1k", "4k", "16k", "32k"))
    assert trained == short
    assert 0.55 < longer / short < 0.74
    assert longest / short == pytest.approx(0.46, abs=0.06)


def test_a_window_and_a_draft_model_hold_up():
    head = QWEN_8B | {"num_hidden_layers": 1, "draft_vocab_size": 32000}
    windowed = head | {
        "layer_types": ["sliding_attention"],
        "sliding_window": 2048,
        "use_sliding_window": True,
    }
    for draft, holds in ((head, False), (windowed, True), ("Qwen/Qwen3-0.6B", True)):
        short, long = (accept_length(draft=draft, draft_length=3, context=n) for n in ("2k", "16k"))
        assert (long == short) if holds else (long < 1.3)


def test_a_drafters_own_results_and_the_temperature_move_it_a_little():
    llama = {"config": LLAMA_8B, "name": "Llama-3.1-8B-Instruct", "draft_length": 3}
    strong = "lmsys/SGLang-EAGLE3-Llama-3.1-8B-Instruct-SpecForge"
    usual = accept_length(**llama | {"name": "mine"}, method="eagle3")
    assert 1.03 < accept_length(**llama, draft=strong) / usual < 1.2
    # SPEED-Bench's four pairs at this length lie between 0.91 and 0.97.
    assert (
        0.91
        < accept_length(**llama, draft=strong, temperature=1) / accept_length(**llama, draft=strong)
        < 0.97
    )
    assert accept_length(**llama, draft=strong, temperature=1, alpha=0.5) == 1.875


@pytest.mark.parametrize("command", ["recommend", "compare"])
def test_a_guess_comes_with_its_break_even_and_says_when_it_may_lose(cli, command):
    def page(*more):
        flags = ["--model", EXAMPLES / "llama-3.1-8b.json", "--gpu", "h200", "--method", "eagle3", *more]
        return " ".join(cli(command, *flags).out.split())

    safe, risky = page(), page("--context", "16k", "--draft-length", "2")
    needed = re.search(r"at length 2; (\S+) breaks even", risky)[1]
    assert "1.00×" in page("--context", "16k", "--draft-length", "2", "--accept-length", needed)[:70]
    assert "breaks even" in safe
    assert ("may lose" in safe, "may lose" in risky, "Next, measure" in risky) == (False, True, True)
    assert "guess" not in page("--alpha", "0.3")


def test_a_schedules_map_follows_the_guess_at_each_context():
    settings = {"model": named(QWEN_8B, "Qwen3-8B"), "gpu": "h200", "method": "eagle3"}
    rows = {one.context: one.points[0] for one in specplan.schedule(**settings, max_batch=1).contexts}
    for context in (2048, 8192, 32768):
        alone = specplan.recommend(**settings, context=context)
        assert rows[context].speedup == pytest.approx(alone.speedup, rel=0.01)
    assert rows[32768].draft_length == 0


@pytest.mark.parametrize(
    "command",
    ["schedule --max-batch 2", "capacity --prompt-tokens 100 --output-tokens 1k --requests-per-s 0.1"],
)
def test_a_schedule_and_a_fleet_say_when_they_may_lose(cli, command):
    def page(*more):
        flags = ["--model", EXAMPLES / "llama-3.1-8b.json", "--gpu", "h200", "--method", "eagle3", *more]
        return " ".join(cli(*command.split(), *flags).out.split())

    assert "may lose" in page("--context", "16k")
    assert "may lose" not in page() + page("--context", "16k", "--alpha", "0.3")


@pytest.mark.parametrize("engine", ["llama.cpp", "ollama", "lmstudio"])
def test_an_engine_that_reads_gguf_is_not_given_the_id_of_safetensors(cli, engine):
    flags = ["--model", EXAMPLES / "qwen3-32b.json", "--gpu", "rtx-5090", "--method", "draft-model"]
    page = " ".join(cli("recommend", *flags, "--engine", engine).out.split())
    # What to fill in, the command, and the one that times it.
    assert page.count("YOUR_GGUF_OF_Qwen/Qwen3-0.6B") == 3


def test_a_report_is_planned_with_the_method_and_the_drafter_that_it_measured(tmp_path):
    def planned(method, draft):
        report = {"method": method, "draft": draft, "acceptance": {"source": "x", "per_position": [0.6, 0.4]}}
        (tmp_path / "mine.json").write_text(json.dumps(report | {"schema_version": 1}))
        found = plan(QWEN_32B, "Qwen3-32B", acceptance_from=tmp_path / "mine.json")
        return found.method, found.draft

    for measured in (("ngram", None), ("draft-model", "Qwen/Qwen3-1.7B"), ("draft-model", "Qwen/Qwen3-0.6B")):
        assert planned(*measured) == measured
    assert planned("draft-model", "me/tiny") == ("draft-model", None)
    assert "that of me/tiny" in " ".join(plan(acceptance_from=tmp_path / "mine.json").warnings)


@pytest.mark.parametrize(
    ("measured", "is_said"),
    [("Qwen/Qwen3-32B-AWQ", False), ("/m/qwen3-32b/", False), ("Qwen/Qwen3-8B", True)],
)
def test_a_report_of_another_model_is_noticed(tmp_path, measured, is_said):
    report = {"schema_version": 1, "model": measured, "acceptance": {"source": "x", "per_position": [0.6]}}
    (tmp_path / "mine.json").write_text(json.dumps(report))
    warnings = plan(QWEN_32B, "Qwen3-32B", acceptance_from=tmp_path / "mine.json").warnings
    assert (f"measured on {measured}" in " ".join(warnings)) is is_said


def test_compare_gives_a_report_only_to_the_drafter_that_it_measured(tmp_path):
    report = {"schema_version": 1, "method": "draft-model", "draft": "Qwen/Qwen3-1.7B"}
    (tmp_path / "mine.json").write_text(
        json.dumps(report | {"acceptance": {"source": "x", "per_position": [0.6]}})
    )
    ranking = specplan.compare(
        model=EXAMPLES / "qwen3-32b.json", gpu="h200", acceptance_from=tmp_path / "mine.json"
    )
    measured = [one.draft for one in ranking.entries if one.accept_length and not one.acceptance_guessed]
    assert measured == ["Qwen/Qwen3-1.7B"]
    assert "Qwen/Qwen3-0.6B" in [one.draft for one in ranking.entries]


def test_a_head_is_not_chosen_for_a_context_at_which_its_positions_end():
    llama = {"config": LLAMA_8B, "name": "Llama-3.1-8B-Instruct", "method": "eagle3", "engine": "vllm"}
    assert find_drafter(plan(**llama, context="1k").draft).sizes["positions"] == 2048
    assert plan(**llama, context="2k").draft == "RedHatAI/Llama-3.1-8B-Instruct-speculator.eagle3"
