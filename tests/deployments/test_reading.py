"""What starts a server is read whole, or refused by name."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import specplan
from specplan import SpecplanError
from specplan.engines.deployments.scripts import in_script
from specplan.engines.deployments.sites import Files, Site
from specplan.engines.deployments.text import Document
from specplan.hardware.node_labels import gpu_of_label

VLLM = {"engine": "vllm", "model": "m.json"}
SGLANG = {"engine": "sglang", "model": "m.json"}
LLAMA = {"engine": "llama.cpp", "model": "m.json"}


@pytest.mark.parametrize(
    ("command", "meant"),
    [
        ("vllm serve m.json -tp=2 --max_model_len 32k", VLLM | {"tp": 2, "max_context": 32_000}),
        ("$ vllm serve --trust-remote-code m.json --max-model-len 32K", VLLM | {"max_context": 32_768}),
        ("vllm serve m.json --tensor-parallel 2 -tp 4 --max-model-len -1", VLLM | {"tp": 4}),
        ("vllm serve m.json -q awq_marlin --dtype half --kv-cache-dtype auto", VLLM),
        (
            "vllm serve m.json -dp 4 --max-num-seqs 8",
            VLLM | {"tp": 1, "attention_dp": 1, "max_requests": 8, "replicas": 4},
        ),
        ("vllm serve m.json -cc.cudagraph_mode=NONE", VLLM | {"eager": True}),
        (
            "VLLM_ATTENTION_BACKEND=FLASHINFER nohup python -m vllm.entrypoints.openai.api_server "
            "--model m.json --served-model-name a b > log 2>&1 &",
            VLLM | {"attention_backend": "FLASHINFER"},
        ),
        (
            "vllm serve m.json -sc.method ngram --speculative_config.num_speculative_tokens=4",
            VLLM | {"drafts": ("ngram", None, 4)},
        ),
        (
            "vllm serve m.json --spec-model /x/EAGLE3-head --spec-tokens 2",
            VLLM | {"drafts": ("eagle3", "/x/EAGLE3-head", 2)},
        ),
        (
            "docker run --rm -it --gpus all -p 80:80 -e A=b vllm/vllm-openai:v0.19.1-cu130 --model m.json",
            VLLM | {"engine_version": "0.19.1"},
        ),
        (
            "python3 -m sglang.launch_server --model m.json --tp 2 --mem-frac .8 --speculative-algo NGRAM "
            "--speculative-num-draft-tokens 5",
            SGLANG | {"tp": 2, "memory_fraction": 0.8, "drafts": ("ngram", None, 4)},
        ),
        (
            "sglang serve --model-path m.json --speculative-algorithm EAGLE --speculative-num-steps 3",
            SGLANG | {"drafts": ("mtp", None, 3)},
        ),
        (
            "CUDA_VISIBLE_DEVICES=0,1 LLAMA_ARG_N_PARALLEL=2 ./bin/llama-server -m m.json -c 8192 "
            "-fa -ngl -1",
            LLAMA | {"layer_split": 2, "max_requests": 2, "max_context": 4096, "shared_context": False},
        ),
        (
            "llama-server -m m.json -md d.json --draft-max 16 -ot '.ffn_.*_exps.=CPU'",
            LLAMA | {"cpu_moe_layers": 999, "drafts": ("draft-model", "d.json", 16)},
        ),
        ("llama-server -m m.json -dev ROCm0", LLAMA | {"backend": "rocm"}),
        ("llama-server -m m.json --spec-type ngram-mod", LLAMA | {"drafts": ("ngram", None, 64)}),
        ("trtllm-serve serve m.json --tp_size 2", {"engine": "trtllm", "model": "m.json", "tp": 2}),
    ],
)
def test_a_command_is_taken_as_its_engine_takes_it(read, command, meant):
    assert read(command) == meant


SCRIPTS = [
    'M=m.json; N="${N:-4}"\nvllm serve "$M" \\\n  --a "${N}x" \\\n  --b \'$N\' # c',
    'A=(--a "1 2"\n # no\n --b)\nA+=(3)\nE="--c  4"\nvllm serve "${A[@]}" $E "$E" ""',
    'vllm serve --j "{\\"a\\": \\"${B:-x y}\\"}" {\\"b\\":1} ${U:+--u} a\\ b',
    'K=0\nif [ "$K" -gt 0 ]; then F=--a; elif [[ -z "${Q:-}" ]]; then F=--b; else F=--c; fi\nvllm serve $F',
    'case "${MODE:-fast}" in\n slow|x) T=1;;\n f*) T=2 ;;\n *) T=3;;\nesac\nvllm serve -tp $T',
    "T=1\nwhile [ $# -gt 0 ]; do T=$2; shift; done\nup() {\n local n=$1\n vllm serve -n $n -t $T\n}\nup 7",
    'C="vllm serve m"\n[ -n "${X:-}" ] && C="$C --x"\nC+=" --j \'{\\"a\\": 1}\'"\neval "$C"',
    "cat <<EOF >/dev/null\nvllm serve other's\nEOF\necho vllm serve no >/dev/null\n: ${P:=8}\nvllm "
    "serve -p $P",
]


def words_in(script):
    document = Document("script", script)
    (found,) = in_script(document.text, Site(files=Files(document)))
    return [word.value for word in found.server.arguments]


def words_by_bash(script):
    stand_in = 'vllm() { shift; printf "%s\\0" "$@"; }\n'
    run = subprocess.run(
        [shutil.which("bash"), "-c", stand_in + script], capture_output=True, text=True, env={}
    )
    return run.stdout.split("\0")[:-1]


needs_bash = pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
PIECES = [
    "a",
    "'b c'",
    '"d $V"',
    "$V",
    "${V}",
    "${U:-u v}",
    '"${U:-$V}"',
    "\\ ",
    '"\\""',
    " ",
    " \\\n ",
    "'$V'",
]


@needs_bash
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_gives_the_words_that_bash_does(script):
    assert words_in(script) == words_by_bash(script)


@needs_bash
@given(st.lists(st.sampled_from(PIECES), max_size=8))
def test_quotes_and_variables_are_as_in_bash(pieces):
    script = f"V='x  y'\nvllm serve m {''.join(pieces)}"
    assert words_in(script) == words_by_bash(script)


def test_a_unit_takes_its_environment_file_over_its_own_variables(read, write):
    write("llm.env", "# ours\nSEQS=16\nMORE='-tp 2'\n")
    unit = """
        [Service]
        Environment="SEQS=8" MODEL=m.json
        EnvironmentFile=-/etc/llm.env
        ExecStartPre=/usr/bin/vllm serve old.json
        ExecStart=/usr/bin/vllm serve ${MODEL} \\
        #  --enforce-eager \\
           --max-num-seqs ${SEQS} $MORE
        """
    assert read(write("llm.service", unit)) == VLLM | {"max_requests": 16, "tp": 2}


def test_compose_takes_anchors_dot_env_and_a_mounted_config(read, write, monkeypatch):
    monkeypatch.setenv("TAG", "v0.1.0")
    write("app/.env", "TAG=v0.20.0\n")
    write("app/conf/serve.yaml", "model: /models/m.json\nmax_num_seqs: 4\ntensor-parallel-size: 2\n")
    compose = """
        x-base: &base
          image: vllm/vllm-openai:${TAG}
          volumes: [./conf:/etc/vllm:ro, "..:/models"]
        services:
          proxy: {image: nginx}
          llm:
            <<: *base
            command: >
              --config /etc/vllm/serve.yaml
              --max-num-seqs ${SEQS:-32}
        """
    meant = {"model": "/models/m.json", "engine_version": "0.20.0", "tp": 2, "max_requests": 32}
    assert read(write("app/compose.yaml", compose)) == VLLM | meant


def test_kubernetes_finds_the_server_among_documents_and_sidecars(read, write):
    manifest = """
        kind: ConfigMap
        metadata: {name: sizes}
        data: {TP: "2", CONTEXT: "4096"}
        ---
        kind: StatefulSet
        spec:
          template:
            spec:
              affinity:
                nodeAffinity:
                  requiredDuringSchedulingIgnoredDuringExecution:
                    nodeSelectorTerms:
                      - matchExpressions:
                          - {key: node.kubernetes.io/instance-type, operator: In, values: [g6e.12xlarge]}
              initContainers:
                - {image: vllm/vllm-openai, args: [other.json]}
              containers:
                - {name: router, image: lmcache/vllm-router, args: [--port, "80"]}
                - image: lmsysorg/sglang:v0.5.3-cu129  # né
                  envFrom: [configMapRef: {name: sizes}]
                  command: [sh, -c]
                  args:
                    - |
                      set -e
                      exec python3 -m sglang.launch_server --model-path m.json --port $PORT \\
                        --tp $(TP) --context-length "$CONTEXT"
        """
    meant = {"gpu": "l40s", "engine_version": "0.5.3", "tp": 2, "max_context": 4096}
    assert read(write("llm.yaml", manifest)) == SGLANG | meant


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        (
            """
            kind: InferenceService
            spec:
              predictor:
                model:
                  modelFormat: {name: huggingface}
                  storageUri: hf://org/name
                  args: [--model_name=x, --max_model_len=512]
                  resources: {limits: {nvidia.com/gpu: "2"}}
            """,
            {"model": "org/name", "tp": 2, "max_context": 512},
        ),
        (
            """
            kind: LLMInferenceService
            spec:
              model: {uri: "hf://org/name"}
              parallelism: {tensor: 4}
              template:
                containers: [{name: main, env: [{name: VLLM_ADDITIONAL_ARGS, value: -q fp8}]}]
            """,
            {"model": "org/name", "tp": 4, "weight_dtype": "fp8"},
        ),
        (
            """
            servingEngineSpec:
              modelSpec:
                - repository: vllm/vllm-openai
                  tag: v0.11.0
                  modelURL: m.json
                  vllmConfig: {maxModelLen: 512, maxNumSeqs: 4, extraArgs: [--max-num-seqs, "8"]}
            """,
            {"engine_version": "0.11.0", "max_context": 512, "max_requests": 8},
        ),
        (
            "image: {repository: x, tag: y, command: [vllm, serve, m.json]}\ngpuModels: [NVIDIA-L4]",
            {"gpu": "l4"},
        ),
        ("model: m.json\nmax-model-len: 512\nenforce-eager: false", {"max_context": 512, "eager": False}),
        ("model-path: m.json\ntensor-parallel-size: 2", {"engine": "sglang", "tp": 2}),
    ],
)
def test_operators_charts_and_config_files(read, write, text, meant):
    assert read(write("values.yaml", text)) == VLLM | meant


@pytest.mark.parametrize(
    ("label", "gpu"),
    [
        ("NVIDIA-H100-80GB-HBM3", "h100-sxm"),
        ("NVIDIA-H100-PCIe", "h100-pcie"),
        ("NVIDIA-A100-SXM4-40GB", "a100-sxm-40gb"),
        ("nvidia-tesla-a100", "a100-sxm-40gb"),
        ("nvidia-a100-80gb", "a100-sxm-80gb"),
        ("nvidia-h200-141gb", "h200"),
        ("Tesla-T4", "t4"),
        ("NVIDIA-GeForce-RTX-4090", "rtx-4090"),
        ("AMD_Instinct_MI300X_OAM", "mi300x"),
        ("Standard_ND96isr_H100_v5", "h100-sxm"),
        ("g6e", "l40s"),
        ("NVIDIA-A100-SXM4-40GB-MIG-1g.5gb", None),
    ],
)
def test_a_nodes_label_names_its_gpu(label, gpu):
    assert gpu_of_label(label) == gpu


TWO = (
    "services:\n  a: {image: vllm/vllm-openai, command: m.json}\n  b: {image: vllm/vllm-openai, command: "
    "big.json}"
)
POD = "kind: Pod\nspec:\n  containers: [{image: vllm/vllm-openai, %s}]\n"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.sh", "vllm serve m.json -pp 2", r"a.sh:1 -pp means pipeline parallelism.*give --tp"),
        ("a.sh", "vllm serve m.json --enable-lora", r"--enable-lora means LoRA.*give --model"),
        ("a.sh", "\nvllm serve m.json -tp $TP", r"depends on \$TP.*--deployment TP=VALUE.*--tp"),
        ("a.sh", "vllm serve m.json --trust-remote-code $MORE", r"depends on \$MORE"),
        ("a.sh", "N=$(touch ran)\nvllm serve m.json --max-num-seqs $N", r"depends on \$N"),
        ("a.sh", "N=1\nif [ -d /x ]; then N=2; fi\nvllm serve m.json -tp $N", r"depends on \$N"),
        ("a.sh", "N=1\n[ -d /x ] && N=2\nvllm serve m.json -tp $N", r"depends on \$N"),
        ("a.sh", "for n in 1 2; do vllm serve m.json -tp $n; done", r"depends on \$n"),
        ("a.sh", "vllm serve m.json \\\n # -tp 4 \\\n -tp 2", r"a.sh:3: -tp is not part of"),
        ("a.sh", "vllm serve m.json \\ \n -tp 2", r"-tp is not part of"),
        ("a.sh", "vllm serve m.json -tp 2 \u2013enforce-eager", "belongs to no flag"),
        ("a.sh", "vllm serve m.json -sc {method:ngram}", "not valid JSON"),
        ("a.sh", "vllm serve 'm.json", "never closed"),
        ("a.sh", "vllm serve m.json --kv-cache-dtype tq3", r"'tq3'.*--kv-dtype"),
        ("a.sh", "vllm serve m.json --max-num-seqs many", r"'many'"),
        ("a.sh", "vllm serve m.json --config gone.yaml", "gone.yaml.*not here"),
        ("a.sh", "vllm serve /mnt/llm", r"/mnt/llm, which is not on this machine.*--model"),
        ("a.sh", "llama-server -m m.json -md /x.gguf", r"/x.gguf, which is not on this machine.*--draft"),
        ("a.sh", "llama-server -m m.json -ctk q8_0", r"q8_0 keys beside fp16 values.*--kv-dtype"),
        ("a.sh", "docker run --env-file e ghcr.io/ggml-org/llama.cpp:server -m m.json", "variables from e"),
        ("a.sh", "/opt/start.sh --fast", "runs /opt/start.sh, which is not here"),
        ("a.sh", "llama-server -m m.json -md d.json -ngld 0", "a drafter on the CPU"),
        ("a.sh", "llama-server -m m.json -md d.json -devd none", "a drafter on the CPU"),
        ("a.txt", "llama-server.exe -m m.json ^\n  -c 8192", "Windows.*on one line"),
        ("Modelfile", "FROM qwen3:8b\nPARAMETER num_ctx 8192", "Ollama.*--model"),
        ("a.sh", "pkill llama-server", "starts no server"),
        ("a.yaml", TWO, r"starts 2 servers: a \(line 2\), b \(line 3\).*a.yaml#a"),
        ("a.yaml", POD % "args: [m.json, -tp 2]", "white space"),
        (
            "a.yaml",
            POD % "args: [m.json, -tp, '2'], resources: {limits: {nvidia.com/gpu: 1}}",
            "span machines",
        ),
        ("a.yaml", POD % "args: [m.json]" + "  nodeSelector: {accelerator: z9}", "z9.*--gpu"),
        (
            "a.yaml",
            POD % "args: [m.json], resources: {limits: {nvidia.com/mig-3g.40gb: 1}}"
            + "  nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}",
            "mig-3g.*--gpu",
        ),
        ("a.sh", "docker run rocm/vllm vllm serve m.json", "AMD's GPUs.*--gpu"),
        ("a.yaml", "image: {{ .Values.image }}", "helm template"),
        ("a.yaml", "model: {path: x}\nmax-num-seqs: 4", "starts no server"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(read, write, folder, name, text, message):
    with pytest.raises(SpecplanError, match=message):
        read(write(name, text))
    assert not (folder / "ran").exists()


def test_the_remedies_settle_it(read, write):
    script = write("a.sh", "N=$(nproc)\nvllm serve m.json --max-num-seqs $N -tp $TP $MORE")
    assert read(script, "N=4", "MORE=", tp=2) == VLLM | {"max_requests": 4}
    assert (
        read(write("a.yaml", TWO) + "#b")["model"] == read("a.yaml", model="big.json")["model"] == "big.json"
    )
    own = "docker run registry/ours:1 --model m.json"
    assert read(own, engine="vllm") == VLLM


def test_a_log_settles_a_variable(read, write):
    started = "INFO 12-30 09:00:00 [utils.py:2] non-default args: {'model': 'm.json', 'max_num_seqs': 24}\n"
    assert read("vllm serve m.json --max-num-seqs $N", write("server.log", started))["max_requests"] == 24


def test_an_unseen_file_gives_its_type_by_its_name(read):
    assert str(read("llama-server -m /x/Llama-8B-Q4_K_M.gguf", model="m.json")["weight_dtype"]) == "Q4_K_M"


def test_each_setting_is_told_with_its_line(cli, examples):
    told = " ".join(
        cli("recommend", "--deployment", examples / "llm.yaml", "--format", "json").json["assumptions"]
    )
    assert re.search(r"gpu h200 \(line 15, .*max_requests 128 \(line 22, --max-num-seqs\)", told)


def test_a_manifest_in_json_is_read_alike(read, write):
    pod = {
        "kind": "Pod",
        "spec": {"containers": [{"image": "vllm/vllm-openai", "args": ["m.json", "-tp=2"]}]},
    }
    assert read(write("pod.json", json.dumps({"kind": "List", "items": [pod]}))) == VLLM | {"tp": 2}


@pytest.mark.parametrize(
    "options", ["--mount type=bind,source=$PWD/a,target=/m IMAGE /m/x.json", "-v ./a:/m -w /m IMAGE x.json"]
)
def test_a_checkpoint_is_found_through_dockers_mounts(write, options):
    write("a/x.json", Path("m.json").read_text())
    command = f"docker run {options.replace('IMAGE', 'vllm/vllm-openai')}"
    assert Path(specplan.recommend(deployment=command, gpu="h100").scenario.model) == Path("a/x.json")


@pytest.mark.parametrize(("name", "tag"), [("a/b-GGUF", "Q4_K_M"), ("a/b-Q8_0-GGUF", "Q8_0")])
def test_a_repository_without_a_tag_gives_the_type_that_it_has(read, name, tag):
    assert read(f"llama-server -hf {name}")["model"] == f"{name}:{tag}"
