"""What `design` returns."""

from specplan.core.methods import Method
from specplan.core.records import Record, Result
from specplan.core.rows import Row


class Shape(Record):
    """The sizes that a search varies, by the names of its axes. 0 where a model has no such part."""

    kv_heads: int
    query_heads: int
    head_dim: int
    hidden_size: int
    intermediate_size: int
    """The MLP's width, or one expert's in a mixture of experts."""
    layers: int
    sliding_layers: int
    mtp_layers: int
    experts: int = 0
    top_k: int = 0
    shared_experts: int = 0
    """The shared experts' width, in routed experts."""
    linear_layers: int = 0
    """Those with linear attention or another recurrent mixer."""
    latent_rank: int = 0


class ServingLoad(Record):
    gpu: str
    batch: int
    context: int


class Score(Record):
    """One variant under one load."""

    draft_length: int
    tokens_per_s: float
    """The throughput of the whole batch, with speculation. With a request's shape, on the loaded server."""
    speedup: float
    """The speedup over the same variant's plain decoding."""
    tile_utilization: float | None
    """None for a model with no attention."""
    kv_tokens: int
    """The tokens that the KV cache holds with the drafter loaded."""
    fits: bool
    # A result that an earlier release stored lacks these.
    tp: int = 0
    gpus: int | None = None
    """Those of one server."""
    tokens_per_s_per_gpu: float = 0
    """GPUs that only prefill are counted."""
    experts_read: float | None = None
    """The distinct routed experts that a verify pass reads in one layer, on average."""


class RetainedShares(Record):
    """The sizes that model quality depends on, each as a share of the original's."""

    cache: float
    """The mean KV cache of a layer, for one sequence at the longest context."""
    full_attention: float
    """The share of layers that have neither a window nor linear attention."""
    depth: float
    query_width: float
    """Query heads times their size."""
    parameters: float
    routed_experts: float = 1
    """Their count or top-k, whichever keeps less."""


class Variant(Score):
    """One architecture. The fields that it inherits are its score under the first load."""

    name: str
    changes: dict[str, int]
    """New sizes, by transformers' names for them. Empty for the original."""
    reasons: list[str]
    """A sentence for each change."""
    shape: Shape
    parameters: int
    group_size: int | None
    """G, the query heads per KV head on one GPU."""
    gain: float
    """Its tokens/s per GPU divided by the original's, as a geometric mean over the loads."""
    gain_range: tuple[float, float] | None = None
    """The 80% range. None unless it `has_gain`."""
    capacity: RetainedShares
    pareto: bool
    scores: list[Score]
    """In the order of `Design.loads`."""
    config: str | None = None
    """The file that `emit` wrote."""
    active_parameters: int = 0
    """Those that one token uses."""
    axes: list[str] = []
    """The axes that the search chose to change. Its other changes follow, to keep the parameter counts."""
    unusual: list[str] = []
    """In words, its new sizes that nobody would build. Only a search with `vary` scores such a variant."""

    @property
    def always_fits(self) -> bool:
        return all(score.fits for score in self.scores)


class Advice(Record):
    """One change that is worth making alone."""

    variant: str
    change: str
    gain: float
    gain_range: tuple[float, float] | None = None
    chat_gain: float | None = None
    """For a search of decoding alone above batch 1: its gain on the `chat` workload, if it fits there."""
    gives_up: list[str]
    """In words, the parts that model quality depends on and that shrink."""


class MtpDepth(Record):
    """The original with another number of MTP layers, under the first load. Gains are in tokens/s per GPU."""

    layers: int
    variant: str
    added_bytes: int
    """Weights on each GPU. Negative for fewer layers."""
    draft_length: int
    accept_length: float
    """At the original's acceptance."""
    break_even_accept_length: float | None
    """At which it is as fast as the original. None if no acceptance is enough."""
    gain: float
    """At the original's acceptance."""
    gain_without_fade: float | None
    """If each added layer were accepted as often as the original's last. None for fewer layers."""


class TileFill(Record):
    group_size: int
    rows: int
    padded_rows: int
    utilization: float


class TileFills(Record):
    """The largest group sizes that fit in one, two and three tiles, at one draft length on the first GPU."""

    draft_length: int
    groups: list[TileFill]
    """Empty if the kernel gives each query head its own tile, so that the group size does not matter."""


def has_gain(scores: list[Score], original: list[Score], loads: list[ServingLoad]) -> bool:
    """Whether a variant fits under every load, and the original has room there for at least one request."""
    return all(
        score.fits and before.kv_tokens >= load.context
        for score, before, load in zip(scores, original, loads, strict=True)
    )


class Design(Result):
    variants: list[Variant]
    """The original, then the others, fastest first."""
    loads: list[ServingLoad]
    axes: list[str]
    skipped_axes: dict[str, str]
    """Axes that do not apply to this model, each with the reason."""
    tile_fills: TileFills | None
    parameter_tolerance: float
    model: str
    method: Method
    tp: int
    """The original's, under the first load."""
    advice: list[Advice] = []
    """Up to three single changes, each of another kind, the largest gain first."""
    mtp_depths: list[MtpDepth] = []
    with_prefill: bool = False
    """Whether the scores are those of a loaded server."""
    assumptions: list[str]
    warnings: list[str]

    @property
    def original(self) -> Variant:
        return self.variants[0]

    @property
    def pareto_set(self) -> list[Variant]:
        """The variants in the Pareto set, fastest first."""
        return sorted((one for one in self.variants if one.pareto), key=lambda one: -one.gain)

    def has_gain(self, variant: Variant) -> bool:
        return has_gain(variant.scores, self.original.scores, self.loads)

    @property
    def failure(self) -> str | None:
        if any(one.always_fits for one in self.variants):
            return None
        return "Neither the original nor any variant fits in memory: lower the load, or raise --tp."

    def _table(self, data: Row) -> list[Row]:
        """One row for each variant under each load. Figures that nobody should act on are blank."""
        return [
            {key: value for key, value in written.items() if key != "scores"}
            | load
            | score
            | ({} if self.has_gain(variant) else {"gain": None})
            | ({} if score["fits"] else dict.fromkeys(("speedup", "tokens_per_s", "tokens_per_s_per_gpu")))
            for variant, written in zip(self.variants, data["variants"], strict=True)
            for load, score in zip(data["loads"], written["scores"], strict=True)
        ]
