"""The roofline record, against sums worked for Llama-3.1-8B."""

import pytest

import specplan

LAYER_WEIGHTS = 4096 * (4096 + 2 * 1024) + 4096 * 4096 + 3 * 4096 * 14336
LAYER_ACTIVATIONS = (4096 + 6144) + (4096 + 4096) + (4096 + 2 * 14336) + (14336 + 4096)


def test_intensity_is_useful_flops_over_the_least_bytes(config):
    roofline = specplan.recommend(model=config(), gpu="h100", batch=3, context=8192, draft_length=4).roofline
    assert (roofline.bandwidth_bytes_per_s, roofline.flops_per_s) == (3.35e12, {"bf16": 989e12})
    for step, tokens in ((roofline.plain, 1), (roofline.verify, 5)):
        rows = 3 * tokens
        linear = 2 * rows * LAYER_WEIGHTS / (2 * LAYER_WEIGHTS + 2 * rows * LAYER_ACTIVATIONS)
        assert step.tokens == tokens
        assert step.parts["linear layers"].flops_per_byte == pytest.approx(linear)
        # Each 2-byte cached value is multiplied and added by G = 4 heads for each token.
        assert step.parts["attention"].flops_per_byte == pytest.approx(4 * tokens, rel=0.005)


def test_the_attained_rate_is_the_work_over_the_breakdowns_time(config):
    result = specplan.recommend(model=config(), gpu="h100", method="eagle3", draft_length=4)
    time_s = next(share.time_s for share in result.breakdown if share.part == "linear layers")
    flops = 2 * 5 * 32 * LAYER_WEIGHTS
    assert result.roofline.verify.parts["linear layers"].flops_per_s == pytest.approx(flops / time_s)


def test_an_answer_of_zero_shows_the_shortest_draft(config):
    result = specplan.recommend(model=config(), gpu="h100", alpha=0)
    assert (result.draft_length, result.roofline.verify.tokens) == (0, 2)


def test_quantised_weights_add_their_own_roof(config):
    roofs = specplan.recommend(model=config(), gpu="h100", weight_dtype="fp8").roofline.flops_per_s
    assert list(roofs) == ["bf16", "fp8"]
    assert roofs["fp8"] == pytest.approx(2 * roofs["bf16"], rel=0.01)


@pytest.mark.parametrize("gpu", ["t4", "a100", "b200"])
@pytest.mark.parametrize("batch", [1, 512])
@pytest.mark.parametrize("experts", [{}, {"model_type": "mixtral", "num_local_experts": 8}])
def test_no_point_lies_above_the_roof(config, gpu, batch, experts):
    roofline = specplan.recommend(model=config(**experts), gpu=gpu, batch=batch, draft_length=7).roofline
    assert ("experts" in roofline.verify.parts) == bool(experts)
    for step in (roofline.plain, roofline.verify):
        for point in (step.whole, *step.parts.values()):
            roof = min(point.flops_per_byte * roofline.bandwidth_bytes_per_s, *roofline.flops_per_s.values())
            assert 0 < point.flops_per_s <= roof
