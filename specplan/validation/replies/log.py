"""The target's conversations in a log of any size."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from specplan.core.errors import SpecplanError
from specplan.core.notes import Notes
from specplan.core.samples import read_sample
from specplan.validation.prompts import read_items
from specplan.validation.replies.layouts import Conversation, Reply, conversation_in

_LAYOUTS = (
    'Each row needs the text of a request and of its reply, as "request" and "response", or as "messages" '
    "that end with the assistant's. Most gateways log these only when told to."
)
_REDACTED = re.compile(r"(?i)\W{0,3}(redacted|masked)(-by-\w+)?\W{0,3}|\*{3,}")


def read_log(
    path: Path, target: str, served_model: str | None, seed: int, notes: Notes
) -> list[Conversation]:
    items = read_items(read_sample(path, notes, seed), path, is_log=True)
    if not items:
        raise SpecplanError(f"{path} has no rows of JSON, CSV, YAML or Parquet. {_LAYOUTS}")
    rows = [(place, conversation_in(item)) for place, item in items]
    skipped = [place for place, conversation in rows if conversation is None]
    if len(skipped) == len(rows):
        raise SpecplanError(
            f"{path} has no request with its reply. {_LAYOUTS} To have the target write the replies, give "
            "the file as --prompts."
        )
    if skipped:
        notes.warn(
            "skipped-rows",
            f"Skipped {len(skipped):,} of {len(rows):,} rows, which are broken or lack a request or its "
            f"reply. The first is {skipped[0]}.",
        )
    found = _whole(_of_target([one for _, one in rows if one], target, served_model, notes), path, notes)
    if media := sum(one.has_media for one in found):
        notes.warn("media", f"Images and other content that is not text were left out of {media:,} rows.")
    return _without_repeated_history(found)


def _whole(found: list[Conversation], path: Path, notes: Notes) -> list[Conversation]:
    """A gateway may log a marker in place of a message, or of its middle."""

    def is_whole(reply: Reply) -> bool:
        texts = (str(one["content"]) for one in (*reply.prompt.messages, reply.message))
        return not any("litellm_truncated" in text or _REDACTED.fullmatch(text) for text in texts)

    kept = [one for one in found if is_whole(one.replies[-1])]
    fault = (
        f"The gateway redacted or cut short {len(found) - len(kept):,} of the {len(found):,} rows of {path}"
    )
    if 2 * len(kept) < len(found):
        raise SpecplanError(f"{fault}. Have it log whole messages.")
    if len(kept) < len(found):
        notes.warn("skipped-rows", f"{fault}. They are left out, and may be the longest.")
    return kept


def _of_target(
    found: list[Conversation], target: str, served_model: str | None, notes: Notes
) -> list[Conversation]:
    """A gateway logs many models, and only the target's replies are its own tokens."""

    def bare(name: str) -> str:
        return re.sub(r"\.(json|gguf)$|[\W_]", "", name.rstrip("/").rpartition("/")[2].lower())

    names = Counter(one.model for one in found if one.model)
    listed = ", ".join(f"{name[:60]} ({count:,})" for name, count in names.most_common(6))
    wanted = served_model or target
    own = {wanted} & names.keys() if served_model else set()
    own = own or {name for name in names if bare(name) == bare(wanted)}
    if not own and names and (served_model or len(names) > 1):
        raise SpecplanError(
            f"The log has replies of {listed}, and none is named {wanted}. Give the target's name there as "
            "--served-model."
        )
    if not own and names:
        notes.warn("log-model", f"The log calls its model {next(iter(names))[:60]}. We take it for {target}.")
    kept = [one for one in found if not own or one.model is None or one.model in own]
    if len(kept) < len(found):
        notes.warn("log-model", f"Left out {len(found) - len(kept):,} rows of other models than {wanted}.")
    return kept


def _without_repeated_history(found: list[Conversation]) -> list[Conversation]:
    """A log that saves a whole conversation after each turn repeats the earlier ones, which count once."""

    def keys(conversation: Conversation) -> list[int]:
        return [
            hash((*(one["content"] for one in reply.prompt.messages), reply.message["content"]))
            for reply in conversation.replies
        ]

    keyed = [keys(one) for one in found]
    seen, kept = {own[-1] for own in keyed}, []
    for conversation, own in zip(found, keyed, strict=True):
        new = [reply for reply, key in zip(conversation.replies[:-1], own, strict=False) if key not in seen]
        kept.append(replace(conversation, replies=[*new, conversation.replies[-1]]))
        seen.update(own)
    return kept
