"""The user's own file comes back with the least change, and without its secrets."""

import shutil
import subprocess
from pathlib import Path

import pytest

import specplan

NGRAM = '{"method":"ngram","num_speculative_tokens":3,"prompt_lookup_min":2,"prompt_lookup_max":4}'
OWN = """'{"method": "eagle3", "model": "/x/head", "num_speculative_tokens": 5}'"""
ADD = {"method": "ngram", "draft_length": 3}


def changed(plan):
    return [line for line in plan.diff.split("\n")[2:] if line.startswith(("+", "-"))]


def test_a_manifest_gains_the_speculation_and_nothing_else(apply, write, examples):
    name = write("llm.yaml", (examples / "llm.yaml").read_text().replace("qwen3-32b", "m"))
    assert changed(apply(name, batch=16, **ADD)) == [f"+            - '--speculative-config={NGRAM}'"]


@pytest.mark.parametrize(
    ("before", "settings", "after"),
    [
        (f"vllm serve m.json -sc {OWN} # ours", {"draft_length": 2}, ("5", "2")),
        (f"vllm serve m.json \\\n  -sc {OWN} \\\n  --seed 1", {"draft_length": 0}, (f"  -sc {OWN} \\\n", "")),
        (
            'K="${K:-5}"\nllama-server -m m.json -md d.json --spec-type draft-simple --spec-draft-n-max $K',
            {"draft_length": 2},
            ("5", "2"),
        ),
        (
            "llama-server -m m.json -md d.json --draft-max 16 --draft-p-min 0",
            {"draft_length": 2},
            ("16", "2"),
        ),
        (
            "sglang serve --model m.json --speculative-algo NGRAM --speculative-num-draft-tokens=12 "
            "--speculative-ngram-max-bfs-breadth 1",
            {"draft_length": 3},
            ("12", "4"),
        ),
        (f"vllm serve m.json -sc {OWN} -tp 2", {"draft_length": 5, "tp": 4}, ("-tp 2", "-tp 4")),
        (f"vllm serve m.json -sc {OWN} -pp 2 -tp 2", {"draft_length": 5, "tp": 2}, (" -pp 2", "")),
        (f"vllm serve m.json -sc {OWN} --max-num-seqs 8", {"draft_length": 5, "batch": 9}, ("8", "9")),
        (f"vllm serve /mnt/x -sc {OWN} -tp $TP", {"draft_length": 5, "model": "m.json", "tp": 2}, ("", "")),
        (
            "llama-server -m m.json -md /x/d.gguf --spec-type draft-simple",
            {"draft_length": 3, "draft": "d.json"},
            ("", ""),
        ),
    ],
)
def test_a_value_changes_where_it_is_written(apply, write, before, settings, after):
    apply(write("run.sh", before), **settings)
    assert Path("run.sh").read_text() == before.replace(*after)


def test_the_drafter_that_a_log_shows_goes_into_the_file(apply, write):
    drafter = "{'method': 'eagle3', 'model': '/x/head', 'num_speculative_tokens': 5}"
    log = "INFO 12-30 09:00:00 [utils.py:2] non-default args: "
    log += f"{{'model': 'm.json', 'speculative_config': {drafter}}}"
    plan = apply(write("run.sh", "vllm serve m.json\n"), write("server.log", log), draft_length=2)
    assert '{"method":"eagle3","model":"/x/head","num_speculative_tokens":2}' in plan.diff


def test_a_further_change_has_its_reason(apply, write):
    plan = apply(write("run.sh", "vllm serve m.json --max-num-seqs 8"), batch=16, **ADD)
    assert "--max-num-seqs goes from 8 to 16, so that the server takes" in plan.engine_settings.notes[0]


def test_new_flags_stay_out_of_a_variables_default(apply, write):
    apply(
        write("c.yaml", "services:\n a:\n  image: vllm/vllm-openai\n  command: m.json --seed ${S:-1}"), **ADD
    )
    assert Path("c.yaml").read_text().endswith(f"--seed ${{S:-1}} --speculative-config '{NGRAM}'")


