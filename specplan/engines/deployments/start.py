"""Read what starts a server: find the one server in a command or a file, and say what it is."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from specplan.core.deployment import Reading, Speculation, Stated, Unsettled
from specplan.core.errors import SpecplanError
from specplan.core.names import ComputeBackend
from specplan.core.notes import Notes
from specplan.core.syntax import looks_like_json
from specplan.engines.deployments.arguments import as_reading, latest, read_values
from specplan.engines.deployments.compose import in_compose
from specplan.engines.deployments.kubernetes import in_cluster
from specplan.engines.deployments.llama_swap import in_llama_swap
from specplan.engines.deployments.nodes import Node, documents
from specplan.engines.deployments.options import Invocation, Option, Options, read_options
from specplan.engines.deployments.private import remember_in, remember_words
from specplan.engines.deployments.scripts import found_at, in_script, tables
from specplan.engines.deployments.sites import Files, Found, Site
from specplan.engines.deployments.text import Document, Text, words_of
from specplan.engines.deployments.units import in_unit
from specplan.engines.flag_table import Values, spelled_alike
from specplan.hardware.profile import NODE_GPUS

_MOST_NAMED = 6
_SECTIONS = r"(config|kwargs|overrides|per.prompt|args|scaling)$"


@dataclass(frozen=True)
class Start:
    files: Files
    servers: list[Found]
    """All that the file starts."""
    index: int
    options: Options
    values: Values
    unsettled: list[Unsettled]

    @property
    def name(self) -> str:
        return self.files.main.name

    @property
    def paths(self) -> list[Path]:
        return [*filter(None, [self.files.main.path]), *self.files.opened]

    @property
    def server(self) -> Invocation:
        return self.servers[self.index].server

    @property
    def site(self) -> Site:
        return self.servers[self.index].site

    @property
    def by_key(self) -> dict[str, Option]:
        return latest(self.options.found, self.server.table)

    def local_path(self, name: str) -> str | None:
        """Where a checkpoint that the server names is on this machine."""
        return next(filter(os.path.exists, map(str, self.site.paths(name))), None)

    def patched(self, contents: Mapping[Document, str]) -> "Start":
        """The same server, read again from changed files."""
        main = self.files.main
        others = {document.path: content for document, content in contents.items() if document.path}
        files = Files(
            replace(main, content=contents.get(main, main.content)),
            self.files.pinned,
            self.files.engine,
            others,
        )
        servers = _servers(files)
        if len(servers) != len(self.servers):
            raise SpecplanError("The patch changes the number of servers.")
        return _start(files, servers, self.index)


def read_start(files: Files, chosen: str | None, model: Any) -> Reading:
    """`chosen` and `model` tell a file's servers apart."""
    remember_in(files.main.content)
    try:
        servers = _servers(files)
    except RecursionError:
        raise SpecplanError(f"{files.main.name} is nested too deep. Give the server's own command.") from None
    start = _start(files, servers, _choose(servers, files.main.name, chosen, model))
    reading = as_reading(start.server, start.values, start.unsettled, start.name)
    notes = Notes(reading.notes)
    _note_variables(start, notes)
    settings = dict(_of_site(start)) | dict(reading.settings)
    open_ = {one.setting for one in start.unsettled if not one.warning}
    for key in ("tp", "ep", "attention_dp"):
        if key not in open_:
            settings.setdefault(key, Stated(1, f"{start.name}, by default"))
    settings = {key: one for key, one in settings.items() if key not in open_}
    unknown = "method" in start.values.where.keys() - start.values.keys() and "method" in open_
    return replace(
        reading,
        settings=settings,
        speculation=reading.speculation or (None if unknown else Speculation(start.name)),
        start=start,
        notes=list(notes),
    )


