"""GGUF's types by name: their spellings, their sizes, and the engine that they imply."""

import csv
import itertools
from pathlib import Path

import pytest

import specplan
from specplan import SpecplanError
from specplan.core.dtypes import Dtype, bytes_per_value
from specplan.core.gguf_types import MIXES, parse_gguf_type
from specplan.core.notes import Notes
from specplan.core.settings import Scenario
from specplan.engines.default import choose_engine
from specplan.hardware.catalogue import load_profile
from specplan.models.architecture import Moe, Role
from specplan.models.reader import read_model
from specplan.models.weight_types import with_weight_dtype

FIELD = Path(__file__).parents[1] / "fixtures" / "field"
# Bits per weight of whole files of Llama-3.1-8B, from llama.cpp's tools/quantize/README.md.
PUBLISHED = {
    "IQ1_S": 2.00, "IQ1_M": 2.15, "IQ2_XXS": 2.38, "IQ2_XS": 2.59, "IQ2_S": 2.74, "IQ2_M": 2.93,
    "Q2_K_S": 2.97, "Q2_K": 3.16, "IQ3_XXS": 3.25, "IQ3_XS": 3.50, "Q3_K_S": 3.64, "IQ3_S": 3.66,
    "IQ3_M": 3.76, "Q3_K_M": 4.00, "Q3_K_L": 4.30, "IQ4_XS": 4.46, "Q4_K_S": 4.67, "IQ4_NL": 4.68,
    "Q4_K_M": 4.89, "Q5_K_S": 5.57, "Q5_K_M": 5.70, "Q6_K": 6.56, "Q8_0": 8.50,
}  # fmt: skip


def file_bits(model, name):
    weight = with_weight_dtype(model, name, Notes()).precision.format_of
    vocabulary = (Role.HEAD,) if model.tied_embeddings else (Role.HEAD, Role.EMBEDDING)
    total = sum(model.vocab_size * model.hidden_size * weight(role).bits for role in vocabulary)
    for block, count in model.blocks.items():
        total += count * sum(matrix.parameters * weight(matrix.role).bits for matrix in block.matrices)
        if isinstance(block, Moe):
            total += count * block.experts * block.expert_parameters * weight(Role.EXPERT).bits
    return total


def test_each_mix_has_its_published_size(config):
    model = read_model(str(config()))
    assert {name: file_bits(model, name) / model.parameters for name in PUBLISHED} == pytest.approx(
        PUBLISHED, rel=0.01
    )


def test_names_come_near_the_sizes_of_published_files(data):
    checked = set()
    for table in ("cases.csv", "passes.csv"):
        for row in csv.DictReader((data / "desktop" / table).read_text().splitlines()):
            name, mix = row.get("model") or row["target"], parse_gguf_type(row["quant"])
            paths = [path for place in ("*", "*/*") for path in data.glob(f"{place}/{name}")]
            if mix and paths and row["weight_bytes"] and (name, mix) not in checked:
                checked.add((name, mix))
                size = file_bits(read_model(str(paths[0])), mix) / 8
                assert size == pytest.approx(float(row["weight_bytes"]), rel=0.07), (name, mix)
    assert len(checked) > 10


def test_each_part_carries_its_tensor_type(read):
    precision = with_weight_dtype(read(), "Q4_K_M", Notes()).precision
    types = {role: weight.tensor_type for role, weight in precision.quantized}
    assert types == {Role.ATTENTION: "Q4_K", Role.MLP: "Q4_K", Role.HEAD: "Q6_K", Role.EMBEDDING: "Q4_K"}
    assert read(weight_dtype="q4_k_m").precision == precision


def test_a_large_mixture_in_three_bits():
    model = read_model(str(FIELD / "target-196b-moe.json"))
    assert file_bits(model, "Q3_K_M") / model.parameters == pytest.approx(3.9, abs=0.1)


def test_every_mix_can_be_given_to_every_kind_of_model(read):
    models = [
        read(),
        read(num_experts=8, num_experts_per_tok=2),
        read(hidden_size=200, tie_word_embeddings=True),
    ]
    models.append(read_model(str(FIELD / "target-27b-hybrid.json")))
    for model, mix in itertools.product(models, MIXES):
        assert (
            model.parameters < file_bits(model, mix) <= file_bits(model, f"UD-{mix}") < 17 * model.parameters
        )


@pytest.mark.parametrize(
    ("written", "kept"),
    [
        ("q4_k_m", "Q4_K_M"),
        (" Q4KM ", "Q4_K_M"),
        ("ud-q4_k_xl", "UD-Q4_K_XL"),
        ("i1-IQ4_XS", "IQ4_XS"),
        ("q8_0", "Q8_0"),
        ("F16", "fp16"),
        ("int4", "int4"),
        ("MXFP4", "mxfp4"),
    ],
)
def test_spellings_survive_json(written, kept):
    scenario = Scenario.parse({"model": "a", "weight_dtype": written, "draft_dtype": written})
    stored = Scenario.model_validate_json(scenario.model_dump_json())
    assert (stored.weight_dtype, stored.draft_dtype) == (kept, kept)
    assert type(stored.weight_dtype) is type(scenario.weight_dtype)


def test_cache_types():
    assert bytes_per_value(Scenario.parse({"model": "a", "kv_dtype": "Q4_0"}).kv_dtype) == 18 / 32
    assert bytes_per_value(Dtype.Q8_0) == 34 / 32
    with pytest.raises(SpecplanError, match=r"kv_dtype is 'Q4_K_M'.*q4_0"):
        Scenario.parse({"model": "a", "kv_dtype": "Q4_K_M"})
    with pytest.raises(SpecplanError, match=r"Did you mean .*Q4_K_"):
        Scenario.parse({"model": "a", "weight_dtype": "q4_k_n"})


@pytest.mark.parametrize(("name", "approximate"), [("UD-Q4_K_XL", True), ("Q6_K_L", True), ("Q3_K_L", False)])
def test_a_publishers_mix_is_called_approximate(read, name, approximate):
    notes = Notes()
    with_weight_dtype(read(), name, notes)
    assert notes.has("approximate-type") is approximate


@pytest.mark.parametrize("setting", [{"weight_dtype": "Q4_0"}, {"kv_dtype": "q8_0"}, {"draft_dtype": "Q8_0"}])
def test_a_gguf_type_means_llama_cpp(read, setting):
    scenario = Scenario.parse({"model": "a", **setting})
    assert choose_engine(scenario, read(), load_profile("h100"), Notes()) == "llama.cpp"
    with pytest.raises(SpecplanError, match=r"Use --engine llama.cpp"):
        choose_engine(
            Scenario.parse({"model": "a", "engine": "vllm", **setting}), read(), load_profile("h100"), Notes()
        )


def test_a_gguf_model_on_another_engine_is_a_warning(read):
    notes = Notes()
    choose_engine(
        Scenario.parse({"model": "a", "engine": "sglang"}),
        read(weight_dtype="Q4_0"),
        load_profile("h100"),
        notes,
    )
    assert notes.has("gguf-engine")
    assert (
        choose_engine(Scenario(model="a", weight_dtype="int4"), read(), load_profile("h100"), notes) is None
    )


def test_a_plan_from_types_alone():
    plan = specplan.recommend(
        model=FIELD / "target-27b-hybrid.json",
        method="draft-mtp",
        gpu="5090",
        weight_dtype="UD-Q4_K_XL",
        kv_dtype="q4_0",
    )
    assert any(note.startswith("Engine: llama.cpp") for note in plan.assumptions)
    assert any("size is approximate" in note for note in plan.assumptions)
