"""The number format of each part of a model, from the many layouts of `quantization_config`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from specplan.core.dtypes import PLAIN_DTYPES, WEIGHT_FORMATS, Dtype, WeightFormat, parse_dtype
from specplan.core.errors import SpecplanError
from specplan.core.gguf_types import TENSOR_TYPES, parse_gguf_type
from specplan.models.architecture import Layer, Precision, Role
from specplan.models.fields import MAX_SIZE, Fields, as_flag, as_number, brief
from specplan.models.module_names import LINEAR_ROLES, covered_shares, parts_of

_Section = Mapping[str, Any]
Scheme = tuple[WeightFormat, Mapping[Role, float]]
"""A format, with the share of each part that is stored in it."""

_INTEGER_METHODS = re.compile("awq|gptq|marlin|auto.round|hqq|exl|mlx")
_EVERY_LINEAR = dict.fromkeys(LINEAR_ROLES, 1.0)
_SKIP_KEYS = (
    "ignore",
    "ignored_layers",
    "modules_to_not_convert",
    "llm_int8_skip_modules",
    "exclude_modules",
    "exclude",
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
    if parse_gguf_type(str(fields.given("weight_dtype"))):  # the reader applies it to the finished model
        return Precision(dtype, kv_dtype=kv_dtype)
    if weights := _dtype(fields, "weight_dtype"):
        schemes = [(WEIGHT_FORMATS[weights], _EVERY_LINEAR)]
    elif settings:
        if isinstance(settings.get("quantization"), Mapping):  # ModelOpt's own file
            settings = {"quant_method": "modelopt", **settings["quantization"]}
        schemes = _schemes(fields, settings, layers)
        kv_dtype = kv_dtype or _cache_dtype(settings)
    stated = settings.get("expert_dtype")  # DeepSeek-V4.1 keeps it here, and V4 at the top level
    experts = _dtype(fields.overridden({"expert_dtype": stated}) if stated else fields, "expert_dtype")
    if experts and not any(form.bits < 8 and shares.get(Role.EXPERT) for form, shares in schemes):
        schemes.insert(0, (WEIGHT_FORMATS[experts], {Role.EXPERT: 1.0}))
    if not schemes:
        return Precision(dtype, kv_dtype=kv_dtype, is_unknown=bool(settings) and not _cache_dtype(settings))
    formats = {role: _blend(role, schemes, dtype) for role in parts_of(layers)}
    if tied:
        formats[Role.EMBEDDING] = formats[Role.HEAD] = formats[Role.HEAD] or formats[Role.EMBEDDING]
    return Precision(
        dtype,
        tuple((role, form) for role, form in formats.items() if form),
        kv_dtype,
        from_gguf_file=settings.get("quant_method") == "gguf",
        scale_block=_scale_block(settings),
    )


def _scale_block(settings: _Section) -> int | None:
    sizes = settings.get("weight_block_size")
    rows = as_number(sizes[0]) if isinstance(sizes, list) and sizes else None
    return int(rows) if rows and 1 <= rows <= MAX_SIZE else None


def _dtype(fields: Fields, name: str) -> Dtype | None:
    if not fields.has(name):
        return None
    word = str(fields.given(name))
    dtype = parse_dtype(word, fp4=Dtype.MXFP4)
    if dtype or word.strip().lower() == "auto":
        return dtype
    raise fields.fault(name, f"it should be one of {', '.join(PLAIN_DTYPES)}. Correct it")


def _activation_dtype(fields: Fields) -> Dtype:
    stated = _dtype(fields, "dtype")
    if stated in (Dtype.BF16, Dtype.FP16):
        return stated
    if stated is Dtype.FP32:
        fields.assume("dtype", Dtype.BF16, "saved as fp32, which engines serve at 16 bits")
    elif stated:
        fields.warn(
            f"{fields.path('dtype')} is {stated}, which is not a type for activations, so bf16 is used. "
            "For quantised weights, pass --weight-dtype."
        )
    else:
        fields.assume("dtype", Dtype.BF16)
    return Dtype.BF16


def _blend(role: Role, schemes: list[Scheme], dtype: Dtype) -> WeightFormat | None:
    """The mean format of a part that several schemes cover. Earlier schemes take their share first."""
    parts, available = [], 1.0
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


def _schemes(fields: Fields, settings: _Section, layers: Sequence[Layer]) -> list[Scheme]:
    method = str(settings.get("quant_method") or "").strip().lower()
    if method == "gguf":
        return [
            (_gguf_format(fields, part), {role: 1.0})
            for role in Role
            if (part := _nested(settings, "parts", role))
        ]
    schemes = _group_schemes(fields, settings, layers)
    if schemes and method == "fp8":  # an fp8 model with some parts quantised further: those that it lists
        return [*schemes, (WEIGHT_FORMATS[Dtype.FP8], _EVERY_LINEAR)]
    schemes = schemes or _whole_model_scheme(fields, settings, method, layers)
    skipped = covered_shares([name for key in _SKIP_KEYS for name in _names(settings.get(key))], layers)
    return [
        (form, {role: min(share, 1 - skipped.get(role, 0)) for role, share in shares.items()})
        for form, shares in schemes
    ]


def _gguf_format(fields: Fields, part: _Section) -> WeightFormat:
    name = str(part.get("name"))
    commonest = name.removesuffix(" mix")
    known = commonest if commonest in TENSOR_TYPES else None
    return WeightFormat(name, _stated_bits(fields, part, "bits"), Dtype.BF16, known)


def _group_schemes(fields: Fields, settings: _Section, layers: Sequence[Layer]) -> list[Scheme]:
    """Formats that name their modules: ModelOpt's `quantized_layers`, or else `config_groups`."""
    groups: dict[WeightFormat, list[str]] = {}
    for module in _nested(settings, "quantized_layers"):
        algorithm = str(_nested(settings, "quantized_layers", module).get("quant_algo"))
        if form := _named_format(algorithm[:80]):
            groups.setdefault(form, []).append(module)
    for name in () if groups else _nested(settings, "config_groups"):
        group = _nested(settings, "config_groups", name)
        if _nested(group, "weights"):
            groups.setdefault(_group_format(fields, group), []).extend(
                _names(group.get("targets")) or ["Linear"]
            )
    # A group that names its modules takes precedence over one that targets every Linear.
    ordered = sorted(groups.items(), key=lambda group: "Linear" in group[1])
    return [
        (form, covered_shares(targets, layers) | (_EVERY_LINEAR if "Linear" in targets else {}))
        for form, targets in ordered[:16]
    ]


