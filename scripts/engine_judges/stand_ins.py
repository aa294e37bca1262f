"""What both judges share: the card that they pretend to have, and stand-ins for what needs a real one.

A judge runs in the engines' environment and knows nothing of specplan. It reads a JSON list of commands, and
writes a line of JSON for each: `passed` with what the engine resolved, `refused`, or `unloadable`.
"""

import functools
import gc
import importlib.abc
import importlib.machinery
import json
import os
import re
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from contextlib import chdir
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch

card = SimpleNamespace(name="NVIDIA H100", capability=(9, 0), memory_bytes=80 * 2**30)
# A config comes here without its checkpoint's Python files, and a model's own code may need a real package.
_UNLOADABLE = re.compile(
    "trust_remote_code|Transformers does not recognize|failed to be inspected|with CUDA enabled"
)


class _Anything(type):
    """A class that can be called, subclassed, used as a decorator or asked for any attribute."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _anything(name)


def _anything(name: str) -> type:
    members = {"__init__": lambda *_, **__: None, "__call__": lambda _, first=None, *__, **___: first}
    return _Anything(name, (), members)


class _Module(ModuleType):
    __version__ = "99.0.0"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, _anything(name))
        return getattr(self, name)


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, names: Sequence[str]) -> None:
        self.prefixes = tuple(f"{name}." for name in names)

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        ours = f"{name}.".startswith(self.prefixes)
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if ours else None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def stand_in(names: str) -> None:
    """Let these packages, and all that is in them, be imported."""
    sys.meta_path.insert(0, _Finder(names.split()))


def _no_network(*_: Any) -> None:
    raise OSError("a judge uses no network")


def pretend_cuda() -> None:
    socket.socket.connect = socket.getaddrinfo = _no_network
    import transformers.utils.import_utils as packages

    packages.is_torchvision_available()  # it remembers that there is none, and so never calls the stand-in
    stand_in("torchvision torchaudio torchcodec timm decord gguf IPython")
    torch.cuda.get_device_capability = lambda *_, **__: card.capability
    torch.cuda.get_device_name = lambda *_, **__: card.name
    torch.cuda.get_device_properties = lambda *_, **__: SimpleNamespace(
        name=card.name,
        major=card.capability[0],
        minor=card.capability[1],
        total_memory=card.memory_bytes,
        multi_processor_count=132,
    )


def _forget_the_card(package: str) -> None:
    cached = type(functools.cache(print))
    for one in gc.get_objects():
        if type(one) is cached and (one.__module__ or "").startswith(package):
            one.cache_clear()


def _answer(ask: Callable[[list[str]], dict[str, Any]], command: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for name, content in command["files"].items():
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_text(content)
        try:
            with mock.patch.dict(os.environ, command["environment"]):
                return {"verdict": "passed", **ask(command["arguments"])}
        except (Exception, SystemExit) as error:
            print("Asked", *command["arguments"], file=sys.stderr)
            traceback.print_exc()
            # The engines refuse with these. Anything else comes from a stand-in or a missing package.
            refusals = ValueError | AssertionError | NotImplementedError | RuntimeError | SystemExit
            refused = isinstance(error, refusals) and not _UNLOADABLE.search(str(error))
            verdict = "refused" if refused else "unloadable"
            return {"verdict": verdict, "reason": " ".join(f"{type(error).__name__}: {error}".split())}


def judge(package: str, ask: Callable[[list[str]], dict[str, Any]]) -> None:
    commands, answers = map(Path, sys.argv[1:])
    with answers.open("w", buffering=1) as file:
        for command in json.loads(commands.read_text()):
            given = command["card"] | {"capability": tuple(command["card"]["capability"])}
            if given != vars(card):
                vars(card).update(given)
                _forget_the_card(package)
            print(json.dumps(_answer(ask, command)), file=file)
