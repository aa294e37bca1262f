"""Where a server runs: its image, its GPUs, its variables and the files that it can see."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from specplan.core.deployment import Stated, Unsettled
from specplan.core.files import at_home, read_text
from specplan.core.names import EngineName
from specplan.engines.deployments.options import Invocation
from specplan.engines.deployments.private import remember_in
from specplan.engines.deployments.shell import Variables, joined
from specplan.engines.deployments.text import LARGEST_FILE_BYTES, PASTED, Document, Edit, Text, Word


@dataclass
class Files:
    """Those of one deployment. Each is read once, and a patch's own contents stand in for it."""

    main: Document
    pinned: Mapping[str, str] = field(default_factory=dict)
    engine: EngineName | None = None
    """The user's word for an image that we do not know."""
    patched: Mapping[Path, str] = field(default_factory=dict)
    opened: dict[Path, Document] = field(default_factory=dict)
    defaulted: dict[str, None] = field(default_factory=dict)
    dead_ends: list[str] = field(default_factory=list)
    """What could not be followed, and may start a server."""
    commands: int = 0
    """Those of its scripts that have been followed."""

    @property
    def is_pasted(self) -> bool:
        return self.main.name == PASTED

    @property
    def folder(self) -> Path:
        return self.main.path.parent if self.main.path else Path()

    def variables(self, values: Mapping[str, Word]) -> Variables:
        usual = {"HOME": Word(Text.of("~")), "PWD": Word(Text.of("."))}
        return Variables(
            {name: [word] for name, word in (usual | dict(values)).items()}, self.pinned, self.defaulted
        )

    def read(self, path: Path) -> Text | None:
        path = Path(os.path.normpath(at_home(path)))
        if path not in self.opened:
            if path not in self.patched and not (os.path.isfile(path) and path.stat().st_size):  # noqa: PTH113
                return None
            content = self.patched[path] if path in self.patched else read_text(path, LARGEST_FILE_BYTES)
            remember_in(content)
            self.opened[path] = Document(str(path), content, path)
        return self.opened[path].text


def assignments(text: Text, files: Files) -> dict[str, Word]:
    """The variables in an environment file."""
    found: dict[str, Word] = {}
    for line in re.finditer(
        r"""(?m)^\s*(?:export\s+)?(\w+)\s*=[ \t]*("[^"]*"|'[^']*'|.*?)(?:\s+#.*)?[ \t]*$""", text.value
    ):
        value, variables = text[line.start(2) : line.end(2)], files.variables(found)
        is_quoted = line[2][:1] in ("'", '"') and line[2][1:].endswith(line[2][0])
        found[line[1]] = Word(joined(value, variables) if is_quoted else variables.interpolated(value))
    return found


@dataclass(frozen=True, kw_only=True)
class Site:
    files: Files
    name: str = ""
    """That of its service or its workload, by which the user can choose it."""
    environment: Mapping[str, Word] = field(default_factory=dict)
    image: Text | None = None
    gpu: Stated | None = None
    gpus: Text | None = None
    """How many it is given, where that is written as a number."""
    mounts: Mapping[str, str] = field(default_factory=dict)
    """Paths in a container, with those on the host."""
    inline: Mapping[str, Text] = field(default_factory=dict)
    """The files that the deployment itself writes."""
    working_folder: str = ""
    unread_variables: str | None = None
    """A source of variables that is not here."""
    unsettled: Sequence[Unsettled] = ()
    add_arguments: Callable[[Sequence[Sequence[str]]], Edit] | None = None
    add_variable: Callable[[str, str], Edit] | None = None

    def paths(self, name: str) -> list[Path]:
        """Where on this machine the server's file `name` may be."""
        inner = PurePosixPath(self.working_folder) / name if name[:1] != "~" else PurePosixPath(name)
        mounted = [
            at_home(self.mounts[target]) / inner.relative_to(target)
            for target in sorted(self.mounts, key=len, reverse=True)
            if inner.is_relative_to(target)
        ]
        own = [at_home(path) for path in (str(inner), name)]
        return [
            Path(os.path.normpath(root / path))
            for path in (*mounted, *own)
            for root in (self.files.folder, Path())
        ]

    def read_file(self, name: str) -> Text | None:
        """Failing all else, a file of that name beside the deployment."""
        for path, text in self.inline.items():
            if os.path.normpath(path) in (
                os.path.normpath(name),
                os.path.normpath(f"{self.working_folder}/{name}"),
            ):
                return text
        paths = (*self.paths(name), self.files.folder / PurePosixPath(name).name)
        return next(
            filter(None, (self.files.read(path) for path in paths if path != self.files.main.path)), None
        )


class Found(NamedTuple):
    server: Invocation
    site: Site
