"""Drafters with weights of their own that run once for each drafted position."""

from dataclasses import replace

import numpy as np

from specplan.core import units
from specplan.core.methods import Method
from specplan.cost.device import Numbers
from specplan.models.architecture import (
    Architecture,
    Attention,
    Block,
    Layer,
    Matrix,
    Mlp,
    Moe,
    Precision,
    Role,
)
from specplan.speculation.drafter import Draft, Drafter, DrafterInputs, Held, Pass
from specplan.speculation.methods.networks import (
    dense_mlp,
    projection,
    serial_passes,
    small_sibling,
    stack,
    usual_layer,
    with_target_head,
    with_wide_input,
)

_DRAFT_MODEL_SHARE = 0.05
_EAGLE3_VOCABULARY = 32_000
_EAGLE3_STATES = 3
# The hidden and feed-forward widths of Gemma 4's assistants. Those of the two edge models are recalled.
_ASSISTANT = (1024, 8192)
_EDGE_ASSISTANT = (256, 2048)
_EDGE_HIDDEN = 2560


def draft_model(request: DrafterInputs) -> Drafter:
    network = request.draft or request.in_draft_dtype(small_sibling(request.target, _DRAFT_MODEL_SHARE))
    size = units.count(network.parameters)
    own = (Role.HEAD,) if network.tied_embeddings else (Role.HEAD, Role.EMBEDDING)
    return Drafter(
        Method.DRAFT_MODEL,
        f"a draft model of {size} parameters",
        lambda draft: serial_passes(network, draft, unseen_tokens(request, draft)),
        held=(Held(network, own),),
        prefills=(network,),
        assumptions=() if request.draft else (f"The draft model is assumed dense, with {size} parameters.",),
    )


def unseen_tokens(request: DrafterInputs, draft: Draft) -> Numbers:
    """What a draft model reads as a round starts: at least its own last proposal, and the bonus token."""
    return draft.depth + 1 if request.redrafts_verified else 2.0


def eagle(request: DrafterInputs) -> Drafter:
    target, given = request.target, request.draft
    plain = given or request.in_draft_dtype(stack(target, (usual_layer(target),)))
    note = (
        "The EAGLE head is assumed to be one dense layer of the target's width, with the target's output "
        "head."
    )
    head = _feature_head(Method.EAGLE, "an EAGLE head", with_target_head(plain, target))
    return replace(head, assumptions=() if given else (note,))


def has_assistant(target: Architecture) -> bool:
    """Every Gemma 4 has an MTP head that is published beside it."""
    return (target.variant_of or target.model_type or "").startswith("gemma4")


def mtp(request: DrafterInputs) -> Drafter:
    target = request.target
    if has_assistant(target):
        return _gemma_assistant(request)
    if request.draft:
        return _feature_head(Method.MTP, "an MTP head", request.draft)
    # Checkpoints of under 8 bits keep their MTP layers in 16, but a GGUF file quantises them like the rest.
    precision = target.precision
    kept = tuple(pair for pair in precision.quantized if pair[1].bits >= 8 or precision.is_gguf)
    network = replace(stack(target, (_mtp_layer(target),)), precision=Precision(precision.dtype, kept))
    network = with_target_head(request.in_draft_dtype(network), target)
    modules = max(target.mtp_layers, 1)
    head = _feature_head(Method.MTP, "MTP layers", network, modules)
    if target.mtp_layers:
        return replace(head, bundled=True)
    lack = "holds a DSpark drafter in place of MTP layers" if target.bundled_drafter else "has no MTP layers"
    note = (
        "The config names no MTP layers: one of the target's own kind is assumed, with its full output head."
    )
    if target.precision.from_gguf_file:
        lack += ". If the model has them, this GGUF dropped them: download one that kept its MTP layer"
    return replace(head, assumptions=(note,), hypothetical=f"{target.name} {lack}.")


