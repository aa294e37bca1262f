import pytest

from specplan import SpecplanError
from specplan.core.dtypes import Dtype
from specplan.models.architecture import Role

FP8 = {"quant_method": "fp8"}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1, "first_k_dense_replace": 1}


def group(weights, activations=None, targets=("Linear",)):
    return {"weights": weights, "input_activations": activations, "targets": list(targets)}


def compressed(*groups):
    return {
        "quant_method": "compressed-tensors",
        "config_groups": {f"group_{i}": g for i, g in enumerate(groups)},
    }


INT8, FLOAT8 = {"num_bits": 8, "type": "int"}, {"num_bits": 8, "type": "float"}
FLOAT4 = {"num_bits": 4, "type": "float", "group_size": 16}


@pytest.mark.parametrize(
    ("settings", "bits", "compute"),
    [
        (FP8, 8, Dtype.FP8),
        ({"quant_method": "fbgemm_fp8"}, 8, Dtype.FP8),
        ({"quant_method": "awq", "bits": "4", "group_size": 64}, 4 + 20 / 64, Dtype.BF16),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 8, Dtype.BF16),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, 8, Dtype.BF16),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 4.5, Dtype.BF16),
        ({"group_size": 64, "bits": 4}, 4.5, Dtype.BF16),
        ({"quantization": {"quant_algo": "NVFP4"}}, 4.5, Dtype.NVFP4),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}, 4.5, Dtype.BF16),
        ({"qformat_weight": "fp8_e4m3"}, 8, Dtype.FP8),
        (compressed(group(INT8, INT8)), 8, Dtype.INT8),
        (compressed(group(FLOAT8)), 8, Dtype.BF16),
        (compressed(group(FLOAT4, FLOAT4)), 4.5, Dtype.NVFP4),
        (compressed(group(FLOAT4 | {"group_size": 32})), 4.25, Dtype.BF16),
        (compressed(group({"num_bits": 4, "group_size": 128}, FLOAT8)), 4.125, Dtype.FP8),
    ],
)
def test_formats(read, settings, bits, compute):
    model = read(quantization_config=settings)
    form = model.precision.format_of(Role.MLP)
    assert (form.bits, form.compute, model.warnings) == (bits, compute, ())
    assert model.parameters == read().parameters


@pytest.mark.parametrize(
    ("skipped", "changed"),
    [
        (
            [
                "lm_head",
                "gate",
                "re:.*mlp.gate$",
                "visual.blocks.0.attn.qkv",
                "model.layers.0.input_layernorm",
            ],
            {},
        ),
        (["model.layers.*.self_attn"], {Role.ATTENTION: 16}),
        (["model.layers.1.self_attn*"], {Role.ATTENTION: 10}),
        (["re:model\\.layers\\.(0|3)\\.self_attn.*"], {Role.ATTENTION: 12}),
        (["re:.*layers\\.([0-1]|1[0-9]|3)\\.self_attn.*"], {Role.ATTENTION: 14}),
        (["re:.*layers\\.[0-9]+\\.self_attn.*"], {Role.ATTENTION: 16}),
        (["re:.*shared_experts.*"], {Role.SHARED_EXPERT: 16}),
        (["model.layers.0."], {Role.ATTENTION: 10, Role.MLP: 16}),
        (["model.layers.4*"], {}),
        ([f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up", "down")], {Role.MLP: 16}),
        (["re:(a+)+$"], {}),
    ],
)
def test_unquantised_parts(read, skipped, changed):
    precision = read(**EXPERTS, quantization_config=FP8 | {"ignored_layers": skipped}).precision
    usual = dict.fromkeys(Role, 8) | dict.fromkeys(
        (Role.HEAD, Role.EMBEDDING, Role.ROUTER, Role.RECURRENT), 16
    )
    assert {role: precision.format_of(role).bits for role in Role} == pytest.approx(usual | changed)


def test_mixed_precision(read):
    by_group = compressed(group(FLOAT8, FLOAT8), group(FLOAT4, FLOAT4, ["re:.*experts\\.\\d+\\..*"]))
    by_layer = FP8 | {
        "quantized_layers": {f"layers.{i}.ffn.experts": {"quant_algo": "NVFP4"} for i in range(4)}
    }
    for settings in (by_group, by_layer):
        precision = read(**EXPERTS, quantization_config=settings).precision
        assert [precision.format_of(role).name for role in (Role.ATTENTION, Role.EXPERT)] == ["fp8", "nvfp4"]


@pytest.mark.parametrize(
    "settings", [FP8 | {"kv_cache_quant_algo": "FP8"}, compressed() | {"kv_cache_scheme": FLOAT8}]
)
def test_quantised_cache(read, settings):
    model = read(quantization_config=settings)
    assert (model.precision.kv_dtype, model.warnings) == (Dtype.FP8, ())


def test_an_unknown_method_is_named(read):
    model = read(quantization_config={"quant_method": "aqlm"})
    assert "'aqlm'" in model.warnings[0]
    assert model.precision.quantized == ()


def test_impossible_bits(read):
    with pytest.raises(SpecplanError, match="bits in quantization_config is 0"):
        read(quantization_config={"quant_method": "gptq", "bits": 0})
