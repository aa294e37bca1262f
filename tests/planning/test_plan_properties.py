"""What must hold for any model, GPU and load."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specplan import SpecplanError
from specplan.core.dtypes import GGUF_CACHE_DTYPES, Dtype
from specplan.core.methods import Method
from specplan.core.settings import Scenario
from specplan.hardware.catalogue import load_profile
from specplan.models.architecture import Moe
from specplan.models.reader import read_config
from specplan.planning.recommend import recommend_for
from specplan.setup.resolve import resolve

TYPES = [dtype for dtype in Dtype if dtype not in GGUF_CACHE_DTYPES]
FAMILIES = [
    {"model_type": "llama"},
    {"model_type": "mistral", "sliding_window": 512},
    {"model_type": "mixtral", "num_local_experts": 16, "num_experts_per_tok": 4},
    {"model_type": "deepseek_v3"},
    {"model_type": "qwen3_next"},
    {"model_type": "mamba"},
]


@st.composite
def models(draw):
    kv_heads = draw(st.sampled_from([1, 2, 8]))
    sizes = {
        "num_hidden_layers": draw(st.integers(2, 200)),
        "hidden_size": 64 * draw(st.integers(1, 300)),
        "intermediate_size": draw(st.integers(1, 100_000)),
        "num_key_value_heads": kv_heads,
        "num_attention_heads": kv_heads * draw(st.integers(1, 40)),
        "head_dim": draw(st.sampled_from([16, 64, 128, 256])),
        "vocab_size": draw(st.integers(2, 300_000)),
    }
    return read_config(sizes | draw(st.sampled_from(FAMILIES)), "drawn")


scenarios = st.builds(
    Scenario,
    model=st.just("drawn"),
    method=st.none() | st.sampled_from(Method),
    batch=st.integers(1, 4096),
    context=st.integers(1, 2**20),
    weight_dtype=st.none() | st.sampled_from(TYPES),
    kv_dtype=st.none() | st.sampled_from(TYPES),
    alpha=st.none() | st.floats(0, 1),
    output_tokens=st.none() | st.integers(1, 10_000),
)
profiles = st.sampled_from(["t4", "a100", "l40s", "rtx-4090", "h100", "h20", "b200", "mi300x"]).map(
    load_profile
)


def numbers(value):
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from numbers(item)
    elif isinstance(value, int | float):
        yield value


@given(models(), scenarios, profiles)
def test_a_plan_is_finite_and_never_beats_its_accept_length(model, scenario, profile):
    """With no engine named, only expert-skip on a model with no experts may be refused."""
    if scenario.method is Method.EXPERT_SKIP and not any(isinstance(block, Moe) for block in model.blocks):
        with pytest.raises(SpecplanError, match="mixture of experts"):
            resolve(scenario, target=model, profile=profile)
        return
    result = recommend_for(resolve(scenario, target=model, profile=profile))
    assert all(
        math.isfinite(number) and number >= 0 for number in numbers(json.loads(result.model_dump_json()))
    )
    assert result.speedup is None or result.speedup >= 1
    for one in result.candidates:
        assert one.round_s >= result.baseline_step_s > 0
        assert one.speedup is None or one.decode_speedup <= one.accept_length + 1e-9


@given(models(), scenarios, profiles, st.floats(1.01, 10))
def test_more_bandwidth_is_never_slower(model, scenario, profile, factor):
    rate = profile.bandwidth_bytes_per_s
    faster = profile.model_copy(
        update={"bandwidth_bytes_per_s": rate.model_copy(update={"value": factor * rate.value})}
    )
    scenario = scenario.model_copy(update={"method": Method.EAGLE3})
    before, after = (
        resolve(scenario, target=model, profile=one).predict([1, 7]) for one in (profile, faster)
    )
    assert (after.round.total_s <= before.round.total_s * (1 + 1e-9)).all()
