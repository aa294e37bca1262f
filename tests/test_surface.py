"""A program that follows the user docs keeps working. fixtures/surface.yaml lists what they show."""

import dataclasses
import inspect
import pkgutil
from importlib import import_module
from pathlib import Path
from typing import get_args, get_type_hints

import pytest
import typer.main
import yaml
from pydantic import BaseModel

import specplan
from specplan.checks.schema import DesignFile
from specplan.cli.app import build_app

SURFACE = yaml.safe_load((Path(__file__).parent / "fixtures/surface.yaml").read_text(encoding="utf-8"))
FUNCTION_OF = {"inspect": "inspect_model", "profile-gpu": "profile_gpu", "init": None}


def paths(entry, prefix=""):
    """The dotted names in a part of the fixture."""
    if isinstance(entry, str):
        return {prefix + entry}
    if isinstance(entry, dict):
        return {path for key, inner in entry.items() for path in paths(inner, f"{prefix}{key}.")}
    return {path for inner in entry for path in paths(inner, prefix)}


def keys(annotation, prefix="", parents=()):
    """The dotted path of every key under a type, through lists, mappings and unions."""
    for argument in get_args(annotation):
        yield from keys(argument, prefix, parents)
    if not inspect.isclass(annotation) or annotation in parents:
        return
    if issubclass(annotation, BaseModel):
        annotation.model_rebuild()
        fields = {
            field.serialization_alias or name: field.annotation
            for name, field in annotation.model_fields.items()
            if not field.exclude
        }
        fields |= {name: field.return_type for name, field in annotation.model_computed_fields.items()}
    else:
        fields = get_type_hints(annotation) if dataclasses.is_dataclass(annotation) else {}
    for name, inner in fields.items():
        yield prefix + name
        yield from keys(inner, f"{prefix}{name}.", (*parents, annotation))


def parameters(function):
    return inspect.signature(getattr(specplan, function)).parameters


@pytest.fixture(scope="module")
def options():
    commands = typer.main.get_command(build_app([])).commands
    return {
        name: {flag: option for option in command.params for flag in option.opts}
        for name, command in commands.items()
    }


def test_the_python_names_are_kept():
    assert set(SURFACE["names"]) - set(specplan.__all__) == set()
    for function, names in SURFACE["positional"].items():
        given = [name for name, one in parameters(function).items() if one.kind is one.POSITIONAL_OR_KEYWORD]
        assert given[: len(names)] == names


@pytest.mark.parametrize("command", SURFACE["settings"])
def test_each_setting_is_a_flag_and_a_keyword(command, options):
    settings = paths(SURFACE["settings"][command])
    flags = {f"--{name.replace('_', '-')}" for name in settings} | set(SURFACE["flags"].get(command, ()))
    assert flags - options[command].keys() == set()
    if function := FUNCTION_OF.get(command, command):
        assert settings - parameters(function).keys() == set()


@pytest.mark.parametrize("command", SURFACE["formats"])
def test_the_formats_are_kept(command, options):
    formats = {choice.value for choice in type(options[command]["--format"].default)}
    assert paths(SURFACE["formats"][command]) - formats == set()


@pytest.mark.parametrize("function", SURFACE["keys"])
def test_the_keys_of_each_result_are_kept(function):
    result = get_type_hints(getattr(specplan, function))["return"]
    assert paths(SURFACE["keys"][function]) - set(keys(result)) == set()


def test_the_keys_of_a_design_file_are_kept():
    assert paths(SURFACE["design_file"]) - set(keys(DesignFile)) == set()


def test_no_subpackage_hides_a_function():
    """Importing a subpackage sets an attribute of its name on `specplan`, over any function of that name."""
    for module in pkgutil.iter_modules(specplan.__path__):
        if module.ispkg:
            import_module(f"specplan.{module.name}")
    functions = [name for name in specplan.__all__ if name[0].islower()]
    assert [name for name in functions if not inspect.isfunction(getattr(specplan, name))] == []
    assert issubclass(specplan.SpecplanError, Exception)
    assert isinstance(specplan.__version__, str)