def _start(files: Files, servers: list[Found], index: int) -> Start:
    server, site = servers[index]
    remember_words(word.value for word in server.arguments)
    remember_words(f"{name}={word.value}" for name, word in site.environment.items())
    options = read_options(server)
    visible = site.environment.get("CUDA_VISIBLE_DEVICES") or site.environment.get("HIP_VISIBLE_DEVICES")
    gpus = int(site.gpus.value) if site.gpus and site.gpus.value.isdigit() else None
    if visible and re.fullmatch(r"[\w,-]+", visible.value) and visible.value != "all":
        gpus = visible.value.count(",") + 1
    values, unsettled = read_values(server, options, gpus)
    unsettled += _spanning(values, site, gpus)
    if site.image and "rocm" in site.image.value and not (site.gpu or "gpu_layers" in server.table.flags):
        unsettled.append(Unsettled(f"{site.image.place} is an image for AMD's GPUs. Give --gpu.", "gpu"))
    if site.unread_variables and "$" in server.table.flags["model"].names:
        unsettled.append(
            Unsettled(
                f"{files.main.name} takes variables from {site.unread_variables}, which is not here, and "
                "any of this engine's flags may be one. Put a copy of it beside the file."
            )
        )
    return Start(files, servers, index, options, values, [*site.unsettled, *unsettled])


def _spanning(values: Values, site: Site, gpus: int | None) -> Iterator[Unsettled]:
    """So few GPUs are costed as one machine's, whose links are faster than a network."""
    tp = values.get("tp", 1)
    if 1 < tp <= NODE_GPUS and (values.get("machines") or (site.gpus and gpus and gpus < tp)):
        where = values.where.get("machines") or (site.gpus.place if site.gpus else "") or site.files.main.name
        fact = f"By {where}, the server's {tp} GPUs span machines."
        yield Unsettled(f"{fact} To plan for one machine, give --tp.", "tp", f"{fact} The plan is for one.")


def _servers(files: Files) -> list[Found]:
    name, text = files.main.name, files.main.text
    # What a copy from a web page brings along is blanked out, so that every place stays where it is.
    text = Text(re.sub(r"(?m)^```\w*$|\xa0", lambda match: " " * len(match[0]), text.value), text.spots)
    content, suffix = text.value, Path(name).suffix.lower()
    if suffix in (".bat", ".cmd", ".ps1") or re.search(r"(?m) [\^`]\r?\n\s*-", content):
        raise SpecplanError(
            f"{name} is written for a shell of Windows, which specplan does not read. Give the server's "
            "command on one line, in quotes."
        )
    if re.search(r"(?m)^\[Service\]", content) and not re.search(r"<<-?\s*\W?\w", content):
        found = in_unit(text, Site(files=files))
    elif suffix in (".yaml", ".yml", ".json") or (suffix != ".sh" and _looks_like_data(content)):
        if template := re.search(
            r"\{\{-? *(?:\.Values|\.Release|if |include |range |with |end\b|\$)|\{% ",
            re.sub(r"(?m)^\s*#.*", "", content),
        ):
            raise SpecplanError(
                f"{name} is a template ({template[0].strip()}), and specplan fills in none. Give its "
                "values, or what `helm template` prints."
            )
        found = list(_in_data(documents(text, name), files))
    else:
        found = in_script(text, Site(files=files))
    if not found and files.dead_ends:
        raise SpecplanError(f"No server is found in {name}. {files.dead_ends[-1]}")
    if not found and re.search(
        r"(?m)^FROM \S+\s[^\0]*^PARAMETER |\b(ollama|lms) (run|serve|load)\b", content
    ):
        raise SpecplanError(f"{name} is for Ollama or LM Studio. Give the model's name there as --model.")
    if not found:
        raise SpecplanError(
            f"{name} starts no server that specplan knows: `vllm serve`, `sglang.launch_server`, "
            "`llama-server`, `trtllm-serve` or an engine's own image. Give that command, or the server's "
            "log. For an image of your own, add --engine."
        )
    return found


