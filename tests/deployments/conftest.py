import shutil
import subprocess
from pathlib import Path
from textwrap import dedent

import pytest

import specplan
from specplan.setup.inputs import with_deployment


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, examples):
    """The working folder, in which m.json is a model and d.json a draft model."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(examples / "llama-3.1-70b.json", "big.json")
    for name in ("m.json", "d.json"):
        shutil.copy(examples / "llama-3.1-8b.json", name)
    return tmp_path


@pytest.fixture
def write():
    def write(name, text):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(text if isinstance(text, bytes) else dedent(text).lstrip("\n").encode())
        return name

    return write


@pytest.fixture
def read():
    """What the sources say, without the layout's defaults."""

    def read(*sources, **settings):
        deployment = with_deployment({"deployment": sources, **settings})["deployment"].deployment
        said = {key: one.value for key, one in deployment.settings.items() if "by default" not in one.where}
        now = deployment.speculation
        return said | ({"drafts": (now.method, now.draft, now.draft_length)} if now and now.method else {})

    return read


@pytest.fixture
def apply():
    """Plan, and have git apply the patch once `patch` has taken it too. It gives the plan."""

    def apply(*sources, **settings):
        plan = specplan.recommend(deployment=sources, **{"gpu": "h200", "alpha": 0.7} | settings)
        assert plan.diff is not None, plan.engine_settings.notes if plan.engine_settings else plan.warnings
        checks = [["patch", "-p1", "--dry-run", "--binary"]] if shutil.which("patch") else []
        for command in [*checks, ["git", "apply"]] if plan.diff else []:
            done = subprocess.run(command, input=plan.diff.encode(), capture_output=True)
            assert done.returncode == 0, (done, plan.diff)
        return plan

    return apply