def _whole_model_scheme(
    fields: Fields, settings: _Section, method: str, layers: Sequence[Layer]
) -> list[Scheme]:
    form = _single_format(fields, settings, method)
    if form is None:
        if not _cache_dtype(settings):
            fields.warn(
                f"specplan does not know the quantisation {brief(method or settings.get('quant_algo'))}, "
                "so a plan needs --weight-dtype with the nearest format."
            )
        return []
    if method == "mxfp4" and Role.EXPERT in parts_of(layers):
        return [(form, {Role.EXPERT: 1.0})]
    if not method and "bits" in settings and "desc_act" not in settings:  # MLX quantises every matrix
        return [(form, dict.fromkeys(Role, 1.0))]
    return [(form, _EVERY_LINEAR | {Role.HEAD: float(bool(as_flag(settings.get("lm_head"))))})]


def _cache_dtype(settings: _Section) -> Dtype | None:
    scheme = _nested(settings, "kv_cache_scheme")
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


def _nested(settings: _Section, *keys: str) -> _Section:
    for key in keys:
        inner = settings.get(key)
        settings = inner if isinstance(inner, Mapping) else {}
    return settings


def _stated_bits(fields: Fields, settings: _Section, *keys: str) -> float:
    key = next((key for key in keys if settings.get(key) is not None), keys[0])
    bits = as_number(settings.get(key))
    if bits is None or not 1 <= bits <= 64:
        raise SpecplanError(
            f"{fields.source}: {key} in {fields.path('quantization_config')} is {brief(settings.get(key))}: "
            "it should be a number from 1 to 64. Correct it."
        )
    return bits


def _per_weight(bits_per_group: float, settings: _Section, usual_group: int = 0) -> float:
    """The bits per weight that a group's scale and zero point add. A per-row scale counts as 0."""
    group = as_number(settings.get("group_size", settings.get("q_group_size", usual_group))) or 0
    return bits_per_group / group if group >= 1 else 0


def _group_format(fields: Fields, group: _Section) -> WeightFormat:
    """The format of one compressed-tensors or ModelOpt group. Weight-only formats compute at 16 bits."""
    weights, activations = _nested(group, "weights"), _nested(group, "input_activations")
    bits = _stated_bits(fields, weights, "num_bits")
    active_bits = _stated_bits(fields, activations, "num_bits") if activations else 16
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


def _single_format(fields: Fields, settings: _Section, method: str) -> WeightFormat | None:
    if method == "bitsandbytes" or "load_in_4bit" in settings:
        return _bitsandbytes(settings)
    settings = _nested(settings, "quant_config", "weight_quant_params") or settings  # HQQ
    states_bits = any(settings.get(key) for key in ("bits", "w_bit", "nbits"))
    if _INTEGER_METHODS.search(method) or (states_bits and not _named_format(method)):
        bits = _stated_bits(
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
    labels.append(_nested(settings, "global_quant_config", "weight").get("dtype"))  # Quark
    if labels[-1] == "fp4":
        return WEIGHT_FORMATS[Dtype.MXFP4]
    return _named_format(" ".join(str(label)[:200] for label in (method, *labels) if label))


def _bitsandbytes(settings: _Section) -> WeightFormat:
    if not (as_flag(settings.get("load_in_4bit")) or as_flag(settings.get("_load_in_4bit"))):
        return WeightFormat("bitsandbytes int8", 8, Dtype.BF16)
    # A 32-bit scale for each 64 weights, or an 8-bit one with a 32-bit scale for each 256 of those.
    scales = (8 + 32 / 256) / 64 if as_flag(settings.get("bnb_4bit_use_double_quant")) else 32 / 64
    kind = "nf4" if settings.get("bnb_4bit_quant_type") == "nf4" else "fp4"
    return WeightFormat(f"bitsandbytes {kind}", 4 + scales, Dtype.BF16)
