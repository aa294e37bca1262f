"""Turn a CUDA fault or a lack of memory into an error that says what to do.

CUDA reports a kernel's fault at some later call, so whole stages of a command are watched, not single calls.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from specplan.core.errors import SpecplanError

OFF_SWITCH = "SPECPLAN_NO_TRITON"
"""The environment variable that keeps the runner from trying Triton at all."""
# Only torch's CUDA allocator has an error type for it. These are CUDA's, cuBLAS's and the CPU allocator's.
_NO_MEMORY = re.compile("out of memory|_ALLOC_FAILED|can't allocate memory|bad_alloc")
_FAULT = re.compile(r"CUDA (driver )?error|HIP error|cuDNN error|Triton Error \[")


class DeviceError(SpecplanError):
    """The device faulted or ran out of memory, so it may not be able to run anything more."""


def triton_is_off() -> bool:
    return os.environ.get(OFF_SWITCH, "0") not in ("", "0")


def describe(error: BaseException) -> str:
    """An error in one line."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}".rstrip(".: ")


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """A failed capture or a failed load raises an error of its own on top of the device's."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def is_out_of_memory(error: BaseException) -> bool:
    return any(
        isinstance(one, torch.OutOfMemoryError | MemoryError)
        or (isinstance(one, RuntimeError) and _NO_MEMORY.search(str(one)))
        for one in _chain(error)
    )


@contextmanager
def watching_device(
    when: str, memory_remedy: str = "Stop other work on it, and try again."
) -> Iterator[None]:
    try:
        yield
    except DeviceError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise DeviceError(f"The device ran out of memory {when}. {memory_remedy}") from error
        faults = [one for one in _chain(error) if isinstance(one, RuntimeError) and _FAULT.search(str(one))]
        if not faults:
            raise
        remedy = (
            "Our Triton kernels were off, so check the card and its driver with nvidia-smi."
            if triton_is_off()
            else f"Set {OFF_SWITCH}=1 to use PyTorch's kernels in place of ours, and run the command again."
        )
        raise DeviceError(f"The GPU reported a fault {when} ({describe(faults[0])}). {remedy}") from error
