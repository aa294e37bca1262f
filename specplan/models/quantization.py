"""The number format of each part of a model, from the many layouts of `quantization_config`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from specplan.core.dtypes import WEIGHT_FORMATS, Dtype, WeightFormat
from specplan.core.errors import SpecplanError
from specplan.models.architecture import Layer, Precision, Role
from specplan.models.fields import Fields, as_flag, as_number, brief
from specplan.models.module_names import LINEAR_ROLES, covered_shares, parts_of

Settings = Mapping[str, Any]
Scheme = tuple[WeightFormat, Mapping[Role, float]]
"""A format, with the share of each part that is stored in it."""

_EVERY_LINEAR = dict.fromkeys(LINEAR_ROLES, 1.0)
_SKIP_KEYS = (
    "ignore",
    "ignored_layers",
    "modules_to_not_convert",
    "llm_int8_skip_modules",
    "exclude_modules",
    "exclude",
)
_DTYPES = {
    "float16": Dtype.FP16,
    "half": Dtype.FP16,
    "bfloat16": Dtype.BF16,
    "float32": Dtype.FP32,
    "fp4": Dtype.MXFP4,
}
_INTEGER_METHODS = (
    "awq",
    "gptq",
    "gptq_marlin",
    "awq_marlin",
    "marlin",
    "auto-round",
    "auto_round",
    "hqq",
    "exl2",
    "exl3",
    "mlx",
)


def read_precision(fields: Fields, layers: Sequence[Layer], tied: bool) -> Precision:
    dtype = _activation_dtype(fields)
    kv_dtype = _dtype(fields, "kv_dtype")
    settings = fields.given("quantization_config") or {}
    if not isinstance(settings, Mapping):
        raise fields.fault(
            "quantization_config", "it should be an object. For a plain format, use weight_dtype"
        )
    schemes: list[Scheme] = []
    if weights := _dtype(fields, "weight_dtype"):
        schemes = [(WEIGHT_FORMATS[weights], _EVERY_LINEAR)]
    elif settings:
        if isinstance(settings.get("quantization"), Mapping):  # ModelOpt's own file
            settings = {"quant_method": "modelopt", **settings["quantization"]}
        schemes = _schemes(fields, settings, layers)
        kv_dtype = kv_dtype or _cache_dtype(settings)
    if experts := _dtype(fields, "expert_dtype"):
        schemes.insert(0, (WEIGHT_FORMATS[experts], {Role.EXPERT: 1.0}))
    if not schemes:
        return Precision(dtype, kv_dtype=kv_dtype)
    skipped = covered_shares([name for key in _SKIP_KEYS for name in _names(settings.get(key))], layers)
    formats = {role: _blend(role, schemes, 1 - skipped.get(role, 0), dtype) for role in parts_of(layers)}
    if tied:
        formats[Role.EMBEDDING] = formats[Role.HEAD] = formats[Role.HEAD] or formats[Role.EMBEDDING]
    return Precision(dtype, tuple((role, form) for role, form in formats.items() if form), kv_dtype)


def _dtype(fields: Fields, name: str) -> Dtype | None:
    if not fields.has(name):
        return None
    word = str(fields.given(name)).strip().lower().removeprefix("torch.")
    if word in tuple(Dtype):
        return Dtype(word)
    if word in _DTYPES or word == "auto":
        return _DTYPES.get(word)
    if word.startswith(("float8", "fp8")):
        return Dtype.FP8
    raise fields.fault(name, f"it should be one of {', '.join(Dtype)}. Correct it")


def _activation_dtype(fields: Fields) -> Dtype:
    stated = _dtype(fields, "dtype")
    if stated in (Dtype.BF16, Dtype.FP16):
        return stated
    if stated is Dtype.FP32:
        fields.assume("dtype", Dtype.BF16, "saved as fp32, which engines serve at 16 bits")
    elif stated:
        fields.warn(
            f"{fields.path('dtype')} says {stated}, which no model computes in throughout: read as bf16. For quantised weights, set weight_dtype."
        )
    else:
        fields.assume("dtype", Dtype.BF16)
    return Dtype.BF16


def _blend(role: Role, schemes: list[Scheme], available: float, dtype: Dtype) -> WeightFormat | None:
    """One format for a part, weighted by the share in each. Earlier schemes take their share first."""
    parts = []
    for form, shares in schemes:
        share = min(available, shares.get(role, 0))
        available -= share
        if share > 0.005:
            parts.append((share, form))
    if not parts:
        return None
    rest = 1 - sum(share for share, _ in parts)
    parts += [(rest, WEIGHT_FORMATS[dtype])] if rest > 0.005 else []
    if len({form for _, form in parts}) == 1:
        return parts[0][1]
    name = ", ".join(f"{share:.0%} {form.name}" for share, form in parts)
    main = max(parts, key=lambda part: part[0])[1]
    return WeightFormat(name, sum(share * form.bits for share, form in parts), main.compute)


def _names(value: Any) -> list[str]:
    return [name for name in (value if isinstance(value, list) else [value]) if isinstance(name, str)]


def _section(settings: Settings, *keys: str) -> Settings:
    for key in keys:
        inner = settings.get(key)
        settings = inner if isinstance(inner, Mapping) else {}
    return settings


def _schemes(fields: Fields, settings: Settings, layers: Sequence[Layer]) -> list[Scheme]:
    method = str(settings.get("quant_method") or "").strip().lower()
    if method == "gguf":
        return [
            (WeightFormat(str(part.get("name")), _bits(fields, part, "bits"), Dtype.BF16), {role: 1.0})
            for role in Role
            if (part := _section(settings, "parts", role))
        ]
    groups = [(_group_format(fields, group), _names(group.get("targets"))) for group in _groups(settings)]
    if not groups:
        by_algorithm: dict[str, list[str]] = {}
        for module in _section(settings, "quantized_layers"):
            algorithm = str(_section(settings, "quantized_layers", module).get("quant_algo"))
            by_algorithm.setdefault(algorithm, []).append(module)
        groups = [(_named_format(algorithm), modules) for algorithm, modules in by_algorithm.items()]
    if groups and all(form for form, _ in groups):
        # A group that names its modules outranks one for every Linear.
        groups.sort(key=lambda group: "Linear" in group[1])
        return [
            (form, _EVERY_LINEAR if "Linear" in targets or not targets else covered_shares(targets, layers))
            for form, targets in groups
            if form
        ]
    form = _single_format(fields, settings, method)
    if form is None:
        if settings.get("kv_cache_scheme") is None and settings.get("kv_cache_quant_algo") is None:
            fields.warn(
                f"The quantisation {brief(method or settings.get('quant_algo'))} is not one that specplan knows, "
                "so the weights are costed at 16 bits. Pass --weight-dtype with the nearest format."
            )
        return []
    shares = {Role.EXPERT: 1.0} if method == "mxfp4" else dict(_EVERY_LINEAR)
    if as_flag(settings.get("lm_head")):
        shares[Role.HEAD] = 1.0
    if not method and "bits" in settings and "desc_act" not in settings:  # MLX quantises every matrix
        shares = dict.fromkeys(Role, 1.0)
    return [(form, shares)]


def _groups(settings: Settings) -> list[Settings]:
    groups = (_section(settings, "config_groups", name) for name in _section(settings, "config_groups"))
    return [group for group in groups if _section(group, "weights")]


def _bits(fields: Fields, settings: Settings, *keys: str) -> float:
    key = next((key for key in keys if settings.get(key) is not None), keys[0])
    bits = as_number(settings.get(key))
    if bits is None or not 1 <= bits <= 64:
        raise SpecplanError(
            f"{fields.source}: {key} in {fields.path('quantization_config')} is {brief(settings.get(key))}: "
            "it should be a number from 1 to 64. Correct it."
        )
    return bits


def _per_weight(bits_per_group: float, settings: Settings, usual_group: int = 0) -> float:
    """A group's scale and zero point, shared among its weights. One for each row or block counts as nothing."""
    group = as_number(settings.get("group_size", settings.get("q_group_size", usual_group))) or 0
    return bits_per_group / group if group >= 1 else 0