@pytest.mark.parametrize(
    "text",
    [
        "model: m.json\nmax-num-seqs: 8 # few\n",
        "model-path: m.json\n",
        "servingEngineSpec:\n  modelSpec:\n  - modelURL: m.json\n",
        "servingEngineSpec:\n  modelSpec:\n  - modelURL: m.json\n    vllmConfig:\n      extraArgs: []\n",
        "kind: LLMInferenceService\nspec:\n  template:\n    containers:\n    - name: main\n",
        "kind: InferenceService\nspec:\n  predictor:\n    model:\n      modelFormat: {name: vLLM}\n",
        "services:\n  a:\n    image: ghcr.io/ggml-org/llama.cpp:server-cuda\n    environment: "
        "[LLAMA_ARG_MODEL=m.json]",
        "max_num_tokens: 4096\nkv_cache_config:\n  dtype: fp8\n",
    ],
)
def test_a_file_with_no_command_line_gets_the_flags_and_loses_them(apply, read, write, text):
    name = write("values.yaml", text)
    before = read(name, model="m.json")
    apply(name, model="m.json", method="eagle3", draft_length=2)
    assert read(name, model="m.json") == before | {"drafts": ("eagle3", "YOUR_DRAFTER", 2)}
    apply(name, model="m.json", draft_length=0)
    assert read(name, model="m.json") == before


@pytest.mark.parametrize(
    "text",
    [
        "sglang serve --model m.json\n",
        "sudo docker run --gpus all lmsysorg/sglang sglang serve --model m.json\n",
        "[Service]\nExecStart=sglang serve --model m.json\n",
        "services:\n  a:\n    command: sglang serve --model m.json\n",
        "kind: Pod\nspec:\n  containers:\n  - command: [sglang, serve, --model, m.json]\n    env:\n  "
        "  - name: A\n      value: b\n",
    ],
)
def test_a_variable_that_the_drafter_needs_is_added(apply, write, config, text):
    settings = {"draft": config("short", max_position_embeddings=4096), "draft_length": 2}
    assert "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN" in apply(write("llm", text), **settings).diff
    assert apply("llm", **settings).diff == ""


@pytest.mark.parametrize("engine", ["vllm serve", "sglang serve --model", "trtllm-serve"])
def test_a_schedule_is_patched_in_and_read_back(apply, write, cli, engine):
    name = write("run.sh", f"{engine} big.json --tensor-parallel-size 4\n")
    load = ["--deployment", name, "--method", "eagle3", "--alpha", "0.6", "--gpu", "h100", "--context", "256"]
    planned = cli("schedule", *load, "--format", "diff", "--output", "a.patch")
    assert planned.out == Path("a.patch").read_text() != ""
    subprocess.run(["git", "apply", "a.patch"], check=True)
    again = specplan.schedule(deployment=name, alpha=0.6, gpu="h100", context=256)
    assert again.engine_settings.diff == ""
    running = again.scenario.deployed.speculation.schedule
    assert len(again.ranges) > 1
    assert [one[::2] for one in running][: len(again.ranges)] == [
        (one.min_batch, one.draft_length) for one in again.ranges
    ]


@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"])
@pytest.mark.parametrize("is_ended", [True, False])
def test_a_file_keeps_its_line_ends(apply, write, ending, start, is_ended):
    lines = [start + b"vllm serve m.json \\", b"  --seed 1"]
    apply(write("run.sh", ending.join(lines) + ending * is_ended), **ADD)
    lines[1:] = [b"  --seed 1 \\", f"  --speculative-config '{NGRAM}'".encode()]
    assert Path("run.sh").read_bytes() == ending.join(lines) + ending * is_ended


def test_another_lookup_is_replaced_by_the_one_that_was_costed(apply, write):
    apply(
        write("run.sh", "llama-server -m m.json --spec-type ngram-mod --spec-ngram-mod-n-max 64"),
        draft_length=8,
    )
    assert Path("run.sh").read_text() == (
        "llama-server -m m.json --spec-type ngram-simple "
        "--spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 8"
    )


def test_llama_swaps_config_is_read_through_its_macros_and_patched(apply, read, write):
    config = """
        macros:
          default-ctx: 8192
          latest-llama: >
            /opt/llama-server --port ${PORT} -c ${default-ctx}
        models:
          small:
            env: ["CUDA_VISIBLE_DEVICES=0,1"]
            cmd: |
              ${latest-llama}
              # -ngl 3
              -m m.json
          other:
            cmd: ${latest-llama} -m big.json
    """
    name = write("config.yaml", config)
    before, other = read(f"{name}#small"), read(f"{name}#other")
    assert before.items() >= {"model": "m.json", "max_context": 8192, "layer_split": 2}.items()
    assert "gpu_layers" not in before
    apply(f"{name}#small", **ADD)
    assert (read(f"{name}#small"), read(f"{name}#other")) == (before | {"drafts": ("ngram", None, 3)}, other)


SECRET = "PLANTED-8f3a"
POD = "kind: Pod\nspec:\n  containers:\n  - image: vllm/vllm-openai\n    args:\n    - m.json\n"


