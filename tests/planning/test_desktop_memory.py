"""What fits on a desktop under llama.cpp, against servers that people ran, and the type that is planned."""

import pytest

import specplan
from specplan.core.settings import Scenario
from specplan.cost.budget import GIB, MIB
from specplan.render.recommend import print_recommendation
from specplan.setup.resolve import resolve

HYBRID = {
    "model_type": "qwen3_5_text", "num_hidden_layers": 64, "hidden_size": 5120, "num_attention_heads": 24,
    "num_key_value_heads": 4, "intermediate_size": 17408, "vocab_size": 248320, "head_dim": 256,
    "max_position_embeddings": 262144, "full_attention_interval": 4, "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
    "linear_num_value_heads": 48, "mtp_num_hidden_layers": 1,
}  # fmt: skip
LONG = {"model": HYBRID, "gpu": "4090", "weight_dtype": "UD-Q4_K_XL", "kv_dtype": "q4_0", "context": 196_608}


def test_the_drafter_has_a_compute_buffer_that_grows_with_the_context():
    """llama.cpp's pull request 27489 logs 1,042 MiB, and a failure when others took 1 GiB of the card."""
    setup = resolve(Scenario(**LONG, method="mtp"))
    both, one = setup.server.memory.buffers, setup.server.plain.memory.buffers
    added = both.fixed_bytes - one.fixed_bytes + (both.token_bytes - one.token_bytes) * 196_608
    assert added / MIB == pytest.approx(1042, rel=0.08)

    def plan(**settings):
        return specplan.recommend(**LONG | settings, method="mtp", draft_length=2)

    assert "may run out of memory" in " ".join(plan().warnings)
    assert not plan(context=32_768).warnings
    assert not plan(memory_fraction=0.93).memory.fits
    assert "--projector-gib 0" in " ".join(plan(projector_gib=0.87).warnings)


def test_a_projector_is_counted_where_the_command_loads_it():
    seeing = {"model_type": "qwen3_5", "text_config": HYBRID, "vision_config": {"hidden_size": 1152}}

    def plan(**settings):
        return specplan.recommend(model=seeing, gpu="4090", method="mtp", context=8192, **settings)

    text, image = plan(), plan(workload="image")
    assert ("--mmproj" in text.engine_settings.command, "--mmproj" in image.engine_settings.command) == (
        False,
        True,
    )
    budget = resolve(Scenario(model=seeing, gpu="4090", workload="image")).server.placement.budget
    assert budget.projector_bytes / MIB == pytest.approx(888 + 248, rel=0.05)  # as a public log has them
    assert (
        plan(projector_gib=2).memory.kv_tokens
        < plan(projector_gib=1).memory.kv_tokens
        < text.memory.kv_tokens
    )


def test_a_draft_model_keeps_no_recurrent_state_for_each_token():
    def room(method, drafted):
        setup = resolve(Scenario(model=HYBRID, gpu="4090", method=method))
        return setup.server.memory.sequences(2048, drafted)

    assert room("draft-model", 15) == room("draft-model", 1)
    assert room("mtp", 15) < room("mtp", 1) / 3


def test_gemma_runs_on_the_16_gb_card_on_which_it_was_measured(data):
    model = data / "desktop/models/nvidia--Gemma-4-26B-A4B-NVFP4.json"
    plan = specplan.recommend(model=model, gpu="5070ti", weight_dtype="Q4_0", method="mtp", context=8192)
    assert plan.memory.fits
    assert plan.memory.weight_bytes / MIB == pytest.approx(13_755, rel=0.01)


@pytest.mark.parametrize(
    ("model", "settings", "planned"),
    [
        ("qwen3-32b", {"gpu": "4090"}, ("llama.cpp", "Q4_K_M", 1)),
        ("qwen3-32b", {"gpu": "rx-7900-xt"}, ("llama.cpp", "IQ4_XS", 1)),
        ("llama-3.1-70b", {"gpu": "3090", "layer_split": 2}, ("llama.cpp", "Q4_K_M", 2)),
        ("llama-3.1-8b", {"gpu": "m4-pro"}, ("llama.cpp", "Q4_K_M", 1)),
        ("llama-3.1-8b", {"gpu": "m4-max", "weight_dtype": "bf16"}, ("llama.cpp", "bf16", 1)),
        ("llama-3.1-8b", {"gpu": "4090"}, (None, None, 1)),
        ("qwen3-32b", {"gpu": "4090", "tp": 4}, (None, None, 4)),
        ("qwen3-32b", {"gpu": "4090", "engine": "vllm"}, ("vllm", None, 4)),
        ("qwen3-32b", {"gpu": "l40s"}, (None, None, 2)),
    ],
)
def test_a_desktop_gets_the_type_that_people_run(examples, model, settings, planned):
    plan = specplan.recommend(model=examples / f"{model}.json", method="ngram", **settings)
    assert (plan.scenario.engine, plan.scenario.weight_dtype, plan.gpus) == planned
    assert plan.memory.fits


