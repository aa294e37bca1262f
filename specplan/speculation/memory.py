"""What a server's networks take of each GPU and of the host, and how many sequences fit beside them."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from specplan.cost import memory
from specplan.cost.budget import Buffers, Footprint
from specplan.cost.device import Numbers
from specplan.cost.layout import Layout
from specplan.cost.placement import Placement
from specplan.models.architecture import Architecture, Recurrent, Role
from specplan.speculation.drafter import Drafter, Held

_NEARLY_EQUAL_COUNTS = 1.5
_BLOCK_TOKENS = 16


@dataclass(frozen=True)
class MemoryUse:
    """Sizes are for one GPU. `batch` matters only to an engine that reserves memory for its CUDA graphs."""

    target: Architecture
    placement: Placement
    drafter: Drafter | None
    draft_placement: Placement
    host_memory_bytes: float | None = None

    @property
    def weight_bytes(self) -> float:
        layout, budget = self.placement.layout, self.placement.budget
        tables = self._table_bytes / layout.gpus if budget.unified or budget.on_cpu else 0
        return memory.weight_bytes(layout, self.target, budget.holds_embedding) + tables

    @cached_property
    def drafter_bytes(self) -> float:
        layout = self.draft_placement.layout
        total = sum(
            memory.layer_bytes(layout, held.network)
            + sum(memory.vocabulary_bytes(layout, held.network, role) for role in held.vocabulary)
            for held in self._held
        )
        return total / layout.layer_split

    def free_bytes(self, batch: Numbers = 1) -> Numbers:
        """What is left for caches. Negative when the weights do not fit."""
        budget = self.placement.budget
        return budget.cache_bytes(self._footprint(batch)) + budget.correction_bytes

    def fraction(self, batch: int = 1) -> float:
        """The value of the engine's memory setting."""
        return float(self.placement.budget.fraction_for(self._footprint(batch)))

    def sequences(self, context: Numbers, drafted: Numbers = 0, batch: Numbers = 1) -> Numbers:
        """Those that fit, over all attention groups. Times the context, it is the capacity in tokens."""
        layout, each = self.placement.layout, self._sequence_bytes(context, drafted)
        room: Numbers = layout.attention_dp * np.maximum(self.free_bytes(batch), 0) / np.maximum(each, 1)
        if not (layout.uses_host or self._host_table_bytes) or self.host_memory_bytes is None:
            return room
        whole, budget = self._without_host, self.placement.budget
        if budget.unified:  # what leaves the GPU's share stays in the same memory
            free = whole.free_bytes(batch) + self.host_memory_bytes - budget.total_bytes
            on_host = whole._sequence_bytes(context, drafted)
        else:
            free = self.host_memory_bytes - self.host_bytes(context, drafted, 0)
            on_host = layout.gpus * (whole._sequence_bytes(context, drafted) - each)
        return np.minimum(room, np.maximum(free, 0) / np.maximum(on_host, 1))

    def spare_bytes(self, context: Numbers, drafted: int, sequences: int) -> Numbers:
        """What the server leaves unused on each GPU."""
        return self.free_bytes() - sequences * self._sequence_bytes(context, drafted)

    def host_bytes(self, context: Numbers, drafted: Numbers, sequences: Numbers) -> Numbers:
        """The n-gram tables, and under offload the embedding, the weights and their layers' cache."""
        if not self.placement.layout.uses_host:
            return self._host_table_bytes
        whole = self._without_host
        cache = whole._sequence_bytes(context, drafted) - self._sequence_bytes(context, drafted)
        offloaded = whole.weight_bytes - self.weight_bytes + sequences * cache
        embedding = memory.vocabulary_bytes(Layout(), self.target, Role.EMBEDDING)
        return self._host_table_bytes + embedding + self.placement.layout.gpus * offloaded

    def bytes_for_tokens(self, context: int, tokens: int) -> float:
        """The size of a cache that its engine would log as `tokens`, when it holds sequences of `context`."""
        entries, states = self._pool_bytes(context, 0)
        # An engine with a separate pool of states logs only the other pool.
        each = entries + states if self.placement.budget.state_share is None else entries or states
        return float(each * (tokens + 0.5) / context)  # the half survives rounding down

    @property
    def _table_bytes(self) -> int:
        """A quantised checkpoint has its tables in fp8."""
        return self.target.table_parameters * (1 if self.target.precision.quantized else 2)

    @property
    def _host_table_bytes(self) -> int:
        budget = self.placement.budget
        return 0 if budget.unified or budget.on_cpu else self._table_bytes

    @property
    def _held(self) -> tuple[Held, ...]:
        return self.drafter.held if self.drafter else ()

    @cached_property
    def buffers(self) -> Buffers:
        """The target's and the drafter's together. A drafter's further networks run inside its first."""
        target = self.placement
        own = target.budget.buffers(target.layout, self.target, target.kv_dtype)
        if not (own.fixed_bytes and self._held):
            return own
        draft = self.draft_placement
        added = target.budget.buffers(draft.layout, self._held[0].network, draft.kv_dtype)
        return Buffers(own.fixed_bytes + added.fixed_bytes, own.token_bytes + added.token_bytes)

    @cached_property
    def _without_host(self) -> "MemoryUse":
        return replace(self, placement=replace(self.placement, layout=self.placement.layout.without_host()))

    def _footprint(self, batch: Numbers) -> Footprint:
        target, layout, main = self.target, self.placement.layout, self.target.main_attention
        indexed = main is not None and main.indexer and not main.compression
        return Footprint(
            weight_bytes=self.weight_bytes + self.drafter_bytes,
            activation_bytes=memory.activation_bytes(layout, target),
            vocab_size=target.vocab_size,
            layers=len(target.layers),
            tp=layout.tp,
            latent_attention=main is not None and main.value_in_key,
            indexed_positions=(target.max_positions or 0) if indexed else 0,
            speculates=self.drafter is not None,
            batch=batch,
            buffer_bytes=self.buffers.fixed_bytes,
        )

    def _sequence_bytes(self, context: Numbers, drafted: Numbers) -> Numbers:
        entries, states = self._pool_bytes(context, drafted)
        return entries + states if self.placement.budget.state_share is None else np.maximum(entries, states)

    def _pool_bytes(self, context: Numbers, drafted: Numbers) -> tuple[Numbers, Numbers]:
        """How much of one GPU's cache a sequence uses up through its KV entries, and through its states."""
        budget = self.placement.budget
        networks = [(self.placement, self.target), *((self.draft_placement, h.network) for h in self._held)]
        if self.drafter and self.drafter.replay_s:  # it replays tokens, and keeps no state for each
            drafted = 0 * drafted
        layers = [memory.cached_layers(*placed, context, drafted) for placed in networks]
        padding = _group_padding(layers) if budget.pads_layer_groups else {}
        entries: Numbers = self.buffers.token_bytes * context
        states: Numbers = 0.0
        for (placement, network), network_layers in zip(networks, layers, strict=True):
            share = memory.share_on_gpu(placement.layout, network) / placement.layout.layer_split
            for kind, count, size in network_layers:
                taken = share * count * padding.get(kind, 1) * size
                entries, states = (entries, states + taken) if kind == "state" else (entries + taken, states)
        if budget.state_share is None or not np.any(states):
            return entries, states
        return entries / (1 - budget.state_share), states / budget.state_share


def hit_block_tokens(placement: Placement, model: Architecture) -> float:
    """Tokens in a block of a paged cache. With recurrent layers, a layer's block is as large as a state."""
    sizes = {kind: size for kind, _, size in memory.cached_layers(placement, model, _BLOCK_TOKENS)}
    states = (memory.state_bytes(placement, block) for block in model.blocks if isinstance(block, Recurrent))
    return _BLOCK_TOKENS * max(float(np.ceil(max(states, default=0) / sizes.get("full", np.inf))), 1)


def _group_padding(networks: list[list[memory.CachedLayers]]) -> dict[str, float]:
    """For each kind of layer, how much larger its cache is once it is padded to whole groups.

    A group is as large as the rarest kind, or as the commonest if their counts are nearly equal.
    """
    counts: Counter[str] = Counter()
    for layers in networks:
        for kind, count, _ in layers:
            counts[kind] += count
    if len(counts) < 2:
        return {}
    fewest, most = min(counts.values()), max(counts.values())
    group = most if most < _NEARLY_EQUAL_COUNTS * fewest else fewest
    return {kind: -(-count // group) * group / count for kind, count in counts.items()}
