"""Fixtures for the whole suite."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from specplan.cli.app import main
from specplan.core.secrets import forget_secrets

ROOT = Path(__file__).parent.parent

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def specplan_home(tmp_path_factory, monkeypatch):
    """An empty data folder, so that no test reads or replaces the user's saved profiles."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("SPECPLAN_HOME", str(home))
    forget_secrets()
    return home


@pytest.fixture(scope="session")
def data():
    """The third-party configs and measurements, which are not part of the project."""
    folder = ROOT / os.environ.get("SPECPLAN_DATA", "../shared")
    if not (folder / "published").is_dir():
        pytest.skip("needs the third-party data: set SPECPLAN_DATA to its folder")
    return folder


@pytest.fixture(scope="session")
def examples():
    return ROOT / "examples"


@pytest.fixture
def config(tmp_path, examples):
    """Write Llama-3.1-8B's config with some keys changed, and give its path."""

    def write(name="model", **changes):
        path = tmp_path / f"{name}.json"
        path.write_text(json.dumps(json.loads((examples / "llama-3.1-8b.json").read_text()) | changes))
        return path

    return write


@pytest.fixture(scope="session")
def opens_whole():
    """Whether a stored JSON file parses as `result`, with every one of its values kept."""

    def kept(stored, read):
        if isinstance(stored, dict):
            return all(key in read and kept(value, read[key]) for key, value in stored.items())
        if isinstance(stored, list):
            return len(stored) == len(read) and all(map(kept, stored, read))
        return stored == read

    def check(result, name):
        stored = json.loads((ROOT / "tests/fixtures" / name).read_text(encoding="utf-8"))
        read = result.parse(stored).model_dump(mode="json")
        return kept(stored, read | {"schema_version": stored["schema_version"]})

    return check


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Run the command line in this process: `cli("gpus", "--format", "json").json`."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code or 0, *capsys.readouterr())

    return run
