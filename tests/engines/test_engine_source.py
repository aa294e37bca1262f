"""Our settings against vLLM's and SGLang's published source. Run with `pytest -m engine_source`.

It downloads both wheels (260 MB) into .tools/ once, installs neither, and runs only a few small functions.
"""

import ast
import json
import logging
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from specplan.core.dtypes import Dtype
from specplan.core.methods import Method
from specplan.core.names import EngineName
from specplan.cost.budget import GIB
from specplan.engines.export import export
from specplan.engines.plan import DraftRange, EnginePlan
from specplan.engines.table import get_engine

pytestmark = pytest.mark.engine_source

WHEELS = Path(__file__).parents[2] / ".tools" / "wheels"
SCHEDULES = [
    ((1, 8, 5), (9, 64, 2), (65, 256, 0)),
    ((1, 1, 0), (2, 30, 3), (31, 40, 1)),
    ((1, 512, 4),),
]


def wheel(name, version):
    if not list(WHEELS.glob(f"{name}-{version}-*.whl")):
        download = ["download", "--no-deps", "--only-binary", ":all:", "--dest", WHEELS, f"{name}=={version}"]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    return zipfile.ZipFile(next(WHEELS.glob(f"{name}-{version}-*.whl")))


@pytest.fixture(scope="module")
def vllm_source():
    with wheel("vllm", get_engine(EngineName.VLLM).version) as archive:
        yield lambda path: archive.read(f"vllm/{path}").decode()


@pytest.fixture(scope="module")
def sglang_source():
    """Every file whose path starts so, joined."""
    with wheel("sglang", get_engine(EngineName.SGLANG).version) as archive:

        def read(start):
            names = [name for name in archive.namelist() if name.startswith(f"sglang/srt/{start}")]
            return "\n".join(archive.read(name).decode() for name in names)

        yield read


def definition(source, name):
    """The top-level class, function or assignment of that name."""
    for node in ast.parse(source).body:
        if getattr(node, "name", None) == name or name in map(ast.unparse, getattr(node, "targets", [])):
            return node
    raise AssertionError(f"{name} is gone from the engine's source")


def strings(node):
    return {
        one.value for one in ast.walk(node) if isinstance(one, ast.Constant) and isinstance(one.value, str)
    }


def every_export(engine):
    """Each method and KV type, with every deployment flag."""
    limits = get_engine(engine).limits
    deployment = {"tp": 4, "ep": 4, "attention_backend": "flashinfer", "memory_fraction": 0.8}
    revisions = {"target_revision": "a", "drafter_revision": "b", "weight_dtype": Dtype.FP32}
    wide = {"attention_dp": 2, "disaggregated": True, "compute_capability": (9, 0), "holds_longest": False}
    for method in limits.methods:
        for kv_dtype in limits.kv_dtypes:
            for extra in (revisions, wide):
                yield export(
                    engine, plan(SCHEDULES[2], method=method, kv_dtype=kv_dtype, **deployment, **extra)
                )


def plan(ranges, method=Method.EAGLE3, **fields):
    ranges = tuple(DraftRange(*item) for item in ranges)
    return EnginePlan(target="t", drafter="d", method=method, ranges=ranges, is_schedule=True, **fields)


def options(settings):
    words = shlex.split(settings.command.replace("\\\n", ""))
    return {word: value for word, value in zip(words, [*words[1:], ""], strict=True) if word.startswith("--")}


def planned(ranges, batch):
    return next((length for low, high, length in ranges if low <= batch <= high), 0)


