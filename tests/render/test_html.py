"""What the HTML pages say and draw, read without a browser."""

import html
import re
from xml.etree import ElementTree

import matplotlib
import pytest

import specplan
from specplan.render.html import page_for
from specplan.render.html.lengths import tile_edges
from specplan.render.recommend import headline
from specplan.validation.report import Validation
from tests.render import reports

COMMANDS = ["recommend", "schedule", "design", "profile-gpu", "validate"]


def text_of(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def title_of(page):
    return text_of(re.search(r"<h1>.*</h1>", page)[0])


def charts_of(page):
    """Each chart's title, and its SVG parsed strictly."""
    found = re.findall(r"<h3>(.*?)</h3>.*?(<svg.*?</svg>)", page, re.DOTALL)
    return {html.unescape(title): ElementTree.fromstring(svg) for title, svg in found}


def labels_of(svg):
    return [element.text for element in svg.iterfind(".//{*}text")]


@pytest.fixture
def qwen(examples):
    return {"model": examples / "qwen3-32b.json", "gpu": "h200"}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_page_is_one_ascii_file_that_refers_only_to_itself(pages, command):
    page = pages[command]
    assert page.startswith("<!doctype html>\n")
    assert page.isascii()
    ids = re.findall(r' id="([^"]*)"', page)
    references = re.findall(r'(?:href="|src="|url\()([^")]*)', page)
    assert len(ids) == len(set(ids))
    assert references
    assert set(references) <= {f"#{name}" for name in ids}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_users_text_stays_text(pages, awkward, command):
    assert "<img" not in pages[command]
    assert awkward.replace("\x1b", "?") in text_of(pages[command])


def test_a_page_is_the_same_every_time_and_under_any_matplotlibrc(results, pages):
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30, "axes.facecolor": "black"}):
        assert page_for(results["recommend"]) == pages["recommend"]


def test_a_page_needs_only_the_saved_json(results, pages):
    saved = Validation.model_validate_json(results["validate"].model_dump_json())
    assert page_for(saved) == pages["validate"]


def test_recommend_has_the_answer_then_charts_and_warnings_and_the_assumptions_last(results, pages):
    result, page = results["recommend"], pages["recommend"]
    assert title_of(page) == headline(result)
    headings = re.findall(r"<h2>(.*?)</h2>", page)
    assert (headings[0], headings[-1]) == ("Warnings", "Assumptions")
    assert all(sentence in text_of(page) for sentence in result.assumptions)
    assert result.engine_settings.command in html.unescape(page)

    charts = charts_of(page)
    answer = f"{result.speedup:.2f}× at {result.draft_length}"
    assert {answer, "80% range", "tile edge"} <= set(labels_of(charts["Speedup by draft length"]))
    assert {"plain", "verify", "attention", "memory: 4,800 GB/s"} <= set(labels_of(charts["Roofline"]))


@pytest.mark.parametrize(("tile", "edges"), [(128, [15.5]), (48, [5.5, 11.5]), (1024, [])])
def test_tile_edges_follow_each_full_tile(qwen, tile, edges):
    assert tile_edges(specplan.recommend(**qwen, method="eagle3", tile=tile)) == edges  # G = 8


