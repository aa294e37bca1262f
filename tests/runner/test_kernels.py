"""Every CPU kernel against torch's plain operators, and the choice among them."""

import platform
import time

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from specplan.core.dtypes import Dtype
from specplan.core.errors import SpecplanError
from specplan.runner.batch import Batch
from specplan.runner.kernels import choice as kernels
from specplan.runner.kernels.attention import LayerCache, Scoring
from specplan.runner.kernels.choice import TORCH_DTYPES, Kernel, Native, available_kernels, find_device
from specplan.runner.kernels.experts import Experts, Stack
from specplan.runner.kernels.native import ops
from specplan.runner.kernels.native.library import library
from specplan.runner.layout import PassLayout
from specplan.runner.tree import DraftTree
from tests.runner import tiny
from tests.runner.tiny import CPU


def native(dtype=Dtype.FP32):
    kernel = available_kernels(CPU, dtype)[0]
    if not isinstance(kernel, Native):
        pytest.skip("needs a C compiler with OpenMP, and AVX2 or NEON")
    return kernel


def noise(seed, *shapes):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in shapes]


@pytest.mark.parametrize("dtype", TORCH_DTYPES)
@given(rows=st.integers(1, 40), inputs=st.integers(1, 70), outputs=st.integers(1, 70), biased=st.booleans())
def test_linear(dtype, rows, inputs, outputs, biased):
    x, weight, bias = noise(rows, (2, rows, inputs), (outputs, inputs), (outputs,))
    weight, bias = (
        weight.to(TORCH_DTYPES[dtype]).float(),
        bias.to(TORCH_DTYPES[dtype]).float() if biased else None,
    )
    for kernel in available_kernels(CPU, dtype):
        tolerance = max(torch.finfo(kernel.product_dtype).eps * 30, 1e-4)
        torch.testing.assert_close(
            kernel.linear(weight, bias)(x), F.linear(x, weight, bias), atol=tolerance, rtol=0
        )


@given(tokens=st.integers(1, 30), top_k=st.integers(1, 4), hidden=st.integers(1, 40), biased=st.booleans())
def test_native_experts(tokens, top_k, hidden, biased):
    shapes = (tokens, hidden), (tokens, 5), (5, 34, hidden), (5, 34), (5, hidden, 17), (5, hidden)
    x, scores, up, up_bias, down, down_bias = noise(tokens, *shapes)
    shares, routes = scores.softmax(-1).topk(top_k)
    expected = torch.zeros_like(x)
    for token in range(tokens):
        for share, one in zip(shares[token], routes[token], strict=True):
            gate, other = (up[one] @ x[token] + biased * up_bias[one]).chunk(2)
            expected[token] += share * (down[one] @ (F.silu(gate) * other) + biased * down_bias[one])
    ups, downs = Stack(up, up_bias if biased else None), Stack(down, down_bias if biased else None)
    mixture = native().experts(Experts(ups, native().gate, downs))
    torch.testing.assert_close(mixture(x, routes, shares), expected, atol=1e-3, rtol=1e-4)
    with pytest.raises(ValueError, match="lacks"):
        mixture(x, routes + 5, shares)


