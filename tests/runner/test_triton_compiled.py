"""Compile the Triton kernels for each architecture, with no GPU."""

import os
import re

import pytest
import torch

from specplan.runner.kernels.attention import CacheShape, Scoring
from specplan.runner.kernels.gpu.trials import Trials

pytest.importorskip("triton")
pytestmark = pytest.mark.triton

from specplan.runner.kernels.gpu import attention, experts, layer_ops  # noqa: E402
from tests.runner.offline_compiler import SHARED_KB, compiling_for  # noqa: E402

EVERY_VARIANT = "SPECPLAN_COMPILE_ALL" in os.environ
BF16, FP16 = torch.bfloat16, torch.float16
CAP, SINKS = Scoring(1.0, softcap=50.0), Scoring(1.0, sinks=torch.zeros(1, dtype=BF16))
# Packed rows, head size, type, context (a long one is split) and scoring. Each head size appears with its
# largest block, which has the least room to spare in registers and shared memory.
VARIANTS = [
    (4, 128, BF16, 2000, Scoring(1.0)),
    (64, 128, BF16, 300, Scoring(1.0)),
    (128, 128, BF16, 2000, Scoring(1.0)),
    (128, 256, BF16, 100, CAP),
]
# Compiling is slow, so by default only sm_89 and sm_90 get these too.
FURTHER_VARIANTS = [
    (4, 64, BF16, 300, Scoring(1.0)),
    (32, 128, BF16, 100, Scoring(1.0)),
    (128, 128, BF16, 100, Scoring(1.0)),
    (128, 64, BF16, 100, SINKS),
    (128, 80, FP16, 300, Scoring(1.0)),  # heads of 96 are padded to 128 by the same code
]


def assert_fits(compiled, architecture, variant=None):
    for kernel in compiled:
        assert kernel.shared_bytes <= SHARED_KB[architecture] * 1024, (kernel.name, variant)
        assert kernel.spilled_bytes == 0, (kernel.name, variant)


def assert_tensor_cores_and_a_pipeline(kernel, architecture, rows):
    """Hopper's and the B200's own instructions need 64 rows. Smaller blocks use Ampere's."""
    newest = {90: "wgmma.mma_async", 100: "tcgen05.mma"}.get(architecture) if rows >= 64 else None
    assert (newest or "mma.sync") in kernel.ptx, rows
    assert re.search(r"cp\.async\.cg\.shared\.global.*(0x10|16)", kernel.ptx), "loads are not pipelined"


@pytest.mark.parametrize("architecture", SHARED_KB)
def test_attention_compiles_to_tensor_cores_and_fits(architecture):
    for variant in VARIANTS + FURTHER_VARIANTS * (architecture in (89, 90) or EVERY_VARIANT):
        rows, dim, dtype, context, scoring = variant
        trial = Trials(torch.device("cpu"), dtype).attention(
            CacheShape(1, dim, dim), 4, rows // 4, [context], scoring
        )
        with compiling_for(architecture) as compiled:
            trial(lambda *arguments: attention.attend(*arguments, tile_rows=128))()
        assert [kernel.name for kernel in compiled] == ["_attention", "_merge"][: 1 + (context > 256)]
        assert_fits(compiled, architecture, variant)
        assert_tensor_cores_and_a_pipeline(compiled[0], architecture, rows)


@pytest.mark.parametrize("architecture", SHARED_KB)
def test_experts_compile_to_tensor_cores_and_fit(architecture):
    trials = Trials(torch.device("cpu"), BF16)
    # Qwen3-30B-A3B's sizes in the small block, and gpt-oss's, which no block divides, in the large one.
    for tokens, sizes in ((4, (2048, 768, False)), (100, (2880, 2880, True))):
        with compiling_for(architecture) as compiled:
            trials.experts(trials.random_experts(1, *sizes), tokens)(experts.run_experts)()
        assert [kernel.name for kernel in compiled] == ["_group", "_multiply", "_multiply"]
        assert_fits(compiled, architecture, tokens)
        assert_tensor_cores_and_a_pipeline(compiled[1], architecture, tokens)


@pytest.mark.parametrize("architecture", SHARED_KB)
def test_the_small_operations_compile_and_fit(architecture):
    trials = Trials(torch.device("cpu"), BF16)
    with compiling_for(architecture) as compiled:
        trials.norm(5120, adds=True)(layer_ops.add_and_norm)()
        trials.rotation(8, 5, 128, normed=True)(layer_ops.rotate_and_store)()
        trials.gate(14336)(layer_ops.gate)()
    assert len(compiled) == 3
    assert_fits(compiled, architecture)
