"""The manual's settings are the code's, its links lead somewhere, and it shows every public name."""

import re
from pathlib import Path

import yaml

from scripts import write_settings

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md", *ROOT.glob("docs/dev/*.md"), *ROOT.glob("reports/*.md")]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(path, anchor):
    return path.exists() and (not anchor or anchor in anchors(path))


def words(entry):
    if isinstance(entry, str):
        return {entry}
    inner = [*entry, *entry.values()] if isinstance(entry, dict) else entry
    return {word for one in inner for word in words(one)}


def test_the_settings_page_is_current():
    assert write_settings.PAGE.read_text(encoding="utf-8") == write_settings.page(), (
        "Run python -m scripts.write_settings"
    )


def test_every_link_leads_somewhere():
    broken = [
        f"{page.relative_to(ROOT)}: {target}#{anchor}"
        for page in PAGES
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
        if not leads_somewhere(page.parent / target if target else page, anchor)
    ]
    assert broken == []


def test_every_page_that_the_code_names_exists():
    files = [
        *ROOT.glob("examples/*.yaml"),
        *(file for top in ("specplan", "scripts", "benchmarks") for file in (ROOT / top).rglob("*.py")),
    ]
    broken = [
        f"{file.relative_to(ROOT)}: {target}#{anchor}"
        for file in files
        # Another project's page has its owner's name before it.
        for target, anchor in re.findall(r"(?<!'s )(docs/[\w/-]+\.md)#?([\w-]*)", file.read_text("utf-8"))
        if not leads_somewhere(ROOT / target, anchor)
    ]
    assert broken == []


def test_the_index_lists_every_page():
    listed = set(re.findall(r"\]\(([\w-]+\.md)", prose(ROOT / "docs/README.md")))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")} - {"README.md"}


def test_the_manual_shows_every_name_that_is_kept():
    surface = yaml.safe_load((ROOT / "tests/fixtures/surface.yaml").read_text(encoding="utf-8"))
    texts = [page.read_text(encoding="utf-8") for page in MANUAL]
    code = " ".join(span for text in texts for span in re.findall(r"(?s)```.*?```|`[^`]+`", text))
    shown = set(re.findall(r"[\w-]+", code))
    assert words(list(surface.values())) - shown == set()
