"""Exported settings, read back by each engine's documented rules."""

import json
import shlex
import subprocess

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from specplan import SpecplanError
from specplan.core.dtypes import Dtype
from specplan.core.methods import Method
from specplan.core.names import EngineName
from specplan.core.settings import Scenario
from specplan.engines.export import export
from specplan.engines.limits import length_refusal, require_method
from specplan.engines.plan import DraftRange, EnginePlan
from specplan.engines.table import get_engine
from specplan.render.engine import print_engine_settings, show_engine_settings, show_launch_step
from specplan.render.terminal import Page

VLLM, SGLANG, TRTLLM, LLAMA_CPP, *_, TRANSFORMERS, _ = EngineName
SERVERS = [VLLM, SGLANG, TRTLLM, LLAMA_CPP]
AWKWARD = """my "best" $(touch pwned) `id`; it's a: #drafter\\"""


def fixed(length, batch=1, **changes):
    fields = {"target": "org/target", "drafter": "org/drafter", "method": Method.EAGLE3} | changes
    return EnginePlan(ranges=(DraftRange(batch, batch, length),), **fields)


def scheduled(*ranges, **changes):
    fields = {"target": "org/target", "drafter": "org/drafter", "method": Method.EAGLE3} | changes
    return EnginePlan(ranges=tuple(DraftRange(*item) for item in ranges), is_schedule=True, **fields)


def flag(text, name):
    words = shlex.split(text.replace("\\\n", ""))
    return words[words.index(name) + 1] if name in words else None


@st.composite
def schedules(draw):
    ends = sorted(draw(st.sets(st.integers(1, 300), min_size=1, max_size=5)))
    lengths = draw(st.lists(st.integers(0, 9), min_size=len(ends), max_size=len(ends)).filter(any))
    return scheduled(*zip([1, *(end + 1 for end in ends)], ends, lengths, strict=False))


def planned(plan, batch):
    return next((length for low, high, length in plan.ranges if low <= batch <= high), 0)


EXAMPLE = scheduled((1, 8, 5), (9, 64, 2), (65, 256, 0))


def test_vllm_schedule():
    settings = export(VLLM, EXAMPLE)
    assert settings.version == "vLLM 0.36.0"
    assert flag(settings.command, "--speculative-config") == settings.text
    assert json.loads(settings.text) == {
        "method": "eagle3",
        "model": "org/drafter",
        "num_speculative_tokens": 5,
        "num_speculative_tokens_per_batch_size": [[1, 8, 5], [9, 64, 2], [65, 256, 0]],
    }


def test_sglang_schedule():
    settings = export(SGLANG, EXAMPLE)
    assert flag(settings.text, "--speculative-adaptive-config") == settings.file.name
    assert flag(settings.text, "--speculative-num-steps") == "5"
    assert flag(settings.text, "--max-running-requests") == "256"
    assert json.loads(settings.file.content) == {
        "1": {"candidate_steps": [5]},
        "9": {"candidate_steps": [2]},
        "65": {"candidate_steps": [0]},
    }


def test_trtllm_schedule():
    assert yaml.safe_load(export(TRTLLM, EXAMPLE).text)["speculative_config"] == {
        "decoding_type": "Eagle3",
        "speculative_model": "org/drafter",
        "max_draft_len": 5,
        "draft_len_schedule": {8: 5, 64: 2},
    }


@given(schedules())
def test_vllm_follows_any_schedule_and_stops_above_it(plan):
    config = json.loads(export(VLLM, plan).text)
    for batch in range(1, 700):
        started = [
            length for low, _, length in config["num_speculative_tokens_per_batch_size"] if low <= batch
        ]
        assert min(started[-1], config["num_speculative_tokens"]) == planned(plan, batch)


@given(schedules())
def test_sglang_follows_any_schedule_up_to_its_request_cap(plan):
    settings = export(SGLANG, plan)
    steps = {int(key): entry["candidate_steps"] for key, entry in json.loads(settings.file.content).items()}
    cap = int(flag(settings.text, "--max-running-requests") or 48)
    assert cap >= plan.max_batch
    assert [int(flag(settings.text, "--speculative-num-steps"))] in steps.values()
    for batch in range(1, cap + 1):
        assert steps[max(key for key in steps if key <= batch)] == [planned(plan, batch)]


@given(schedules())
def test_trtllm_follows_any_schedule_and_owns_up_at_batch_1(plan):
    settings = export(TRTLLM, plan)
    config = yaml.safe_load(settings.text)["speculative_config"]
    schedule = config["draft_len_schedule"]
    assert schedule[min(schedule)] == config["max_draft_len"] == max(schedule.values())
    for batch in range(2, 700):
        assert next((schedule[key] for key in sorted(schedule) if key >= batch), 0) == planned(plan, batch)
    assert (schedule[min(schedule)] != planned(plan, 1)) == any("batch 1" in note for note in settings.notes)


