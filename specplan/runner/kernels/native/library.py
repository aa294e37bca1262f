"""Compile the C kernels for this CPU, and declare their structs for ctypes."""

import ctypes
import os
import shlex
import subprocess
import sys
import tempfile
from ctypes import POINTER, Structure, c_float, c_int, c_int64, c_void_p
from functools import cache
from pathlib import Path

from specplan.core.dtypes import Dtype

_SOURCE = Path(__file__).with_name("kernels.c")
# -ffast-math is left out, because it would reorder sums and drop NaNs.
_FLAGS = ("-O3", "-march=native", "-ffp-contract=fast", "-fno-trapping-math", "-fno-math-errno", "-fopenmp")
_COMPILE_LIMIT_S = 120


class CMatrix(Structure):
    _fields_ = (("panels", c_void_p), ("bias", c_void_p), ("inputs", c_int64), ("outputs", c_int64))


class CLayout(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("start", "sees", "offsets", "real", "source")),
        *((name, c_int64) for name in ("first_row", "rows", "width", "block", "tokens")),
    )


class CCache(Structure):
    _fields_ = (("keys", c_void_p), ("values", c_void_p), ("capacity", c_int64))


class CHeads(Structure):
    _fields_ = (*((name, c_int64) for name in ("heads", "kv_heads", "dim", "window")), ("scale", c_float))


class CNorm(Structure):
    _fields_ = (("weight", c_void_p), ("epsilon", c_float))


class CLayer(Structure):
    _fields_ = (
        *((name, CNorm) for name in ("attention_norm", "query_norm", "key_norm", "mlp_norm")),
        ("heads", CHeads),
        *((name, CMatrix) for name in ("qkv", "out", "gate_up", "down")),
    )


_PASS = (POINTER(CLayout), POINTER(CCache))
_SIGNATURES = {
    "linear": (POINTER(CMatrix), c_void_p, c_int64, c_void_p, c_void_p, c_int),
    "attention": (POINTER(CHeads), *_PASS, c_void_p, c_void_p, c_int),
    "routed_linear": (POINTER(CMatrix), c_int64, *[c_void_p, c_int64] * 2, *[c_void_p] * 3, c_int),
    "decoder_layer": (POINTER(CLayer), *_PASS, *[c_void_p] * 5, c_int64, c_int),
}


@cache
def library(dtype: Dtype) -> ctypes.CDLL:
    """The C kernels for weights of `dtype`. Raises OSError when $CC (default: cc) cannot build them.

    They are built afresh in each process, so no stale or foreign binary can ever be loaded.
    """
    if sys.platform != "linux":  # elsewhere its OpenMP runtime would not be the one that torch has loaded
        raise OSError("the C kernels need Linux")
    with tempfile.TemporaryDirectory(prefix="specplan-", ignore_cleanup_errors=True) as folder:
        built = Path(folder, "kernels.so")
        try:
            compiler, *extra = shlex.split(os.environ.get("CC", "")) or ["cc"]
            command = [compiler, *_FLAGS, *extra, f"-DWEIGHT_{dtype.name}", "-shared", "-fPIC", str(_SOURCE)]
            subprocess.run(
                [*command, "-o", built, "-lm"], check=True, capture_output=True, timeout=_COMPILE_LIMIT_S
            )
        except (subprocess.SubprocessError, ValueError) as error:
            raise OSError(f"cannot compile {_SOURCE.name}") from error
        loaded = ctypes.CDLL(str(built))
    for name, arguments in _SIGNATURES.items():
        getattr(loaded, name).argtypes = arguments
    return loaded