@pytest.mark.parametrize(
    "text",
    [
        f"vllm serve m.json \\\n  --seed 1 \\\n  --port 1 \\\n  --api-key {SECRET}\n",
        f"export HF_TOKEN={SECRET}\nvllm serve m.json\n",
        f"# the password: {SECRET}\nK=${{API_KEY:-{SECRET}}}\nvllm serve m.json\n",
        f"curl -H 'Authorization: Bearer {SECRET}' https://u:{SECRET}@host/\nvllm serve m.json\n",
        f"{POD}    env:\n    - name: VLLM_API_KEY\n      value: {SECRET}\n",
        f"{POD}    - --seed=1\n    - --api-key\n    - {SECRET}\n",
        f"{POD}  - args: [--admin-token, {SECRET}]\n",
        "services:\n a:\n  image: vllm/vllm-openai\n  command:\n  - m.json\n  environment:\n  - "
        f"HF_TOKEN={SECRET}\n",
    ],
)
def test_a_patch_applies_and_shows_no_secret(apply, write, text):
    plan = apply(write("llm", text), **ADD)
    assert SECRET not in plan.model_dump_json()
    assert Path("llm").read_text().count(SECRET) == text.count(SECRET)
    assert NGRAM in Path("llm").read_text()


def test_a_change_just_above_a_secret_says_how_to_apply_it(write):
    text = f"vllm serve m.json \\\n  -sc {OWN} \\\n  --api-key {SECRET} \\\n  --seed 1\n"
    plan = specplan.recommend(deployment=write("run.sh", text), draft_length=2)
    assert SECRET not in plan.diff
    assert "git apply --unidiff-zero" in plan.engine_settings.notes[-1]
    command = ["patch", "-p1"] if shutil.which("patch") else ["git", "apply", "--unidiff-zero"]
    subprocess.run(command, input=plan.diff.encode(), check=True)
    assert Path("run.sh").read_text() == text.replace("5}", "2}")


def test_a_reference_to_a_secret_is_no_secret(apply, write):
    plan = apply(write("run.sh", 'HF_TOKEN=$HF_TOKEN vllm serve m.json --api-key "${KEY}"\n'), **ADD)
    assert '--api-key "${KEY}"' in plan.diff


def test_a_line_with_a_secret_is_described_and_not_patched(cli, write):
    name = write("run.sh", f"vllm serve m.json --api-key {SECRET}\n")
    run = cli("recommend", "--deployment", name, "--method", "ngram", "--draft-length", 3, "--format", "diff")
    assert (run.code, run.out) == (2, "")
    assert "line 1 of run.sh, which holds a secret" in run.err
    assert "num_speculative_tokens 3" in run.err
    assert SECRET not in run.err


@pytest.mark.parametrize("secret", [SECRET, "abc"])
def test_a_pasted_command_comes_back_with_a_variable_for_its_secret(secret):
    plan = specplan.recommend(deployment=f"vllm serve m.json  --api-key {secret} -q 'fp8'", **ADD)
    mine = f"""vllm serve m.json  --api-key "${{API_KEY:?}}" -q 'fp8' --speculative-config '{NGRAM}'"""
    assert plan.engine_settings.command == mine
    assert secret not in plan.model_dump_json()


def test_no_output_replaces_a_file_that_was_read(cli, write):
    write("serve.yaml", "model: m.json\n")
    name = write("run.sh", "vllm serve --config serve.yaml\n")
    for output in (name, "serve.yaml"):
        run = cli("recommend", "--deployment", f"{name}#1", "--method", "ngram", "--output", output)
        assert (run.code, "would replace an input" in run.err) == (2, True)
    assert Path("serve.yaml").read_text() == "model: m.json\n"


@pytest.mark.parametrize(
    ("flag", "is_said"), [("--trust-remote-code", True), ("--no-trust-remote-code", False), ("", False)]
)
def test_a_server_that_runs_remote_code_is_told_of_the_drafter_that_we_chose(examples, flag, is_said):
    command = f"vllm serve {examples / 'qwen3-32b.json'} {flag}"
    notes = specplan.recommend(deployment=command, method="eagle3", gpu="h200").engine_settings.notes
    assert any("Qwen3-32B-speculator.eagle3 run code of its own" in one for one in notes) is is_said


