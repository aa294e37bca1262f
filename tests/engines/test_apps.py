"""Ollama and LM Studio: models found in folders laid out as theirs are, and their own settings."""

import hashlib
import json
import shlex

import numpy as np
import pytest

import specplan
from specplan import SpecplanError
from specplan.engines.plan import DraftRange
from specplan.models import installed
from specplan.models.catalogue.names import identify
from specplan.models.reader import read_model
from specplan.validation.launch.conditions import conditions
from specplan.validation.launch.plan import plan_launches
from specplan.validation.settings import ValidationSettings

gguf = pytest.importorskip("gguf")
MAC = {"gpu": "m4-pro"}


def write_gguf(path, family="llama", sizes=(32, 4096, 32, 14336, 128_256), extra=None, **keys):
    """The header of a dense model in Q4_K."""
    layers, hidden, heads, width, vocabulary = sizes
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, family)
    keys |= {"block_count": layers + keys.get("nextn_predict_layers", 0), "embedding_length": hidden}
    keys |= {"feed_forward_length": width, "attention.head_count": heads, "attention.head_count_kv": 8}
    for key, value in (keys | {"attention.key_length": 128}).items():
        writer.add_uint32(f"{family}.{key}", value)
    layer = {"attn_qkv": ((heads + 16) * 128, hidden), "attn_output": (hidden, heads * 128)}
    layer |= {"ffn_gate": (width, hidden), "ffn_up": (width, hidden), "ffn_down": (hidden, width)}
    tensors = {f"blk.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    tensors |= dict.fromkeys(("token_embd", "output"), (vocabulary, hidden)) | (extra or {})
    for name, shape in tensors.items():
        writer.add_tensor_info(
            f"{name}.weight", shape, np.dtype("float32"), 0, gguf.GGMLQuantizationType.Q4_K
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    return path


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setattr(installed, "_SERVICE_FOLDER", tmp_path / "service")
    return tmp_path


@pytest.fixture
def pull(home):
    def install(name, root=home / ".ollama/models", **files):
        layers = []
        for kind, file in (files or {"model": write_gguf(home / "m.gguf")}).items():
            digest = hashlib.sha256(file.read_bytes()).hexdigest()
            (root / "blobs").mkdir(parents=True, exist_ok=True)
            (root / f"blobs/sha256-{digest}").write_bytes(file.read_bytes())
            media = f"application/vnd.ollama.image.{kind}"
            layers.append({"mediaType": media, "digest": f"sha256:{digest}", "name": file.name})
        parts = name.replace(":", "/").split("/")
        manifest = root.joinpath("manifests", *["registry.ollama.ai", "library"][: 4 - len(parts)], *parts)
        manifest.parent.mkdir(parents=True, exist_ok=True)
        manifest.write_text(json.dumps({"schemaVersion": 2, "layers": layers}))
        return str(root / "blobs" / layers[0]["digest"].replace(":", "-"))

    return install


def words(plan):
    return shlex.split(plan.engine_settings.command.replace("\\\n", ""))


def test_ollama_is_planned_on_llama_cpps_costs_and_gets_a_modelfile(pull, home):
    file = write_gguf(home / "mtp.gguf", nextn_predict_layers=1, context_length=2**17)
    pull("tuned:8b", model=file)
    given = {"gpu": "4090", "method": "mtp", "alpha": 0.8, "kv_dtype": "q8_0", "batch": 2}
    plan, same = (
        specplan.recommend(model="tuned:8b", **given),
        specplan.recommend(model=file, engine_version="b10488", **given),
    )
    assert (plan.scenario.engine, plan.draft_length, plan.speedup) == (
        "ollama",
        same.draft_length,
        same.speedup,
    )
    assert plan.engine_settings.file.content.splitlines() == [
        "# Start the server with OLLAMA_NUM_PARALLEL=2 OLLAMA_KV_CACHE_TYPE=q8_0",
        "FROM tuned:8b",
        f"PARAMETER draft_num_predict {plan.draft_length}",
        "PARAMETER num_ctx 32768",
        "PARAMETER num_gpu 999",
    ]
    assert words(plan)[:5] == ["ollama", "create", "tuned:8b-specplan", "-f", plan.engine_settings.file.name]


@pytest.mark.parametrize("settings", [{"method": "ngram"}, {"method": "mtp", "tp": 2}])
def test_what_an_app_cannot_do_gets_llama_servers_command_for_the_same_file(pull, home, settings):
    blob = pull("tuned:8b", model=write_gguf(home / "mtp.gguf", nextn_predict_layers=1))
    plan = specplan.recommend(model="tuned:8b", gpu="4090", alpha=0.8, **settings)
    assert words(plan)[:3] == ["llama-server", "-m", blob]
    assert "Ollama cannot" in " ".join(plan.warnings)
    assert "put yours" not in " ".join(plan.engine_settings.notes)


def test_ollamas_own_layout_holds_a_projector_and_an_mtp_layer(pull, home):
    inline = {"v.blk.0.ffn_up": (4096, 4096), "mtp.fc": (4096, 8192)}
    pull("seeing:8b", model=write_gguf(home / "own.gguf", extra=inline))
    model = read_model("seeing:8b")
    assert (model.mtp_layers, model.projector_bytes, model.warnings) == (1, 4096 * 4096 * 4.5 / 8, ())
    plan = specplan.recommend(model="seeing:8b", gpu="4090", method="ngram", alpha=0.8)
    assert words(plan)[2] == "YOUR_MODEL.gguf"
    assert "cannot read Ollama's own layout" in " ".join(plan.engine_settings.notes)


def test_the_drafter_that_comes_with_a_model_is_planned_and_can_be_turned_off(pull, home):
    drafter = write_gguf(home / "d.gguf", "dflash", (5, 4096, 32, 14336, 128_256), block_size=16)
    pull("paired:8b", model=write_gguf(home / "m.gguf"), draft=drafter)
    for alpha, drafts in ((0.9, True), (0.01, False)):
        plan = specplan.recommend(model="paired:8b", gpu="4090", alpha=alpha)
        assert (plan.method, bool(plan.draft_length)) == ("dflash", drafts)
        assert (
            f"FROM paired:8b\nPARAMETER draft_num_predict {plan.draft_length}\n" in plan.engine_settings.text
        )


def test_names_and_folders_are_resolved_as_ollama_does(pull, home, monkeypatch):
    blob = pull("llama3.1:latest", home / "service")
    assert read_model("Llama3.1", specplan.core.names.EngineName.OLLAMA).installed.path == blob
    monkeypatch.setenv("OLLAMA_MODELS", str(home / "big disk"))
    for name in ("me/mine:v1", "hf.co/org/Repo-GGUF:Q4_K_M"):
        assert pull(name, home / "big disk") == read_model(name).installed.path
    with pytest.raises(SpecplanError, match=r"no such model in .*big disk.*me/mine:v1.*ollama pull"):
        read_model("llama3.1:latest")


@pytest.mark.parametrize(
    ("manifest", "said"),
    [
        ('{"layers": null}', "cloud model"),
        (
            '{"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "../../x"}]}',
            "is missing",
        ),
        ('{"layers": [', "odd/1b"),
    ],
)
def test_a_manifest_without_weights_is_explained(pull, home, manifest, said):
    pull("odd:1b")
    next(home.glob(".ollama/models/manifests/*/*/odd/1b")).write_text(manifest)
    with pytest.raises(SpecplanError, match=said):
        read_model("odd:1b")


@pytest.mark.parametrize(
    ("name", "listed"),
    [
        ("llama3.1:8b", "Llama-3.1-8B-Instruct"),
        ("llama3:8b-instruct-q4_K_M", "Meta-Llama-3-8B-Instruct"),
        ("llama3.1:latest", "Llama-3.1-8B-Instruct"),
        ("llama3.1:8b-text-q4_0", None),
        ("dolphin3:8b", None),
    ],
)
def test_an_apps_name_reaches_the_catalogue(pull, name, listed):
    pull(name)
    found = identify(read_model(name), name).target
    assert (found and found.name) == listed


def test_lm_studio_drafts_with_a_model_of_its_own_folder(home):
    models = home / "elsewhere"
    (home / "app").mkdir()
    (home / ".lmstudio-home-pointer").write_text(f"{home / 'app'}\n")
    (home / "app/settings.json").write_text(json.dumps({"downloadsFolder": str(models)}))
    for kind in ("Q4_K_M", "Q8_0"):
        file = write_gguf(models / f"community/Big-8B-Instruct-GGUF/Big-8B-Instruct-{kind}.gguf")
    (file.parent / "mtp-Big-8B-Q8_0.gguf").touch()
    (file.parent / "mmproj-F16.gguf").write_bytes(bytes(1000))
    write_gguf(models / "community/Small-GGUF/Small-Q8_0.gguf", sizes=(4, 1024, 8, 2048, 128_256))
    given = {"engine": "lmstudio", "gpu": "4090", "alpha": 0.8}
    plan = specplan.recommend(model="maker/big-8b@q8_0", draft="small", draft_length=4, **given)
    assert " ".join(words(plan)) == (
        "lms load maker/big-8b@q8_0 --gpu max --context-length 2304 --parallel 1 --speculative-draft-simple "
        "--speculative-draft-model small --speculative-draft-max-tokens 4 "
        "--speculative-draft-min-continue-probability 0"
    )
    lookup = specplan.recommend(model="big-8b-instruct@q8_0", method="ngram", **given)
    assert words(lookup)[:5] == [
        "llama-server",
        "-m",
        str(file),
        "--mmproj",
        str(file.parent / "mmproj-F16.gguf"),
    ]
    with pytest.raises(SpecplanError, match="big-8b-instruct@q4_k_m or big-8b-instruct@q8_0"):
        specplan.recommend(model="big-8b-instruct", **given)
    with pytest.raises(SpecplanError, match="Did you mean small"):
        specplan.recommend(model="smal", **given)


def test_mlx_is_said_not_to_be_modelled_and_the_mac_is_planned_with_llama_cpp(pull, home, examples):
    config = home / ".lmstudio/models/mlx-community/Some-8B-4bit/config.json"
    config.parent.mkdir(parents=True)
    config.write_bytes((examples / "llama-3.1-8b.json").read_bytes())
    pull("some:8b-mlx", json=config)
    given = MAC | {"method": "ngram", "alpha": 0.8}
    same = specplan.recommend(model=examples / "llama-3.1-8b.json", **given)
    for named in (
        {"model": config, "engine": "mlx-lm"},
        {"model": "some:8b-mlx"},
        {"model": "some-8b", "engine": "lmstudio"},
    ):
        plan = specplan.recommend(**named, **given)
        assert "MLX is not modelled" in " ".join(plan.warnings)
        assert (plan.speedup, words(plan)) == (same.speedup, words(same))


def test_a_newer_ollama_lists_a_manifest_for_each_runner(pull, home):
    blob, root = pull("both:8b"), home / ".ollama/models"
    old = root / "manifests/registry.ollama.ai/library/both/8b"
    old.rename(root / f"blobs/sha256-{'a' * 64}")
    runners = {"ggml": "b", "mlx": "c", "llamacpp": "a"}
    listing = [{"runner": runner, "digest": f"sha256:{digit * 64}"} for runner, digit in runners.items()]
    new = root / "manifests-v2/ollama.com/library/both/8b"
    new.parent.mkdir(parents=True)
    new.write_text(json.dumps({"manifests": listing}))
    assert read_model("both:8b").installed.path == blob
    assert "MLX" not in " ".join(specplan.recommend(model="both:8b", method="ngram", **MAC).warnings)
    (root / f"blobs/sha256-{'c' * 64}").write_text("{}")
    assert "MLX" in " ".join(specplan.recommend(model="both:8b", method="ngram", **MAC).warnings)


def test_an_older_ollama_has_an_older_llama_cpp_inside(home):
    given = MAC | {
        "model": write_gguf(home / "mtp.gguf", nextn_predict_layers=1),
        "alpha": 0.8,
        "draft_length": 4,
    }

    def speedup(engine, version):
        return specplan.recommend(**given, engine=engine, engine_version=version).speedup

    assert speedup("ollama", None) == speedup("ollama", "0.33.1") < speedup("ollama", "latest")
    assert speedup("ollama", "0.32.14") == speedup("llama.cpp", "b10353") < speedup("ollama", "0.40.1")
    assert speedup("ollama", "b9300") == speedup("llama.cpp", "b9300") < speedup("ollama", "1.0.0")
    with pytest.raises(SpecplanError, match="no release of Ollama"):
        speedup("ollama", "banana")
    with pytest.raises(SpecplanError, match=r"came in 0\.30"):
        speedup("ollama", "0.24.0")


def test_a_file_that_dropped_its_mtp_layer_is_said_to_have(pull, home):
    pull("mimo:7b-rl", model=write_gguf(home / "m.gguf", "mimo", (36, 4096, 32, 11008, 151_680)))
    warnings = specplan.recommend(model="mimo:7b-rl", gpu="4090").warnings
    assert "made without the MTP layer of XiaomiMiMo/MiMo-7B-RL" in " ".join(warnings)


@pytest.mark.parametrize(("own_layout", "model"), [(False, "tuned:8b"), (True, "TARGET.gguf")])
def test_an_apps_next_step_times_llama_server_on_its_file(pull, home, cli, own_layout, model):
    extra = {"mtp.fc": (4096, 8192)} if own_layout else None
    blob = pull(
        "tuned:8b", model=write_gguf(home / "m.gguf", extra=extra, nextn_predict_layers=not own_layout)
    )
    page = cli("recommend", "--model", "tuned:8b", "--gpu", "4090", "--method", "mtp").out
    step = shlex.split(page.replace("\\\n", "").partition(":\nspecplan ")[2].split("\n")[0])
    assert step[:4] == ["validate", "--launch", "--model", model]
    if own_layout:
        with pytest.raises(SpecplanError, match="Give --model as a GGUF file"):
            specplan.validate(launch=True, model="tuned:8b", gpu="4090", method="mtp")
    else:
        report = cli(*step, "--dry-run", "--format", "json").json
        assert report["scenario"]["engine"] == "ollama"
        launches = report["launches"]
        assert [one["command"].split()[:3] for one in launches] == 2 * [["llama-server", "-m", blob]]


@pytest.mark.parametrize(("own", "is_kept"), [(65_536, True), (2**20, False)])
def test_ollamas_own_context_stays_as_far_as_it_fits(pull, home, own, is_kept):
    (home / "params").write_text(json.dumps({"num_ctx": own}))
    pull("long:8b", model=write_gguf(home / "m.gguf", nextn_predict_layers=1), params=home / "params")
    plan = specplan.recommend(model="long:8b", gpu="4090", method="mtp")
    tokens = int(plan.engine_settings.text.split("num_ctx ")[1].split()[0])
    beside_a_screen = plan.memory.kv_tokens - 1.5 * 2**30 / (33 * 2 * 8 * 128 * 2)
    assert tokens == pytest.approx(min(own, beside_a_screen), rel=0.04)
    again = specplan.recommend(model="long:8b", gpu="4090", method="mtp", context=tokens - 256)
    assert again.memory.fits
    assert "to spare" not in " ".join(again.warnings)
    assert ("is lowered" not in plan.engine_settings.text) is is_kept


@pytest.mark.parametrize(("gpu", "backend"), [("7900 XTX", "rocm"), ("RX 6700 XT", "vulkan")])
def test_ollama_takes_rocm_where_that_supports_the_card(home, gpu, backend):
    given = {
        "model": write_gguf(home / "m.gguf", nextn_predict_layers=1),
        "gpu": gpu,
        "method": "mtp",
        "p_min": 0,
    }
    ours, same = specplan.recommend(**given, engine="ollama"), specplan.recommend(**given, backend=backend)
    assert ours.speedup == same.speedup


def test_a_launch_is_not_resumed_once_its_name_is_other_weights(pull, home):
    def after_pulling(layers):
        pull("tuned:8b", model=write_gguf(home / "m.gguf", sizes=(layers, 1024, 8, 2048, 1000)))
        settings = ValidationSettings(launch=True, model="tuned:8b")
        return conditions(settings, "llama-server", "b11000", drafting=False)

    assert after_pulling(2) != after_pulling(3)


def test_a_key_may_end_in_any_type(home):
    file = write_gguf(home / ".lmstudio/models/some/Big-GGUF/Big-F16.gguf")
    assert read_model("big@f16").installed.path == str(file)


def test_an_app_is_told_how_short_its_context_is_and_which_files_to_time(home):
    folder = home / ".lmstudio/models/some"
    big = write_gguf(folder / "Big-GGUF/Big-Q4_K_M.gguf", nextn_predict_layers=1)
    small = write_gguf(folder / "Small-GGUF/Small-Q4_K_M.gguf", sizes=(4, 1024, 8, 2048, 128_256))
    drafted = specplan.recommend(model="big@q4_k_m", draft="small", gpu="4090")
    assert shlex.split(drafted.bench_command.replace("\\\n", ""))[1:5] == ["-m", str(big), "-m", str(small)]
    assert "gives a request 2,304 tokens" in " ".join(drafted.engine_settings.notes)


@pytest.mark.parametrize(("gpu", "tokens"), [("4080", 4096), ("4090", 32_768), ("RTX PRO 6000", 262_144)])
def test_ollama_keeps_the_context_that_it_gives_such_a_card(pull, home, gpu, tokens):
    pull("tuned:8b", model=write_gguf(home / "m.gguf", nextn_predict_layers=1, context_length=2**20))
    assert (
        f"num_ctx {tokens}\n"
        in specplan.recommend(model="tuned:8b", gpu=gpu, method="mtp").engine_settings.text
    )


@pytest.mark.parametrize("gpu", ["7900 XTX", "m4-pro", "3060"])
@pytest.mark.parametrize(
    "more",
    [
        {"draft": "small:1b"},
        {"draft": "small:1b", "alpha": 0.01},
        {"draft": "small:1b", "engine_version": "b9300"},
        {"method": "mtp", "batch_threads": 4},
    ],
)
def test_a_plan_for_llama_server_is_that_engines_own(pull, home, gpu, more):
    pull("tuned:8b", model=write_gguf(home / "m.gguf", nextn_predict_layers=1))
    pull("small:1b", model=write_gguf(home / "s.gguf", sizes=(4, 1024, 8, 2048, 128_256)))
    ours, same = (
        specplan.recommend(model="tuned:8b", gpu=gpu, engine=one, **more) for one in (None, "llama.cpp")
    )
    assert (ours.speedup, ours.p_min, words(ours)) == (same.speedup, same.p_min, words(same))
    assert "Ollama cannot" in " ".join(ours.warnings)


def test_ollama_is_given_its_threads(pull, home):
    pull("tuned:8b", model=write_gguf(home / "m.gguf", nextn_predict_layers=1))
    plan = specplan.recommend(model="tuned:8b", gpu="3060", method="mtp", gpu_layers=30, threads=6)
    assert plan.engine_settings.text.endswith("PARAMETER num_gpu 30\nPARAMETER num_thread 6")


def test_a_schedule_keeps_ollamas_context_too(pull, home):
    pull("tuned:8b", model=write_gguf(home / "m.gguf", nextn_predict_layers=1, context_length=2**17))
    text = specplan.schedule(model="tuned:8b", gpu="4090", method="mtp").engine_settings.text
    assert "num_ctx 32768\n" in text


@pytest.mark.parametrize(
    ("gpu", "release", "timed", "program"),
    [
        ("m4-pro", None, "b11500", "llama-server"),
        ("m4-pro", None, "unknown", "llama-server"),
        ("m4-pro", None, "b10400", "ollama"),
        ("m4-pro", "0.40.0", "b11500", "ollama"),
        ("4090", None, "b11500", "ollama"),
    ],
)
def test_a_tuned_length_goes_to_ollama_only_if_its_kernels_are_alike(
    pull, home, gpu, release, timed, program
):
    pull("tuned:8b", model=write_gguf(home / "m.gguf", nextn_predict_layers=1))
    settings = ValidationSettings(
        launch=True, model="tuned:8b", method="mtp", gpu=gpu, engine_version=release
    )
    pasted = plan_launches(settings).commands.to_paste([DraftRange(1, 1, 3)], timed)
    assert pasted.command.split()[0] == program


@pytest.mark.parametrize(
    ("version", "program"), [("0.32.7", "llama-server"), ("0.32.8", "ollama"), (None, "ollama")]
)
def test_dflash_goes_only_to_an_ollama_that_has_it(pull, home, version, program):
    drafter = write_gguf(home / "d.gguf", "dflash", (5, 4096, 32, 14336, 128_256), block_size=16)
    pull("paired:8b", model=write_gguf(home / "m.gguf"), draft=drafter)
    plan = specplan.recommend(model="paired:8b", gpu="4090", alpha=0.9, engine_version=version)
    assert words(plan)[0] == program
    assert plan.engine_settings.version in ("Ollama 0.32.8 and later", "llama.cpp build 9831 and later")


def test_a_file_with_no_mtp_layer_gets_no_command_to_draft_with_one(pull):
    pull("plain:8b")
    plan = specplan.recommend(model="plain:8b", gpu="4090", method="mtp")
    assert (plan.hypothetical, plan.engine_settings) == (True, None)


def test_ollama_is_started_with_the_backend_that_was_timed(pull, home, cli):
    pull("tuned:8b", model=write_gguf(home / "m.gguf", nextn_predict_layers=1))
    rows = "".join(
        f"| llama 8B Q4_K | 4.21 GiB | 8.03 B | Vulkan | 99 | pp{tokens} | {rate} ± 0.1 |\n"
        for tokens, rate in ((1, 100), (2, 180), (4, 300), (8, 470))
    )
    (home / "bench.md").write_text(
        f"| model | size | params | backend | ngl | test | t/s |\n{'| - ' * 7}|\n{rows}"
    )
    assert (
        cli(
            "calibrate", "--gpu", "7900xtx", "--timings", home / "bench.md", "--output", home / "mine.yaml"
        ).code
        == 0
    )
    for gpu, is_forced in ((home / "mine.yaml", True), ("7900xtx", False)):
        plan = specplan.recommend(model="tuned:8b", gpu=gpu, method="mtp")
        assert ("OLLAMA_LLM_LIBRARY=vulkan" in plan.engine_settings.text) is is_forced