def test_a_command_says_that_the_file_must_have_kept_its_mtp_layer():
    notes = specplan.recommend(model=HYBRID, gpu="4090", method="mtp").engine_settings.notes
    assert "kept its MTP layer" in " ".join(notes)


def test_a_deployments_projector_is_read(tmp_path, examples):
    with (tmp_path / "mmproj.gguf").open("wb") as file:
        file.truncate(GIB // 4)
    given = {"model": examples / "llama-3.1-8b.json", "gpu": "4090", "method": "ngram"}
    command = f"llama-server -m x-Q4_K_M.gguf --mmproj {tmp_path}/mmproj.gguf"
    assert specplan.recommend(**given, deployment=command).scenario.projector_gib == 0.25
    assert (
        specplan.recommend(**given, deployment=f"{command} --no-mmproj-offload").scenario.projector_gib == 0
    )


def test_cards_are_compared_in_one_type(examples):
    def baselines(model, *gpus, **settings):
        entries = specplan.compare(model=examples / model, gpu=list(gpus), method="ngram", **settings).entries
        return {one.gpu: one.baseline_tokens_per_s_per_user for one in entries}

    desktops = ("llama-3.1-8b.json", "3060", "4090")
    assert baselines(*desktops) == baselines(*desktops, weight_dtype="Q4_K_M")
    mixed = ("qwen3-32b.json", "4090", "h100")
    assert baselines(*mixed) == baselines(*mixed, weight_dtype="bf16")


def test_the_usual_type_leaves_room_for_a_projector_that_is_loaded(data):
    model = data / "desktop/models/nvidia--Gemma-4-26B-A4B-NVFP4.json"
    plans = [
        specplan.recommend(model=model, gpu="5070ti", method="mtp", engine=engine)
        for engine in ("llama.cpp", "lmstudio")
    ]
    assert [(one.scenario.weight_dtype, one.memory.fits) for one in plans] == [
        ("IQ4_XS", True),
        ("Q3_K_M", True),
    ]


@pytest.mark.parametrize(
    ("settings", "said", "silenced_by"),
    [
        ({"gpu": "4090"}, "For a GGUF file, add --engine llama.cpp", {"engine": "vllm"}),
        (
            {"gpu": "m4-pro", "engine": "ollama", "method": "mtp"},
            "taken to be 0.33",
            {"engine_version": "0.33"},
        ),
    ],
)
def test_a_default_that_changes_a_desktops_answer_leads_the_assumptions(
    examples, settings, said, silenced_by
):
    given = {"model": examples / "llama-3.1-8b.json", "method": "draft-model"} | settings
    assert said in " ".join(specplan.recommend(**given).assumptions[:2])
    assert said not in " ".join(specplan.recommend(**given | silenced_by).assumptions)


def test_gemmas_assistant_is_offered_for_a_config_with_no_name(capsys):
    gemma = {"model_type": "gemma4_text", "num_hidden_layers": 30, "hidden_size": 2816, "vocab_size": 262144}
    gemma |= {"intermediate_size": 8192, "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 256}
    print_recommendation(specplan.recommend(model=gemma, gpu="4090", engine="llama.cpp"), explain=False)
    page = " ".join(capsys.readouterr().out.split())
    assert "Add --method mtp" in page
    assert "own layers" not in page


def test_a_patch_cuts_a_hybrid_servers_context_only_to_what_fits():
    server = {"model": HYBRID, "gpu": "4090", "method": "mtp", "draft_length": 3}

    def patched(tokens, flags=""):
        command = f"llama-server -m a-Q4_K_M.gguf -np 1 -c {tokens} {flags}"
        return int(specplan.recommend(**server, deployment=command).engine_settings.command.split()[6])

    assert patched(65_536) == 65_536
    most = patched(262_144)
    warned = [specplan.recommend(**server, context=int(most * share)).warnings for share in (1, 1.02)]
    assert ["to spare" in " ".join(one) for one in warned] == [False, True]
    assert patched(262_144, "-ub 4096") < 0.7 * most


def test_a_bare_comparison_on_a_desktop_card_has_llama_cpps_methods(examples):
    ranking = specplan.compare(model=examples / "qwen3-32b.json", gpu="5090")
    assert (ranking.engine, {one.gpus for one in ranking.entries}) == ("llama.cpp", {1})
