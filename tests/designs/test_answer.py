"""What a search leads with: changes that someone would build, named in full, with a range."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

import specplan
from specplan.designs.buildable import unusual_sizes
from specplan.designs.gain import gain_with_range
from specplan.designs.settings import Axis
from specplan.designs.template import Template, shape_of
from specplan.models.reader import read_model
from specplan.models.sources import load_config
from specplan.render.design import print_design
from specplan.speculation.server import Errors


@pytest.fixture(scope="module")
def moe(examples):
    return specplan.design(model=examples / "new-moe.yaml", gpu="h200", batch=32, max_variants=150)


def page(result, capsys):
    print_design(result)
    return " ".join(capsys.readouterr().out.split())


def test_a_default_search_has_only_sizes_that_released_models_have(moe):
    for shape in (one.shape for one in moe.variants):
        assert shape.query_heads / shape.kv_heads in (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16)
        assert (shape.query_heads % 4, shape.intermediate_size % 128, shape.experts % 8) == (0, 0, 0)
        assert shape.top_k in (1, 2, 4, 6, 8, 10, 12, 16) or shape.shared_experts
    assert [fill.group_size for fill in moe.tile_fills.groups] == [16]


def test_the_rule_takes_the_sizes_of_real_models(data, examples):
    location = str(examples / "new-moe.yaml")
    now = Template(load_config(location), read_model(location))
    names = ("Qwen--Qwen3*", "Qwen--Qwen2.5*", "meta-llama*", "zai-org*", "google--gemma*", "mistralai--Mix*")
    for path in (path for name in names for path in (data / "configs").glob(f"{name}.json")):
        real = shape_of(read_model(str(path)))
        assert not unusual_sizes(now, {axis: size for axis in Axis if (size := getattr(real, axis))}), path


def test_an_unusual_size_is_scored_on_request_and_never_advised(examples, capsys):
    result = specplan.design(model=examples / "new-moe.yaml", gpu="h200", batch=32, vary="kv_heads")
    fastest = result.variants[1]
    assert (fastest.unusual, [one.change for one in result.advice]) == (["G = 32"], ["KV heads 4 → 2"])
    assert "Unusual in released models: G = 32." in page(result, capsys)


def test_every_size_that_differs_is_named(moe, capsys):
    now = moe.original.shape
    for one in moe.variants:
        differing = [(old, new) for (_, old), (_, new) in zip(now, one.shape, strict=True) if old != new]
        assert len(one.changes) == len(differing)
        assert all(f"{old:,} → {new:,}" in " ".join(one.reasons) for old, new in differing)
    fastest, text = moe.pareto_set[0], page(moe, capsys)
    assert text.split("The fastest combination:")[1].split(". ")[0].count("→") == len(fastest.changes)
    assert "resized" not in text


def test_the_range_is_the_worked_sum():
    """One part falls from 4 to 2, one rises from 1 to 2, and the error of the third cancels."""
    errors = Errors(slower=math.log(2), faster=math.log(1.25))
    gain, low, high = gain_with_range(np.array([[4.0], [1], [6]]), np.array([[2.0], [2], [6]]), errors)
    assert gain == pytest.approx(1.1)
    assert low == pytest.approx(11 / (10 + math.hypot(1, 1)))
    assert high == pytest.approx(1.1 * (1 + math.hypot(0.5, 0.2) / 10))


def test_gains_are_ratios_of_the_scores_inside_their_ranges(moe):
    assert moe.original.gain_range == (1, 1)
    for one in moe.variants[1:]:
        assert one.gain == pytest.approx(one.tokens_per_s_per_gpu / moe.original.tokens_per_s_per_gpu)
        assert one.gain_range[0] < one.gain < one.gain_range[1]


def test_the_chat_gain_is_that_of_a_search_on_chat(moe, examples, capsys):
    settings = {"model": examples / "new-moe.yaml", "gpu": "h200", "max_variants": 30}
    chat = specplan.design(**settings, batch=32, workload="chat")
    gains = {one.name: one.gain for one in chat.variants}
    assert [one.chat_gain for one in moe.advice] == pytest.approx([gains[one.variant] for one in moe.advice])
    assert "decoding alone" not in page(chat, capsys)
    assert {one.chat_gain for one in specplan.design(**settings, context="32k").advice} == {None}


def test_cards_that_split_the_layers_are_counted(examples, capsys):
    desktop = {"gpu": "3090", "weight_dtype": "Q4_K_M", "layer_split": 4, "method": "draft-model"}
    result = specplan.design(model=examples / "llama-3.1-70b.json", max_variants=2, **desktop)
    assert (result.original.gpus, result.original.tp) == (4, 1)
    assert result.original.tokens_per_s == pytest.approx(4 * result.original.tokens_per_s_per_gpu)
    assert "on 4 × " in page(result, capsys)


def test_what_does_not_fit_has_no_gain(examples, capsys):
    settings = {"gpu": "4090", "tp": 1, "vary": "kv_heads,intermediate_size", "batch": [1, 2]}
    result = specplan.design(model=examples / "qwen3-32b.json", **settings)
    text = page(result, capsys)
    assert text.startswith("Neither the original nor any variant fits")
    assert (result.advice, {one.gain_range for one in result.variants}) == ([], {None})
    assert {row["gain"] for row in result.rows()} == {None}
    for shown in (text, result._repr_html_()):
        assert all(f"{one.gain - 1:+.1%}" not in shown for one in result.variants[1:])


def test_a_gain_over_an_original_that_queues_says_so(examples, capsys):
    load = {"gpu": "l40s", "tp": 1, "batch": 32, "context": "8k"}
    result = specplan.design(model=examples / "llama-3.1-8b.json", max_variants=8, **load)
    assert (result.original.fits, bool(result.advice)) == (False, True)
    assert "over the original with some of its requests queueing" in page(result, capsys)


def test_a_stored_search_of_version_1_opens_whole(capsys):
    stored = json.loads((Path(__file__).parents[1] / "fixtures/v1/search.json").read_text())
    result = specplan.Design.parse(stored)
    assert result.model_dump(mode="json", exclude_unset=True) == stored
    assert page(result, capsys).startswith(f"{stored['advice'][0]['gain'] - 1:+.1%} tokens/s per GPU from")


def test_a_fix_is_buildable_too(examples, tmp_path):
    """At D = 13, a G of 9 would fill the tile with the smallest change."""
    model = {"model": str(examples / "new-moe.yaml"), "gpu": "h200", "method": "dflash", "draft_length": 13}
    (tmp_path / "specplan.yaml").write_text(json.dumps(model | {"checks": {"min_tile_utilization": 0.95}}))
    (finding,) = specplan.check(tmp_path).failures
    assert [edit.key for fix in finding.fixes for edit in fix.edits] == ["draft_length"]
