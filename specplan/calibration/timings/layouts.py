"""The layouts of kernel tables, and the op that each of their rows times."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from specplan.calibration.timings.layer_ops import layer_op
from specplan.calibration.timings.op import Op
from specplan.calibration.timings.routing import busiest_gpu
from specplan.calibration.timings.table import Table, read_table
from specplan.core.dtypes import WEIGHT_FORMATS, Dtype, WeightFormat, parse_dtype
from specplan.core.errors import SpecplanError
from specplan.core.names import EngineName
from specplan.cost.attention import attention_time
from specplan.cost.attention_kernel import AttentionKernel
from specplan.cost.device import Heads
from specplan.cost.ops import attention_section
from specplan.engines import kernels
from specplan.engines.backends import attention_kernel
from specplan.hardware.kernel_fit import Section
from specplan.hardware.profile import Profile
from specplan.hardware.rates import link, weight_kind

LATENCY = "latency_us"

_LATENT_KEY_DIM, _LATENT_VALUE_DIM = 576, 512
_MOST_EXPERTS = 2**16
_KERNELS = {
    "fa2": kernels.FA2_PAGED,
    "fa3": kernels.FA3_VLLM,
    "fa4": kernels.FA4,
    "flashinfer": kernels.FLASHINFER,
    "triton": kernels.TRITON,
    "trtllm_gen": kernels.TRTLLM_GEN,
    "xqa": kernels.XQA,
}


def _format(rows: Table, column: str) -> WeightFormat:
    dtype = parse_dtype(rows.text(column)[0], fp4=Dtype.NVFP4)
    if dtype is None:
        raise rows.unknown(0, column, list(map(str, Dtype)))
    return WEIGHT_FORMATS[dtype]


def _gemm(rows: Table, profile: Profile) -> Op:
    weight = _format(rows, "dtype")
    tokens, inputs, outputs = (rows.numbers(name) for name in ("m", "k", "n"))
    section = Section("linear", weight_kind(profile, weight))
    return Op(section, lambda device: device.linear(tokens, inputs, outputs, weight).total_s)


def _kernel(rows: Table, profile: Profile, latent: bool, fp8_cache: bool) -> AttentionKernel:
    """The kernel that the rows name, else the one that their engine chooses on this GPU."""
    if named := _KERNELS.get(rows.text("kernel")[0].lower()):
        return named
    engine = EngineName.TRTLLM if latent else EngineName.VLLM  # as in the public tables
    with suppress(ValueError):
        engine = EngineName(rows.text("backend")[0].lower().partition("-")[0])
    return attention_kernel(
        engine, None, profile.compute_capability, latent=latent, fp8_cache=fp8_cache, tile_rows=128
    )


def _attention(rows: Table, profile: Profile) -> Op:
    latent, value_bytes = "head_dim" not in rows.columns, _format(rows, "kv_dtype").bytes_per_weight
    query_heads: Any = rows.numbers("q_heads")
    if latent:
        heads = Heads(query_heads, 1, _LATENT_KEY_DIM, _LATENT_VALUE_DIM, _LATENT_KEY_DIM * value_bytes)
    else:
        kv_heads: Any = rows.numbers("kv_heads")
        head_dim: Any = rows.numbers("head_dim")
        _require(rows, kv_heads <= query_heads, "kv_heads", "it should be at most q_heads")
        heads = Heads(query_heads, kv_heads, head_dim, head_dim, 2 * head_dim * value_bytes)

    batch = rows.numbers("batch")
    if "cached_tokens" in rows.columns:
        tokens = rows.numbers("query_len")
        context = rows.numbers("cached_tokens", least=0) + tokens  # the last tile sees every new token
    else:
        tokens, context = np.ones(len(rows)), rows.numbers("context")
    section = attention_section(latent, value_bytes)
    kernel = _kernel(rows, profile, latent, section.kind == "fp8")
    return Op(
        section,
        lambda device: (
            attention_time(device.roofline(section), kernel, heads, batch, tokens, context).total_s
        ),
    )


def _moe(rows: Table, profile: Profile) -> Op:
    weight, hidden = _format(rows, "dtype"), rows.numbers("hidden")
    width = rows.numbers("expert_inter") / rows.numbers("tp", default=1)
    tokens, experts, top_k = (rows.numbers(name) for name in ("tokens", "experts", "top_k"))
    ranks = rows.numbers("ep", default=1)
    _require(rows, experts <= _MOST_EXPERTS, "experts", f"it should be at most {_MOST_EXPERTS}")
    _require(rows, top_k <= experts, "top_k", "it should be at most experts")
    _require(rows, ranks <= experts, "ep", "it should be at most experts")

    routing = re.fullmatch(r"balanced|power_law_(\d(?:\.\d+)?)", rows.text("routing", "balanced")[0].lower())
    if not routing:
        raise rows.unknown(0, "routing", ("balanced", "power_law_1.2"))
    exponent = float(routing[1]) if routing[1] else None
    shapes = np.stack([tokens, experts, top_k, ranks], axis=1).astype(int).tolist()
    pairs, routed_to = np.array([busiest_gpu(*shape, exponent) for shape in shapes]).T
    stated = rows.numbers("active_experts", default=0, whole=False)
    active = np.where(stated > 0, stated, routed_to)
    return Op(
        Section("experts", weight_kind(profile, weight)),
        lambda device: device.experts(pairs, active, hidden, width, True, weight, tokens * top_k).total_s,
    )


def _all_reduce(rows: Table, profile: Profile) -> Op:
    gpus, message_bytes = int(rows.numbers("num_gpus", least=2)[0]), rows.numbers("message_bytes")
    return Op(link(profile, gpus)[0], lambda device: device.all_reduce(message_bytes, gpus))


def _require(rows: Table, holds: Any, column: str, problem: str) -> None:
    if not holds.all():
        raise rows.error(int(holds.argmin()), column, problem)


@dataclass(frozen=True)
class Layout:
    name: str
    columns: tuple[str, ...]
    """The columns that a table of this layout must have."""
    grouped_by: tuple[str, ...]
    """Rows that agree in these columns time one op, whose sizes are arrays."""
    op: Callable[[Table, Profile], Op]

    def ops(self, table: Table, profile: Profile) -> Iterator[tuple[Any, Op]]:
        """Each op in `table`, with the numbers of its rows."""
        return ((rows, self.op(table.take(rows), profile)) for _, rows in table.groups(*self.grouped_by))


_KERNEL_COLUMNS = ("backend", "kernel", "kv_dtype")
_HEAD_COLUMNS = ("kv_dtype", "q_heads", "kv_heads", "head_dim", "batch")
_MOE_COLUMNS = ("dtype", "hidden", "expert_inter", "experts", "top_k", "tokens")
LAYOUTS = (
    Layout("gemm", ("dtype", "m", "n", "k"), ("dtype",), _gemm),
    Layout("verify_attention", (*_HEAD_COLUMNS, "cached_tokens", "query_len"), _KERNEL_COLUMNS, _attention),
    Layout("decode_attention", (*_HEAD_COLUMNS, "context"), _KERNEL_COLUMNS, _attention),
    Layout("mla_decode", ("kv_dtype", "q_heads", "batch", "context"), _KERNEL_COLUMNS, _attention),
    Layout("moe", (*_MOE_COLUMNS, "tp", "ep", "routing"), ("dtype", "routing"), _moe),
    Layout("moe_active_experts", (*_MOE_COLUMNS, "active_experts"), ("dtype",), _moe),
    Layout("allreduce", ("num_gpus", "message_bytes"), ("num_gpus",), _all_reduce),
    Layout("layer_ops", ("model", "tp", "op", "tokens"), ("model", "op"), layer_op),
)
_KNOWN_COLUMNS = {"gpu", LATENCY} | {name for layout in LAYOUTS for name in layout.columns}


def open_table(path: Path, text: str | None = None) -> Table:
    return read_table(path, _KNOWN_COLUMNS, text)


def nearest_layout(table: Table) -> Layout | None:
    """The layout that best matches the columns of `table`, or None if it has under half of each one's."""

    def nearness(layout: Layout) -> tuple[int, int]:
        present = sum(name in table.columns for name in layout.columns)
        return present, present - len(layout.columns)

    nearest = max(LAYOUTS, key=nearness)
    return nearest if sum(nearness(nearest)) >= 0 else None


def layout_of(table: Table) -> Layout:
    layout = nearest_layout(table)
    if layout is None:
        raise SpecplanError(
            f"{table.path} is not a kernel table. Its header should name the columns of one of these: "
            + "; ".join(f"{layout.name} ({', '.join(layout.columns)})" for layout in LAYOUTS)
            + ". For whole passes, give `calibrate` the output of llama-bench, "
            "or the columns tokens and pass_ms."
        )
    if missing := [name for name in layout.columns if name not in table.columns]:
        raise SpecplanError(
            f"{table.path} looks like a {layout.name} table, but has no column {missing[0]}. Add it."
        )
    return layout
