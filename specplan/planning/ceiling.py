"""The longest draft that the hardware suits, whatever is accepted: the tile rule and the ridge."""

from typing import Literal

from specplan.core.names import Origin
from specplan.core.settings import MAX_DRAFT_LENGTH
from specplan.cost.passes import Part
from specplan.cost.tiles import longest_draft_in_tile, padded_rows
from specplan.engines.table import get_engine
from specplan.models.architecture import Role
from specplan.planning.recommendation import (
    Ridge,
    Tile,
)
from specplan.setup.setup import Setup
from specplan.speculation.prediction import Prediction
from specplan.speculation.round import at


def group_size(setup: Setup) -> int | None:
    """The model's G on one GPU."""
    main = setup.target.main_attention
    return setup.server.placement.group_size(main) if main else None


def tile_for(setup: Setup, verified_tokens: int = 1) -> Tile:
    """The tokens of a pass after which the linear layers change kernel, or else the attention tile.

    A given `tile` is attention's, and so is that of a batch whose shortest draft is already past the edge.
    """
    rows, sequences = setup.server.kernel_edge, setup.sequences
    if rows is None or setup.scenario.tile or 2 * sequences > rows:
        return attention_tile(setup, verified_tokens)
    tokens = sequences * verified_tokens
    return Tile(
        rows=rows,
        group_size=sequences,
        draft_length=longest_draft_in_tile(rows, sequences),
        utilization=tokens / (-(-tokens // rows) * rows),
        origin="engine",
        kernel=f"{get_engine(setup.engine).title}'s kernel for few tokens",
        packs=True,
        of="linear layers",
    )


def attention_tile(setup: Setup, verified_tokens: int = 1) -> Tile:
    scenario, kernel, group = setup.scenario, setup.server.placement.kernel, group_size(setup)
    rows = kernel.tiles[-1]
    origin: Origin | Literal["given", "engine"] = "engine"
    if scenario.tile:
        origin = "given"
    elif get_engine(setup.engine).uses_profile_tile:
        runner = setup.profile.measurements if get_engine(setup.engine).runs_profiled_kernels else None
        origin = "engine" if runner and runner.attention.tile_rows else setup.profile.tile_rows.origin
    if group is None:
        return Tile(
            rows=rows,
            group_size=None,
            draft_length=None,
            utilization=None,
            origin=origin,
            kernel=kernel.name,
            packs=kernel.packs,
        )
    packed = group if kernel.packs else 1
    return Tile(
        rows=rows,
        group_size=packed,
        draft_length=longest_draft_in_tile(rows, packed),
        utilization=float(group * verified_tokens / padded_rows(kernel, group, verified_tokens)),
        origin=origin,
        kernel=kernel.name,
        packs=kernel.packs,
    )


def ridge_for(setup: Setup) -> Ridge:
    """The ridge of the format that most of the non-expert weights are in."""
    target = setup.target
    weights = dict.fromkeys(Role, 0)
    for block, count in target.blocks.items():
        for matrix in block.matrices:
            weights[matrix.role] += count * matrix.parameters
    commonest = max(weights, key=lambda role: weights[role])
    rows = int(setup.server.placement.device.ridge_rows(target.precision.format_of(commonest)))
    return Ridge(rows=rows, draft_length=longest_draft_in_tile(rows, setup.sequences))


def attention_share(prediction: Prediction) -> float:
    """Attention's part of the plain step."""
    return at(prediction.round.verify.part_s(Part.ATTENTION), 0) / float(prediction.round_s[0])


def ceiling(setup: Setup, plain: Prediction) -> int:
    """The tile's length, cut to the ridge's unless attention is most of the plain step."""
    by_tile, by_ridge = tile_for(setup).draft_length, ridge_for(setup).draft_length
    if by_tile is not None and attention_share(plain) > 0.5:
        return by_tile
    return min(MAX_DRAFT_LENGTH if by_tile is None else by_tile, by_ridge)


def limit_arithmetic(rows: int, per_token: int) -> str:
    """The longest draft that fits in `rows`, as a sum that is true as it is written."""
    length = longest_draft_in_tile(rows, per_token)
    if per_token > rows:
        return f"max(floor({rows}/{per_token}) − 1, 0) = 0"
    quotient = f"floor({rows}/{per_token})" if rows % per_token else f"{rows}/{per_token}"
    return f"{quotient} − 1 = {length}"


def hardware_reason(setup: Setup, tile: Tile, ridge: Ridge, length: int) -> str:
    batch = setup.sequences
    past_ridge = (
        f"the linear layers turn compute-bound at {ridge.rows} rows: {limit_arithmetic(ridge.rows, batch)}"
    )
    if setup.scenario.draft_length is not None:
        return "This length was given."
    if tile.of == "linear layers":
        title = get_engine(setup.engine).title
        return f"Each token up to this edge adds arithmetic, and past it {title} changes kernel."
    if tile.draft_length is None:
        return f"The model has no attention and so no tile, but {past_ridge}."
    if group_size(setup) == 1:
        past = f" At batch {batch}, {past_ridge}." if length < tile.draft_length else ""
        return (
            "With G = 1 the tile does not limit this model: it holds more tokens than any drafter gets "
            f"accepted.{past}"
        )
    if length < tile.draft_length:
        return f"The tile holds {tile.draft_length}, but at batch {batch} {past_ridge}."
    if length > ridge.draft_length:
        return "Attention is most of the step, so its tile sets the length and not the linear layers' ridge."
    return "Longer drafts spill into a second attention tile."
