"""The pages as Chromium lays them out, on a desktop and on a phone."""

import html
import json
import re

import pytest

from scripts.chromium import MISSING, find_chromium, run_chromium

pytestmark = [pytest.mark.browser, pytest.mark.skipif(not find_chromium(), reason=MISSING)]

WIDE, NARROW = 1200, 360

# A page may run no script, so a parent holds each in a frame and measures it from outside.
MEASURE = """
function measure(frame) {
  const page = frame.contentDocument, all = (selector, root = page) => [...root.querySelectorAll(selector)];
  const box = element => element.getBoundingClientRect();
  const inside = (a, b) =>
    a.left >= b.left - 1 && a.right <= b.right + 1 && a.top >= b.top - 1 && a.bottom <= b.bottom + 1;
  const labels = all("svg text");
  return {
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    answer_bottom: box(page.querySelector("h1")).bottom,
    chart_tops: all("svg").map(svg => box(svg).top),
    cut_labels: labels.filter(t => !inside(box(t), box(t.ownerSVGElement))).map(t => t.textContent),
    smallest_label: Math.min(...labels.map(t =>
      parseFloat(frame.contentWindow.getComputedStyle(t).fontSize) * t.ownerSVGElement.getScreenCTM().a)),
    active: all("script, img, iframe, link, object, a, [onerror]").length,
    requests: frame.contentWindow.performance.getEntriesByType("resource").length,
    text: page.body.innerText,
  };
}
onload = () => {
  const frames = [...document.querySelectorAll("iframe")];
  const found = Object.fromEntries(frames.map(frame => [frame.name, measure(frame)]));
  document.body.replaceChildren(JSON.stringify(found));
};
"""


@pytest.fixture(scope="module")
def layouts(pages, tmp_path_factory):
    frames = "".join(
        f'<iframe name="{command} {width}" width={width} height=700 srcdoc="{html.escape(page)}"></iframe>'
        for command, page in pages.items()
        for width in (WIDE, NARROW)
    )
    parent = tmp_path_factory.mktemp("browser") / "frames.html"
    parent.write_text(f"<!doctype html><script>{MEASURE}</script><body>{frames}")
    body = re.search(r"<body>(.*)</body>", run_chromium(parent, "--dump-dom"), re.DOTALL)[1]
    return json.loads(html.unescape(body))


@pytest.mark.parametrize("width", [WIDE, NARROW])
@pytest.mark.parametrize("command", ["recommend", "schedule", "design", "profile-gpu", "validate"])
def test_a_page_fits_its_window_and_loads_nothing(layouts, awkward, command, width):
    layout = layouts[f"{command} {width}"]
    assert layout["overflow"] == 0
    assert layout["answer_bottom"] < 400
    assert layout["cut_labels"] == []
    assert layout["smallest_label"] >= 7.3
    first, second, *_ = layout["chart_tops"]
    assert (first == second) == (width == WIDE)
    assert (layout["active"], layout["requests"]) == (0, 0)
    assert awkward.replace("\x1b", "?") in layout["text"]
