"""What each engine refuses, and the flags without which it would not start or not run what was costed."""

import json
import shlex

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from specplan import SpecplanError, compare, recommend, schedule
from specplan.core.methods import Method
from specplan.core.names import EngineName
from specplan.core.settings import Scenario
from specplan.engines.export import write_settings
from specplan.engines.plan import DraftRange
from specplan.engines.table import get_engine
from specplan.models.reader import read_model
from specplan.planning.engine_settings import engine_plan
from specplan.setup.resolve import resolve
from tests.engines.test_export import flag
from tests.engines.test_memory import HYBRID

MOE = {"n_routed_experts": 16, "num_experts_per_tok": 2, "num_nextn_predict_layers": 1}
MLA = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
SPARSE = MLA | {"q_lora_rank": 1536, "index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128}
WINDOWS = {"model_type": "mistral", "sliding_window": 1024}
SMALL = {"num_hidden_layers": 4, "hidden_size": 1024, "intermediate_size": 2048, "head_dim": 64}
TREE = {"tree_tokens": 8}
REQUEST_FLAGS = {
    "vllm": "--max-num-seqs",
    "sglang": "--max-running-requests",
    "trtllm": "--max_batch_size",
    "llama.cpp": "--parallel",
}


@pytest.fixture
def plan(config):
    def make(engine, target=None, **changes):
        given = {"gpu": "h100", "method": "eagle3", "draft_length": 3} | changes
        return recommend(model=config(**target or {}), engine=engine, **given)

    return make


@pytest.mark.parametrize(
    ("engine", "target", "changes", "message"),
    [
        ("trtllm", MLA, TREE, "tree of drafts with latent attention"),
        ("trtllm", WINDOWS, TREE, "tree of drafts with sliding-window attention"),
        ("sglang", SPARSE, TREE, "tree of drafts with sparse attention"),
        ("sglang", MLA, TREE | {"attention_backend": "flashmla"}, "--attention-backend fa3 or triton"),
        ("sglang", MLA, TREE | {"gpu": "b200"}, "trtllm_mla attention backend cannot verify a tree"),
        ("sglang", {}, TREE | {"gpu": "b200", "attention_backend": "trtllm_mha"}, "cannot verify a tree"),
        ("sglang", {}, {"kv_dtype": "nvfp4"}, "cannot read a KV cache in nvfp4"),
        ("trtllm", {}, {"kv_dtype": "nvfp4"}, "cannot read a KV cache in nvfp4"),
        ("vllm", {}, {"kv_dtype": "fp8", "gpu": "a100", "attention_backend": "triton"}, "backend FLASHINFER"),
        ("vllm", MLA, {"kv_dtype": "fp8", "gpu": "a100"}, "TRITON_MLA.*Use --kv-dtype bf16"),
        ("vllm", MLA, {"kv_dtype": "fp8", "attention_backend": "flash_attn_mla"}, "backend FLASHMLA"),
        ("vllm", {}, {"kv_dtype": "int4"}, "no int4 KV cache"),
        ("llama.cpp", {}, {"kv_dtype": "fp8"}, "no fp8 KV cache.*q8_0"),
        ("vllm", SPARSE, {"attention_backend": "flashmla"}, "has sparse attention"),
        ("sglang", MOE, {"tp": 2, "attention_dp": 2, "method": "ngram"}, "ngram with data-parallel"),
        ("trtllm", MOE, {"tp": 4, "attention_dp": 2}, "--attention-dp to 4 or 1"),
        ("llama.cpp", {}, {"disaggregated": True}, "cannot prefill on other GPUs"),
        ("vllm", {}, {"gpu_layers": 20}, "llama.cpp"),
        ("specplan", {}, {"tp": 2}, "one device"),
        ("vllm", {}, {"method": "pard"}, "vLLM has no pard"),
        ("vllm", {}, {"method": "peagle"}, "vLLM has no peagle"),
        ("specplan", {}, {"method": "suffix"}, "has no suffix"),
    ],
)
def test_a_setting_that_the_engine_refuses_is_an_error(plan, engine, target, changes, message):
    with pytest.raises(SpecplanError, match=message):
        plan(engine, target, **changes)


@pytest.mark.parametrize(
    ("engine", "target", "changes"),
    [
        ("sglang", MLA, TREE),
        ("sglang", {}, TREE | {"gpu": "b200"}),
        ("sglang", {}, {"kv_dtype": "nvfp4", "gpu": "b200"}),
        ("vllm", {}, {"kv_dtype": "fp8", "gpu": "a100"}),
        ("vllm", MLA, {"kv_dtype": "fp8"}),
        ("vllm", {}, {"kv_dtype": "fp8", "gpu": "mi300x"}),
    ],
)
def test_their_neighbours_are_taken(plan, engine, target, changes):
    assert plan(engine, target, **changes).engine_settings.text


@pytest.mark.parametrize(
    ("engine", "drafter", "tp", "obstacle"),
    [
        ("vllm", {"vocab_size": 128_320}, 1, "vocabulary"),
        ("sglang", {"vocab_size": 128_320}, 1, "vocabulary"),
        ("llama.cpp", {"vocab_size": 128_256 + 128}, 1, None),
        ("llama.cpp", {"vocab_size": 128_256 + 129}, 1, "more than 128"),
        ("vllm", {"num_attention_heads": 14, "num_key_value_heads": 2}, 2, None),
        ("vllm", {"num_attention_heads": 14, "num_key_value_heads": 2}, 4, "--tp to one of 1, 2."),
    ],
)
def test_a_drafter_that_the_engine_would_not_load_gets_no_command(
    plan, config, engine, drafter, tp, obstacle
):
    result = plan(engine, draft=config("small", **SMALL, **drafter), method=None, tp=tp)
    assert (result.engine_settings is None) == (result.speedup is None) == (obstacle is not None)
    assert obstacle is None or any(obstacle in warning for warning in result.warnings)


@pytest.mark.parametrize("changes", [{"gpu": "t4"}, {"batch": 512}])
def test_a_setup_that_does_not_fit_gets_no_command(plan, changes):
    assert plan("vllm", tp=1, **changes).engine_settings is None


def test_sglang_is_allowed_a_drafter_with_fewer_positions(plan, config):
    def command(positions):
        drafter = config("small", **SMALL, max_position_embeddings=positions, rope_scaling=None)
        return plan("sglang", draft=drafter, method=None, context=1024).engine_settings.command

    assert command(2048).startswith("SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN=1 \\\npython")
    assert command(131_072).startswith("python")


def test_vllm_lowers_the_context_to_a_draft_models(plan, config):
    drafter = config("small", **SMALL, max_position_embeddings=2048, rope_scaling=None)
    short = plan("vllm", draft=drafter, method=None, context=1024)
    assert flag(short.engine_settings.command, "--max-model-len") == "2048"
    assert any("context to the drafter's 2,048" in warning for warning in short.warnings)
    for load in ({"context": 4096}, {"prompt_tokens": 1500, "output_tokens": 600}):
        assert "Choose another drafter" in plan("vllm", draft=drafter, method=None, **load).obstacle


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_16_bit_cache_has_the_models_own_type(plan, engine):
    assert "--kv-cache-dtype" not in plan(engine, kv_dtype="fp16").engine_settings.command
    command = plan(engine, {"kv_dtype": "fp8"}, kv_dtype="fp16").engine_settings.command
    assert flag(command, "--kv-cache-dtype") in ("bfloat16", "bf16")


@pytest.mark.parametrize("batch", [1, 64])
def test_trtllm_reserves_no_more_for_dflash_than_was_costed(plan, batch):
    result = plan("trtllm", method="dflash", batch=batch)
    names = ("--max_batch_size", "--max_seq_len")
    requests, positions = (int(flag(result.engine_settings.command, name)) for name in names)
    assert requests == batch
    assert 2048 * batch <= (requests + 1) * positions <= result.memory.kv_tokens
    paged = plan("trtllm", method="dflash", batch=batch, gpu="b200").engine_settings
    assert "attention_backend: TRTLLM" in paged.text
    assert "--max_seq_len" not in paged.command


def test_vllm_is_told_how_many_recurrent_requests_fit(plan):
    result = plan("vllm", HYBRID)
    assert int(flag(result.engine_settings.command, "--max-num-seqs")) == result.memory.kv_tokens // 2048


def test_an_older_vllm_has_the_tokens_and_a_graph_for_the_whole_step(plan):
    load = {"batch": 400, "context": 256, "draft_length": 6}
    command = plan("vllm", gpu="a100", engine_version="0.28.0", **load).engine_settings.command
    names = ("--max-num-seqs", "--max-cudagraph-capture-size", "--max-num-batched-tokens")
    requests, graph, step = (int(flag(command, name)) for name in names)
    assert requests == 400
    assert 400 * 7 <= graph <= step
    assert graph % 7 == 0
    assert "cudagraph" not in plan("vllm", batch=128).engine_settings.command


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
def test_a_schedule_is_limited_to_the_requests_that_its_cache_holds(config, engine):
    result = schedule(model=config(), method="eagle3", engine=engine, gpu="h100", tp=1, max_batch=512)
    assert int(flag(result.engine_settings.command, REQUEST_FLAGS[engine])) == result.kv_batch < 512


def test_trtllm_takes_long_prompts_and_its_own_fraction(plan):
    written = plan("trtllm", context=32_768, memory_fraction=0.8).engine_settings
    assert "--enable_chunked_prefill" in written.command
    assert yaml.safe_load(written.file.content)["kv_cache_config"] == {"free_gpu_memory_fraction": 0.8}


@pytest.mark.parametrize(
    ("engine", "words"),
    [
        (
            "vllm",
            "--tensor-parallel-size 2 --data-parallel-size 4 --enable-expert-parallel --all2all-backend",
        ),
        ("sglang", "--tp-size 8 --ep-size 8 --attn-dp-size 4 --moe-a2a-backend deepep --disaggregation-mode"),
    ],
)
def test_data_parallel_attention_has_its_flags_and_no_schedule(config, engine, words):
    wide = {"tp": 8, "ep": 8, "attention_dp": 4, "disaggregated": True, "max_batch": 1024}
    result = schedule(model=config(**MOE), method="mtp", engine=engine, gpu="h200", **wide)
    command = " ".join(shlex.split(result.engine_settings.command.replace("\\\n", "")))
    assert words in command
    assert len(result.ranges) > 1
    assert "per_batch_size" not in command
    assert "adaptive" not in command


def test_llama_cpp_is_given_the_context_the_layers_and_both_caches(plan, config):
    drafter = config("small", **SMALL)
    result = plan("llama.cpp", draft=drafter, method=None, batch=2, context=8000, kv_dtype="q8_0")
    names = ("-c", "--parallel", "-ngl", "--cache-type-k", "--cache-type-v-draft")
    assert [flag(result.engine_settings.command, name) for name in names] == [
        "16384",
        "2",
        "all",
        "q8_0",
        "q8_0",
    ]
    command = plan(
        "llama.cpp", MOE, weight_dtype="Q4_K_M", gpu_layers=30, cpu_moe_layers=8, layer_split=2
    ).engine_settings.command
    assert [flag(command, name) for name in ("-ngl", "--n-cpu-moe", "--split-mode")] == ["30", "8", "layer"]


def test_the_runner_is_given_every_setting_that_was_costed(plan):
    changes = {
        "method": "expert-skip",
        "draft_experts": 1,
        "weight_dtype": "int8",
        "context": 512,
        "batch": 2,
    }
    command = plan("specplan", MOE, gpu="h200", **changes).engine_settings.command
    assert {key: flag(command, f"--{key.replace('_', '-')}") for key in changes} == {
        key: str(value) for key, value in changes.items()
    }


def test_new_methods_are_exported_as_themselves(plan):
    assert json.loads(plan("vllm", method="suffix").engine_settings.text)["method"] == "suffix"
    assert "decoding_type: PARD" in plan("trtllm", method="pard").engine_settings.text


@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        ("vllm", ["org/target", "--revision", "v2", '"model":"org/head","revision":"abc"']),
        (
            "sglang",
            ["org/target", "--revision", "v2", "org/head", "--speculative-draft-model-revision", "abc"],
        ),
    ],
)
def test_a_hub_revision_is_a_flag_of_its_own(config, engine, expected):
    names = {"model": "org/target@v2", "draft": "https://huggingface.co/org/head/tree/abc"}
    models = {"target": read_model(str(config())), "draft": read_model(str(config("small", **SMALL)))}
    setup = resolve(Scenario(**names, engine=engine, gpu="h100"), **models)
    written = write_settings(EngineName(engine), engine_plan(setup, [DraftRange(1, 1, 3)], is_schedule=False))
    arguments = written.command.arguments
    assert all(word in " ".join(arguments) for word in expected)
    assert not any("@" in word or "https" in word for word in arguments)
    assert shlex.split(str(written.command).replace("\\\n", "")) == [*written.command.program, *arguments]


