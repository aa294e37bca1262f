"""The sets of kernels that a device offers, and the choice among them.

On a CPU, torch's own linear layer can take several times longer for two rows than for one, which would
hide all that speculation gains. The faster ones are private to torch or need a C compiler, so each is
tried, checked and timed. On a GPU, the matrix products are torch's, and the rest of a layer is our Triton.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from specplan.core.dtypes import Dtype
from specplan.core.errors import SpecplanError
from specplan.runner.faults import OFF_SWITCH, describe, triton_is_off
from specplan.runner.kernels import layer_ops
from specplan.runner.kernels.attention import LayerCache, Scoring, attend
from specplan.runner.kernels.experts import Experts, Stack, run_experts
from specplan.runner.kernels.experts import Linear as Linear
from specplan.runner.kernels.gpu.tiling import DEFAULT_TILE_ROWS, TILES, Chip, block_shape
from specplan.runner.kernels.layer_ops import Norm, Rotation
from specplan.runner.kernels.native import ops
from specplan.runner.kernels.native.library import library
from specplan.runner.layout import PassLayout

if TYPE_CHECKING:
    from specplan.runner.kernels.gpu.operations import TritonOperations

Mixture = Callable[[Tensor, Tensor, Tensor], Tensor]
"""A layer's experts, which take the tokens, their routes and their shares as `run_experts` does."""

TORCH_DTYPES: dict[Dtype, torch.dtype] = {
    dtype: getattr(torch, dtype.torch_name) for dtype in (Dtype.FP32, Dtype.BF16, Dtype.FP16)
}

_NAMED_BY_PROFILE = (
    "PyTorch's kernels ran in place of our Triton kernels, because the profile was measured with them. "
    "Run `specplan profile-gpu` again to use ours."
)
_TRIAL_SHAPE = (2048, 2048)
_TRIAL_MATRICES = 8  # together larger than most last-level caches
_TRIAL_ROWS = (1, 4, 8)  # a plain step and typical verify passes
_TIE = 1.3  # the earlier kernel wins within this factor of the fastest, so that noise does not decide


@dataclass(frozen=True, slots=True)
class _TorchLinear:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


