"""Replace the linear layers and experts inside transformers' modules with those of the chosen kernel."""

from typing import Any

from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.pytorch_utils import Conv1D

from specplan.runner.kernels.choice import Kernel
from specplan.runner.kernels.experts import Experts, Stack

_SMALL_WEIGHTS = 2**16  # smaller layers, such as routers, are kept: a parent module may read their weights
_SILU, _PLAIN_GATE = (nn.SiLU, type(ACT2FN["silu"])), "_default_apply_gate"


class KernelLinear(nn.Module):
    def __init__(self, kernel: Kernel, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.multiply = kernel.linear(weight, bias)
        self.weight = weight.new_empty(0, dtype=kernel.activation_dtype)  # parent modules read its dtype

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(x)


class KernelExperts(nn.Module):
    """Stands in for transformers' experts, whose own choice of kernel changes with the number of tokens."""

    def __init__(self, kernel: Kernel, module: Any) -> None:
        super().__init__()
        up = self._stack(module, "gate_up_proj" if module.has_gate else "up_proj")
        activate = module._apply_gate if module.has_gate else module.act_fn
        if (
            type(getattr(module, "act_fn", None)) in _SILU
            and getattr(activate, "__name__", "") == _PLAIN_GATE
        ):
            activate = kernel.gate
        down = self._stack(module, "down_proj")
        norm = module._apply_post_expert_norm if getattr(module, "has_post_expert_norm", False) else None
        self.mixture = kernel.experts(Experts(up, activate, down, norm))
        _adopt_parts(module, kernel)  # what the activation and the norm still use

    @staticmethod
    def _stack(module: Any, name: str) -> Stack:
        weights = getattr(module, name)
        delattr(module, name)
        biases = getattr(module, f"{name}_bias") if module.has_bias else None
        return Stack(weights.mT if module.is_transposed else weights, biases)

    def forward(self, x: Tensor, routes: Tensor, shares: Tensor) -> Tensor:
        return self.mixture(x, routes, shares)


class Embedding(nn.Module):
    """Keeps the table in its stored type, and converts only the rows that are looked up."""

    def __init__(self, kernel: Kernel, table: Tensor) -> None:
        super().__init__()
        self.weight, self.dtype = table.detach().to(kernel.device), kernel.activation_dtype

    def forward(self, ids: Tensor) -> Tensor:
        return self.weight[ids].to(self.dtype)


def are_experts(module: nn.Module) -> bool:
    """Whether it holds experts in transformers' common layout. A few older families have their own."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def adopt(module: nn.Module, kernel: Kernel) -> nn.Module:
    """Change `module` in place to use the kernel's device, linear layers, experts and activation type."""
    if are_experts(module):
        return KernelExperts(kernel, module)
    if kernel.device.type == "cpu":
        if type(module) is nn.Linear and module.weight.numel() > _SMALL_WEIGHTS:
            return KernelLinear(kernel, module.weight, module.bias)
        if isinstance(module, Conv1D):
            return KernelLinear(kernel, module.weight.T, module.bias)
    _adopt_parts(module, kernel)
    return module


def _adopt_parts(module: nn.Module, kernel: Kernel) -> None:
    for name in [name for name, _ in module.named_children()]:
        setattr(module, name, adopt(getattr(module, name), kernel))
    if kernel.device.type != "cpu":
        module.to(kernel.device)
        return
    for name, parameter in list(module.named_parameters(recurse=False)):
        if parameter.is_floating_point():
            setattr(module, name, nn.Parameter(parameter.float(), requires_grad=False))
