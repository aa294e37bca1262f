"""The time of each op on a profiled device: the op formulas, given the device's rates and parameters."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from specplan.core.dtypes import Dtype, WeightFormat
from specplan.core.names import Origin
from specplan.cost.attention import attention_time
from specplan.cost.attention_kernel import AttentionKernel
from specplan.cost.device import Heads, Numbers, OpTime, Routing
from specplan.cost.matmul import experts_time, linear_time
from specplan.cost.roofline import Roofline, cached_share, ridge_rows
from specplan.hardware.kernel_fit import AllReduceFit, OpFit, Section, SmallOpFit
from specplan.hardware.profile import Profile, Quantity
from specplan.hardware.rates import flop_rate, gpus_in_node, link, weight_kind

SMALL_OPS = Section("small_ops", "bf16")

_PLAIN = Section("linear", "bf16")
_LATENT_VALUE_DIM = 512
# Assumed between nodes: a 400 Gb/s port, of which 80% is reached, for each GPU of an NVLink node or else for
# the whole node; and a latency for each doubling of the nodes.
_PORT_BYTES_PER_S = 40e9
_NETWORK_HOP_S = 15e-6
_RING = Section("all_reduce", "pcie_4")
"""The fewest PCIe cards on which the engines run NCCL's ring. For two they have a kernel of their own."""


