"""Whether a drafter's config suits its target and its method."""

import re

from specplan.core.methods import Method
from specplan.core.notes import Notes
from specplan.models.architecture import Architecture

_HEAD_LAYERS = 2  # a plain config with no more layers than this may be a head
_VOCABULARY_PADDING = 512


def is_bundled(method: Method, target: Architecture, draft: Architecture) -> bool:
    """Whether `draft` stands for layers of the target's own checkpoint, as engines let it.

    An MTP checkpoint split off from its target keeps the target's config, so its layers are not the head's.
    """
    if method.traits.part_of_target and draft.mtp_layers and draft.hidden_size == target.hidden_size:
        return True
    return method.traits.may_be_bundled and not draft.drafter and draft.layers == target.layers


def why_unusable(method: Method, target: Architecture, draft: Architecture | None) -> str | None:
    """Why `draft` cannot draft for `target` by `method`, with the remedy, or None if it can."""
    if draft is None or not method.traits.weights or is_bundled(method, target, draft):
        return None
    if reason := _wrong_method(method, draft):
        return reason
    if method.traits.weights == "head" and (reason := _other_target(target, draft)):
        return f"{reason}: {draft.name} was trained for another model. Choose a drafter made for this one."
    if _vocabulary_gap(target, draft) > _VOCABULARY_PADDING:
        return (
            f"{_vocabularies(target, draft)} They have different tokenizers, so {draft.name}'s drafts cannot "
            "be verified. Choose a drafter from the target's own family."
        )
    return None


def _wrong_method(method: Method, draft: Architecture) -> str | None:
    spec = draft.drafter
    if spec is None:
        if method is Method.DRAFT_MODEL or (
            len(draft.layers) <= _HEAD_LAYERS and method.traits.weights == "head"
        ):
            return None
        what, right = "an ordinary language model", Method.DRAFT_MODEL
    else:
        # A PARD drafter is still a whole language model, which can draft one token at a time.
        serial = method is Method.DRAFT_MODEL and spec.method.traits.weights == "model"
        if spec.method is method or spec.method_is_guessed or serial:
            return None
        what, right = f"a drafter for {spec.method}", spec.method
    return f"--method {method} contradicts {draft.name}, which is {what}. Use --method {right}."


def _other_target(target: Architecture, head: Architecture) -> str | None:
    """A size of the target that differs from the one that the head was trained on."""
    spec, depth = head.drafter, len(target.layers)
    width = (spec and spec.target_hidden_size) or head.hidden_size
    if width not in (0, target.hidden_size):  # a Medusa config may give no sizes
        return f"The drafter reads a hidden size of {width:,}, but the target's is {target.hidden_size:,}"
    if spec and spec.target_depth and spec.target_depth not in (depth, spec.target_layers_read):
        return f"The drafter expects a target of {spec.target_depth} layers, but this one has {depth}"
    if spec and spec.last_layer_read and spec.last_layer_read > depth:
        return f"The drafter reads layer {spec.last_layer_read}, but the target has {depth}"
    return None


def _vocabulary_gap(target: Architecture, draft: Architecture) -> int:
    return abs(draft.vocab_size - target.vocab_size) if draft.vocab_size else 0


def _of_other_makers(target: Architecture, draft: Architecture) -> bool:
    """Whether the model types begin differently, as llama and mistral do, and qwen2 and qwen3_moe do not."""
    ours, theirs = (re.split(r"[^a-z]", one.model_type or "")[0] for one in (target, draft))
    return not (ours.startswith(theirs) or theirs.startswith(ours))


def _vocabularies(target: Architecture, draft: Architecture) -> str:
    return f"The drafter's vocabulary is {draft.vocab_size:,} and the target's {target.vocab_size:,}."


def note_mismatches(method: Method, target: Architecture, draft: Architecture, notes: Notes) -> None:
    """Warn of anything doubtful in the drafter's config."""
    if not method.traits.weights:
        return
    notes.warn("drafter-config", *(f"{draft.name}: {warning}" for warning in draft.warnings))
    if keys := draft.unread_drafting_keys:
        notes.warn(
            "drafter-config",
            f"{draft.name}: These keys may change how it drafts and were not read: {', '.join(keys[:8])}"
            f"{' and more' if keys[8:] else ''}. It is costed as plain {method}.",
        )
    if reason := why_unusable(method, target, draft):
        notes.warn("drafter-mismatch", reason)
    elif method.traits.weights == "model" and _of_other_makers(target, draft):
        notes.warn(
            "drafter-tokenizer",
            f"{draft.name} is a {draft.model_type} model and {target.name} a {target.model_type} model. "
            "Their vocabularies are of much the same size, but a config does not show the tokenizer: check "
            "that they share one, or no draft can be verified.",
        )
    elif _vocabulary_gap(target, draft):
        notes.warn(
            "drafter-padding",
            f"{_vocabularies(target, draft)} That is probably only padding, which some engines refuse.",
        )