@dataclass(frozen=True)
class Kernel:
    """A way to store weights and to run a layer's operations. This one is torch's, which works everywhere."""

    device: torch.device
    weight_dtype: Dtype
    why_no_triton: tuple[str, ...] = ()
    """On a GPU, the sentences that explain why this kernel stands in for the Triton one."""
    family = "torch"

    @property
    def name(self) -> str:
        return f"{self.family}-{self.weight_dtype}"

    @property
    def attention_name(self) -> str:
        """The kernel that `attend` runs, as a report names it."""
        return "PyTorch's memory-efficient attention" if self.device.type == "cuda" else "PyTorch's attention"

    @property
    def experts_name(self) -> str:
        return "a pair of linear layers for each expert in use"

    @property
    def groups_experts(self) -> bool:
        """Whether one kernel runs all of a layer's experts."""
        return False

    def attention_tile_rows(self, head_dim: int) -> int | None:
        """The query rows that share one read of the KV cache. Unknown for PyTorch's kernel on a CPU."""
        if self.device.type != "cuda":
            return None
        return 64 if head_dim <= 128 else 32  # the blocks of PyTorch's memory-efficient attention

    def with_tile(self, rows: int) -> "Kernel":
        """These kernels with another attention tile, if theirs can be set."""
        return self

    @property
    def fallbacks(self) -> list[str]:
        """One sentence for each faster kernel that PyTorch's has replaced so far, with the reason."""
        return list(self.why_no_triton)

    @property
    def activation_dtype(self) -> torch.dtype:
        """The type of the activations and of the KV cache."""
        return torch.float32 if self.device.type == "cpu" else TORCH_DTYPES[self.weight_dtype]

    @property
    def product_dtype(self) -> torch.dtype:
        """The type that activations are rounded to in a product. It sets the rounding error of the logits."""
        return TORCH_DTYPES[self.weight_dtype]

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        """Make a linear layer from a weight of [outputs, inputs], in any type and on any device."""
        weight, bias = self._stored(weight), None if bias is None else self._stored(bias)
        if weight.dtype == self.activation_dtype:
            return _TorchLinear(weight, bias)
        return lambda x: F.linear(x.to(weight.dtype), weight, bias).float()

    def experts(self, layer: Experts[Stack]) -> Mixture:
        """Take over a layer's experts, as `linear` takes over a weight."""

        def linears(stack: Stack) -> Sequence[Linear]:
            biases = [None] * len(stack.weights) if stack.biases is None else stack.biases
            return list(map(self.linear, stack.weights, biases))

        return partial(
            run_experts, Experts(linears(layer.up), layer.activate, linears(layer.down), layer.norm)
        )

    def attend(self, query: Tensor, cache: LayerCache, layout: PassLayout, scoring: Scoring) -> Tensor:
        """Attend from `query`, [rows, width, query heads, dim], and return the same shape."""
        return attend(query, cache, layout, scoring)

    def add_and_norm(self, x: Tensor, update: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        return layer_ops.add_and_norm(x, update, norm)

    def rotate_and_store(
        self,
        qkv: Tensor,
        head_norms: Sequence[Norm],
        rotation: Rotation,
        layout: PassLayout,
        cache: LayerCache,
    ) -> Tensor:
        return layer_ops.rotate_and_store(qkv, head_norms, rotation, layout, cache)

    def gate(self, gate_up: Tensor) -> Tensor:
        return layer_ops.gate(gate_up)

    def add_product(self, total: Tensor, linear: Linear, x: Tensor) -> Tensor:
        """`total + linear(x)` for [tokens, size] tensors. It may overwrite `total`."""
        return total + linear(x)

    def _stored(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self.device, TORCH_DTYPES[self.weight_dtype]).contiguous()


@dataclass(frozen=True)
class Triton(Kernel):
    """torch's matrix products, with our Triton kernels for attention, experts and the operations between."""

    tile_rows: int = DEFAULT_TILE_ROWS
    family = "triton"

    @cached_property
    def operations(self) -> "TritonOperations":
        from specplan.runner.kernels.gpu.operations import TritonOperations

        return TritonOperations(self.device, self.activation_dtype, self.tile_rows)

    @property
    def attention_name(self) -> str:
        return self.operations.attention.describe(super().attention_name)

    @property
    def experts_name(self) -> str:
        return self.operations.experts.describe(super().experts_name)

    @property
    def groups_experts(self) -> bool:
        return self.operations.experts.admitted and not self.operations.experts.fallbacks

    def attention_tile_rows(self, head_dim: int) -> int | None:
        if not self.operations.attention.admitted:
            return super().attention_tile_rows(head_dim)
        return block_shape(self.tile_rows, self.tile_rows, head_dim, Chip.of(self.device)).rows

    def with_tile(self, rows: int) -> Kernel:
        if rows == self.tile_rows:
            return self
        if rows not in TILES:
            raise SpecplanError(
                f"The runner's attention has no tile of {rows} rows. Give --tile one of "
                f"{', '.join(map(str, TILES))}, or leave it out."
            )
        kernel = replace(self, tile_rows=rows)
        kernel.operations.admit()
        return kernel

    @property
    def fallbacks(self) -> list[str]:
        return [sentence for operation in self.operations.all for sentence in operation.fallbacks]

    def attend(self, query: Tensor, cache: LayerCache, layout: PassLayout, scoring: Scoring) -> Tensor:
        return self.operations.attend(query, cache, layout, scoring)

    def add_and_norm(self, x: Tensor, update: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        return self.operations.add_and_norm(x, update, norm)

    def rotate_and_store(
        self,
        qkv: Tensor,
        head_norms: Sequence[Norm],
        rotation: Rotation,
        layout: PassLayout,
        cache: LayerCache,
    ) -> Tensor:
        return self.operations.rotate_and_store(qkv, head_norms, rotation, layout, cache)

    def gate(self, gate_up: Tensor) -> Tensor:
        return self.operations.gate(gate_up)

    def experts(self, layer: Experts[Stack]) -> Mixture:
        up, down = (
            Stack(self._stored(one.weights), None if one.biases is None else self._stored(one.biases))
            for one in (layer.up, layer.down)
        )
        return partial(self.operations.run_experts, replace(layer, up=up, down=down))

    def add_product(self, total: Tensor, linear: Linear, x: Tensor) -> Tensor:
        if isinstance(linear, _TorchLinear) and linear.bias is None:
            return total.addmm_(x, linear.weight.T)  # cuBLAS adds as it multiplies, which saves a launch
        return super().add_product(total, linear, x)


class Native(Kernel):
    """Our C kernels. They widen the weights in registers, multiply in float32 and sum in a fixed order."""

    family = "native"
    attention_name = "specplan's C attention"
    experts_name = "specplan's C experts"
    groups_experts = True
    product_dtype = torch.float32

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        return ops.PackedLinear(library(self.weight_dtype), self._stored(weight), bias)

    def attention_tile_rows(self, head_dim: int) -> int | None:
        return ops.TILE_ROWS

    def experts(self, layer: Experts[Stack]) -> Mixture:
        up, down = (
            ops.RoutedLinear(library(self.weight_dtype), self._stored(one.weights), one.biases)
            for one in (layer.up, layer.down)
        )
        bare = Experts[Sequence[Linear]]((), layer.activate, (), layer.norm)  # lets the old weights go
        return lambda x, routes, shares: bare.mix(down(bare.activate(up(x, routes)), routes), routes, shares)

    def attend(self, query: Tensor, cache: LayerCache, layout: PassLayout, scoring: Scoring) -> Tensor:
        if scoring.softcap is None and scoring.sinks is None and cache.keys.shape == cache.values.shape:
            return ops.attend(library(self.weight_dtype), query, cache, layout, scoring)
        return attend(query, cache, layout, scoring)


class Fbgemm(Kernel):
    """FBGEMM's products, which widen float16 weights in registers and multiply in float32."""

    family = "fbgemm"
    product_dtype = torch.float32

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        packed = torch.ops.quantized.linear_prepack_fp16(
            weight.detach().float().contiguous(), None if bias is None else bias.detach().float()
        )
        multiply = torch.ops.quantized.linear_dynamic_fp16.default
        return lambda x: multiply(x, packed)


class OneDnn(Kernel):
    """oneDNN's products, on weights in its blocked layout. They round the inputs to the weights' type."""

    family = "onednn"

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        packed = torch.ops.mkldnn._reorder_linear_weight(self._stored(weight), _TRIAL_ROWS[1])
        bias, dtype = None if bias is None else self._stored(bias), packed.dtype
        multiply = torch.ops.mkldnn._linear_pointwise.default
        return lambda x: multiply(x.to(dtype), packed, bias, "none", [], "").float()


def find_device(name: str | None = None) -> torch.device:
    """The device with that name. The default is the GPU if there is one, and otherwise the CPU."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = name.lower().partition(":")
    if kind == "cpu" and not index:
        return torch.device("cpu")
    if kind != "cuda" or (index and not index.isdecimal()):
        raise SpecplanError(f"The runner has no device {name!r}. Use cpu, cuda or cuda:N.")
    if int(index or 0) >= torch.cuda.device_count():
        raise SpecplanError(
            f"There is no {name}: torch {torch.__version__} sees {torch.cuda.device_count()} CUDA devices. "
            "Check the driver and torch's build, or use --device cpu."
        )
    return torch.device("cuda", int(index or 0))


@cache
def available_kernels(device: torch.device, dtype: Dtype) -> tuple[Kernel, ...]:
    """The kernels that work here, in order of preference. A CPU may hold bf16 weights as fp16."""
    if dtype not in TORCH_DTYPES:
        raise SpecplanError(f"The runner cannot run {dtype} weights. Use --weight-dtype bf16, fp16 or fp32.")
    if device.type == "cuda" and dtype == Dtype.BF16 and torch.cuda.get_device_capability(device) < (8, 0):
        dtype = Dtype.FP16  # these cards only emulate bfloat16
    plain = Kernel(device, dtype)
    if device.type != "cpu":
        return _gpu_kernels(plain)
    fbgemm = [] if dtype == Dtype.FP32 else [Fbgemm(device, Dtype.FP16)]
    return (*filter(_works, [Native(device, dtype), *fbgemm, OneDnn(device, dtype)]), plain)


@cache
def choose_kernel(device: torch.device, dtype: Dtype, name: str | None = None) -> Kernel:
    """The fastest kernel, unless the one called `name` is available, as when a profile names it."""
    kernels = available_kernels(device, dtype)
    named = [kernel for kernel in kernels if kernel.name == name]
    is_decided = named or len(kernels) == 1 or device.type != "cpu"  # Triton's were timed when admitted
    return (named or kernels)[0] if is_decided else _fastest(kernels)


def _gpu_kernels(plain: Kernel) -> tuple[Kernel, ...]:
    """Triton's kernels and then torch's, or torch's alone with the reason."""
    device, dtype = plain.device, plain.weight_dtype
    if triton_is_off():
        reason = f"{OFF_SWITCH} is set"
    elif dtype == Dtype.FP32:
        reason = "they are for bf16 and fp16 weights"
    elif torch.cuda.get_device_capability(device) < (8, 0):
        reason = "they need an Ampere GPU (sm_80) or a later one"
    else:
        ours = Triton(device, dtype)
        try:
            operations = ours.operations
        except Exception as error:  # a Triton that is absent, broken or too old fails in many ways
            reason = f"Triton could not be loaded ({describe(error)})"
        else:
            operations.admit()
            if any(operation.admitted for operation in operations.all):
                return ours, replace(plain, why_no_triton=(_NAMED_BY_PROFILE,))
            return (Kernel(device, dtype, tuple(ours.fallbacks)),)
    return (Kernel(device, dtype, (f"PyTorch's kernels ran in place of our Triton kernels: {reason}.",)),)


def _works(kernel: Kernel) -> bool:
    generator = torch.Generator().manual_seed(0)
    weight, bias, x = (torch.randn(shape, generator=generator) for shape in ((40, 64), (40,), (3, 64)))
    try:
        return torch.allclose(kernel.linear(weight, bias)(x), F.linear(x, weight, bias), atol=0.5)
    except (AttributeError, OSError, RuntimeError, TypeError):  # no such operator, or no compiler
        return False


@torch.inference_mode()
def _fastest(kernels: tuple[Kernel, ...]) -> Kernel:
    """The kernels take turns and each keeps its best times, so that a busy moment favours none of them."""
    weight = torch.full(_TRIAL_SHAPE, 0.01)
    layers = {kernel: [kernel.linear(weight.clone()) for _ in range(_TRIAL_MATRICES)] for kernel in kernels}
    best_s = {kernel: dict.fromkeys(_TRIAL_ROWS, torch.inf) for kernel in kernels}
    for rows in _TRIAL_ROWS * 4:
        x = torch.ones(rows, _TRIAL_SHAPE[1])
        for kernel in kernels:
            start = time.perf_counter()
            for layer in layers[kernel]:
                layer(x)
            best_s[kernel][rows] = min(best_s[kernel][rows], time.perf_counter() - start)
    total_s = {kernel: sum(times.values()) for kernel, times in best_s.items()}
    return next(kernel for kernel in kernels if total_s[kernel] <= _TIE * min(total_s.values()))
