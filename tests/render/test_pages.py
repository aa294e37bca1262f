"""The terminal pages of plans: one screen by default, and sums that a reader can check with `--explain`."""

import contextlib
import html
import io
import json
import math
import random
import re
from pathlib import Path

import pytest

import specplan
from benchmarks.source_names import source_names
from specplan.core.errors import SpecplanError
from specplan.planning.sources import NAMES
from specplan.render.capacity import print_capacity
from specplan.render.compare import print_comparison
from specplan.render.html import page_for
from specplan.render.recommend import print_recommendation
from specplan.render.schedule import print_schedule
from specplan.speculation.typical import TYPICAL

FIXTURES = Path(__file__).parents[1] / "fixtures"
PRINTERS = {
    "Recommendation": print_recommendation,
    "Comparison": print_comparison,
    "Capacity": print_capacity,
}
SPEEDUP = re.compile(r"\d\.\d+×")
SERVERS = [
    {"gpu": "h200"},
    {"gpu": "h200", "engine": "vllm"},
    {"gpu": "a100-80gb", "engine": "vllm", "tp": 2, "kv_dtype": "fp8"},
    {"gpu": "b200", "engine": "sglang", "tp": 8},
    {"gpu": "h100", "engine": "trtllm", "weight_dtype": "fp8"},
    {"gpu": "l4", "engine": "vllm", "tp": 1},
    {"gpu": "h200", "engine": "transformers"},
    {"gpu": "4090", "weight_dtype": "Q4_K_M", "gpu_layers": 20},
    {"gpu": "3090", "weight_dtype": "Q4_K_M", "layer_split": 4},
    {"gpu": "m4-max", "weight_dtype": "Q4_K_M"},
]
DRAFTERS = [
    {},
    {"method": "eagle3"},
    {"method": "eagle3", "accept_length": 1.1, "accept_length_at": 3, "task": "code", "exit_layer": 3},
    {"method": "draft-model", "draft_length": 4},
    {"method": "ngram", "accept_length": 3, "accept_length_at": 5},
    {"method": "mtp"},
    {"method": "layer-skip"},
    {"method": "medusa", "tree_tokens": 32},
]
LOADS = [
    {},
    {"batch": 16},
    {"batch": 4, "context": "64k"},
    {"batch": 32, "prompt_tokens": "8k", "output_tokens": 128},
    {"workload": "agent"},
    {"batch": 8, "workload": "chat"},
]
GOALS = [{}, {"requests_per_s": 20, "gpu_price": 3}, {"requests_per_s": 2, "max_time_per_token_ms": 9}]


def printed(result, explain=False):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        PRINTERS[type(result).__name__](result, explain=explain)
    return out.getvalue()


def screen_lines(page):
    return sum(max(math.ceil(len(line) / 80), 1) for line in page.splitlines())


def words(text):
    return " ".join(text.split())


def seeded_plans(examples, folder, count, seed=20):
    rng, long_name = random.Random(seed), folder / f"{'a-very-long-name-' * 7}.json"
    long_name.write_text((examples / "llama-3.1-8b.json").read_text())
    models = [
        examples / "qwen3-32b.json",
        examples / "llama-3.1-70b.json",
        examples / "new-moe.yaml",
        long_name,
    ]
    for number in range(count):
        settings = (
            {"model": rng.choice(models)} | rng.choice(SERVERS) | rng.choice(DRAFTERS) | rng.choice(LOADS)
        )
        command = {3: "compare", 7: "capacity"}.get(number % 8, "recommend")
        if command == "capacity":
            settings |= rng.choice(GOALS) | {"batch": None}
        if command != "recommend" and rng.random() < 0.4:
            settings["gpu"] = [settings["gpu"], "rtx-5090"]
        with contextlib.suppress(SpecplanError):
            yield getattr(specplan, command)(**settings)


@pytest.fixture(scope="module")
def plans(examples, tmp_path_factory):
    return list(seeded_plans(examples, tmp_path_factory.mktemp("models"), 128))


@pytest.fixture
def qwen(examples):
    return {"model": examples / "qwen3-32b.json", "gpu": "h200"}