REAL_MODELS = [
    "Qwen--Qwen2.5-7B-Instruct",
    "Qwen--Qwen3-235B-A22B",
    "Qwen--Qwen3-Next-80B-A3B",
    "Qwen--Qwen3.5-27B",
    "deepseek-ai--DeepSeek-R1",
    "deepseek-ai--DeepSeek-V3.2",
    "deepseek-ai--DeepSeek-V4-Flash",
    "google--gemma-2-9b",
    "meta-llama--Llama-3.1-70B",
    "nvidia--Gemma-4-31B-IT-NVFP4",
    "openai--gpt-oss-120b",
]


@settings(max_examples=120)
@given(
    model=st.sampled_from(REAL_MODELS),
    engine=st.sampled_from(list(REQUEST_FLAGS)),
    method=st.sampled_from(["eagle3", "mtp", "ngram", "draft-model", "dflash", "suffix", "pard"]),
    gpu=st.sampled_from(["h200", "b200", "h100", "a100", "rtx-4090", "mi300x"]),
    batch=st.sampled_from([1, 7, 64, 300]),
    extra=st.sampled_from([{}, {"context": 512}, {"context": 8192}, {"kv_dtype": "fp8"}, TREE]),
)
def test_a_command_is_exported_only_for_what_fits_and_is_taken(
    data, model, engine, method, gpu, batch, extra
):
    given = {"engine": engine, "method": method, "gpu": gpu, "batch": batch, "draft_length": 3, **extra}
    try:
        result = recommend(model=data / "configs" / f"{model}.json", **given)
    except SpecplanError:
        return
    assert (result.engine_settings is not None) == (result.memory.fits and result.obstacle is None)
    if result.engine_settings is None:
        assert result.warnings
        return
    command = result.engine_settings.command
    assert Method(method) in get_engine(EngineName(engine)).limits.methods
    assert (engine, gpu) != ("trtllm", "mi300x")
    room = result.memory.kv_tokens // result.scenario.context
    defaults = {"sglang": 48, "vllm": 256 if gpu in ("a100", "rtx-4090") else 1024}
    assert batch <= int(flag(command, REQUEST_FLAGS[engine]) or defaults[engine]) <= room


