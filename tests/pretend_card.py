"""A pretend CUDA card on a CPU build of torch. Tensors keep real values, so the CUDA branches really run.

A tensor is on the card if its storage is tagged so. What CUDA forbids raises an error, as it would there. A
graph is a tape of operators, and the card's clock counts operators, so its timings say nothing of a real GPU.
"""

import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from specplan.hardware.measurements import NvmlGpu
from specplan.runner import tree
from specplan.runner.kernels import choice
from specplan.runner.kernels.gpu.tiling import Chip

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
CARDS = {
    "sm_89": ("NVIDIA GeForce RTX 4090", (8, 9), 128, 24),
    "sm_90": ("NVIDIA H100 80GB HBM3", (9, 0), 132, 80),
}
ILLEGAL_ACCESS = "CUDA error: an illegal memory access was encountered"
_OP_MS, _GRAPH_MS = 0.002, 0.007
_WAITS = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"),
    *("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount", "multinomial"),
}
_MOVES = {"to", "cuda", "cpu", "type_as"}
_INDEXING = {"__getitem__", "__setitem__"}
_ANY_DEVICES = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "_parse_to"}


def _tensors(value):
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tensors(part)


def on_card(tensor):
    with torch._C.DisableTorchFunction():
        return not tensor.is_mkldnn and hasattr(tensor.untyped_storage(), "on_card")  # oneDNN has no storage