def _looks_like_data(content: str) -> bool:
    first = re.search(r"(?m)^(?!#(?!!)|\s*$).*", content)
    return looks_like_json(content) or bool(first and re.match(r"---|[\w-]+:(\s|$)", first[0]))


def _in_data(roots: list[Node], files: Files) -> Iterator[Found]:
    for root in roots:
        if root["services"].entries:
            yield from in_compose(root, files)
        yield from in_llama_swap(root, files)
    yield from in_cluster(roots, files)
    if len(roots) == 1 and not {"kind", "services", "servingEngineSpec", "image"} & roots[0].entries.keys():
        yield from _as_config(roots[0], files)


def _as_config(root: Node, files: Files) -> Iterator[Found]:
    """An engine's own config file. Other tools' files share some keys, but have sections of their own."""
    keys = {spelled_alike(key) for key in (*root.entries, *root["speculative_config"].entries)}
    if any(one.entries and not re.search(_SECTIONS, key) for key, one in root.entries.items()):
        return
    signed = [
        name for name, table in tables().items() if any(re.fullmatch(table.config_signs, key) for key in keys)
    ]
    engine = files.engine or (signed[-1] if signed else None)  # vLLM's keys come first, and others share some
    if engine and (table := tables().get(engine)) and "config" in table.flags and (signed or "model" in keys):
        server, site = found_at(engine, words_of(*table.usual_program), [], Site(files=files))
        yield Found(replace(server, config=root), site)


def _choose(servers: list[Found], name: str, chosen: str | None, model: Any) -> int:
    if len(servers) == 1 and chosen is None:
        return 0
    names = [site.name for _, site in servers]
    labels = [
        one if re.fullmatch(r"[\w.-]+", one) and names.count(one) == 1 else str(number)
        for number, one in enumerate(names, 1)
    ]
    if chosen in labels:
        return labels.index(chosen)
    if chosen is None and isinstance(model, str | os.PathLike):
        serving = [at for at, (server, _) in enumerate(servers) if _names(server, str(model))]
        if len(serving) == 1:
            return serving[0]
    places = [
        next((word.text.place for word in (*server.program, *server.arguments) if word.text.place), "")
        for server, _ in servers
    ]
    listed = ", ".join(
        f"{label} (line {place.rpartition(':')[2]})" if ":" in place else label
        for label, place in list(zip(labels, places, strict=True))[:_MOST_NAMED]
    )
    fault = f"has no server called {chosen}" if chosen else f"starts {len(servers)} servers"
    raise SpecplanError(f"{name} {fault}: {listed}. Choose one, as in --deployment '{name}#{labels[0]}'.")


def _names(server: Invocation, model: str) -> bool:
    words = [
        *(word.value for word in server.arguments),
        *(key.value.value for key in server.keys if key.value),
    ]
    return any(model in (word, word.partition("=")[2]) for word in words)


def _of_site(start: Start) -> Iterator[tuple[str, Stated]]:
    site, table = start.site, start.server.table
    if site.gpu:
        yield "gpu", site.gpu
    if site.image is None:
        return
    image, where = site.image.value, f"{site.image.place} image"
    if release := re.search(table.release, image):
        yield "engine_version", Stated(release[1], where)
    if re.search(table.cpu_image, image):
        yield "gpu", Stated("cpu", where)
    elif "gpu_layers" in table.flags and (backend := re.search(r":\S*-(cuda|rocm|vulkan)", image)):
        yield "backend", Stated(ComputeBackend(backend[1]), where)


def _note_variables(start: Start, notes: Notes) -> None:
    if names := [f"${name}" for name in start.files.defaulted]:
        more = f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else ""
        unset = f"{', '.join(names[:_MOST_NAMED])}{more} unset (--deployment NAME=VALUE)"
        notes.assume("deployment-variables", f"{start.name} is read with {unset}.")
    if unread := start.site.unread_variables:
        notes.warn(
            "deployment-variables",
            f"{start.name} takes variables from {unread}, which is not here. If it changes a flag, "
            "put a copy beside the file.",
        )