def test_only_an_older_vllm_drafts_a_bundled_dsparks_whole_block(plan):
    bundled = {"num_nextn_predict_layers": 1, "dspark_block_size": 5, "dspark_target_layer_ids": [29, 30, 31]}

    def length(**changes):
        result = plan("vllm", bundled, gpu="h200", method="dspark", alpha=0.4, **changes)
        return json.loads(result.engine_settings.text)["num_speculative_tokens"]

    assert length(draft_length=None) < length(draft_length=None, engine_version="0.26.0") == 5
    assert [length(draft_length=asked) for asked in (3, 7)] == [3, 7]
    assert plan("vllm", bundled, gpu="h200", method="mtp").engine_settings is None
    with pytest.raises(SpecplanError, match=r"in this release.*whole block of 5"):
        length(draft_length=3, engine_version="0.26.0")


@pytest.mark.parametrize("version", [None, "latest", "0.36", "0.36.0", "0.40.1"])
def test_naming_the_current_release_lifts_no_refusal(plan, version):
    target = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
    assert "cannot load" in plan("vllm", target, engine_version=version).obstacle
    assert plan("vllm", target, engine_version="0.19.0").obstacle is None


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_gemmas_assistant_is_a_checkpoint_of_its_own(plan, engine):
    assert "YOUR_DRAFTER" in plan(engine, {"model_type": "gemma4_text"}, method="mtp").engine_settings.command
    assert "YOUR_DRAFTER" not in plan(engine, MOE, method="mtp").engine_settings.command


