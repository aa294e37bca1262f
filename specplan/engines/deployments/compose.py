"""A Compose file."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from specplan.core.deployment import Unsettled
from specplan.engines.deployments.nodes import Node
from specplan.engines.deployments.scripts import gpu_count, in_container
from specplan.engines.deployments.shell import Variables, split
from specplan.engines.deployments.sites import Files, Found, Site, assignments
from specplan.engines.deployments.text import Edit, Text, Word


def in_compose(root: Node, files: Files) -> Iterator[Found]:
    """Variables come from .env beside it, and not from specplan's own environment."""
    dot_env = files.read(files.folder / ".env") if files.main.path else None
    variables = files.variables(assignments(dot_env, files) if dot_env else {})

    def text(node: Node) -> Text:
        return variables.interpolated(node.text.inside(lambda new: new.replace("$", "$$")))

    def words(node: Node) -> list[Word]:
        return split(text(node)) if node.value else [Word(text(one), one) for one in node.items]

    for name, service in root["services"].entries.items():
        site = _site(service, Site(files=files, name=name), text)
        environment = dict(site.environment)
        environment |= _environment(service["environment"], variables, text)
        inline = {
            use["target"].value or f"/{use.value or use['source'].value}": text(content)
            for use in service["configs"].items
            if (content := root["configs", use.value or use["source"].value, "content"])
        }
        site = replace(site, environment=environment, inline=inline)
        yield from in_container(words(service["entrypoint"]), words(service["command"]), site)


def _environment(given: Node, variables: Variables, text: Callable[[Node], Text]) -> dict[str, Word]:
    """A name with no value passes on the one that Compose itself has."""
    values = {name: Word(text(node), node) if node else None for name, node in given.entries.items()}
    for node in given.items:
        name, equals, _ = (whole := text(node)).value.partition("=")
        values[name] = Word(whole[len(name) + 1 :], node) if equals else None
    known = {name: word or next(iter(variables.get(name) or ()), None) for name, word in values.items()}
    return {name: word for name, word in known.items() if word}


def _site(service: Node, site: Site, text: Callable[[Node], Text]) -> Site:
    environment: dict[str, Word] = {}
    for use in service["env_file"].items or filter(None, [service["env_file"]]):
        name = text(use["path"] or use)
        if file := site.files.read(site.files.folder / name.value):
            environment |= assignments(file, site.files)
        else:
            site = replace(site, unread_variables=name.shown)
    volumes = [
        text(one).value.split(":") if one.value else [text(one["source"]).value, one["target"].value]
        for one in service["volumes"].items
    ]
    devices = [*service["deploy", "resources", "reservations", "devices"].items, *service["gpus"].items]
    listed = ",".join(text(one).value for device in devices for one in device["device_ids"].items)
    base = service["extends"]

    def add_arguments(lines: Sequence[Sequence[str]]) -> Edit:
        return service.addition({"command": [word for line in lines for word in line]})

    def add_variable(name: str, value: str) -> Edit:
        if items := service["environment"].items:
            return items[-1].insertion([[f"{name}={value}"]], items[-1])
        own = service["environment"]
        return own.addition({name: value}) if own else service.addition({"environment": {name: value}})

    return replace(
        site,
        environment=environment,
        image=text(service["image"]) if service["image"] else Text.of(str(service["build"].data)),
        gpus=gpu_count(Text.of(f"device={listed}") if listed else text(devices[0]["count"]))
        if devices
        else None,
        mounts={parts[1]: parts[0] for parts in volumes if len(parts) > 1},
        working_folder=service["working_dir"].value,
        unsettled=[
            Unsettled(f"{base.place} extends another service. Give what `docker compose config` prints.")
        ]
        if base
        else [],
        add_arguments=add_arguments,
        add_variable=add_variable,
    )
