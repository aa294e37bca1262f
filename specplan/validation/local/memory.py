"""The memory that a timed run takes, from the configs alone, so that it is judged before any download."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from specplan.core import units
from specplan.core.dtypes import bytes_per_value
from specplan.core.errors import SpecplanError
from specplan.models.architecture import Architecture, Attention, Moe
from specplan.runner.graphs import padded_context
from specplan.runner.sampling import Sampling
from specplan.validation.local.models import ModelConfigs, sampling_of
from specplan.validation.settings import ValidationSettings

_FLOAT32_BYTES = 4
_USUAL_LENGTHS = (1, 2, 3)
"""The least that the default lengths can be. Which they are is known only once there is a prediction."""
# Bytes for each logit that is sampled from: four float32 temporaries, and for top-p the sorted copy, its
# int64 indices and the sort's own workspace.
_SAMPLING_BYTES, _TOP_P_BYTES = 16, 24
# Python's bytes for a token of a prompt, for a reply, and for the record of one sequence's round.
_PROMPT_TOKEN_BYTES, _REPLY_BYTES, _ROUND_BYTES = 16, 1000, 200
_HOST_SLACK = 1.25
"""The host's allocator keeps some of what is freed. Toy runs held up to 1.23 times the sum of their parts."""


@dataclass(frozen=True, slots=True)
class RunSize:
    batch: int
    prompt_tokens: int
    """Of the longest prompt."""
    new_tokens: int
    lengths: Sequence[int] = ()
    """The draft lengths to run, if they are known."""
    sampling: Sampling = field(default_factory=Sampling)
    repeats: int = 1

    @staticmethod
    def of(settings: ValidationSettings, prompt_tokens: int) -> "RunSize":
        """At the largest batch."""
        tokens, sampling = settings.max_new_tokens, sampling_of(settings)
        return RunSize(
            max(settings.batches), prompt_tokens, tokens, settings.lengths, sampling, settings.repeats
        )


def weight_bytes(configs: ModelConfigs) -> float:
    return (configs.target.parameters + configs.drafter.parameters) * bytes_per_value(configs.dtype)


def working_bytes(configs: ModelConfigs, size: RunSize, *, on_cpu: bool) -> float:
    """The cache that all lengths share, what each length keeps for itself, and the passes' temporaries.

    On a GPU each length's graphs hold their temporaries for good, and a warm-up needs them once more.
    """
    target, drafter, lengths = configs.target, configs.drafter, (0, *(size.lengths or _USUAL_LENGTHS))
    value_bytes = _FLOAT32_BYTES if on_cpu else bytes_per_value(configs.dtype)
    verified = [
        (one and configs.scenario.tree_tokens) or 1 + drafter.rows_per_position * one for one in lengths
    ]
    capacity = padded_context(size.prompt_tokens + size.new_tokens) + max(verified)
    tokens = (
        capacity + len(lengths) * size.new_tokens
    )  # each length's replies are set aside between its turns
    networks = [target, *{id(held): held.network for held in drafter.held}.values()]
    kept = value_bytes * (
        sum(_cached_values(one, tokens) for one in networks) + _feature_values(configs) * tokens
    )
    token_bytes = value_bytes * (target.vocab_size + _pass_values(configs))
    if not size.sampling.greedy:
        token_bytes += target.vocab_size * (_SAMPLING_BYTES + _TOP_P_BYTES * (size.sampling.top_p < 1))
        kept += sum(lengths) * target.vocab_size * _FLOAT32_BYTES  # what each draft was drawn from
    if not on_cpu:
        return size.batch * (kept + (max(verified) + sum(verified)) * token_bytes)
    records = (
        _PROMPT_TOKEN_BYTES * size.prompt_tokens
        + _REPLY_BYTES
        + _ROUND_BYTES * size.new_tokens * size.repeats
    )
    return _HOST_SLACK * size.batch * (kept + max(verified) * token_bytes + len(lengths) * records)


def _pass_values(configs: ModelConfigs) -> int:
    """The activations of one token that exist together: the widest block's, the residual's and a head's."""
    target = configs.target
    widths = [max(matrix.inputs, matrix.outputs) for block in target.blocks for matrix in block.matrices]
    widths += [
        one.top_k * (one.expert_inputs + one.expert_width) for one in target.blocks if isinstance(one, Moe)
    ]
    return 3 * (max(widths) + target.hidden_size + _feature_values(configs))


def _cached_values(network: Architecture, tokens: int) -> int:
    """The runner keeps every token of a windowed layer, and latent attention's keys and values in full."""
    total = 0
    for block, count in network.blocks.items():
        if isinstance(block, Attention):
            entry = block.kv_heads * block.entry_values
            if block.value_in_key:  # the output projection reads every head's value; keys are no narrower
                entry = 2 * block.matrices[-1].inputs
            total += count * entry * (block.source_tokens or tokens)
    return total


def _feature_values(configs: ModelConfigs) -> int:
    """The target's hidden states that are kept for each token, for a head to read."""
    drafter, hidden = configs.drafter, configs.target.hidden_size
    if drafter.method.traits.weights != "head":
        return 0
    # A head that reads several layers' states holds a projection of them, as a network with no attention.
    projections = (held.network for held in drafter.held if held.network.main_attention is None)
    widths = [matrix.inputs for one in projections for block in one.blocks for matrix in block.matrices]
    return max([hidden, *(width for width in widths if width % hidden == 0)])


def require_room(
    configs: ModelConfigs, size: RunSize, free_bytes: float, *, on_cpu: bool, loaded: bool = False
) -> None:
    """Refuse a run that does not fit in `free_bytes`. With `loaded`, the weights are already in memory."""
    weights, working = weight_bytes(configs), working_bytes(configs, size, on_cpu=on_cpu)
    room = free_bytes if loaded else free_bytes - weights
    if working <= room:
        return
    device = "this machine" if on_cpu else "the GPU"
    if room <= 0:
        raise SpecplanError(
            f"The {configs.dtype} weights of {configs.target.name} and its drafter would take "
            f"{units.size(weights)}, and {device} has {units.size(free_bytes)} free. Free some memory, or "
            "validate a smaller model. `specplan recommend` needs no weights."
        )
    most = int(room / working * size.batch)
    lower = f"Lower --batch to {most:,} or less, or use" if most else "Use"
    raise SpecplanError(
        f"Batch {size.batch:,} with {size.prompt_tokens + size.new_tokens:,} tokens in each sequence would "
        f"take {units.size(working)} beside the weights, and {device} has {units.size(room)} left. "
        f"{lower} a shorter context, fewer new tokens or fewer draft lengths."
    )