@pytest.mark.parametrize(
    ("engine", "method", "expected"),
    [
        (SGLANG, Method.EAGLE3, {"--speculative-num-steps": "7", "--speculative-num-draft-tokens": "8"}),
        (
            SGLANG,
            Method.DRAFT_MODEL,
            {"--speculative-algorithm": "STANDALONE", "--speculative-eagle-topk": "1"},
        ),
        (SGLANG, Method.DFLASH, {"--speculative-num-draft-tokens": "8", "--speculative-num-steps": None}),
        (SGLANG, Method.DSPARK, {"--speculative-dspark-block-size": "7"}),
        (SGLANG, Method.NGRAM, {"--speculative-num-draft-tokens": "8"}),
        (LLAMA_CPP, Method.DRAFT_MODEL, {"--spec-draft-n-max": "7", "--spec-draft-p-min": "0"}),
        (LLAMA_CPP, Method.NGRAM, {"--spec-ngram-simple-size-m": "7", "--spec-draft-n-max": None}),
    ],
)
def test_d_or_d_plus_one(engine, method, expected):
    text = export(engine, fixed(7, method=method)).text
    assert {name: flag(text, name) for name in expected} == expected


def test_sglang_raises_its_request_cap_only_when_needed():
    assert flag(export(SGLANG, fixed(3, batch=49)).text, "--max-running-requests") == "49"
    assert flag(export(SGLANG, fixed(3, batch=8)).text, "--max-running-requests") == "48"


def test_trtllm_is_given_dsparks_block_and_pards_tokens():
    config = yaml.safe_load(export(TRTLLM, fixed(3, method=Method.DSPARK)).text)["speculative_config"]
    assert config["block_size"] == config["max_draft_len"] == 3
    command = export(TRTLLM, fixed(8, batch=1000, method=Method.PARD)).command
    assert flag(command, "--max_num_tokens") == str(1000 * 2 * 8)


def test_a_decode_server_whose_cache_holds_less_than_the_batch():
    command = export(VLLM, fixed(3, batch=600, room=200, disaggregated=True)).command
    assert flag(command, "--max-num-seqs") == "200"


def test_trees():
    text = export(SGLANG, fixed(5, tree_tokens=8)).text
    names = ("--speculative-num-steps", "--speculative-eagle-topk", "--speculative-num-draft-tokens")
    assert [flag(text, name) for name in names] == ["5", "4", "8"]
    config = yaml.safe_load(export(TRTLLM, fixed(6, tree_tokens=61)).text)["speculative_config"]
    assert (config["dynamic_tree_max_topK"], config["max_total_draft_tokens"]) == (10, 60)
    with pytest.raises(SpecplanError, match="only as a chain"):
        export(VLLM, fixed(5, tree_tokens=8))


@pytest.mark.parametrize(
    ("engine", "method"), [(LLAMA_CPP, Method.EAGLE3), (SGLANG, Method.DFLASH), (TRTLLM, Method.DSPARK)]
)
def test_without_a_schedule_the_first_range_that_speculates_is_taken(engine, method):
    settings = export(engine, scheduled((1, 2, 0), (3, 4, 5), (5, 64, 2), method=method))
    assert settings.text == export(engine, fixed(5, batch=4, method=method)).text
    assert "batches 3-4" in settings.notes[0]


@pytest.mark.parametrize("engine", [*SERVERS, TRANSFORMERS])
@pytest.mark.parametrize("plan", [fixed(0, method=Method.DFLASH), scheduled((1, 256, 0), method=Method.MTP)])
def test_a_plan_of_0_has_no_speculation(engine, plan):
    settings = export(engine, plan)
    assert settings.text == ""
    written = settings.command.replace("specplan-", "") + (settings.file.content if settings.file else "")
    assert not any(word in written for word in ("spec", "draft", "mtp"))


def test_a_missing_method_lists_those_that_the_engine_has():
    with pytest.raises(SpecplanError, match=r"vLLM has no medusa.*draft-model, eagle, eagle3, mtp"):
        require_method(VLLM, Method.MEDUSA)


def test_lengths_that_engines_and_drafters_take():
    lengths = range(9)

    def allowed_lengths(engine, method, lengths, mtp_modules=1, depth_limit=None):
        return [
            n for n in lengths if not length_refusal(get_engine(engine), method, n, mtp_modules, depth_limit)
        ]

    assert allowed_lengths(VLLM, Method.MTP, lengths, mtp_modules=3) == [0, 1, 2, 3, 6]
    assert allowed_lengths(SGLANG, Method.MTP, lengths, mtp_modules=3) == list(lengths)
    assert allowed_lengths(TRTLLM, Method.MTP, lengths, mtp_modules=3) == [0, 1, 2, 3]
    assert allowed_lengths(TRTLLM, Method.MTP, lengths) == list(lengths)
    assert allowed_lengths(TRANSFORMERS, Method.MTP, lengths, mtp_modules=2) == [0, 2]
    assert allowed_lengths(TRANSFORMERS, Method.DFLASH, lengths, depth_limit=7) == [0, 7]
    assert allowed_lengths(None, Method.DSPARK, lengths, depth_limit=2) == [0, 1, 2]
    with pytest.raises(SpecplanError, match="multiples of 3"):
        export(VLLM, fixed(4, method=Method.MTP, mtp_modules=3))


