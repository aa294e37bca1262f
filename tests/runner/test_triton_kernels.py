"""The Triton kernels against the torch path and against transformers.

These run on a real card with `pytest -m gpu`. With no card, test_triton_interpreted.py runs them.
"""

import os
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from specplan.core.dtypes import Dtype
from specplan.runner.batch import Batch
from specplan.runner.decoder import generate
from specplan.runner.drafters.untrained import DraftModel
from specplan.runner.graphs import Graphs
from specplan.runner.kernels import attention, experts, layer_ops
from specplan.runner.kernels.attention import LayerCache, Scoring
from specplan.runner.kernels.choice import Triton, choose_kernel
from specplan.runner.kernels.gpu import tiling
from specplan.runner.kernels.gpu.trials import Trials
from specplan.runner.layout import PassLayout
from specplan.runner.records import Options
from specplan.runner.tree import DraftTree
from tests.runner import tiny

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
if not (INTERPRETED or torch.cuda.is_available()):
    pytest.skip(
        "needs a CUDA device; test_triton_interpreted.py runs these without one", allow_module_level=True
    )
triton = pytest.importorskip("triton")
pytestmark = pytest.mark.gpu

from specplan.runner.kernels.gpu import attention as triton_attention  # noqa: E402
from specplan.runner.kernels.gpu import experts as triton_experts  # noqa: E402
from specplan.runner.kernels.gpu import layer_ops as triton_ops  # noqa: E402

