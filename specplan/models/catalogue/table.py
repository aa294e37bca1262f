"""The catalogue's two tables, read when first asked for."""

import csv
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from specplan.core.methods import Method
from specplan.core.names import Task

DRAFTERS, TARGETS = (Path(__file__).with_name(name) for name in ("drafters.csv", "targets.csv"))
SIZES = (
    "layers", "width", "heads", "kv_heads", "head_dim", "ffn", "vocab", "longest", "window", "windowed",
    "positions",
)  # fmt: skip
"""The columns of a drafter that its config gives."""
_TARGET_SIZES = ("layers", "width", "heads", "kv_heads", "ffn", "vocab", "experts")


class Published(NamedTuple):
    """The median of the accept lengths that were published for chains on short prompts."""

    task: Task
    accept_length: float
    draft_length: int

    def __str__(self) -> str:
        return f"{self.accept_length:.2f} at draft length {self.draft_length} on {self.task}"


@dataclass(frozen=True, eq=False)
class ListedDrafter:
    id: str
    targets: tuple[str, ...]
    """Their names, without the organisation."""
    method: Method
    variant: str | None
    """A relative of the method that is costed as the method itself, such as dflash2."""
    backbone: str | None
    """The model type of one that is a whole language model."""
    format: str
    """speculators, gguf, or nothing for an ordinary checkpoint."""
    engines: tuple[str, ...]
    """Those in which a source shows it running."""
    sizes: dict[str, int]
    """Those of SIZES that are known."""
    trained_context: int | None
    published: tuple[Published, ...]
    niche: str | None
    """Why it is planned only for a user who names it."""
    credit: str

    @property
    def publisher(self) -> str:
        return self.id.partition("/")[0]


@dataclass(frozen=True, eq=False)
class ListedTarget:
    id: str
    families: tuple[str, ...]
    """Its model types, as `generation_of` spells them."""
    sizes: dict[str, int]
    holds: str
    """The method of the drafter in its own checkpoint. `nothing` if its config counts one in vain."""
    published: tuple[Published, ...]
    """Of the drafter in its own checkpoint."""

    @property
    def publisher(self) -> str:
        return self.id.partition("/")[0]

    @property
    def name(self) -> str:
        return self.id.partition("/")[2]


def read_table(path: Path) -> list[dict[str, str]]:
    header, *rows = csv.reader(path.read_text(encoding="utf-8").splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


def _sizes(row: dict[str, str], keys: tuple[str, ...]) -> dict[str, int]:
    return {key: int(row[key]) for key in keys if row[key]}


def _published(text: str) -> tuple[Published, ...]:
    figures = re.findall(r"(\w+):([\d.]+)@(\d+)", text) if text else ()
    return tuple(Published(Task(task), float(length), int(depth)) for task, length, depth in figures)


@cache
def targets() -> tuple[ListedTarget, ...]:
    return tuple(
        ListedTarget(
            row["id"],
            tuple(row["types"].split()),
            _sizes(row, _TARGET_SIZES),
            row["holds"],
            _published(row["accepts"]),
        )
        for row in read_table(TARGETS)
    )


@cache
def drafters() -> tuple[ListedDrafter, ...]:
    return tuple(map(listed_drafter, read_table(DRAFTERS)))


def listed_drafter(row: dict[str, str]) -> ListedDrafter:
    method = Method.DFLASH if row["method"] == "domino" else Method(row["method"])
    return ListedDrafter(
        id=row["id"],
        targets=tuple(row["targets"].split()),
        method=method,
        variant=None if row["method"] == method else row["method"],
        backbone=row["backbone"] or None,
        format=row["format"],
        engines=tuple(row["engines"].split()),
        sizes=_sizes(row, SIZES),
        trained_context=int(row["trained"]) if row["trained"] else None,
        published=_published(row["accepts"]),
        niche=row["niche"] or None,
        credit=row["credit"],
    )


@cache
def drafters_for(target: ListedTarget) -> tuple[ListedDrafter, ...]:
    name = target.name
    return tuple(one for one in drafters() if name in one.targets)