def test_locations_become_checkpoints():
    settings = export(VLLM, fixed(3, target="-models/big/config.json", drafter="head.json"))
    assert shlex.split(settings.command)[2] == "./-models/big"
    assert "head.json is only a config" in settings.notes[0]
    assert json.loads(export(VLLM, fixed(3, drafter=None)).text)["model"] == "YOUR_DRAFTER"
    assert "model" not in json.loads(export(VLLM, fixed(3, drafter="org/target", method=Method.MTP)).text)


def test_the_deployment_gets_its_flags_or_a_note():
    plan = fixed(3, tp=4, ep=4, kv_dtype=Dtype.FP8, attention_backend="flashinfer", memory_fraction=0.8)
    command = export(VLLM, plan).command
    names = ("--tensor-parallel-size", "--kv-cache-dtype", "--attention-backend", "--gpu-memory-utilization")
    assert [flag(command, name) for name in names] == ["4", "fp8", "FLASHINFER", "0.8"]
    assert "--enable-expert-parallel" in command
    assert any("fp8 KV cache" in note for note in export(LLAMA_CPP, plan).notes)


@pytest.mark.parametrize("engine", SERVERS)
def test_a_real_shell_passes_awkward_names_through(engine, tmp_path, capsys):
    settings = export(engine, scheduled((1, 8, 5), (9, 64, 0), target=AWKWARD, drafter=f"{AWKWARD}2"))
    show_engine_settings(Page(), settings)
    pasted = capsys.readouterr().out.split("\n\n")[-1]
    program = settings.command.split()[0]
    script = f"function {program} {{ printf '%s\\n' \"$@\"; }}\n{pasted}"
    words = subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    arguments = words.stdout.splitlines()
    assert AWKWARD in arguments
    assert [path.name for path in tmp_path.iterdir()] == ([settings.file.name] if settings.file else [])
    if engine is VLLM:
        arguments = json.loads(arguments[-1]).values()
    if engine is TRTLLM:
        arguments = yaml.safe_load((tmp_path / settings.file.name).read_text())["speculative_config"].values()
    assert f"{AWKWARD}2" in arguments


def test_format_engine_keeps_notes_off_stdout(capsys):
    print_engine_settings(export(VLLM, EXAMPLE))
    out, err = capsys.readouterr()
    assert json.loads(out)["method"] == "eagle3"
    assert "vLLM 0.36.0" in err
    print_engine_settings(export(SGLANG, EXAMPLE))
    flags, _, name, content = capsys.readouterr().out.split("\n", 3)
    assert name == f"# {flag(flags, '--speculative-adaptive-config')}"
    assert list(json.loads(content)) == ["1", "9", "65"]


@pytest.mark.parametrize("method", [Method.DRAFT_MODEL, Method.LAYER_SKIP, Method.NGRAM])
def test_transformers_verifies_the_planned_length(method, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    folder = str(tmp_path / "it's tiny")
    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2
    )
    config.eos_token_id = None
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    settings = export(TRANSFORMERS, fixed(3, target=folder, drafter=folder, method=method, exit_layer=1))
    names = {"inputs": {"input_ids": torch.arange(8).repeat(2)[None], "max_new_tokens": 24}}
    exec(settings.command.removesuffix(settings.text), names)
    widths = []
    last_layer = names["model"].model.layers[-1]
    last_layer.register_forward_pre_hook(lambda _, arguments: widths.append(arguments[0].shape[1]))
    exec(settings.text, names)
    assert max(widths[1:]) == widths[0] - 16 + 1 == 4


@pytest.mark.parametrize(("tp", "noted"), [(8, False), (16, True)])
def test_more_gpus_than_one_node_holds_get_a_note(tp, noted):
    assert any("multi-node" in note for note in export(VLLM, fixed(3, tp=tp)).notes) == noted


def test_the_next_step_repeats_the_settings_of_an_engine_that_can_be_launched(capsys):
    scenario = Scenario(model="my model", engine="vllm", disaggregated=True, accept_rates="0.7,0.4")
    show_launch_step(Page(), scenario, Method.MTP)
    words = shlex.split(capsys.readouterr().out.split(":\n", 1)[1].replace("\\\n", ""))
    assert words[:5] == ["specplan", "validate", "--launch", "--model", "my model"]
    assert {"--disaggregated", "0.7,0.4", "mtp", "vllm"} < set(words)
    show_launch_step(Page(), Scenario(model="m", engine="transformers"), Method.MTP)
    assert capsys.readouterr().out == ""