@given(
    starts=st.lists(st.integers(0, 600), min_size=1, max_size=3),
    parents=st.lists(st.integers(0, 99), max_size=20),
    group=st.sampled_from([1, 2, 3, 8]),
    dim=st.sampled_from([6, 64, 80, 128]),
    window=st.sampled_from([None, 1, 3, 70, 300]),
)
def test_attention_over_a_tree_equals_attention_over_each_path(starts, parents, group, dim, window):
    tree = DraftTree.of([-1, *(p % (node + 1) for node, p in enumerate(parents))], [0] * (len(parents) + 1))
    rows = len(starts)
    query, keys, values = noise(dim, (rows, tree.size, 2 * group, dim), *[(rows + 1, 2, 624, dim)] * 2)
    expected = torch.empty_like(query)
    for row, start in enumerate(starts):
        for node in range(tree.size):
            seen = [*range(start), *(start + step for step in tree.path(node))][-(window or 999) :]
            k, v = (x[row + 1, :, seen].repeat_interleave(group, 0) for x in (keys, values))
            expected[row, node] = ((query[row, node, :, None] @ k.mT * 0.3).softmax(-1) @ v)[:, 0]
    layout = PassLayout.of_tree(
        slice(1, rows + 1), torch.tensor(starts), max(starts), tree, slice(0, tree.size)
    )
    for kernel in available_kernels(CPU, Dtype.FP32):
        mixed = kernel.attend(query, LayerCache(keys, values), layout, Scoring(0.3, window))
        torch.testing.assert_close(mixed, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(("kv_heads", "group", "dim", "window"), [(1, 9, 64, None), (3, 2, 80, 400)])
def test_native_attention_is_the_same_to_the_bit_however_its_work_is_divided(kv_heads, group, dim, window):
    """One KV head is split among the threads, and 20 tokens of 9 heads take two tiles."""
    kernel, scoring, threads = native(), Scoring(0.3, window), torch.get_num_threads()
    query, keys, values = noise(0, (1, 20, kv_heads * group, dim), *[(1, kv_heads, 800, dim)] * 2)
    keys[:, :, 780:] = values[:, :, 780:] = torch.nan  # past the pass, the cache may hold anything

    def attend(first, width, kernel=kernel):
        layout = PassLayout.causal(slice(0, 1), torch.tensor([760 + first]), 760 + first, width)
        return kernel.attend(query[:, first : first + width], LayerCache(keys, values), layout, scoring)

    try:
        torch.set_num_threads(1)
        alone = torch.cat([attend(first, 1) for first in range(20)], 1)
        torch.set_num_threads(2)
        assert torch.equal(attend(0, 20), alone)
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(alone, attend(0, 20, Kernel(CPU, Dtype.FP32)), atol=2e-5, rtol=0)


def logits_in_passes(model, tokens, width):
    cache, parts = Batch(model, 1, len(tokens)).cache, []
    for start in range(0, len(tokens), width):
        layout = PassLayout.causal(slice(0, 1), torch.tensor([start]), start, width)
        parts.append(model.forward(tokens[None, start : start + width], layout, cache).logits[0])
    return torch.cat(parts)


def test_native_logits_do_not_depend_on_the_draft_length_or_the_threads():
    model = tiny.ours(tiny.source("qwen3"), native(Dtype.BF16))
    tokens, threads = torch.arange(90) * 7 % tiny.VOCAB, torch.get_num_threads()
    plain = logits_in_passes(model, tokens, 1)
    torch.set_num_threads(3)
    try:
        assert all(torch.equal(logits_in_passes(model, tokens, width), plain) for width in (6, 30))
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_features_are_transformers_hidden_states(family):
    model, tokens = tiny.model(family), torch.tensor(tiny.PROMPTS[:1])
    layout = PassLayout.causal(slice(0, 1), torch.tensor([0]), 0, tokens.shape[1])
    with torch.no_grad():
        states = tiny.source(family)(tokens, output_hidden_states=True).hidden_states
        features = model.forward(tokens, layout, Batch(model, 1, 16).cache, feature_layers=(2, 0, 1)).features
    torch.testing.assert_close(
        features, torch.cat([states[2], states[0], states[1]], -1), atol=1e-4, rtol=1e-4
    )


def test_the_native_kernel_checks_sizes_before_c_sees_them():
    kernel, cache = native(), LayerCache(torch.zeros(1, 1, 8, 4), torch.zeros(1, 1, 8, 4))
    with pytest.raises(ValueError, match="4 inputs"):
        kernel.linear(torch.ones(3, 4))(torch.ones(1, 5))
    with pytest.raises(TypeError, match="float32"):
        kernel.linear(torch.ones(3, 4))(torch.ones(1, 4).half())
    for start, longest in ((8, 8), (8, 0), (-1, 0)):
        layout = PassLayout.causal(slice(0, 1), torch.tensor([start]), longest, 1)
        with pytest.raises(ValueError, match="pass"):
            kernel.attend(torch.zeros(1, 1, 1, 4), cache, layout, Scoring(1.0))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="builds for AVX2")
def test_the_avx2_build(monkeypatch):
    native()
    monkeypatch.setenv("CC", "cc -mno-avx512f")
    built = library.__wrapped__(Dtype.BF16)
    monkeypatch.setattr(kernels, "library", lambda dtype: built)
    narrow, tokens = tiny.ours(tiny.source("qwen3"), Native(CPU, Dtype.BF16)), torch.arange(40)
    assert built.panel_width() == 16
    assert isinstance(narrow.head, ops.PackedLinear)
    narrow_logits = logits_in_passes(narrow, tokens, 20)
    monkeypatch.undo()
    usual = logits_in_passes(tiny.ours(tiny.source("qwen3"), native(Dtype.BF16)), tokens, 20)
    torch.testing.assert_close(narrow_logits, usual, atol=1e-3, rtol=0)


@pytest.mark.parametrize("compiler", ["false", "no-such-compiler", "'unclosed"])
def test_with_no_compiler_and_no_private_operators_the_plain_kernel_is_left(monkeypatch, compiler):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(kernels, "library", library.__wrapped__)
    monkeypatch.setattr(torch.ops, "mkldnn", None)
    monkeypatch.setattr(torch.ops, "quantized", None)
    assert [kernel.name for kernel in available_kernels.__wrapped__(CPU, Dtype.BF16)] == ["torch-bf16"]


@pytest.mark.parametrize(("costs", "winner"), [((3, 1, 2), 1), ((1.1, 1, 2), 0)])
def test_the_fastest_kernel_wins_and_the_earlier_of_a_near_tie(monkeypatch, costs, winner):
    now = [0.0]

    def costing(cost):
        class Fake(Kernel):
            def linear(self, weight, bias=None):
                return lambda x: now.append(now[-1] + cost)

        return Fake(CPU, Dtype.BF16)

    candidates = tuple(map(costing, costs))
    monkeypatch.setattr(time, "perf_counter", lambda: now[-1])
    monkeypatch.setattr(kernels, "available_kernels", lambda device, dtype: candidates)
    assert kernels.choose_kernel.__wrapped__(CPU, Dtype.BF16) is candidates[winner]


@pytest.mark.parametrize(
    ("name", "message"), [("tpu", "Use cpu, cuda"), ("cuda:x", "Use cpu"), ("cuda:99", "There is no")]
)
def test_an_unknown_device(name, message):
    with pytest.raises(SpecplanError, match=message):
        find_device(name)