@pytest.mark.parametrize(
    ("settings", "first_chart"),
    [
        ({}, "Verify time"),
        ({"tile": 1024}, "Verify time"),
        ({"draft_length": 0}, "Verify time"),
        ({"method": "layer-skip"}, "Round time"),
        ({"method": "eagle3", "draft_length": 3}, "Speedup"),
        ({"alpha": 0, "batch": 4096, "context": 16, "weight_dtype": "fp8"}, "Speedup"),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("error")
def test_every_kind_of_answer_is_drawn(qwen, settings, first_chart):
    page = page_for(specplan.recommend(**qwen, **settings))
    assert list(charts_of(page))[:2] == [f"{first_chart} by draft length", "Roofline"]
    assert not re.search(r"\b(None|nan|inf)\b", text_of(page))


def test_the_map_has_each_context_and_batch_and_hatches_what_does_not_fit(results, pages):
    points = [point for plan in results["schedule"].contexts for point in plan.points]
    cells = re.findall(r'<td( class="hatched")? style="[^"]*"><b>(\w*)</b>', pages["schedule"])
    assert {point.fits for point in points} == {True, False}
    assert [(not hatched, text) for hatched, text in cells] == [
        (point.fits, str(point.draft_length or "off") * point.fits) for point in points
    ]


@pytest.mark.parametrize(
    ("ranges", "title"),
    [
        ([(1, 20, 5), (21, 256, 2)], "Draft 2 to 5 tokens up to batch 256"),
        ([(1, 99, 1), (100, 256, 0)], "Draft 1 token, and stop from batch 100"),
        ([(1, 256, 0)], "Do not speculate at any batch up to 256"),
    ],
)
def test_a_schedule_is_summed_up_in_a_line(results, ranges, title):
    result = results["schedule"]
    keys = ("min_batch", "max_batch", "draft_length")
    changed = [result.ranges[0].model_copy(update=dict(zip(keys, one, strict=True))) for one in ranges]
    assert title_of(page_for(result.model_copy(update={"ranges": changed}))).startswith(title)


@pytest.mark.filterwarnings("error")
def test_a_schedule_of_one_batch_that_does_not_fit(examples):
    result = specplan.schedule(model=examples / "qwen3-32b.json", gpu="l4", tp=1, max_batch=1)
    page = page_for(result)
    assert title_of(page).startswith("Does not fit")
    assert not charts_of(page)
    assert "Speedup" not in text_of(page)


def test_the_pareto_plot_has_a_point_for_every_variant(results, pages):
    result, svg = results["design"], charts_of(pages["design"])["Speed against cache"]
    clipped = [group for group in svg.iterfind(".//{*}g") if "clip-path" in group.attrib]
    others = sum(not one.pareto for one in result.variants[1:])
    assert [len(group.findall("{*}use")) for group in clipped] == [others, len(result.pareto_set), 1]
    assert "does not predict model quality" in text_of(pages["design"])
    assert re.search(r"<details>.*</details>", pages["design"], re.DOTALL)[0].count("<tr>") == 1 + len(
        result.pareto_set
    )


def test_a_design_for_several_loads_has_a_row_for_each(qwen):
    result = specplan.design(**qwen, batch=[1, 64], context=512, max_variants=20)
    page = text_of(page_for(result))
    for load, score in zip(result.loads, result.original.scores, strict=True):
        assert f"h200 {load.batch} 512 {score.tokens_per_s:,.0f}" in page


def test_a_profile_shows_its_curves_and_its_ridge(pages):
    charts = charts_of(pages["profile-gpu"])
    assert list(charts) == ["Roofline", "Attention", "The attention tile", "Linear layers in bf16"]
    assert "tile edge" in labels_of(charts["The attention tile"])
    assert "Ridge 100 rows" in text_of(pages["profile-gpu"])  # 100 TFLOP/s x 2 bytes / (2 x 1 TB/s)


def test_a_profile_with_no_step_draws_no_edge():
    page = text_of(page_for(reports.profile(tile_rows=None)))
    assert "no clear step" in page
    assert "tile edge" not in page


def test_validate_sets_each_prediction_beside_its_measurement(pages):
    charts = charts_of(pages["validate"])
    assert list(charts) == ["Speedup at batch 1", "Round time at batch 1", "Speedup at batch 8"]
    assert {"predicted", "measured", "within 15%", "dynamic"} <= set(labels_of(charts["Speedup at batch 1"]))
    assert "Predicted, length 4 1.71× Measured 1.63× Lossless yes" in text_of(pages["validate"])


def test_a_validation_that_stopped_before_any_run_says_so():
    page = page_for(reports.validation(runs=[], lossless=None, interrupted="The server went away."))
    assert not charts_of(page)
    assert "Stopped early The server went away." in text_of(page)