def test_every_default_page_fits_one_screen_and_keeps_its_warnings(plans):
    assert len(plans) > 80
    assert {type(plan).__name__ for plan in plans} == set(PRINTERS)
    for plan in plans:
        page = printed(plan)
        assert screen_lines(page) <= 30, page
        assert page.count("Warning: ") == len(plan.warnings), page
        assert "--explain has the rest" in page
        settings = plan.engine_settings
        if len(plan.warnings) < 2:
            assert not settings or settings.command in page
            assert words(plan.assumptions[0]) in words(page), page
        assert not getattr(plan, "obstacle", None) or plan.obstacle in plan.warnings
        pasted = f"{settings.command} {settings.file and settings.file.content}" if settings else ""
        assert all(len(line) <= 80 or line in pasted for line in page.splitlines()), page


@pytest.mark.parametrize("count", [3, 6, 12, 22])
def test_warnings_push_out_the_chart_and_then_the_command_but_never_each_other(qwen, count):
    warnings = [f"Number {n} is a reason not to act. {'And here is more of it. ' * 4}" for n in range(count)]
    plan = specplan.recommend(**qwen, method="eagle3", engine="trtllm").model_copy(
        update={"warnings": warnings}
    )
    page = printed(plan)
    assert screen_lines(page) <= 30
    assert all(f"Number {n} is a reason not to act." in page for n in range(count))
    assert ("trtllm-serve" in page) == (count <= 12)
    assert all(words(text) in words(printed(plan, explain=True)) for text in [*warnings, *plan.assumptions])


def test_every_sum_is_true_as_printed_and_gives_the_answer(plans):
    number, checked = r"([\d.]+(?:e-\d+)?)", 0
    sums = {
        rf"{number} × {number} ms / {number} ms = {number}×": lambda tokens, step, whole: (
            tokens * step / whole
        ),
        rf"= {number} s / {number} s = {number}×": lambda plain, planned: plain / planned,
        rf"= {number} ms / {number} ms = {number}": lambda whole, step: whole / step,
        rf"{number} ms \+ {number} × {number} ms = {number} s": lambda first, n, each: (
            (first + n * each) / 1e3
        ),
        rf"ceil\({number}/s / \({number} × {number}/s\)\) = (\d+)": lambda rate, share, most: math.ceil(
            rate / (share * most)
        ),
    }
    for plan in plans:
        page, answers = words(printed(plan, explain=True)).replace(",", ""), []
        for pattern, formula in sums.items():
            for *figures, answer in re.findall(pattern, page):
                decimals = len(answer.partition(".")[2])
                assert f"{formula(*map(float, figures)):.{decimals}f}" == answer, page
                answers.append(answer)
        checked += len(answers)
        if getattr(plan, "speedup", None) and plan.draft_length and not plan.failure:
            assert f"{plan.speedup:.2f}" in answers, page
        if getattr(plan, "best", None):
            needed = re.search(r"/s\)\) = (\d+)(?: and the goal needs (\d+))?", page)
            assert (needed[2] or needed[1]) == str(plan.best.replicas)
    assert checked > 80


def test_what_does_not_run_has_no_speedup_and_no_command(plans, qwen):
    failed = [plan for plan in plans if plan.failure and getattr(plan, "method", "") is not None]
    assert len(failed) > 5
    for plan in (one for one in failed if not isinstance(one, specplan.Capacity)):
        page = words(printed(plan) + printed(plan, explain=True))
        page = re.sub(r"makes a round \S+ as fast", "", page)
        assert not re.search(f"{SPEEDUP.pattern}|serve |llama-server|--launch --", page), page
    full = specplan.recommend(**qwen, method="eagle3", engine="vllm", batch=128, context="32k")
    assert not SPEEDUP.search(html.unescape(page_for(full)))
    assert "vllm serve" not in page_for(full)
    mixed = specplan.compare(**qwen | {"gpu": ["h200", "l4"]}, method="eagle3", tp=1)
    assert len(SPEEDUP.findall(printed(mixed))) == 2  # the headline, and the row of the h200
    assert re.search(r"KV cache: \S+eagle3 on l4", words(printed(mixed)))