@pytest.mark.parametrize("batch", [48, 128])
def test_a_limit_on_graphs_stays_as_it_was_costed(apply, write, batch):
    write("more.yaml", "cuda_graph_config:\n  max_batch_size: 64\n")
    name = write("run.sh", "trtllm-serve m.json --config more.yaml\n")
    before = apply(name, method="ngram", batch=batch, draft_length=1)
    assert "max_batch_size: 64" in Path("more.yaml").read_text()
    assert apply(name, batch=batch, draft_length=1).speedup == before.speedup


def test_a_placeholder_that_replaces_a_drafter_is_pointed_out():
    own = '{"method":"eagle3","model":"/x/head","num_speculative_tokens":5}'
    plan = specplan.recommend(deployment=f"vllm serve m.json -sc '{own}'", method="dflash", gpu="h200")
    assert "YOUR_DRAFTER" in plan.diff
    assert any("in place of YOUR_DRAFTER" in note for note in plan.engine_settings.notes)


@pytest.mark.parametrize(
    "line",
    [
        ': "${VLLM_API_KEY:=planted}"',
        "docker login -u bob -p planted registry",
        "echo planted | docker login --password-stdin",
        "export HF_TOKEN=$(cat token.txt || echo planted)",
        "# password: planted",
        "curl -u admin:planted localhost",
    ],
)
def test_a_line_that_speaks_of_a_secret_is_no_context(apply, write, line):
    assert "planted" not in apply(write("run.sh", f"{line}\nvllm serve m.json\n"), **ADD).model_dump_json()


def test_a_list_of_keys_is_no_context(apply, write):
    name = write("vllm.yaml", "model: m.json\nmax-model-len: 8192\napi-key:\n  - planted1\n  - planted2\n")
    assert "planted" not in apply(name, **ADD).model_dump_json()


def test_the_models_whole_context_shrinks_only_to_what_fits(write):
    name = write("run.sh", "llama-server -m m.json -ngl 99 -c 0\n")
    assert "-c 0 " in specplan.recommend(deployment=name, gpu="h100", **ADD).engine_settings.command
    tight = specplan.recommend(deployment=name, gpu="rtx-4090", weight_dtype="bf16", **ADD)
    tokens = int(tight.engine_settings.command.split("-c ")[1].split()[0])
    for_the_screen = 1.5 * 2**30 / (32 * 2 * 8 * 128 * 2)
    assert tokens == pytest.approx(tight.memory.kv_tokens - for_the_screen, rel=0.02)


@pytest.mark.parametrize("limit", ["draft_len_schedule: {4: 5, 64: 2}", "max_concurrency: 4"])
def test_a_schedule_stays_where_it_gives_the_planned_length(apply, write, limit):
    drafts = f"{{decoding_type: Eagle3, speculative_model: /x/head, max_draft_len: 5, {limit}}}"
    write("more.yaml", f"speculative_config: {drafts}\n")
    name = write("run.sh", "trtllm-serve m.json --config more.yaml\n")
    assert apply(name, batch=2, draft_length=5).diff == ""
    assert specplan.recommend(deployment=name, batch=256).current.draft_length == 0
    assert "`specplan schedule`" in apply(name, batch=2, draft_length=3).engine_settings.notes[0]
    assert limit not in Path("more.yaml").read_text()


@pytest.mark.parametrize(
    ("server", "flag"),
    [("vllm serve", "--no-enable-prefix-caching"), ("sglang serve --model", "--disable-radix-cache")],
)
def test_cache_hits_that_are_asked_for_turn_the_cache_on(apply, write, server, flag):
    name = write("run.sh", f"{server} m.json {flag}\n")
    for more, stays in (({}, True), ({"cached_share": 0.9}, False)):
        apply(name, prompt_tokens=4000, output_tokens=100, **more, **ADD)
        assert (flag in Path(name).read_text()) is stays


@pytest.mark.parametrize(("prompt", "chunks"), [(2000, False), (20000, True)])
def test_a_prompt_above_one_step_gets_chunked_prefill(prompt, chunks):
    plan = specplan.recommend(deployment="trtllm-serve m.json", prompt_tokens=prompt, output_tokens=9, **ADD)
    assert ("--enable_chunked_prefill" in plan.engine_settings.command) is chunks


def test_a_comment_in_backticks_is_no_argument(apply, write):
    apply(write("run.sh", "vllm serve m.json \\\n  --seed 1 `# fixed` \\\n  -tp 2\n"), **ADD)
    assert "`# fixed`" in Path("run.sh").read_text()


def test_no_output_replaces_the_model_that_a_deployment_names(cli):
    run = cli("recommend", "--deployment", "vllm serve m.json", "--method", "ngram", "--output", "m.json")
    assert (run.code, "would replace an input" in run.err) == (2, True)