class PretendCard(TorchFunctionMode):
    def __init__(self, architecture="sm_90"):
        super().__init__()
        self.name, self.capability, self.sms, gib = CARDS[architecture]
        self.memory_bytes = gib * 2**30
        self.now_ms, self.captures, self.replays, self.launches = 0.0, 0, 0, []
        self.capturing, self.sync_debug, self.faulted = None, 0, False
        self.before_each_call = lambda: None
        """A test's hook, which may raise an error or set `faulted`."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = function.__name__, dict(options or {})
        if name == "__get__":
            key = function.__self__.__name__
            if key in ("device", "is_cuda", "is_cpu") and on_card(arguments[0]):
                return {"device": CUDA, "is_cuda": True, "is_cpu": False}[key]
            return function(*arguments)
        if name in _MOVES:
            return self._move(name, *arguments, **options)
        if options.get("device") is None and function in _device._device_constructors():
            options["device"] = _device.CURRENT_DEVICE or next(
                (CUDA for x in _tensors(arguments) if on_card(x)), CPU
            )
        tensors = list(_tensors((arguments, options)))
        to_card = any(map(on_card, tensors))
        if options.get("device") is not None:
            to_card = torch.device(options["device"]).type == "cuda"
            options["device"] = CPU if to_card else options["device"]
        if options.get("generator") and isinstance(options["generator"], _CardGenerator) != to_card:
            raise RuntimeError("Expected a generator of the tensor's device")
        if to_card:
            self._check(name, arguments, options, tensors)
        result = function(*arguments, **options)
        for tensor in _tensors(result) if to_card and name != "copy_" else ():
            tensor.untyped_storage().on_card = True
        return result

    def _check(self, name, arguments, options, tensors):
        self.now_ms += _OP_MS
        self.before_each_call()
        on_host = [tensor for tensor in tensors if not on_card(tensor) and tensor.dim()]
        if name in _INDEXING and on_card(arguments[0]):
            indices = arguments[1] if isinstance(arguments[1], tuple) else [arguments[1]]
            if on_host or any(isinstance(index, list) for index in indices):
                self._wait("an upload")
            if any(index.dtype == torch.bool or not index.dim() for index in _tensors(indices)):
                self._wait("a wait")
            # A number is filled into a slice, but copied from the host to an element or a tensor of places.
            sets_number = name == "__setitem__" and not isinstance(arguments[2], Tensor)
            if sets_number and (any(True for _ in _tensors(indices)) or not arguments[0][arguments[1]].dim()):
                self._wait("an upload")
        elif name == "copy_" and on_host:
            self._wait("an upload", blocking=not options.get("non_blocking"))
        elif name == "new_tensor" or (name in ("tensor", "as_tensor") and not tensors):
            self._wait("an upload")
        elif (
            name in _WAITS
            or (name == "where" and len(arguments) == 1)
            or (name == "repeat_interleave" and len(tensors) > 1 and "output_size" not in options)
        ):
            self._wait("a wait")
        elif name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        elif on_host and name not in _ANY_DEVICES and not name.endswith("_like"):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        generator = options.get("generator")
        if (
            self.capturing
            and generator
            and generator not in self.capturing.generators
            and torch.__version__ < "2.14"
        ):
            raise RuntimeError("Attempt to increase offset for a CUDA generator not in capture mode")

    def _move(self, name, tensor, *arguments, copy=False, **options):
        device, dtype = {"cuda": CUDA, "cpu": CPU}.get(name), None
        if arguments and isinstance(arguments[0], Tensor):
            device, dtype = CUDA if on_card(arguments[0]) else arguments[0].device, arguments[0].dtype
        elif name == "to":
            device, dtype, *_ = torch._C._nn._parse_to(*arguments, **options)
        to_card = on_card(tensor) if device is None else device.type == "cuda"
        moves = to_card != on_card(tensor)
        if moves:
            self.before_each_call()
            self._wait("an upload" if to_card else "a wait")
        result = tensor.to(
            CPU if to_card else device or tensor.device, dtype or tensor.dtype, copy=copy or moves
        )
        if to_card:
            result.untyped_storage().on_card = True
        return result

    def _wait(self, what, blocking=True):
        """As on a real card, a fault shows only when the host next waits."""
        if self.capturing:
            raise torch.AcceleratorError(f"CUDA error: {what} is not permitted when stream is capturing")
        if self.faulted:
            raise torch.AcceleratorError(ILLEGAL_ACCESS)
        if blocking and self.sync_debug == "warn":
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    def _synchronize(self, device=None):
        self._wait("a wait", blocking=False)

    @contextmanager
    def _capture(self, graph, pool=None, stream=None):
        self._synchronize()
        self.capturing, self.captures, start_ms = graph, self.captures + 1, self.now_ms
        try:
            with graph:
                yield
        finally:
            self.capturing, graph.time_ms, self.now_ms = None, self.now_ms - start_ms, start_ms

    def _event(self, enable_timing):
        event = SimpleNamespace(
            synchronize=self._synchronize, elapsed_time=lambda end: end.at_ms - event.at_ms
        )
        event.record = lambda stream=None: setattr(event, "at_ms", self.now_ms)
        return event

    def _cuda(self):
        """What stands in for the functions of `torch.cuda`."""
        (major, minor), stream = self.capability, SimpleNamespace(wait_stream=lambda other: None)
        properties = SimpleNamespace(
            name=self.name, uuid="pretend", major=major, minor=minor, multi_processor_count=self.sms,
            total_memory=self.memory_bytes, L2_cache_size=2**14,
        )  # fmt: skip
        constants = {
            "is_available": True, "device_count": 1, "current_device": 0, "get_device_name": self.name,
            "get_device_properties": properties, "get_device_capability": self.capability,
            "memory_reserved": 0, "memory_allocated": 0, "Stream": stream, "current_stream": stream,
            "device": nullcontext(), "stream": nullcontext(), "graph_pool_handle": None, "_sleep": None,
        }  # fmt: skip
        return {name: lambda *_, value=value: value for name, value in constants.items()} | {
            "mem_get_info": lambda device: (self.memory_bytes, self.memory_bytes),
            "synchronize": self._synchronize,
            "empty_cache": self._synchronize,
            "get_sync_debug_mode": lambda: self.sync_debug,
            "set_sync_debug_mode": lambda mode: setattr(self, "sync_debug", 0 if mode == "default" else mode),
            "is_current_stream_capturing": lambda: self.capturing is not None,
            "Event": self._event,
            "CUDAGraph": lambda: _Tape(self),
            "graph": self._capture,
        }

    def _launch(self, kernel, *arguments, **options):
        if not all(map(on_card, _tensors(arguments))):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        self.launches.append(kernel.fn.__name__)

    def _triton(self):
        """Our launchers run, but launch nothing. Torch then gives the values, and the clock leaves that out.

        The kernels' own values are tested in Triton's interpreter, which would take too long here.
        """
        from specplan.runner.kernels import attention, layer_ops
        from specplan.runner.kernels.gpu import attention as our_attention
        from specplan.runner.kernels.gpu import experts as our_experts
        from specplan.runner.kernels.gpu import layer_ops as our_ops
        from specplan.runner.kernels.gpu import operations

        def standing_in(module, name, values):
            def run(*arguments, **options):
                done_ms = self.now_ms + _OP_MS
                launcher(*arguments, **options)
                result, self.now_ms = values(*arguments), done_ms
                return result

            launcher = getattr(module, name)
            return patch.object(module, name, run)

        yield patch("triton.runtime.jit.JITFunction.run", lambda *given, **options: self._launch(*given))
        yield patch.multiple(
            operations, _KV_HEADS=1, _HIDDEN=64, _MLP=64, _CONTEXTS=(9, 5), _EXPERTS=(3, 32, 16)
        )
        yield standing_in(our_attention, "attend", attention.attend)
        yield standing_in(our_experts, "run_experts", _experts_without_a_wait)
        for name in ("add_and_norm", "rotate_and_store", "gate"):
            yield standing_in(our_ops, name, getattr(layer_ops, name))

    @contextmanager
    def plugged_in(self):
        import_module("specplan.validation.speech.validate")  # transformers cannot load on a patched torch
        nvml = NvmlGpu(name=self.name, compute_capability=self.capability, memory_bytes=self.memory_bytes)
        with ExitStack() as stack:
            for one in (
                *self._triton(),
                patch.multiple(torch.cuda, **self._cuda()),
                patch.object(torch, "Generator", _generator),
                patch("specplan.hardware.local.first_visible_gpu", lambda: nvml),
                patch("specplan.profiler.identity.gpu_with_uuid", lambda uuid: nvml),
                patch.multiple("specplan.runner.graphs", _TIMED_CALLS=1, _TIMED_REPLAYS=1),
                patch("specplan.runner.memory.gc"),
                self,
            ):
                stack.enter_context(one)
            for cached in (choice.available_kernels, choice.choose_kernel, Chip.of, tree._tensors):
                stack.callback(cached.cache_clear)
            yield self


_Generator = torch.Generator


class _CardGenerator(_Generator):
    pass


def _generator(device="cpu"):
    return _CardGenerator() if torch.device(device).type == "cuda" else _Generator()


def _experts_without_a_wait(layer, x, routes, shares):
    """Every expert runs on every pair, and each pair keeps its own."""
    chosen = routes.flatten()

    def multiply(stack, rows):
        out = (rows @ stack.weights.mT)[chosen, torch.arange(len(rows), device=x.device)]
        return out if stack.biases is None else out + stack.biases[chosen]

    rows = x.repeat_interleave(routes.shape[1], 0)
    return layer.mix(multiply(layer.down, layer.activate(multiply(layer.up, rows))), routes, shares)


class _Tape(TorchDispatchMode):
    """A graph. A replay runs the recorded operators on the same memory, and none of their Python."""

    def __init__(self, card):
        super().__init__()
        self.card, self.calls, self.overwritten, self.generators = card, [], [], []

    def register_generator_state(self, generator):
        if torch.__version__ >= "2.14":
            raise DeprecationWarning("register_generator_state is deprecated")
        self.generators.append(generator)

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if torch.Tag.data_dependent_output in operator.tags and any(map(on_card, _tensors(arguments))):
            self.card._wait("a wait")  # a tensor was given where torch takes a number
        with torch._C.DisableTorchFunction():
            writes = operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags
            if writes:
                self.overwritten.append((arguments[0], arguments[0].clone()))
            result = operator(*arguments, **options or {})
            given = {id(tensor.untyped_storage()) for tensor in _tensors(arguments)}
            made = [one for one in _tensors(result) if id(one.untyped_storage()) not in given]
            if writes or (made and "empty" not in operator.__name__):
                self.calls.append((operator, arguments, options or {}, made))
            return result

    def __exit__(self, *failure):
        super().__exit__(*failure)
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            for tensor, before in reversed(self.overwritten):  # capturing runs nothing
                tensor.copy_(before)
        self.overwritten.clear()

    def replay(self):
        self.card.before_each_call()
        self.card.now_ms += _GRAPH_MS + self.time_ms
        self.card.replays += 1
        with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.inference_mode():
            for operator, arguments, options, made in self.calls:
                for old, new in zip(made, _tensors(operator(*arguments, **options)), strict=False):
                    old.copy_(new)