def _group_format(fields: Fields, group: Settings) -> WeightFormat | None:
    """One group of compressed-tensors or ModelOpt. Products run at 16 bits unless activations are quantised."""
    weights, activations = _section(group, "weights"), _section(group, "input_activations")
    bits = _bits(fields, weights, "num_bits")
    active_bits = _bits(fields, activations, "num_bits") if activations else 16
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


def _named_format(name: str) -> WeightFormat | None:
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


def _single_format(fields: Fields, settings: Settings, method: str) -> WeightFormat | None:
    if method == "bitsandbytes" or "load_in_4bit" in settings:
        return _bitsandbytes(settings)
    settings = _section(settings, "quant_config", "weight_quant_params") or settings  # HQQ
    if method in _INTEGER_METHODS or (not method and ("bits" in settings or "w_bit" in settings)):
        bits = _bits(
            fields,
            {"bits": 4} if method == "awq" and "bits" not in settings else settings,
            "bits",
            "w_bit",
            "nbits",
        )
        # A 16-bit scale for each group, and a zero point that AWQ and GPTQ pack and the others keep at 16 bits.
        zero = bits if re.search("awq|gptq|marlin|round", method) or "desc_act" in settings else 16
        scales = 0 if method.startswith("exl") else _per_weight(16 + zero, settings, usual_group=128)
        return WeightFormat(f"{method} {bits:g}-bit".strip(), bits + scales, Dtype.BF16)
    labels = [settings.get(key) for key in ("quant_algo", "qformat_weight", "quant_type", "weights")]
    labels.append(_section(settings, "global_quant_config", "weight").get("dtype"))  # Quark
    if labels[-1] == "fp4":
        return WEIGHT_FORMATS[Dtype.MXFP4]
    return _named_format(" ".join(str(label)[:200] for label in (method, *labels) if label))


def _bitsandbytes(settings: Settings) -> WeightFormat:
    if not (as_flag(settings.get("load_in_4bit")) or as_flag(settings.get("_load_in_4bit"))):
        return WeightFormat("bitsandbytes int8", 8, Dtype.BF16)
    # A 32-bit scale for each 64 weights, or an 8-bit one with a 32-bit scale for each 256 of those.
    scales = (8 + 32 / 256) / 64 if as_flag(settings.get("bnb_4bit_use_double_quant")) else 32 / 64
    kind = "nf4" if settings.get("bnb_4bit_quant_type") == "nf4" else "fp4"
    return WeightFormat(f"bitsandbytes {kind}", 4 + scales, Dtype.BF16)


def _cache_dtype(settings: Settings) -> Dtype | None:
    scheme = _section(settings, "kv_cache_scheme")
    bits = as_number(scheme.get("num_bits"))
    if bits in (4, 8):
        name = f"{'fp' if scheme.get('type') == 'float' else 'int'}{bits:g}"
    else:
        name = str(
            settings.get("kv_cache_quant_algo") or ("" if scheme else settings.get("kv_cache_scheme"))
        ).lower()
    return next(
        (Dtype(kind.replace("fp4", "nvfp4")) for kind in ("fp8", "fp4", "int8", "int4") if kind in name), None
    )