DEVICE = torch.device("cpu") if INTERPRETED else torch.device("cuda", 0)
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
TOLERANCE = {FP32: 2e-5, FP16: 4e-3, BF16: 4e-2}
BRANCHED = DraftTree.of([-1, 0, 0, 1, 2, 3], [0, 0, 1, 0, 0, 0])
BINARY = DraftTree.of([-1, *(node // 2 for node in range(69))], [0] * 70)  # five words of the bit mask


@pytest.fixture(autouse=True)
def loop_bounds_on_any_numpy(monkeypatch):
    """Triton 3.6's interpreter calls int() on a loop bound's array of one value, which NumPy 2.4 refuses."""
    if INTERPRETED and triton.__version__.startswith("3.6."):
        from triton.runtime import interpreter

        patch_tensors = interpreter._patch_lang_tensor

        def patch_index_too(tensor, scope):
            patch_tensors(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

        monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_index_too)


def case(name, tree, starts, group, dim, dtype, tile=128, first=0, value_dim=None, sinks=False, **scoring):
    return pytest.param(
        tree, starts, group, dim, value_dim or dim, dtype, tile, first, sinks, scoring, id=name
    )


@pytest.mark.parametrize(
    ("tree", "starts", "group", "dim", "value_dim", "dtype", "tile", "first", "sinks", "options"),
    [
        case("plain", DraftTree.chain(0), [0, 1, 63, 64, 200], 4, 128, BF16),
        case("plain, split", DraftTree.chain(0), [700], 4, 128, FP16),
        case("a split with no keys", DraftTree.chain(3), [600, 2], 1, 64, FP32),
        case("a group of seven", DraftTree.chain(4), [130, 17], 7, 80, FP16),
        case("a full tile", DraftTree.chain(15), [300], 8, 128, BF16),
        case("one row past the tile", DraftTree.chain(42), [300, 5], 3, 96, FP16),
        case("one row past a tile of 64", DraftTree.chain(12), [90], 5, 64, BF16, tile=64),
        case("a group larger than the tile", DraftTree.chain(1), [40], 71, 64, FP16, tile=64),
        case("prefill", DraftTree.chain(99), [0], 2, 16, FP32, window=37),
        case("a tree", BRANCHED, [0, 260], 4, 256, BF16, softcap=2.0),
        case("a large tree", BINARY, [33], 1, 16, FP32, window=4),
        case("one level of a tree", BINARY, [70, 1], 2, 16, FP32, first=63, window=50),
        case("a window of one", BRANCHED, [9], 2, 16, FP32, window=1),
        case("a split window with sinks", BRANCHED, [900, 100], 8, 64, BF16, window=300, sinks=True),
        case("a cap and sinks", DraftTree.chain(2), [5], 3, 16, FP32, softcap=1.5, sinks=True),
        case("narrower values", DraftTree.chain(1), [280], 1, 192, FP16, value_dim=128),
    ],
)
def test_attention(tree, starts, group, dim, value_dim, dtype, tile, first, sinks, options):
    """Everything that a row must not read holds NaN: the other rows, its future, and beyond its window."""
    torch.manual_seed(0)
    rows, capacity = len(starts), max(starts) + tree.size + 70
    query = torch.randn(rows, 2 * group, tree.size - first, dim).to(DEVICE, dtype).transpose(1, 2)
    keys, values = (torch.randn(rows + 1, 2, capacity, size).to(DEVICE, dtype) for size in (dim, value_dim))
    scoring = Scoring(
        2 * dim**-0.5, sinks=torch.randn(2 * group).to(DEVICE) + 3 if sinks else None, **options
    )
    start, nodes = torch.tensor(starts, device=DEVICE), slice(first, tree.size)
    layout = PassLayout.of_tree(slice(1, rows + 1), start, max(starts) + 50, tree, nodes)
    exact = [tensor.cpu().float() for tensor in (query, keys, values)]
    expected = attention.attend(
        exact[0],
        LayerCache(*exact[1:]),
        PassLayout.of_tree(layout.rows, start.cpu(), max(starts), tree, nodes),
        Scoring(scoring.scale, sinks=scoring.sinks.cpu() if sinks else None, **options),
    )
    for tensor in (keys, values):
        tensor[0] = torch.nan
        for row, length in enumerate(starts, 1):
            tensor[row, :, length + tree.size :] = torch.nan
            tensor[row, :, : max(length + 1 - options.get("window", capacity), 0)] = torch.nan
    found = triton_attention.attend(query, LayerCache(keys, values), layout, scoring, tile)
    torch.testing.assert_close(found.cpu().float(), expected, atol=TOLERANCE[dtype], rtol=0)


def test_many_splits_are_merged(monkeypatch):
    monkeypatch.setattr(tiling.Chip, "of", lambda device: tiling.Chip(132, (8, 0)))
    query, keys, values = (
        torch.randn(1, size, length, 80).to(DEVICE, FP16) for size, length in ((3, 2), *[(1, 1500)] * 2)
    )
    layout = PassLayout.causal(slice(0, 1), torch.tensor([1490], device=DEVICE), 1490, 3)
    arguments = (query, LayerCache(keys, values), layout, Scoring(0.3))
    assert tiling.divide(*arguments, 128).splits > 8
    torch.testing.assert_close(
        triton_attention.attend(*arguments, 128), attention.attend(*arguments), atol=6e-3, rtol=0
    )


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_the_small_operations(dtype):
    trials = Trials(DEVICE, dtype)
    for name, trial in [
        ("add_and_norm", trials.norm(96, adds=False)),
        ("add_and_norm", trials.norm(5120, adds=True)),
        ("rotate_and_store", trials.rotation(2, 7, 80, normed=True)),
        ("rotate_and_store", trials.rotation(1, 4, 128, normed=False)),
        ("gate", trials.gate(1100)),
    ]:
        found, expected = (trial(getattr(module, name))() for module in (triton_ops, layer_ops))
        torch.testing.assert_close(found, expected, atol=TOLERANCE[dtype] * 2, rtol=TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("tokens", "top_k", "count", "hidden", "width", "dtype", "biased"),
    [
        pytest.param(1, 4, 16, 144, 40, BF16, False, id="plain"),
        pytest.param(4, 2, 9, 70, 33, FP32, True, id="fewer pairs than experts, some shared"),
        pytest.param(16, 3, 6, 32, 16, FP16, True, id="a full small block"),
        pytest.param(17, 1, 3, 136, 72, BF16, False, id="one token past it"),
        pytest.param(130, 2, 4, 24, 16, FP32, False, id="three tiles of one expert, and two scans"),
    ],
)
def test_experts(tokens, top_k, count, hidden, width, dtype, biased):
    """Against a sum over each token's experts. The idle experts hold NaN."""
    torch.manual_seed(0)
    layer = Trials(DEVICE, dtype).random_experts(count, hidden, width, biased)
    x, shares = torch.randn(tokens, hidden).to(DEVICE, dtype), torch.rand(tokens, top_k).to(DEVICE) / top_k
    routes = (torch.rand(tokens, count) + torch.tensor([-1, *[0] * (count - 2), 1])).topk(top_k).indices
    for stack in (layer.up, layer.down):
        stack.weights[sorted(set(range(count)) - set(routes.flatten().tolist()))] = torch.nan

    def exactly(stack, expert, row):
        return stack.weights[expert].float() @ row + (stack.biases[expert] if biased else 0)

    expected = [
        sum(
            share * exactly(layer.down, expert, layer_ops.gate(exactly(layer.up, expert, row)))
            for expert, share in zip(*chosen, strict=True)
        )
        for row, *chosen in zip(x.float(), routes.tolist(), shares, strict=True)
    ]
    for run_experts in (triton_experts.run_experts, experts.run_experts):
        found = run_experts(layer, x, routes.to(DEVICE), shares)
        torch.testing.assert_close(
            found.float(), torch.stack(expected), atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype]
        )


@pytest.mark.skipif(not INTERPRETED, reason="counts the interpreter's loads")
@pytest.mark.parametrize(("tokens", "reads"), [(1, 1), (16, 1), (64, 1), (65, 2)])
def test_each_expert_in_use_is_read_once(tokens, reads, monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    layer, load, loaded = (
        Trials(DEVICE, FP32).random_experts(5, 20, 8),
        InterpreterBuilder.create_masked_load,
        [],
    )

    def recording(builder, pointers, mask, *rest):
        loaded.append(torch.tensor(pointers.data[mask.data].astype("int64")))
        return load(builder, pointers, mask, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", recording)
    routes = torch.tensor([[3, 1]] * tokens)
    triton_experts.run_experts(layer, torch.ones(tokens, 20), routes, torch.ones(tokens, 2))
    for weights in (layer.up.weights, layer.down.weights):
        places = (torch.cat(loaded) - weights.data_ptr()) // weights.itemsize
        counts = places[(places >= 0) & (places < weights.numel())].bincount(minlength=weights.numel())
        assert [set(one) for one in counts.view(5, -1).tolist()] == [{0}, {reads}, {0}, {reads}, {0}]


@pytest.fixture(scope="module")
def kernel():
    return Triton(DEVICE, Dtype.FP32)


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("mixtral", {"draft_length": 2}),
        ("qwen3", {"draft_length": 2, "policy": lambda rows: [len(row) % 3 for row in rows]}),
        ("mistral", {"tree": BRANCHED}),
        ("gemma2", {"tree": BRANCHED}),
        ("gpt_oss", {"draft_length": 3}),
    ],
)
def test_greedy_output_is_transformers(kernel, family, shape):
    source, near = (
        tiny.source(family, noise, num_hidden_layers=1 if INTERPRETED else 2) for noise in (0.0, 0.02)
    )
    target, drafter = tiny.ours(source, kernel), DraftModel(tiny.ours(near, None if INTERPRETED else kernel))
    outputs = generate(target, drafter, tiny.PROMPTS[:2], Options(6, batch=2, **shape)).outputs
    assert outputs == [tiny.greedy(source, prompt, 6) for prompt in tiny.PROMPTS[:2]]
    assert kernel.fallbacks == []


class Launches(TorchDispatchMode):
    """Every Triton launch, and every torch operator but the views and allocations, which launch nothing."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.names = []
        runnable = type(triton_attention._attention)
        monkeypatch.setattr(runnable, "run", lambda one, *_, **__: self.names.append(one.fn.__name__))

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        name = operator.overloadpacket.__name__
        if not (operator.is_view or "empty" in name or name == "_unsafe_view"):
            self.names.append(name)
        return result


@pytest.mark.parametrize(("family", "context", "count"), [("llama", 20, 9), ("qwen3", 300, 10)])
@torch.no_grad()
def test_a_layer_is_at_most_ten_launches_with_or_without_a_draft(kernel, family, context, count, monkeypatch):
    model = tiny.ours(tiny.source(family), kernel)
    layer, cache, counted = model.layers[0], Batch(model, 1, context + 40).cache[0], []
    for tree in (DraftTree.chain(0), DraftTree.chain(3), BRANCHED):
        start = torch.tensor([context], device=DEVICE)
        layout = PassLayout.of_tree(slice(0, 1), start, context, tree, slice(0, tree.size))
        x = torch.ones(tree.size, model.hidden_size, device=DEVICE)
        arguments = (x, model.rotary(layout.pack(layout.positions)), layout, cache)
        layer(*arguments)  # the first layer of a pass also builds the bit mask
        with monkeypatch.context() as patches, Launches(patches) as launches:
            layer(*arguments)
        counted.append(launches.names)
    assert counted[0] == counted[1] == counted[2]
    assert len(counted[0]) == count, counted[0]
    assert kernel.fallbacks == []


@pytest.mark.parametrize("dtype", [Dtype.BF16, Dtype.FP16])
def test_a_16_bit_model_passes_the_trials_and_matches_transformers(dtype):
    """Loading compares the logits with transformers', and runs each kernel's trial on the way."""
    kernel = Triton(DEVICE, dtype) if DEVICE.type == "cuda" else SixteenBitOnACpu(DEVICE, dtype)
    tiny.ours(tiny.source("qwen3", num_hidden_layers=1), kernel)
    query, cache = (
        torch.zeros(size, device=DEVICE, dtype=kernel.activation_dtype)
        for size in [(1, 2, 4, 64), (1, 1, 9, 64)]
    )
    layout = PassLayout.causal(slice(0, 1), torch.tensor([3], device=DEVICE), 3, 2)
    for scoring in (Scoring(1.0, softcap=50.0), Scoring(1.0, sinks=query[0, 0, :, 0].clone())):
        kernel.attend(query, LayerCache(cache, cache), layout, scoring)
    assert kernel.fallbacks == []


class SixteenBitOnACpu(Triton):
    @property
    def activation_dtype(self):
        return self.product_dtype


@pytest.mark.parametrize("fault", ["ignores the window", "ignores the tree", "drops a key"])
def test_the_trials_catch_a_subtly_wrong_attention(fault):
    def wrong(query, cache, layout, scoring):
        if fault == "ignores the window":
            scoring = Scoring(scoring.scale)
        elif fault == "ignores the tree":
            layout = PassLayout.causal(layout.rows, layout.start, layout.span - layout.width, layout.width)
        else:
            cache = LayerCache(cache.keys.clone(), cache.values)
            cache.keys[:, :, 0] = 0
        return attention.attend(query, cache, layout, scoring)

    kernel = SixteenBitOnACpu(DEVICE, Dtype.BF16)
    kernel.operations.attention.ours = wrong
    query, cache = (torch.ones(size, device=DEVICE, dtype=BF16) for size in [(1, 4, 4, 64), (1, 1, 9, 64)])
    layout = PassLayout.causal(slice(0, 1), torch.tensor([3], device=DEVICE), 3, 4)
    kernel.attend(query, LayerCache(cache, cache), layout, Scoring(1.0))
    [sentence] = kernel.fallbacks
    assert "differ from PyTorch's" in sentence
    assert "for some shapes PyTorch's" in kernel.attention_name


@pytest.mark.parametrize("fault", ["ignores the biases", "ignores the shares", "drops a second tile"])
def test_the_trials_catch_subtly_wrong_experts(fault):
    def wrong(layer, x, routes, shares):
        if fault == "ignores the biases":
            layer = replace(layer, down=experts.Stack(layer.down.weights))
        elif fault == "ignores the shares":
            shares = torch.full_like(shares, 0.5)
        else:
            shares = shares * (torch.arange(len(x), device=DEVICE) < 64)[:, None]
        return experts.run_experts(layer, x, routes, shares)

    kernel, trials = SixteenBitOnACpu(DEVICE, Dtype.BF16), Trials(DEVICE, BF16)
    kernel.operations.experts.ours = wrong
    trials.experts(trials.random_experts(4, 32, 16, biased=True), 20)(kernel.operations.run_experts)()
    [sentence] = kernel.fallbacks
    assert "differ from PyTorch's" in sentence
    assert ("for some shapes" in kernel.experts_name, kernel.groups_experts) == (True, False)


@pytest.mark.skipif(INTERPRETED, reason="needs a CUDA device")
def test_on_a_card_a_graph_follows_the_routes():
    layer = Trials(DEVICE, BF16).random_experts(128, 2048, 768)
    mixture, steps = choose_kernel(DEVICE, Dtype.BF16).experts(layer), Graphs(DEVICE, None, capture=True)
    for tokens in (1, 4, 300):
        x, found = torch.randn(2, tokens, 2048, device=DEVICE, dtype=BF16)
        routes, shares = x.new_zeros(tokens, 8, dtype=torch.long), x.new_full((tokens, 8), 1 / 8)
        for _ in range(3):
            routes.copy_(torch.rand(tokens, 128).topk(8).indices)
            steps.run(tokens, lambda: found.copy_(mixture(x, routes, shares)))  # noqa: B023
            expected = experts.run_experts(layer, x, routes, shares)
            torch.testing.assert_close(found, expected, atol=TOLERANCE[BF16], rtol=0)
    assert (steps.cold_runs, steps.why_no_graphs) == (6, None)


@pytest.mark.skipif(INTERPRETED, reason="needs a CUDA device")
def test_on_a_card_every_kernel_is_admitted_and_a_graph_follows_the_lengths():
    kernel = choose_kernel(DEVICE, Dtype.BF16)
    assert (kernel.name, kernel.fallbacks) == ("triton-bf16", [])
    query = torch.randn(2, BRANCHED.size, 32, 128, device=DEVICE, dtype=BF16)
    cache = LayerCache(*torch.randn(2, 2, 8, 4200, 128, device=DEVICE, dtype=BF16))
    start, found = torch.tensor([5, 4000], device=DEVICE), torch.empty_like(query)

    def arguments():
        layout = PassLayout.of_tree(slice(0, 2), start, 4096, BRANCHED, slice(0, BRANCHED.size))
        return query, cache, layout, Scoring(0.2)

    BRANCHED.on(DEVICE)
    steps = Graphs(DEVICE, None, capture=True)
    for lengths in ([5, 4000], [4096, 0], [777, 2049]):
        start.copy_(torch.tensor(lengths))
        steps.run("attend", lambda: found.copy_(kernel.attend(*arguments())))
        torch.testing.assert_close(found, attention.attend(*arguments()), atol=TOLERANCE[BF16], rtol=0)
    assert (steps.cold_runs, steps.why_no_graphs, kernel.fallbacks) == (2, None, [])