def test_vllm_knows_our_keys_methods_and_flags(vllm_source):
    config = vllm_source("config/speculative.py")
    fields = definition(config, "SpeculativeConfig").body
    keys = {node.target.id for node in fields if isinstance(node, ast.AnnAssign)}
    methods = definition(config, "SpeculativeMethod")
    names = strings(methods)
    for alias in re.findall(r"\w+ModelTypes|\w+Types", ast.unparse(methods)):
        names |= strings(definition(config, alias))
    names |= strings(definition(config, "MTPModelTypes")) | strings(definition(config, "DFlashModelTypes"))
    flags = strings(ast.parse(vllm_source("engine/arg_utils.py")))
    cache_types = strings(definition(vllm_source("config/cache.py"), "CacheDType"))

    for settings in every_export(EngineName.VLLM):
        assert json.loads(settings.text).keys() <= keys
        assert json.loads(settings.text)["method"] in names
        assert options(settings).keys() <= flags
        assert options(settings)["--kv-cache-dtype"] in cache_types
        assert options(settings).get("--all2all-backend", "auto") in vllm_source("config/parallel.py")


@pytest.mark.parametrize("ranges", SCHEDULES)
def test_vllm_reads_our_schedule_as_planned(ranges, vllm_source):
    names = {}
    exec(vllm_source("v1/spec_decode/dynamic/utils.py"), names)
    config = json.loads(export(EngineName.VLLM, plan(ranges)).text)
    lookup = names["build_dynamic_sd_schedule_lookup"](
        config["num_speculative_tokens_per_batch_size"], 2048, config["num_speculative_tokens"]
    )
    assert lookup == [planned(ranges, batch) for batch in range(2049)]


def test_sglang_knows_our_flags_and_algorithms(sglang_source):
    fields = sglang_source("arg_groups/fields/")
    flags = {f"--{name.replace('_', '-')}" for name in re.findall(r"(?m)^    (\w+): A\[", fields)}
    algorithms = definition(sglang_source("speculative/spec_info.py"), "SpeculativeAlgorithm").body
    names = {node.targets[0].id for node in algorithms if isinstance(node, ast.Assign)}
    hook = sglang_source("arg_groups/speculative_hook.py")
    names |= strings(definition(hook, "_resolve_speculative_algorithm_alias"))

    assert "max_running_requests=48" in hook
    for settings in every_export(EngineName.SGLANG):
        assert options(settings).keys() <= flags
        assert options(settings)["--speculative-algorithm"] in names
        assert f'"{options(settings)["--kv-cache-dtype"]}"' in fields + sglang_source("arg_groups/choices.py")


@pytest.mark.parametrize("ranges", SCHEDULES)
def test_sglang_reads_our_schedule_as_planned(ranges, sglang_source, tmp_path):
    names = {"json": json}
    reader = definition(sglang_source("speculative/adaptive_spec_params.py"), "_load_adaptive_config")
    exec(ast.unparse(reader), names)
    settings = export(EngineName.SGLANG, plan(ranges))
    (tmp_path / settings.file.name).write_text(settings.file.content)
    _, entries = names["_load_adaptive_config"](str(tmp_path / settings.file.name))
    for batch in range(1, int(options(settings).get("--max-running-requests", 48)) + 1):
        entry = entries[max(bound for bound in entries if bound <= batch)]
        assert entry["candidate_steps"] == [planned(ranges, batch)]


VLLM_BACKENDS = {
    "FLASH_ATTN": "flash_attn",
    "FLASHINFER": "flashinfer",
    "TRITON_ATTN": "triton_attn",
    "FLASH_ATTN_MLA": "mla/flashattn_mla",
    "FLASHMLA": "mla/flashmla",
    "FLASHINFER_MLA": "mla/flashinfer_mla",
    "TRITON_MLA": "mla/triton_mla",
}


