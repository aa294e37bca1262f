"""The bits and the compute rate of one quantisation format, from the settings that describe it."""

import re
from collections.abc import Mapping
from typing import Any

from specplan.core.dtypes import WEIGHT_FORMATS, Dtype, WeightFormat
from specplan.core.errors import SpecplanError
from specplan.models.fields import Fields, as_flag, as_number, brief

Settings = Mapping[str, Any]

_INTEGER_METHODS = re.compile("awq|gptq|marlin|auto.round|hqq|exl|mlx")


def nested(settings: Settings, *keys: str) -> Settings:
    for key in keys:
        inner = settings.get(key)
        settings = inner if isinstance(inner, Mapping) else {}
    return settings


def stated_bits(fields: Fields, settings: Settings, *keys: str) -> float:
    key = next((key for key in keys if settings.get(key) is not None), keys[0])
    bits = as_number(settings.get(key))
    if bits is None or not 1 <= bits <= 64:
        raise SpecplanError(
            f"{fields.source}: {key} in {fields.path('quantization_config')} is {brief(settings.get(key))}: "
            "it should be a number from 1 to 64. Correct it."
        )
    return bits


def _per_weight(bits_per_group: float, settings: Settings, usual_group: int = 0) -> float:
    """A group's scale and zero point, shared among its weights. One for a whole row counts as nothing."""
    group = as_number(settings.get("group_size", settings.get("q_group_size", usual_group))) or 0
    return bits_per_group / group if group >= 1 else 0


def group_format(fields: Fields, group: Settings) -> WeightFormat:
    """A group of compressed-tensors or ModelOpt. It computes at 16 bits unless activations are narrower."""
    weights, activations = nested(group, "weights"), nested(group, "input_activations")
    bits = stated_bits(fields, weights, "num_bits")
    active_bits = stated_bits(fields, activations, "num_bits") if activations else 16
    floating = weights.get("type") == "float"
    if floating and bits == 4:
        name = "mxfp4" if as_number(weights.get("group_size")) == 32 else "nvfp4"
        stored = WEIGHT_FORMATS[Dtype(name)].bits
    else:
        name = f"{'fp' if floating else 'int'}{bits:g}"
        zero = bits if as_flag(weights.get("symmetric")) is False else 0
        stored = bits + _per_weight(8 if floating else 16 + zero, weights)
    if active_bits > 8:
        return WeightFormat(f"{name} weights only" if floating else name, stored, Dtype.BF16)
    if activations.get("type") != "float":
        return WeightFormat(f"{name} with int8 activations", stored, Dtype.INT8)
    return WeightFormat(name, stored, Dtype.NVFP4 if active_bits == 4 else Dtype.FP8)


def named_format(name: str) -> WeightFormat | None:
    """A format from a name such as NVFP4, W4A16_AWQ, fp8_e4m3 or Int4WeightOnlyConfig."""
    name = name.lower()
    weights_only = bool(re.search("a16|weight_?only|_wo", name))
    for pattern, dtype in (
        ("mxfp4", Dtype.MXFP4),
        ("fp4", Dtype.NVFP4),
        ("int4|w4", Dtype.INT4),
        ("fp8|float8", Dtype.FP8),
        ("int8|w8|eetq", Dtype.INT8),
    ):
        if re.search(pattern, name):
            form = WEIGHT_FORMATS[dtype]
            if weights_only and form.compute is not Dtype.BF16:
                return WeightFormat(f"{form.name} weights only", form.bits, Dtype.BF16)
            if re.search("a8|afp8", name) and form.compute is Dtype.BF16:
                compute = Dtype.INT8 if dtype is Dtype.INT8 else Dtype.FP8
                return WeightFormat(f"{form.name} with {compute} activations", form.bits, compute)
            return form
    return None


def single_format(fields: Fields, settings: Settings, method: str) -> WeightFormat | None:
    if method == "bitsandbytes" or "load_in_4bit" in settings:
        return _bitsandbytes(settings)
    settings = nested(settings, "quant_config", "weight_quant_params") or settings  # HQQ
    if _INTEGER_METHODS.search(method) or (not method and ("bits" in settings or "w_bit" in settings)):
        bits = stated_bits(
            fields,
            {"bits": 4} if method == "awq" and "bits" not in settings else settings,
            "bits",
            "w_bit",
            "nbits",
        )
        # Each group has a 16-bit scale, and a zero point that AWQ and GPTQ pack and others keep at 16 bits.
        zero = bits if re.search("awq|gptq|marlin|round", method) or "desc_act" in settings else 16
        scales = 0 if method.startswith("exl") else _per_weight(16 + zero, settings, usual_group=128)
        return WeightFormat(f"{method} {bits:g}-bit".strip(), bits + scales, Dtype.BF16)
    labels = [settings.get(key) for key in ("quant_algo", "qformat_weight", "quant_type", "weights")]
    labels.append(nested(settings, "global_quant_config", "weight").get("dtype"))  # Quark
    if labels[-1] == "fp4":
        return WEIGHT_FORMATS[Dtype.MXFP4]
    return named_format(" ".join(str(label)[:200] for label in (method, *labels) if label))


def _bitsandbytes(settings: Settings) -> WeightFormat:
    if not (as_flag(settings.get("load_in_4bit")) or as_flag(settings.get("_load_in_4bit"))):
        return WeightFormat("bitsandbytes int8", 8, Dtype.BF16)
    # A 32-bit scale for each 64 weights, or an 8-bit one with a 32-bit scale for each 256 of those.
    scales = (8 + 32 / 256) / 64 if as_flag(settings.get("bnb_4bit_use_double_quant")) else 32 / 64
    kind = "nf4" if settings.get("bnb_4bit_quant_type") == "nf4" else "fp4"
    return WeightFormat(f"bitsandbytes {kind}", 4 + scales, Dtype.BF16)