@pytest.mark.parametrize(("gpu", "noted"), [("h100", False), ("gh200", True), ("gb10", True)])
def test_two_gpus_that_are_two_machines_need_multi_node_flags(plan, gpu, noted):
    assert any("multi-node" in note for note in plan("vllm", gpu=gpu, tp=2).engine_settings.notes) == noted


@pytest.mark.parametrize(
    ("engine", "gpu", "warned"),
    [("vllm", "Strix Halo", True), ("vllm", "mi350x", False), ("llama.cpp", "Strix Halo", False)],
)
def test_a_data_centre_engine_on_a_radeon_is_doubted(plan, engine, gpu, warned):
    assert any("Radeons" in warning for warning in plan(engine, gpu=gpu).warnings) == warned


def test_a_backend_is_advised_only_where_following_the_advice_gains(plan):
    def advice(target=None, **changes):
        result = plan("vllm", target, context=8000, batch=8, **changes)
        return [text for text in result.warnings + result.assumptions if "avoids that" in text]

    def round_s(**changes):
        result = plan("vllm", gpu="mi300x", context=8000, batch=8, **changes)
        return next(one.round_s for one in result.candidates if one.draft_length == 3)

    gain = round_s() / round_s(attention_backend="triton")
    assert f"{gain:.2f}× as fast" in advice(gpu="mi300x")[0]
    # That release's Triton kernel does not split the context when it verifies.
    assert round_s(engine_version="0.19.0") < round_s(engine_version="0.19.0", attention_backend="triton")
    assert not advice(gpu="mi300x", engine_version="0.19.0")
    # With sparse attention the flag is refused.
    assert not advice(SPARSE | {"num_attention_heads": 128, "num_key_value_heads": 128}, gpu="b200")