class FittedDevice:
    """The `Device` of a profile.

    `fits` holds the parameters of every op, as `hardware.carry_over.resolve_fits` gives them.
    With `benchmark`, an op is timed as kernel tables time it: alone in a loop, with L2 warm.
    """

    portable_bytes_per_s: Numbers = math.inf

    def __init__(self, profile: Profile, fits: Mapping[Section, OpFit], *, benchmark: bool = False) -> None:
        self.profile = profile
        self._l2_bytes = profile.l2_bytes.value if profile.l2_bytes else 1.0
        self._warm_l2_bytes = self._l2_bytes if benchmark else 0.0
        self._fits: Mapping[Section, Any] = fits
        self._rooflines: dict[tuple[Section, Dtype], Roofline[Any]] = {}
        self._nodes: dict[int, _Node] = {}

    def linear(self, rows: Numbers, inputs: Numbers, outputs: Numbers, weight: WeightFormat) -> OpTime:
        kind = weight_kind(self.profile, weight)
        gpu = self.roofline(Section("linear", kind), weight.compute)
        return linear_time(gpu, rows, inputs, outputs, weight, kind)

    def attention(
        self, kernel: AttentionKernel, heads: Heads, batch: Numbers, query_tokens: Numbers, context: Numbers
    ) -> OpTime:
        latent = heads.value_dim >= _LATENT_VALUE_DIM and heads.key_dim > heads.value_dim
        values = heads.key_dim if latent else heads.key_dim + heads.value_dim
        section = attention_section(latent, heads.entry_bytes / values)
        gpu, portable = self.roofline(section), self.portable_bytes_per_s
        return attention_time(gpu, kernel, heads, batch, query_tokens, context, portable_bytes_per_s=portable)

    def experts(
        self,
        rows: Numbers,
        active: Numbers,
        inputs: Numbers,
        width: Numbers,
        gated: bool,
        weight: WeightFormat,
        routed_rows: Numbers | None = None,
        *,
        routing: Routing | None = None,
    ) -> OpTime:
        """Under expert parallelism, `routed_rows` is the token-expert pairs of all the GPUs together."""
        # mxfp4 has kernels of its own, which are those timed as weight-only, whatever type it multiplies in.
        kind = "weight_only" if weight.name == Dtype.MXFP4 else weight_kind(self.profile, weight)
        gpu = self.roofline(Section("experts", kind), weight.compute)
        routed_rows = rows if routed_rows is None else routed_rows
        return experts_time(gpu, rows, active, inputs, width, gated, weight, routed_rows)

    def all_reduce(self, message_bytes: Numbers, gpus: int) -> Numbers:
        if gpus <= 1:
            return 0 * message_bytes
        node = self._node(gpus)
        time_s = node.latency_s(message_bytes) + _ring_s(message_bytes, node.gpus, node.link_bytes_per_s)
        if gpus == node.gpus:
            return time_s
        nodes = math.ceil(gpus / node.gpus)
        return time_s + _NETWORK_HOP_S * math.log2(nodes) + _ring_s(message_bytes, nodes, node.bytes_per_s)

    def all_to_all(self, sent_bytes: Numbers, gpus: int) -> Numbers:
        node = self._node(gpus)
        near_s = sent_bytes * (node.gpus - 1) / gpus / node.link_bytes_per_s
        if gpus == node.gpus:
            return node.latency_s(sent_bytes) + near_s
        far_s = _NETWORK_HOP_S + sent_bytes * (1 - node.gpus / gpus) * node.gpus / node.bytes_per_s
        return node.latency_s(sent_bytes) + np.maximum(near_s, far_s)

    def _node(self, gpus: int) -> "_Node":
        if gpus not in self._nodes:
            self._nodes[gpus] = self._joined(gpus)
        return self._nodes[gpus]

    def _joined(self, gpus: int) -> "_Node":
        node_gpus = min(gpus, gpus_in_node(self.profile))
        section, link_bytes_per_s = link(self.profile, node_gpus)
        fit: AllReduceFit = self._fits[section]
        if not self.profile.peer_to_peer and node_gpus > 1:
            # Each step of the ring is written to the host's memory and read back: two crossings of PCIe.
            # Two cards take a third of the steps of four, and are given half of their latency.
            fit = self._fits[_RING] if node_gpus == 2 else fit
            slower = min(node_gpus / 2, 2)
            fit = fit.model_copy(update={"launch_s": slower * fit.launch_s, "setup_s": slower * fit.setup_s})
            link_bytes_per_s /= 2
        ports = node_gpus if section.kind.startswith("nvlink") else 1
        return _Node(node_gpus, fit, fit.link_share * link_bytes_per_s, ports * _PORT_BYTES_PER_S)

    def small_ops(self, count: float, moved_bytes: Numbers) -> Numbers:
        """Activations were just written, so they do come from L2 while they fit in it."""
        fit: SmallOpFit = self._fits[SMALL_OPS]
        memory_rate = self.roofline(_PLAIN).bytes_per_s
        cache_rate: Numbers = np.maximum(memory_rate, fit.sm_bytes_per_s * self.profile.sm_count.value)
        hits = cached_share(moved_bytes, self._l2_bytes * (count or 1))
        return count * fit.launch_s + moved_bytes * (hits / cache_rate + (1 - hits) / memory_rate)

    def ridge_rows(self, weight: WeightFormat) -> float:
        gpu = self.roofline(Section("linear", weight_kind(self.profile, weight)), weight.compute)
        return ridge_rows(gpu.flops_per_s, gpu.bytes_per_s, weight.bytes_per_weight)

    def roofline(self, section: Section, dtype: Dtype = Dtype.BF16) -> Roofline[Any]:
        """The rates that the kernels of `section` reach when they multiply in `dtype`."""
        if (section, dtype) not in self._rooflines:
            profile, fit = self.profile, self._fits[section]
            timed = Section("linear", section.kind) if section.op in ("linear", "experts") else _PLAIN
            self._rooflines[section, dtype] = Roofline(
                fit,
                profile.sm_count.value,
                self._reached(profile.bandwidth_bytes_per_s, "bandwidth_share", section, _PLAIN),
                self._reached(flop_rate(profile, dtype), "flops_share", section, timed),
                self._warm_l2_bytes,
            )
        return self._rooflines[section, dtype]

    def _reached(self, rate: Quantity, name: str, section: Section, timed: Section) -> float:
        """A measured rate is what the `timed` kernel reached already, so only a slower kernel loses more."""
        share: float = getattr(self._fits[section], name)
        if rate.origin is Origin.MEASURED:
            share = min(share / getattr(self._fits[timed], name), 1)
        return rate.value * share


class _Node(NamedTuple):
    """The GPUs that one link joins: a server, or an NVLink domain of up to a whole rack."""

    gpus: int
    fit: AllReduceFit
    link_bytes_per_s: float
    bytes_per_s: float
    """From the whole node to the network."""

    def latency_s(self, message_bytes: Numbers) -> Numbers:
        fit = self.fit
        return fit.launch_s + fit.setup_s * message_bytes / (message_bytes + fit.setup_bytes)


def attention_section(latent: bool, bytes_per_value: float) -> Section:
    return Section("latent_attention" if latent else "attention", "fp8" if bytes_per_value < 2 else "bf16")


def _ring_s(message_bytes: Numbers, members: int, bytes_per_s: float) -> Numbers:
    """Each member sends all but its own share of the message twice: once to reduce, once to gather."""
    return message_bytes * (2 * (members - 1) / members / bytes_per_s)
