"""`--format` and `--output` together."""

import json
import os
import subprocess
import sys

import pytest

from specplan.cli.options import PageFormat
from specplan.cli.output import takes_page

PAGE = "<!doctype html>"


@pytest.fixture
def plan(examples):
    return ["--model", examples / "llama-3.1-8b.json", "--gpu", "h200"]


@pytest.mark.parametrize(
    ("name", "output_format", "page"),
    [
        ("plan.html", "terminal", True),
        ("PLAN.HTM", "json", True),
        ("plan", "html", True),
        ("plan.json", "html", False),
        ("gpu.yaml", "html", False),
        ("plan", "terminal", False),
        ("plan.txt", "json", False),
    ],
)
def test_the_suffix_decides_and_then_the_format(tmp_path, name, output_format, page):
    assert takes_page(tmp_path / name, PageFormat(output_format)) is page


@pytest.mark.parametrize("command", [["recommend"], ["schedule"], ["design", "--max-variants", "1"]])
def test_html_goes_to_stdout_beside_saved_data(cli, plan, tmp_path, command):
    done = cli(*command, *plan, "--format", "html", "--output", tmp_path / "plan.json")
    assert done.code == 0
    assert done.out.startswith(PAGE)
    assert done.out.endswith("</html>\n")
    assert json.loads((tmp_path / "plan.json").read_text())["schema_version"] >= 1


def test_a_saved_page_is_not_printed_too(cli, plan, tmp_path):
    done = cli("recommend", *plan, "--format", "html", "--output", tmp_path / "plan.html")
    assert (done.code, done.out) == (0, "")
    assert "plan.html" in done.err
    assert (tmp_path / "plan.html").read_text().startswith(PAGE)


def test_a_page_is_saved_beside_the_terminal_answer(cli, plan, tmp_path):
    assert cli("recommend", *plan, "--output", tmp_path / "plan.html").out == cli("recommend", *plan).out
    assert (tmp_path / "plan.html").read_text().startswith(PAGE)


def test_a_page_is_made_from_a_notebooks_shell_on_an_ascii_console(plan):
    command = [sys.executable, "-m", "specplan", "recommend", *plan, "--format", "html"]
    environment = os.environ | {"MPLBACKEND": "not-installed", "PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "128/4 &#8722; 1 = 31" in done.stdout
