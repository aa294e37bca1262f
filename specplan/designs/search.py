"""List the architectures near a given one, at about the same parameter count."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations, islice, product

from specplan.core.errors import SpecplanError
from specplan.core.methods import Method
from specplan.cost.layout import divides
from specplan.designs import experts
from specplan.designs.buildable import GROUP_SIZES, size_step, unusual_sizes, width_step
from specplan.designs.result import Shape
from specplan.designs.settings import Axis, DesignSettings
from specplan.designs.template import (
    HEAD_DIMS,
    MIX_AXES,
    UNCOUNTED_AXES,
    Sizes,
    Template,
    nearest_first,
    power_of_two,
    shape_of,
)
from specplan.models.architecture import Architecture

ALTERNATIVES = ({Axis.EXPERTS, Axis.TOP_K}, set(MIX_AXES))
"""Two ways to make one choice, which are never combined."""
_MOST_TRIED = 20
"""Combinations to try for each variant that is wanted, so that a search that finds few still ends soon."""
_SAME_SIZE = 0.01
"""The MLP is resized to bring the parameter count this close, so that no variant wins by being smaller."""
_WIDEST_MLP = 1.5
"""A variant is dropped if its MLP would have to grow or shrink by more than this factor."""


@dataclass(frozen=True, slots=True)
class Sizing:
    """A variant that has been built and not yet scored."""

    sizes: Sizes
    model: Architecture
    shape: Shape
    chosen: tuple[Axis, ...] = ()
    """The axes that the search set. The other `sizes` follow from them."""


def choose_axes(
    template: Template, settings: DesignSettings, method: Method, context: int
) -> dict[Axis, str]:
    """Each axis that was asked for, with the reason why it does not apply, or else ""."""
    reasons = dict(template.rigid)
    if settings.draft and method.traits.weights == "head":
        reasons.setdefault(Axis.HIDDEN_SIZE, "the given drafter reads hidden states of this size")
    if settings.draft or (settings.method and not settings.method.traits.part_of_target):
        reasons[Axis.MTP_LAYERS] = f"the drafter is {'the one that you gave' if settings.draft else method}"
    if context <= template.window and not settings.vary:
        reasons.setdefault(Axis.SLIDING_LAYERS, f"no context is longer than a window of {template.window:,}")
    return {
        axis: reasons.get(axis, "")
        for axis in Axis
        if axis in (settings.vary or Axis) and axis not in settings.fix
    }


@dataclass
class Search:
    template: Template
    settings: DesignSettings
    axes: list[Axis]
    tp: int
    too_far: int = field(default=0, init=False)
    """Variants that were dropped for their parameter count."""
    _cores: dict[tuple[tuple[Axis, int], ...], Sizing | None] = field(default_factory=dict, init=False)
    _following: dict[object, Sizes | None] = field(default_factory=dict, init=False)
    _tried: set[frozenset[tuple[Axis, int]]] = field(default_factory=set, init=False)
    _step_parameters: dict[tuple[int, int], int] = field(default_factory=dict, init=False)
    """What one step of MLP width adds, by hidden size and depth."""

    def __post_init__(self) -> None:
        now, floor = self.template.shape.kv_heads, self.settings.min_kv_heads
        if now < floor and Axis.KV_HEADS not in self.axes and now and not self.template.latent:
            raise SpecplanError(
                f"min_kv_heads is {floor}, but the model has {now} and kv_heads is not searched: "
                "lower --min-kv-heads, or let kv_heads vary."
            )

    def proposals(self) -> Iterator[Sizing]:
        """Distinct variants, those with the fewest and smallest changes first. The original is left out."""
        seen = {self.template.shape}
        for sizes in islice(self._combinations(), _MOST_TRIED * max(self.settings.max_variants, 250)):
            # A user who names the axes wants the whole of them.
            wanted = self.settings.vary or not unusual_sizes(self.template, sizes)
            found = self._proposal(sizes) if wanted else None
            if found is None or found.shape in seen:
                continue
            seen.add(found.shape)
            if self._is_near(found.model):
                yield replace(found, chosen=tuple(sizes))
            else:
                self.too_far += 1

    def _is_near(self, model: Architecture) -> bool:
        now = self.template.model
        ratios = (model.parameters / now.parameters, model.active_parameters / now.active_parameters)
        return all(abs(ratio - 1) <= self.settings.parameter_tolerance for ratio in ratios)

    def has_enough_kv_heads(self, shape: Shape) -> bool:
        return shape.kv_heads >= self.settings.min_kv_heads or not shape.kv_heads or self.template.latent

    def _combinations(self) -> Iterator[Sizes]:
        # When other axes vary, the MLP's width is not searched: it is set to keep the parameter count.
        free = [axis for axis in self.axes if axis is not Axis.INTERMEDIATE_SIZE] or self.axes
        options = {axis: self._options(axis) for axis in free}
        for count in range(1, len(free) + 1):
            # At equal acceptance, MTP layers only add a cost, so they are tried on the original alone.
            groups = (
                axes
                for axes in combinations(free, count)
                if (count == 1 or Axis.MTP_LAYERS not in axes)
                and not any(map(set(axes).issuperset, ALTERNATIVES))
            )
            level = (
                dict(zip(axes, sizes, strict=True))
                for axes in groups
                for sizes in product(*(options[axis] for axis in axes))
            )
            yield from nearest_first(self.template.shape, level)

    def _options(self, axis: Axis) -> list[int]:
        shape, step = self.template.shape, self._width_step
        now: int = getattr(shape, axis)
        if axis in MIX_AXES:
            return mix_periods(shape, axis)
        if axis is Axis.SHARED_EXPERTS:
            return sorted({0, 1, 2} - {now})
        options = {
            Axis.KV_HEADS: self._kv_heads(),
            Axis.QUERY_HEADS: self._query_heads(),
            Axis.HEAD_DIM: {size for size in HEAD_DIMS if now / 2 <= size <= now * 2},
            Axis.HIDDEN_SIZE: self._hidden_sizes(),
            Axis.INTERMEDIATE_SIZE: {(now // step + steps) * step for steps in range(-4, 5)},
            Axis.LAYERS: self._depths(),
            Axis.MTP_LAYERS: {1, 2, 3} if now else {1},
            Axis.EXPERTS: {int(self._sizer.round_count(now * factor)) for factor in (1 / 4, 1 / 2, 2, 4)},
            Axis.TOP_K: {now // 2, now * 3 // 4, now * 3 // 2, now * 2},
            Axis.LATENT_RANK: {now // 2, now * 3 // 4, now * 2},
        }
        return sorted(size for size in options[axis] if size > 0 and size != now)

    def _kv_heads(self) -> set[int]:
        now, floor = self.template.shape, self.settings.min_kv_heads
        least, most = max(min(now.kv_heads // 4, 4), floor, 1), max(2 * now.kv_heads, 2 * floor, 8)
        counts = range(least, min(most, 2 * now.query_heads) + 1)
        return {count for count in counts if now.query_heads % count == 0 or count.bit_count() == 1}

    def _query_heads(self) -> set[int]:
        now = self.template.shape
        counts = {now.query_heads * quarters // 4 for quarters in (2, 3, 5, 6, 8)}
        counts |= {2**power for power in range(10)} | {now.kv_heads * group for group in GROUP_SIZES}
        if Axis.HIDDEN_SIZE in self.axes:  # head counts in proportion to each hidden size
            counts |= {now.query_heads * hidden // now.hidden_size for hidden in self._hidden_sizes()}
        return {count for count in counts if now.query_heads / 2 <= count <= now.query_heads * 2}

    def _depths(self) -> set[int]:
        now, shares = self.template.shape, [3 / 4, 7 / 8, 9 / 8]
        if Axis.HIDDEN_SIZE in self.axes and Axis.INTERMEDIATE_SIZE not in self.axes:
            # Only depth can then keep the parameter count. A layer's size grows with the hidden size, at a
            # rate between linear and quadratic.
            shares += [(now.hidden_size / size) ** power for size in self._hidden_sizes() for power in (1, 2)]
        return {round(now.layers * share) for share in shares}

    def _hidden_sizes(self) -> set[int]:
        now = self.template.shape.hidden_size
        step = min(power_of_two(now // 8), 1024)
        return {round(now * share / step) * step for share in (7 / 8, 9 / 8)}

    @property
    def _width_step(self) -> int:
        return width_step(self.template.shape.intermediate_size, self.tp)

    @cached_property
    def _sizer(self) -> experts.ExpertSizer:
        settings = self.settings
        return experts.ExpertSizer(
            self.template, self.axes, settings.fix, settings.parameter_tolerance, self.tp, settings.ep
        )

    def _proposal(self, sizes: Sizes) -> Sizing | None:
        """The core is what sets the weights outside the experts. It is built once for all that share it."""
        has_experts = self.template.has_experts
        among_experts = (*experts.CHOICES, Axis.INTERMEDIATE_SIZE) if has_experts else ()
        core = tuple(item for item in sizes.items() if item[0] not in (*UNCOUNTED_AXES, *among_experts))
        if core not in self._cores:
            found = self._built(dict(core))
            found = found if found and self._acceptable(found) else None
            self._cores[core] = self._balanced(found) if found and not has_experts else found
        if (found := self._cores[core]) is None:
            return None
        whole = {**found.sizes, **sizes}
        if has_experts and whole.keys() - UNCOUNTED_AXES:
            choice = tuple(item for item in sizes.items() if item[0] in among_experts)
            if (core, choice) not in self._following:
                self._following[core, choice] = self._sizer.sizes(found.model, dict(choice))
            if (following := self._following[core, choice]) is None:
                self.too_far += 1
                return None
            whole |= following
        if (key := frozenset(whole.items())) in self._tried:  # top-k and the count lead to the same sizes
            return None
        self._tried.add(key)
        return found if whole == found.sizes else self._built(whole)

    def _balanced(self, proposal: Sizing) -> Sizing | None:
        """The variant with the MLP width that brings its parameter count back to the original's."""
        axis, step, now = Axis.INTERMEDIATE_SIZE, self._width_step, proposal.shape.intermediate_size
        missing = self.template.model.parameters - proposal.model.parameters
        if not missing or axis not in self.axes or axis in proposal.sizes:
            return proposal
        stack = (proposal.shape.hidden_size, proposal.shape.layers)
        if stack not in self._step_parameters:
            wider = self.template.build({**proposal.sizes, axis: now + step})
            self._step_parameters[stack] = wider.parameters - proposal.model.parameters if wider else 0
        if not (per_unit := self._step_parameters[stack] / step):
            return None
        exact = now + missing / per_unit
        slack = min(self.settings.parameter_tolerance, _SAME_SIZE) * self.template.model.parameters / per_unit
        # Take the best-aligned width that is close enough to the exact one, or else the closest.
        widths = [
            now,
            *(
                round(exact / unit) * unit
                for unit in (step, step // 2, step // 4, step // 8)
                if unit >= size_step(now)
            ),
        ]
        width = next((width for width in widths if abs(width - exact) <= slack), widths[-1])
        if width == now:
            return proposal
        return (
            self._built({**proposal.sizes, axis: width})
            if 1 / _WIDEST_MLP <= width / now <= _WIDEST_MLP
            else None
        )

    def _built(self, sizes: Sizes) -> Sizing | None:
        model = self.template.build(sizes)
        return Sizing(sizes, model, shape_of(model)) if model else None

    def _acceptable(self, proposal: Sizing) -> bool:
        now, new = self.template.shape, proposal.shape
        # A fixed size can still move if the config derives it from others, and the variant is then dropped.
        moved = self.template.changed_axes(proposal.sizes, new)
        return (
            not any(axis in self.settings.fix for axis in moved)
            and 1 / 2 <= query_width_share(now, new) <= 2
            and self.has_enough_kv_heads(new)
            and divides(proposal.model, max(self.tp // self.settings.attention_dp, 1))
        )


def mix_periods(now: Shape, axis: Axis) -> list[int]:
    """Other mixes: none, half or three quarters of the layers, and for a hybrid also seven eighths."""
    linear = axis is Axis.LINEAR_LAYERS
    layers = now.layers if linear else now.layers - now.linear_layers
    periods = (1, 2, 4, 8) if linear and now.linear_layers else (1, 2, 4)
    return [n for n in periods if n <= layers and layers - layers // n != getattr(now, axis)]


def query_width_share(now: Shape, new: Shape) -> float:
    """Query heads times their size. A latent rank changes only what the heads read."""
    if not now.query_heads:
        return 1.0
    return new.query_heads / now.query_heads * (1 if now.latent_rank else new.head_dim / now.head_dim)