@pytest.mark.parametrize("backend", VLLM_BACKENDS)
def test_vllm_backends_read_the_caches_that_we_say(backend, vllm_source):
    source = ast.parse(vllm_source(f"v1/attention/backends/{VLLM_BACKENDS[backend]}.py"))
    listed = next(
        strings(node)
        for node in ast.walk(source)
        if isinstance(node, ast.AnnAssign) and ast.unparse(node.target) == "supported_kv_cache_dtypes"
    )
    for dtype, readers in get_engine(EngineName.VLLM).attention.cache_readers.items():
        assert (backend in readers) == (dtype.value in listed)


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("config/compilation.py", "exceeds available Mamba cache"),
        ("config/speculative.py", "target_vocab_size != draft_vocab_size"),
        ("config/scheduler.py", "self.max_num_batched_tokens < self.max_num_seqs"),
        ("v1/worker/gpu/spec_decode/mtp/config.py", "has no classic-MTP draft"),
        ("v1/attention/backends/triton_attn.py", "has_device_capability(89)"),
        ("v1/attention/backends/mla/triton_mla.py", "has_device_capability(89)"),
    ],
)
def test_vllm_still_has_the_limits_that_we_hold(path, words, vllm_source):
    assert words in vllm_source(path)


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("arg_groups/speculative_hook.py", "standalone speculative decoding does not support dp attention"),
        ("arg_groups/speculative_hook.py", "ngram speculative decoding does not support dp attention"),
        ("arg_groups/speculative_hook.py", "DFLASH with dp attention requires --enable-dp-lm-head"),
        ("arg_groups/speculative_hook.py", "trtllm_mha backend only supports topk = 1"),
        ("arg_groups/deepseek_v4_hook.py", "Only EAGLE and DSPARK speculative algorithms"),
        ("arg_groups/kv_cache_hook.py", "nvfp4 requires Blackwell"),
        ("layers/attention/flashmla_backend.py", "FlashMLA only supports topk=1"),
        ("layers/attention/flashinfer_mla_backend.py", "Flashinfer MLA only supports topk=1"),
        ("speculative/standalone", "target_vocab_size != draft_vocab_size"),
        ("environ.py", "SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK = EnvInt(128)"),
    ],
)
def test_sglang_still_has_the_limits_that_we_hold(path, words, sglang_source):
    assert words in sglang_source(path)


def test_sglang_takes_a_short_drafter_only_with_our_variable(sglang_source):
    class Variables:
        def __init__(self, command):
            self.command = command

        def __getattr__(self, name):
            return SimpleNamespace(get=lambda: f"{name}=1" in self.command)

    methods = definition(sglang_source("configs/model_config.py"), "ModelConfig").body
    derive = next(node for node in methods if getattr(node, "name", "") == "_derive_context_length")

    def start(command):
        names = {"envs": Variables(command), "get_context_length": lambda _: 2048}
        exec(ast.unparse(derive), names | {"logger": logging.getLogger(__name__)}, names)
        drafter = SimpleNamespace(
            is_draft_model=True, hf_config=SimpleNamespace(), hf_text_config=SimpleNamespace()
        )
        names["_derive_context_length"](drafter, 131_072)
        return drafter.context_len

    settings = export(EngineName.SGLANG, plan(SCHEDULES[0], drafter_positions=2048, target_positions=131_072))
    assert start(settings.command) == 131_072
    with pytest.raises(ValueError, match="greater than the derived context_length"):
        start("")


@pytest.mark.parametrize("gib", [16, 24, 80, 180])
def test_sglang_reserves_what_we_do_for_its_graphs(gib, sglang_source):
    names = {}
    sizes = definition(
        sglang_source("arg_groups/cuda_graph_hook.py"), "generate_prefill_cuda_graph_batch_sizes"
    )
    exec(ast.unparse(sizes), names)
    budget = get_engine(EngineName.SGLANG).budget(total_bytes=gib * GIB)
    chunk, batch = budget.step_tokens, budget.max_requests
    assert f"chunk_size, max_bs = {chunk}, " in sglang_source("arg_groups/memory_hook.py")
    reserve_mib = 512 + 1.5 * chunk + 128 + 2 * batch + 8 * len(names[sizes.name](chunk))
    assert budget.fraction == pytest.approx(1 - reserve_mib / 1024 / gib)