def test_compare_warns_only_of_methods_that_were_named(config):
    given = {"model": config(**MOE), "engine": "sglang", "gpu": "b200", "kv_dtype": "nvfp4"}
    every = compare(**given)
    assert {one.method for one in every.entries} == {"eagle", "eagle3", "mtp", "ngram"}
    assert not every.warnings
    named = compare(**given, method=["eagle", "dflash"])
    assert [one.matches for one in named.entries] == [True, False]
    assert len(named.warnings) == 2


def test_an_amd_gpu_is_not_taken_for_an_nvidia_profile_with_a_gap(plan):
    result = plan("trtllm", gpu="mi350x")
    assert "cannot start on mi350x" in result.obstacle
    assert not any("compute_capability" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("model", "weight_dtype", "expected"),
    [
        ("org/model-GGUF:Q4_K_M", None, ["-hf", "org/model-GGUF:Q4_K_M", "-c"]),
        ("org/model-GGUF", "IQ4_XS", ["-hf", "org/model-GGUF:IQ4_XS", "-c"]),
        ("https://huggingface.co/org/m/blob/main/m.gguf", None, ["-hf", "org/m", "--hf-file", "m.gguf"]),
        ("org/model", "Q4_K_M", ["-m", "YOUR_MODEL_IN_Q4_K_M.gguf"]),
    ],
)
def test_llama_cpp_downloads_gguf_files_itself(config, model, weight_dtype, expected):
    names = {"model": model, "draft": "org/small-GGUF:Q8_0", "weight_dtype": weight_dtype}
    models = {"target": read_model(str(config())), "draft": read_model(str(config("small", **SMALL)))}
    setup = resolve(Scenario(**names, engine="llama.cpp", gpu="h100"), **models)
    planned = engine_plan(setup, [DraftRange(1, 1, 3)], is_schedule=False)
    command = write_settings(EngineName.LLAMA_CPP, planned).command
    assert command.arguments[: len(expected)] == expected
    assert command.flags["-hfd"] == "org/small-GGUF:Q8_0"


def test_sglang_splits_fp8_experts_only_between_blocks(plan):
    quantization = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    target = MOE | {"moe_intermediate_size": 1536, "quantization_config": quantization}
    assert "Set --ep to 2" in plan("sglang", target, tp=8).obstacle
    assert plan("sglang", target, tp=8, ep=2).engine_settings
    assert plan("sglang", target, tp=4).engine_settings
    assert plan("vllm", target, tp=8).engine_settings


def test_a_checkpoints_code_is_never_trusted_for_the_user(plan):
    exported = plan("vllm", {"auto_map": {"AutoConfig": "configuration.Own"}}).engine_settings
    assert "trust" not in exported.command
    assert any("--trust-remote-code" in note for note in exported.notes)
