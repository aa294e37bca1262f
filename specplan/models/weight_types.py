"""A model as checkpoints of another weight type are published."""

from dataclasses import replace

from specplan.core.dtypes import UNQUANTIZED, WEIGHT_FORMATS, Dtype, WeightType
from specplan.core.gguf_types import GgufType, is_publishers_mix
from specplan.core.notes import Notes
from specplan.models.architecture import Architecture, Role

_FEED_FORWARD = (Role.MLP, Role.EXPERT, Role.SHARED_EXPERT)
_LAYERS = (Role.ATTENTION, Role.RECURRENT, *_FEED_FORWARD)
_USUAL_MIXES = {Dtype.FP8: GgufType("Q8_0"), Dtype.INT8: GgufType("Q8_0"), Dtype.INT4: GgufType("Q4_K_M")}
"""What llama.cpp's users run where another engine's run these types."""


def with_weight_dtype(
    model: Architecture, dtype: WeightType | None, notes: Notes, *, gguf: bool = False
) -> Architecture:
    """`model` as checkpoints of that type are published. With `gguf`, the checkpoint is a GGUF file."""
    precision = model.precision
    if dtype is None:
        return model
    if not isinstance(dtype, Dtype):
        return _with_mix(model, dtype, notes)
    if dtype in UNQUANTIZED:
        plain = replace(precision, dtype=dtype, quantized=(), from_gguf_file=False)
        return replace(model, precision=plain)
    mix = GgufType("MXFP4_MOE") if dtype is Dtype.MXFP4 and model.main_experts else _USUAL_MIXES.get(dtype)
    if gguf and mix:
        notes.assume("weight-dtype", f"{dtype} is taken to mean {mix} in llama.cpp. Give your file's type.")
        return _with_mix(model, mix, notes)
    if not gguf and any(weight.name == dtype for _, weight in precision.quantized):
        return model

    roles: tuple[Role, ...] = _LAYERS
    if dtype in (Dtype.NVFP4, Dtype.MXFP4) and model.main_experts:
        roles = _FEED_FORWARD
        notes.assume(
            "weight-dtype",
            f"{dtype} covers the experts and MLPs. Attention and the output head stay in 16 bits.",
        )
    else:
        notes.assume(
            "weight-dtype",
            f"{dtype} covers the layers' matrices. The output head and embeddings stay in 16 bits.",
        )
    rest = Dtype.BF16 if precision.dtype is Dtype.FP32 else precision.dtype
    weight = replace(WEIGHT_FORMATS[dtype], tensor_type=dtype.upper() if gguf else None)
    quantized = tuple((role, weight) for role in roles)
    return replace(model, precision=replace(precision, dtype=rest, quantized=quantized, from_gguf_file=False))


def as_drafter(
    network: Architecture, dtype: WeightType | None, target: Architecture, *, gguf: bool
) -> Architecture:
    """A drafter in the given type. Beside a quantised GGUF file it is otherwise Q8_0, the usual one."""
    own = network.precision
    if dtype is None and gguf and target.precision.is_gguf and target.precision.quantized and not own.is_gguf:
        dtype = GgufType("Q8_0")
    return with_weight_dtype(network, dtype, Notes(), gguf=gguf)


def _with_mix(model: Architecture, mix: GgufType, notes: Notes) -> Architecture:
    if model.precision.from_gguf_file:
        notes.warn(
            "unused-setting",
            f"{model.name} is costed by the types of its own tensors, so {mix} is ignored. "
            "To plan another type, pass the model's config.json or hub id.",
        )
        return model
    if is_publishers_mix(mix):
        notes.assume(
            "approximate-type",
            f"{mix} is a publisher's own mix, which differs from model to model, so its size is approximate. "
            "Pass the GGUF file, or ORG/NAME-GGUF:TYPE, for its exact types.",
        )
    from specplan.models.gguf_mixes import mix_precision

    return replace(model, precision=mix_precision(model, mix))
