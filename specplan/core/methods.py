"""The drafting methods, and what the rest of the code may ask about each.

Code outside a method's own modules reads `method.traits`, and does not test for a method by name.
"""

import re
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

NGRAM_MATCH = range(2, 5)
"""The lengths of the matches that an n-gram lookup tries, longest first, wherever we can set them."""


class Method(StrEnum):
    DRAFT_MODEL = "draft-model"
    EAGLE = "eagle"
    EAGLE3 = "eagle3"
    MTP = "mtp"
    MEDUSA = "medusa"
    DFLASH = "dflash"
    DSPARK = "dspark"
    NGRAM = "ngram"
    LOOKAHEAD = "lookahead"
    LAYER_SKIP = "layer-skip"
    EXPERT_SKIP = "expert-skip"
    PARD = "pard"
    PEAGLE = "peagle"
    SUFFIX = "suffix"

    @classmethod
    def _missing_(cls, value: object) -> "Method | None":
        """The method for which `value` is an engine's name, in any case and with any separators."""
        bare = re.sub(r"[-_. ]", "", str(value).lower())
        names = {method: f"{method.replace('-', '')}|{method.traits.other_names}" for method in cls}
        return next((method for method in cls if re.fullmatch(names[method], bare)), None)

    @property
    def traits(self) -> "Traits":
        return _TRAITS[self]


@dataclass(frozen=True, slots=True, kw_only=True)
class Traits:
    other_names: str = "(?!)"
    """A pattern for the engines' own names for it, in lower case and without separators."""
    weights: Literal["model", "head"] | None = None
    """A whole language model, a head that reads the target's hidden states, or no weights of its own."""
    part_of_target: bool = False
    """Its layers are trained with the target, whose config counts them."""
    may_be_bundled: bool = False
    """The target's checkpoint may hold its weights."""
    has_layers: bool = True
    """Its weights include transformer layers."""
    block: Literal["after_anchor", "with_anchor"] | None = None
    """It drafts a block in one pass, whose first row is the last accepted token (the anchor). That row
    either drafts a token too, or only gives context to the rows after it."""
    trees: bool = True
    """It ranks its choices, so that a tree can be built from them."""
    copies_text: bool = False
    """Its drafts are text that it has seen before, so a low acceptance is no sign of a fault."""
    always_drafts: bool = True
    """If not, a step in which it finds no match is a plain step."""
    drafts_while_verifying: bool = False
    """Its guesses come out of the target's verify pass, so its acceptance cannot be replayed."""
    setting: str | None = None
    """The key of a setting that only this method reads."""
    common: bool = False
    """The main engines run it, so it is offered to a user who has not chosen a method."""

    @property
    def needs_checkpoint(self) -> bool:
        """An engine must be told where its weights are."""
        return self.weights is not None and not self.part_of_target


_TRAITS = {
    Method.DRAFT_MODEL: Traits(other_names="standalone|draft(simple|target)?", weights="model", common=True),
    Method.EAGLE: Traits(other_names="eagle[12]", weights="head"),
    Method.EAGLE3: Traits(other_names="drafteagle3", weights="head", common=True),
    Method.MTP: Traits(
        other_names=r"\w+mtp|mtpeagle|nextn",
        weights="head",
        part_of_target=True,
        may_be_bundled=True,
        common=True,
    ),
    Method.MEDUSA: Traits(other_names="mlpspeculator", weights="head", has_layers=False),
    Method.DFLASH: Traits(
        other_names="(draft)?(dflash2?|dfly|lilicorr)", weights="head", block="after_anchor", common=True
    ),
    Method.DSPARK: Traits(
        other_names="draftdspark", weights="head", may_be_bundled=True, block="with_anchor", trees=False
    ),
    Method.NGRAM: Traits(
        other_names=r"\[ngram\]|ngram(gpu|simple|mapk|mapk4v|mod|cache)|promptlookup(decoding)?",
        trees=False,
        copies_text=True,
        always_drafts=False,
        common=True,
    ),
    Method.LOOKAHEAD: Traits(
        other_names="lookaheaddecoding", trees=False, copies_text=True, drafts_while_verifying=True
    ),
    Method.LAYER_SKIP: Traits(other_names="earlyexit", setting="exit_layer"),
    Method.EXPERT_SKIP: Traits(setting="draft_experts"),
    Method.PARD: Traits(weights="model", trees=False),
    Method.PEAGLE: Traits(other_names="paralleleagle|peagle3", weights="head", trees=False),
    Method.SUFFIX: Traits(
        other_names="sa|suffix(decoding|automaton)", trees=False, copies_text=True, always_drafts=False
    ),
}


METHOD_SETTINGS = {traits.setting: method for method, traits in _TRAITS.items() if traits.setting}
"""The settings that only one method reads."""


def common_methods() -> list[Method]:
    """The common methods, from the one most closely tied to its target to the least."""
    order = ("head", "model", None)
    common = (method for method in Method if method.traits.common)
    return sorted(common, key=lambda one: (not one.traits.part_of_target, order.index(one.traits.weights)))