def _gemma_assistant(request: DrafterInputs) -> Drafter:
    """Gemma 4's MTP head is published apart: a few narrow layers that attend to the target's own cache.

    So it has no keys or values of its own, reads no prompt, and takes one token in each pass.
    """
    target, given = request.target, request.draft
    hidden, intermediate = _ASSISTANT if target.hidden_size > _EDGE_HIDDEN else _EDGE_ASSISTANT
    kinds = sorted((b for b in target.blocks if isinstance(b, Attention)), key=lambda b: b.window is None)
    own: list[Layer] = [(kind, dense_mlp(hidden, intermediate)) for kind in (*[kinds[0]] * 3, kinds[-1])]
    if given:
        hidden, own = given.hidden_size, list(given.layers)

    def borrowing(block: Block) -> Block:
        if not isinstance(block, Attention):
            return block
        like = kinds[0] if block.window else kinds[-1]
        queries = block.query_heads * like.key_dim
        matrices = (
            Matrix(Role.ATTENTION, hidden, queries, "outputs"),
            Matrix(Role.ATTENTION, queries, hidden, "inputs"),
        )
        return replace(like, matrices=matrices, query_heads=block.query_heads, borrows_cache=True)

    # It takes in a state and an embedding of the target's width, and gives out a state for its next pass.
    wide = target.hidden_size
    ends = Mlp((Matrix(Role.MLP, 2 * wide, hidden, "none"), Matrix(Role.MLP, hidden, wide, "none")))
    first, *later = (tuple(map(borrowing, layer)) for layer in own)
    network = replace(stack(target, ((ends, *first), *later)), hidden_size=hidden, tied_embeddings=True)
    network = replace(network, precision=given.precision) if given else request.in_draft_dtype(network)
    note = f"Gemma 4's assistant is assumed to be four layers, {hidden:,} wide (--draft)."
    return Drafter(
        Method.MTP,
        "Gemma's assistant",
        lambda draft: serial_passes(network, draft, 1.0),
        held=(Held(network, (Role.HEAD,)),),
        assumptions=() if given else (note,),
    )


def _mtp_layer(target: Architecture) -> Layer:
    """The target's main attention, with its last feed-forward block (experts, if it has any)."""
    blocks = list(target.blocks)
    others = [block for block in blocks if not isinstance(block, Attention)]
    feed_forward = [block for block in others if isinstance(block, Moe)] or others
    mixer = [replace(target.main_attention, borrows_cache=False)] if target.main_attention else []
    return (*mixer, *feed_forward[-1:])


def _feature_head(method: Method, description: str, network: Architecture, modules: int = 1) -> Drafter:
    """A head whose every pass first joins a hidden state and an embedding: 2h to h.

    Each of several `modules` drafts one position, so a round reads the same weights as with one module
    reused. But each keeps a cache of its own, and so must read the prompt and the tokens just verified.
    """
    join = projection(network, 2 * network.hidden_size, network.hidden_size)
    network = replace(network, layers=(join.layers[0] + network.layers[0], *network.layers[1:]))

    def passes(draft: Draft) -> list[Pass]:
        first, later = serial_passes(network, draft, draft.depth + 1)
        if modules == 1:
            return [first, later]
        fresh = np.minimum(later.count, modules - 1)
        catching_up = replace(later, tokens=draft.depth + draft.width, count=fresh)
        return [first, catching_up, replace(later, count=later.count - fresh)]

    return Drafter(
        method, description, passes, held=(Held(network),) * modules, prefills=(network,) * modules
    )


def eagle3(request: DrafterInputs, usual_layers: int = 1) -> Drafter:
    target, given = request.target, request.draft
    usual = stack(target, (usual_layer(target),) * usual_layers, min(target.vocab_size, _EAGLE3_VOCABULARY))
    plain = given or request.in_draft_dtype(usual)
    spec = plain.drafter
    network = replace(
        plain,
        layers=(with_wide_input(plain.layers[0], plain.hidden_size), *plain.layers[1:]),
        vocab_size=(spec and spec.draft_vocab_size) or plain.vocab_size,
    )
    states = (spec and spec.target_layers_read) or _EAGLE3_STATES
    fuse = projection(network, states * target.hidden_size, network.hidden_size)

    def passes(draft: Draft) -> list[Pass]:
        verified = draft.depth + 1
        return [Pass(fuse, verified, logits=0.0, launched=False), *serial_passes(network, draft, verified)]

    note = (
        "The EAGLE-3 head is assumed to be one dense layer of the target's width, "
        f"with a vocabulary of {network.vocab_size:,}."
    )
    return Drafter(
        Method.EAGLE3,
        "an EAGLE-3 head",
        passes,
        held=(Held(network, (Role.HEAD,)), Held(fuse)),
        prefills=(fuse, network),
        assumptions=() if given else (note,),
    )