def test_following_a_bare_plans_advice_gives_its_figure_and_no_faster_row_goes_unsaid(plans):
    bare = [plan for plan in plans if getattr(plan, "basis", None) == "hardware"]
    advised = 0
    for plan in bare:
        page, gaining = words(printed(plan)), [row for row in plan.methods if row.fits and row.draft_length]
        advice = re.search(r"Add --method (\S+): (\d+) tokens? .*? about (\S+)× (.*?) At typical", page)
        assert bool(advice) == bool(gaining), page
        assert not (gaining and "Do not speculate" in page), page
        if advice:
            given = plan.scenario.model_dump(exclude_defaults=True) | {"method": advice[1]}
            followed = specplan.recommend(**given)
            assert (str(followed.draft_length), f"{followed.speedup:.2f}") == advice.group(2, 3)
            assert max(gaining, key=lambda row: row.speedup).method in advice[0]
            advised += 1
    assert advised > 3


def test_a_headline_says_what_its_speedup_is_of(qwen, capsys):
    for load, scope in (({}, "for decoding alone"), ({"workload": "chat"}, "for whole requests")):
        settings = qwen | load | {"method": "eagle3"}
        plan, ranking = specplan.recommend(**settings, batch=32), specplan.compare(**settings, batch=32)
        schedule = specplan.schedule(**settings, max_batch=32)
        assert schedule.points[-1].batch == 32
        print_schedule(schedule)
        chat = specplan.recommend(**settings | {"workload": "chat"}, batch=32, draft_length=plan.draft_length)
        pages = (printed(plan), printed(ranking), capsys.readouterr().out)
        for page, row in zip(pages, (plan, plan, schedule.points[-1]), strict=True):
            top = words(page.split("qwen3-32b")[0])
            assert f"{row.speedup:.2f}× {scope}" in top
            assert (f"{chat.speedup:.2f}× on chat" in top) == (not load)


def test_the_first_assumptions_are_those_that_move_this_answer(qwen):
    def first(**settings):
        return specplan.recommend(**qwen | settings).assumptions[0]

    assert first(method="eagle3").startswith("Acceptance is typical")
    assert first().startswith("The attention tile is assumed")
    # With the acceptance known, a long context would fill the cache at batch 64, and change little at 1.
    assert first(method="eagle3", alpha=0.7, engine="vllm", batch=64).startswith("Context")
    assert first(method="draft-model", alpha=0.7, engine="vllm").startswith("Qwen/Qwen3-0.6B is costed by")


def test_pages_count_every_card_and_the_hosts_memory(examples):
    big = {
        "model": examples / "llama-3.1-70b.json",
        "gpu": "3090",
        "weight_dtype": "Q4_K_M",
        "method": "ngram",
    }
    for function in (specplan.recommend, specplan.compare):
        assert "4 × rtx-3090" in words(printed(function(**big, layer_split=4)))
    for function in (specplan.recommend, specplan.compare, specplan.capacity):
        page = words(printed(function(**big, gpu_layers=30, host_memory_gib=64)))
        assert re.search(r"2\d(\.\d)? GiB of the host's RAM", page)


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("v*/[rc][eo][cm]*.json")), ids=lambda path: str(path)[-24:]
)
def test_stored_plans_still_render(path):
    kind = specplan.Recommendation if "recommendation" in path.name else specplan.Comparison
    result = kind.parse(json.loads(path.read_text(encoding="utf-8")))
    assert screen_lines(printed(result)) <= 30
    assert SPEEDUP.search(printed(result))
    assert SPEEDUP.search(printed(result, explain=True))
    assert "None" not in printed(result, explain=True)
    assert result.model in result._repr_html_()


def test_each_typical_acceptance_names_as_many_sources_as_were_fitted():
    names = json.loads(NAMES.read_text())["acceptance"]
    fitted = TYPICAL.by_method
    assert {key: len(found) for key, found in names.items()} == {
        key: one.sources for key, one in fitted.items()
    }


def test_the_shipped_names_are_those_of_the_data(data):
    assert json.loads(NAMES.read_text()) == source_names(data), "Run python -m benchmarks.source_names"
