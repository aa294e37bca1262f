"""Which listed model a user's is. Many models share a shape, so the name decides and the shape checks."""

import re
from difflib import SequenceMatcher
from functools import lru_cache
from typing import NamedTuple

from specplan.models.architecture import Architecture, Attention, Mlp, generation_of
from specplan.models.catalogue.table import ListedDrafter, ListedTarget, drafters, targets

_PACKAGING = re.compile(
    r"(?<![a-z0-9])(?:mxfp4_moe|(?:[wa]-)?(?:nv|mx)?fp\d+(?:a16)?|b?f(?:16|32)|int\d|w\d+a(?:fp)?\d+|\d+(?:\.\d+)?[-_]?(?:bits?|bpw)|g\d+|"
    r"[it]?q\d(?:_(?:[0148k]|[msl]|x+[sl]|nl))*|\d{5}-of-\d{5}|e4m3|exl\d|i1|nf4|awq|gptq|gguf|mlx|bnb|"
    r"dynamic|static|mixed|quantized|block|unsloth|ud|imatrix|imat|mtp|qat|autoround|marlin|dwq|kv|hf|"
    r"meta|nvidia|config)(?![a-z0-9])"
)
"""Words that tell copies of one model apart, and not one model from another."""
_WORD = re.compile(r"(?<![a-z])[ae]?\d+(?:\.\d+)?[be]\b|\d+(?:\.\d+)?|[a-z]+")
_LEFT_OUT = re.compile(r"instruct|it|chat|distill|qwen|llama|[ae]?[\d.]+[be]")
_FILES = re.compile(r"\.(json|jsonc|ya?ml|gguf)$")
_NOT_A_NAME = re.compile(r"|\.|snapshots|resolve|blob|tree|main|params|original|\d+|[0-9a-f]{40}")


class Identity(NamedTuple):
    target: ListedTarget | None = None
    inherited: bool = False
    """Only its config names the target, as that of a fine-tuned model does too."""
    same_shape: tuple[ListedTarget, ...] = ()
    """Where the name is unknown. The nearest name comes first."""
    misnamed: ListedTarget | None = None
    """A model whose name it has, with other sizes."""


def _bare(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", _PACKAGING.sub("", name.lower()))


def _name_in(location: str) -> str:
    """The last part of an id or a path that says more than a file's type."""
    for part in reversed(re.split(r"[/\\]", location[-500:].lower())):
        part = _FILES.sub("", part.partition("@")[0]).rpartition("--")[2]
        if not _NOT_A_NAME.fullmatch(part) and (name := _bare(part)) not in ("", "model", "ggmlmodel"):
            return name
    return ""


def may_be_called(model: Architecture, location: str, other: str) -> bool:
    """Whether `other` could name the model at `location`, or a copy of it in another format."""
    theirs = _name_in(other)
    ours = filter(None, map(_name_in, (str(location), model.name, model.made_from or "")))
    return any(name in theirs or theirs in name for name in ours)


@lru_cache(maxsize=1)
def _targets_by_name() -> dict[str, ListedTarget]:
    """Some who publish copies put the organisation before the name."""
    return {_bare(name): one for one in targets() for name in (one.id, one.name)}


def _has_sizes(model: Architecture, listed: ListedTarget) -> bool:
    attention = [block for block in model.blocks if isinstance(block, Attention)]
    sizes = {
        "layers": {len(model.layers)},
        "width": {model.hidden_size},
        "ffn": {block.matrices[-1].inputs for block in model.blocks if isinstance(block, Mlp)},
        "vocab": {model.vocab_size},
        "heads": {block.query_heads for block in attention},
        "kv_heads": {heads for block in attention for heads in _kv_heads(block)},
        "experts": {model.main_experts.experts if model.main_experts else 0},
    }
    return all(size in sizes[key] for key, size in listed.sizes.items())


def _kv_heads(block: Attention) -> tuple[int, ...]:
    """A config counts latent attention's one KV head as one for each query head."""
    return (block.kv_heads, block.query_heads) if block.value_in_key else (block.kv_heads,)


def _is_short_for(short: str, name: str) -> bool:
    """Whether an app's name, such as gemma4:26b, is `name` less the words that apps leave out."""
    short = short.removesuffix(":latest").rpartition("/")[2].partition("@")[0]
    ours, theirs = (set(_WORD.findall(_PACKAGING.sub("", one.lower()))) for one in (short, name))
    return ours <= theirs and all(_LEFT_OUT.fullmatch(word) for word in theirs - ours)


def identify(model: Architecture, location: str) -> Identity:
    """`location` is where the user said that the model is."""
    if model.variant_of:
        return Identity()
    return _identify(model, (str(location), model.name, model.made_from or ""))


@lru_cache(maxsize=32)
def _identify(model: Architecture, spellings: tuple[str, ...]) -> Identity:
    names = [_name_in(spelling) for spelling in spellings]
    named = [(index, one) for index, name in enumerate(names) if (one := _targets_by_name().get(name))]
    for index, listed in named:
        if _has_sizes(model, listed):
            return Identity(listed, inherited=index == len(names) - 1)
    family = generation_of(model.model_type)
    alike = [
        one
        for one in targets()
        if family in one.families and "layers" in one.sizes and _has_sizes(model, one)
    ]
    meant = [one for one in alike if model.installed and _is_short_for(model.installed.name, one.name)]
    if len(meant) == 1:
        return Identity(meant[0])
    alike.sort(key=lambda one: -SequenceMatcher(None, names[0], _bare(one.name)).ratio())
    return Identity(same_shape=tuple(alike), misnamed=named[0][1] if named else None)


@lru_cache(maxsize=32)
def find_drafter(location: str) -> ListedDrafter | None:
    """The drafter with this hub id, or of which this is a downloaded copy.

    Its `published` and `trained_context` are what is known of its acceptance. Many heads are called
    MODEL-eagle3, so a name without its publisher must be spelt exactly, and be no other's.
    """
    path = _FILES.sub("", location[-500:].replace("--", "/").replace("\\", "/").partition("@")[0])
    wrapped = f"/{path.lower()}/"
    if found := next((one for one in drafters() if f"/{one.id.lower()}/" in wrapped), None):
        return found
    parts = path.removesuffix("/config").rstrip("/").split("/")
    if len(parts) == 2 and parts[0] not in ("", ".", "..", "~"):  # another publisher's id
        return None
    named = [one for one in drafters() if one.id.endswith(f"/{parts[-1]}")]
    return named[0] if len(named) == 1 else None
