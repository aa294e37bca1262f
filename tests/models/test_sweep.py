"""The reader against every causal LM that transformers builds, and the shipped defaults against drift."""

import pytest

transformers = pytest.importorskip("transformers")

from scripts import model_families, model_sweep  # noqa: E402
from specplan.core.errors import SpecplanError  # noqa: E402
from specplan.models.families import shipped  # noqa: E402
from specplan.models.reader import read_config  # noqa: E402

REGENERATE = "run python -m scripts.model_families"


@pytest.fixture(scope="module")
def outcomes():
    return list(model_sweep.sweep())


@pytest.fixture(scope="module")
def unwarned(outcomes):
    return [outcome for outcome in outcomes if not outcome.message]


def test_most_types_are_read_closely_with_no_warning(unwarned):
    assert sum(outcome.close for outcome in unwarned) >= 130


def test_no_parameter_count_is_silently_wrong(unwarned):
    assert {outcome.model_type: outcome.error for outcome in unwarned if not outcome.close} == {}


def test_no_cache_is_silently_wrong(unwarned):
    widths = {outcome.model_type: outcome.key_widths for outcome in unwarned}
    assert sum(bool(built) for built, _ in widths.values()) > 100
    assert [name for name, (built, read) in widths.items() if built != read] == []


def test_a_config_that_omits_its_defaults_reads_the_same_or_says_so(unwarned):
    sizes = ("model_type", "hidden_size", "num_hidden_layers", "num_layers", "num_attention_heads")
    same, silent = [], []
    for outcome in (outcome for outcome in unwarned if "text_config" not in outcome.config):
        try:
            bare = read_config({key: outcome.config[key] for key in sizes if key in outcome.config}, "bare")
        except SpecplanError:  # it keeps its sizes under other keys, and the refusal says which is missing
            continue
        if bare.layers == outcome.model.layers:
            same.append(outcome.model_type)
        elif not any("works out in code" in warning for warning in bare.warnings):
            silent.append(outcome.model_type)
    assert len(same) > 100
    assert silent == []


def test_shipped_facts_match_the_built_models(outcomes):
    decoders = shipped()["decoders"]
    for outcome in (outcome for outcome in outcomes if outcome.model_type in decoders):
        config = transformers.CONFIG_MAPPING[outcome.model_type]()
        facts = {key: value for key, value in decoders[outcome.model_type].items() if key != "derived"}
        assert model_families.family_entry(config, outcome.shapes) == facts, REGENERATE


def test_shipped_defaults_match_every_class():
    decoders = shipped()["decoders"]
    for model_type in decoders.keys() & transformers.CONFIG_MAPPING.keys():
        declared = model_families.declared_defaults(transformers.CONFIG_MAPPING[model_type]())
        assert declared.items() <= decoders[model_type]["defaults"].items(), f"{model_type}: {REGENERATE}"
