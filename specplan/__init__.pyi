# Written by `python -m scripts.write_stub`, from the settings models. Do not edit it.

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Protocol, TypeAlias, TypedDict, Unpack

from specplan.checks.result import CheckReport
from specplan.core.errors import SpecplanError
from specplan.designs.result import Design
from specplan.hardware.profile import Profile
from specplan.planning.capacity import Capacity
from specplan.planning.chunk import Chunking
from specplan.planning.compare import Comparison
from specplan.planning.inspect_model import Inspection
from specplan.planning.recommendation import Recommendation
from specplan.planning.schedule import Schedule
from specplan.validation.acceptance_report import AcceptanceReport
from specplan.validation.report import Validation

__all__ = [
    "AcceptanceReport",
    "Capacity",
    "CheckReport",
    "Chunking",
    "Comparison",
    "Design",
    "Inspection",
    "Profile",
    "Recommendation",
    "Schedule",
    "SpecplanError",
    "Validation",
    "__version__",
    "acceptance",
    "calibrate",
    "capacity",
    "check",
    "chunk",
    "compare",
    "design",
    "inspect_model",
    "predict_timings",
    "profile_gpu",
    "recommend",
    "schedule",
    "validate",
]

__version__: str

class _TransformersConfig(Protocol):
    def to_dict(self) -> dict[str, Any]: ...

StrPath: TypeAlias = str | PathLike[str]
ModelLike: TypeAlias = StrPath | Mapping[str, Any] | _TransformersConfig
GpuLike: TypeAlias = StrPath | Profile
_EngineName: TypeAlias = (
    Literal["vllm", "sglang", "trtllm", "llama.cpp", "ollama", "lmstudio", "mlx", "transformers", "specplan"]
    | str
)
_WorkloadName: TypeAlias = Literal["chat", "long-context", "agent", "image"] | str
_BackendName: TypeAlias = Literal["cuda", "rocm", "vulkan", "sycl", "metal", "cpu"] | str
_WeightDtypeName: TypeAlias = (
    Literal[
        "fp32",
        "bf16",
        "fp16",
        "fp8",
        "int8",
        "int4",
        "nvfp4",
        "mxfp4",
        "q8_0",
        "q5_1",
        "q5_0",
        "q4_1",
        "q4_0",
        "iq4_nl",
    ]
    | str
)
_TaskName: TypeAlias = Literal["chat", "code", "math"] | str
_MethodName: TypeAlias = (
    Literal[
        "draft-model",
        "eagle",
        "eagle3",
        "mtp",
        "medusa",
        "dflash",
        "dspark",
        "ngram",
        "lookahead",
        "layer-skip",
        "expert-skip",
        "pard",
        "peagle",
        "suffix",
    ]
    | str
)
_VaryName: TypeAlias = (
    Literal[
        "kv_heads",
        "query_heads",
        "head_dim",
        "hidden_size",
        "intermediate_size",
        "layers",
        "sliding_layers",
        "mtp_layers",
        "experts",
        "top_k",
        "shared_experts",
        "linear_layers",
        "latent_rank",
    ]
    | str
)

class _Scenario(TypedDict, total=False):
    engine: _EngineName | None
    """vllm, sglang, trtllm, llama.cpp, ollama, lmstudio, mlx, transformers, specplan. Default: a well-tuned engine."""
    engine_version: str | None
    """The engine's release, such as 0.19.0. Default: the one that specplan exports to."""
    attention_backend: str | None
    """The engine's attention backend. Default: its own choice, unless that verifies slowly."""
    output_tokens: int | str | None
    """Tokens per reply. With it, speeds include prefill."""
    prompt_tokens: int | str | None
    """Tokens in each prompt. Default: the whole context."""
    cached_share: float | None
    """Share of the prompt that hits the prefix cache without speculation. Default: from the traffic, else 0."""
    workload: _WorkloadName | None
    """chat, long-context, agent, image: presets for the context, the prompt and the reply."""
    traffic: StrPath | None
    """A request log, a benchmark result or /metrics: gives the lengths and the load."""
    traffic_model: str | None
    """Whose requests to take from a log of several models, or all. Default: model's."""
    measured_time_per_token_ms: float | None
    """The time per token on your server now. It corrects the plan, or gives the load. Default: from its metrics or log."""
    tp: int | None
    """Tensor parallelism. Default: the least of 1, 2, 4, 8 that fits."""
    ep: int | None
    """Expert parallelism, over the same GPUs as tp."""
    attention_dp: int | None
    """Groups among the tp GPUs that run attention data-parallel."""
    disaggregated: bool | None
    """Prefill runs on other GPUs than decoding."""
    backend: _BackendName | None
    """llama.cpp: cuda, rocm, vulkan, sycl, metal, cpu. Default: the device's usual one."""
    layer_split: int | None
    """llama.cpp: cards that each hold some of the layers."""
    gpu_layers: int | None
    """llama.cpp's -ngl: layers on the GPU. Default: all of them."""
    cpu_moe_layers: int | None
    """llama.cpp's --n-cpu-moe: layers whose experts stay on the CPU."""
    threads: int | None
    """llama.cpp's -t: CPU threads for what is offloaded. Default: 8."""
    batch_threads: int | None
    """llama.cpp's -tb: those that verify a draft. Default: threads."""
    projector_gib: float | None
    """llama.cpp: the size of the vision projector (mmproj) on the GPU, or 0 for none. Default: the model's, where the engine loads it unasked or the workload is image."""
    host_memory_gib: float | None
    """RAM for what is offloaded. Default: this machine's, for its own GPU."""
    memory_fraction: float | None
    """Share of GPU memory that the engine may take. Default: the engine's."""
    weight_dtype: _WeightDtypeName | str | None
    """fp32, bf16, fp16, fp8, int8, int4, nvfp4, mxfp4, or a GGUF type such as Q4_K_M, IQ4_XS or UD-Q4_K_XL. Default: from the config, or on a desktop the usual GGUF type."""
    kv_dtype: _WeightDtypeName | None
    """The KV cache's type, such as fp8. llama.cpp: f16, q8_0, q5_1, q5_0, q4_1, q4_0, iq4_nl. Default: from the config."""
    draft_dtype: _WeightDtypeName | str | None
    """The type of the drafter's weights, as for weight_dtype. Default: from its config."""
    task: _TaskName | None
    """chat, code, math: which published acceptance is typical. Default: chat."""
    alpha: float | None
    """Chance that a draft token is accepted, if those before it were."""
    accept_length: float | None
    """Measured tokens per round, the bonus token included."""
    accept_rates: float | Iterable[float] | str | None
    """Measured share of rounds that accept each position, as engines log it: 0.7,0.4,0.2."""
    accepted_share: float | None
    """Measured accepted / drafted tokens, at --accept-length-at."""
    accept_length_at: int | None
    """The draft length at which acceptance was measured."""
    accept_p_min: float | None
    """The gate under which acceptance was measured, unless its source says. Default: p_min."""
    acceptance_from: StrPath | None
    """A metrics dump or URL, a log, a benchmark result or a specplan report."""
    draft_length: int | None
    """Evaluate this draft length. Default: search."""
    p_min: float | None
    """llama.cpp: a draft ends where the drafter's confidence is below this. Default: searched with the length."""
    lookup_share: float | None
    """llama.cpp: the share of the replies that repeats the context in long runs, as in edits. It stacks a lookup on the drafter."""
    tree_tokens: int | str | None
    """Verify a tree of this many tokens, its root included."""
    tile: int | None
    """Rows in an attention tile. Default: the kernel's."""
    exit_layer: int | None
    """layer-skip: draft with this many layers. Default: a quarter of them."""
    draft_experts: int | None
    """expert-skip: experts per token while drafting. Default: a quarter of them."""

def acceptance(
    *,
    model: ModelLike,
    draft: ModelLike | None = ...,
    method: _MethodName | None = ...,
    weight_dtype: _WeightDtypeName | str | None = ...,
    exit_layer: int | None = ...,
    draft_experts: int | None = ...,
    prompts: StrPath | None = ...,
    max_new_tokens: int | str | None = ...,
    temperature: float | None = ...,
    top_k: int | None = ...,
    top_p: float | None = ...,
    seed: int | None = ...,
    device: str | None = ...,
    max_prompts: int | None = ...,
    replies: StrPath | None = ...,
    engine: _EngineName | None = ...,
    engine_version: str | None = ...,
    served_model: str | None = ...,
) -> AcceptanceReport:
    """Measure how often a drafter is accepted, at every draft length, without timing anything.

    The target answers `prompts`. With `replies`, its logged answers are replayed, and it does not run.

    Example:
        report = specplan.acceptance(model="HuggingFaceTB/SmolLM2-135M-Instruct", method="ngram")
        print(report.tasks[0].accept_lengths)

    Keywords:
        model: The target: a config, a GGUF file, a model folder or a hub id.
        draft: The drafter, from the same sources as the target.
        method: draft-model, eagle, eagle3, mtp, medusa, dflash, dspark, ngram, lookahead, layer-skip, expert-skip, pard, peagle, suffix. Default: read from the drafter.
        weight_dtype: fp32, bf16, fp16, fp8, int8, int4, nvfp4, mxfp4, or a GGUF type such as Q4_K_M, IQ4_XS or UD-Q4_K_XL. Default: from the config, or on a desktop the usual GGUF type.
        exit_layer: layer-skip: draft with this many layers. Default: a quarter of them.
        draft_experts: expert-skip: experts per token while drafting. Default: a quarter of them.
        prompts: A text file, one prompt a line, or JSONL. Default: a varied built-in set.
        max_new_tokens: New tokens for each prompt (validate on a CPU: 40).
        temperature: The sampling temperature; 0 is greedy.
        top_k: Sample among this many of the likeliest tokens.
        top_p: Sample among the likeliest tokens, up to this total probability.
        seed: The seed for sampling and for random prompts.
        device: cpu, cuda or cuda:N. Default: the GPU, if there is one.
        max_prompts: Use at most this many, spread over the categories. If given, also of replies.
        replies: Logged conversations with their replies, to replay in place of running the target.
        engine: With replies: the engine whose lookup to follow.
        engine_version: The engine's release, such as 0.19.0. Default: the one that specplan exports to.
        served_model: With replies: the log's name for the target, if it has several models.
    """

def calibrate(
    gpu: Profile | str | PathLike[str] | None = ...,
    timings: str | PathLike[str] | Iterable[str | PathLike[str]] = ...,
    *,
    from_validation: str | PathLike[str] | Iterable[str | PathLike[str]] = ...,
) -> Profile:
    """The profile of `gpu` (a name, a file or a profile), fitted to its rows in the `timings` tables.

    `timings` may instead time whole passes: the output of `llama-bench` or `llama-batched-bench`, or a table
    with the columns tokens and pass_ms. Plans then follow those times.

    With `from_validation` in place of `timings`, it gains the overheads fitted to those validation reports.

    Example:
        profile = specplan.calibrate("h100", timings="gemm.csv")
        plan = specplan.recommend(model="examples/qwen3-32b.json", method="eagle3", gpu=profile)
    """

def capacity(
    *,
    model: ModelLike,
    deployment: StrPath | Iterable[StrPath] | str | None = ...,
    draft: ModelLike | None = ...,
    method: _MethodName | None = ...,
    gpu: GpuLike | Iterable[GpuLike] | None = ...,
    requests_per_s: float | None = ...,
    context: int | str | None = ...,
    temperature: float | None = ...,
    max_time_per_token_ms: float | None = ...,
    max_time_to_first_token_ms: float | None = ...,
    percentile: float | None = ...,
    headroom: float | None = ...,
    gpu_price: float | Iterable[float] | None = ...,
    **scenario: Unpack[_Scenario],
) -> Capacity:
    """The GPUs that a request rate needs within latency goals, with speculation and without.

    Example:
        need = specplan.capacity(
            model="examples/qwen3-32b.json", gpu="h200", prompt_tokens="2k", output_tokens=512,
            requests_per_s=50, max_time_per_token_ms=25,
        )
        print(need.best.gpus, need.baseline.gpus)

    Keywords:
        model: The target: a config, a GGUF file, a model folder or a hub id.
        deployment: Your server: its launch command, a file that holds it, its log, its metrics or its address. May be repeated. Any other setting overrides it.
        draft: The drafter, from the same sources as the target.
        method: draft-model, eagle, eagle3, mtp, medusa, dflash, dspark, ngram, lookahead, layer-skip, expert-skip, pard, peagle, suffix. Default: read from the drafter.
        gpu: A name from `specplan gpus`, a cloud instance type, a profile file, or cpu. Default: the local GPU, else h100-sxm.
        requests_per_s: The request rate to serve. Default: the peak of --traffic, if any.
        context: Tokens cached for each sequence (32k works). Default: the prompt and half of the reply, else 2048.
        temperature: Of the requests. It lowers typical acceptance.
        max_time_per_token_ms: A goal for the time between a request's tokens.
        max_time_to_first_token_ms: A goal for the time to a request's first token.
        percentile: The percentile of the requests that the goals are for, as 99. Default: the mean.
        headroom: Share of a replica's greatest rate that is kept spare.
        gpu_price: Dollars an hour for one GPU. Give one price, or one for each --gpu.
        **scenario: The server, its load and its acceptance. `help` lists these keywords too.
    """

def check(
    path: str | PathLike[str] = ...,
    *,
    baseline: str | PathLike[str] | None = ...,
    save_baseline: str | PathLike[str] | None = ...,
    deployment: str | PathLike[str] | list[str | PathLike[str]] | None = ...,
) -> CheckReport:
    """Judge each rule of a design file in each of its scenarios.

    `baseline` is a saved result to compare with, in place of the one that the file names. `save_baseline`
    saves this result as the new baseline, and skips the comparison. `deployment` replaces the file's.

    Example:
        report = specplan.check("examples/check/passing.yaml")
        print(report.passed)
    """

def chunk(
    *,
    model: ModelLike,
    control_hz: float,
    tokens_per_action: int | str,
    observation_tokens: int | str | None = ...,
    context: int | str | None = ...,
    extra_latency_ms: float | None = ...,
    max_chunk: int | None = ...,
    batch: int | None = ...,
    gpu: GpuLike | None = ...,
    engine: _EngineName | None = ...,
    tp: int | None = ...,
    memory_fraction: float | None = ...,
    weight_dtype: _WeightDtypeName | str | None = ...,
    kv_dtype: _WeightDtypeName | None = ...,
) -> Chunking:
    """The latency of each size of action chunk, for a robot policy that must keep up with its control rate.

    Example:
        plan = specplan.chunk(
            model="examples/llama-3.1-8b.json", gpu="h100", control_hz=50, tokens_per_action=7
        )
        print(plan.one_pass.smallest_chunk)

    Keywords:
        model: The policy's language model: a config file, a folder or a hub id.
        control_hz: Actions that the controller takes each second.
        tokens_per_action: Tokens in one action, such as 7 for an arm.
        observation_tokens: Tokens of images and text read for each chunk. Default: 288.
        context: Tokens that stay cached between chunks.
        extra_latency_ms: Time to add to each chunk for the vision tower, cameras and network.
        max_chunk: The most actions in a chunk.
        batch: Robots served at once.
        gpu: A name from `specplan gpus`, a cloud instance type, a profile file, or cpu. Default: the local GPU, else h100-sxm.
        engine: vllm, sglang, trtllm, llama.cpp, ollama, lmstudio, mlx, transformers, specplan. Default: a well-tuned engine.
        tp: Tensor parallelism. Default: the least of 1, 2, 4, 8 that fits.
        memory_fraction: Share of GPU memory that the engine may take. Default: the engine's.
        weight_dtype: fp32, bf16, fp16, fp8, int8, int4, nvfp4, mxfp4, or a GGUF type such as Q4_K_M, IQ4_XS or UD-Q4_K_XL. Default: from the config, or on a desktop the usual GGUF type.
        kv_dtype: The KV cache's type, such as fp8. llama.cpp: f16, q8_0, q5_1, q5_0, q4_1, q4_0, iq4_nl. Default: from the config.
    """

def compare(
    *,
    model: ModelLike,
    deployment: StrPath | Iterable[StrPath] | str | None = ...,
    draft: ModelLike | Iterable[ModelLike] | None = ...,
    method: _MethodName | Iterable[_MethodName] | None = ...,
    gpu: GpuLike | Iterable[GpuLike] | None = ...,
    batch: int | None = ...,
    requests_per_s: float | None = ...,
    context: int | str | None = ...,
    kv_tokens: int | str | None = ...,
    temperature: float | None = ...,
    training_tokens: int | str | None = ...,
    **scenario: Unpack[_Scenario],
) -> Comparison:
    """Rank every pairing of `draft` (or else `method`) and `gpu`, each of which may be a list.

    With no drafter and no method, it takes the model's published drafters, or else every method's usual one.

    Example:
        ranking = specplan.compare(model="examples/qwen3-32b.json", gpu=["h100", "h200"])
        print(ranking.entries[0].method, ranking.entries[0].gpu)

    Keywords:
        model: The target: a config, a GGUF file, a model folder or a hub id.
        deployment: Your server: its launch command, a file that holds it, its log, its metrics or its address. May be repeated. Any other setting overrides it.
        draft: The drafter, from the same sources as the target.
        method: draft-model, eagle, eagle3, mtp, medusa, dflash, dspark, ngram, lookahead, layer-skip, expert-skip, pard, peagle, suffix. Default: read from the drafter.
        gpu: A name from `specplan gpus`, a cloud instance type, a profile file, or cpu. Default: the local GPU, else h100-sxm.
        batch: Requests in flight on one server.
        requests_per_s: Random arrivals at one server, in place of batch.
        context: Tokens cached for each sequence (32k works). Default: the prompt and half of the reply, else 2048.
        kv_tokens: The KV capacity that the engine logged, in place of specplan's estimate.
        temperature: Of the requests. It lowers typical acceptance.
        training_tokens: Tokens to train each drafter on, such as 2e9. Default: 3e12 for a draft model, 5e9 for a head.
        **scenario: The server, its load and its acceptance. `help` lists these keywords too.
    """

def design(
    *,
    model: ModelLike,
    draft: ModelLike | None = ...,
    method: _MethodName | None = ...,
    gpu: GpuLike | Iterable[GpuLike] | None = ...,
    batch: int | Iterable[int] | None = ...,
    context: int | str | Iterable[int | str] | None = ...,
    kv_tokens: int | str | None = ...,
    temperature: float | None = ...,
    vary: _VaryName | Iterable[_VaryName] | str | None = ...,
    fix: _VaryName | Iterable[_VaryName] | str | None = ...,
    parameter_tolerance: float | None = ...,
    min_kv_heads: int | None = ...,
    max_variants: int | None = ...,
    emit: StrPath | None = ...,
    **scenario: Unpack[_Scenario],
) -> Design:
    """Score the variants of `model` that have about the same number of parameters.

    Example:
        search = specplan.design(model="examples/llama-3.1-8b.json", gpu="h200", max_variants=50)
        print(search.variants[1].name, search.variants[1].gain)

    Keywords:
        model: The target: a config, a GGUF file, a model folder or a hub id.
        draft: The drafter, from the same sources as the target.
        method: draft-model, eagle, eagle3, mtp, medusa, dflash, dspark, ngram, lookahead, layer-skip, expert-skip, pard, peagle, suffix. Default: read from the drafter.
        gpu: A name from `specplan gpus`, a cloud instance type, a profile file, or cpu. Default: the local GPU, else h100-sxm.
        batch: Requests in flight on one server.
        context: Tokens cached for each sequence (32k works). Default: the prompt and half of the reply, else 2048.
        kv_tokens: The KV capacity that the engine logged, in place of specplan's estimate.
        temperature: Of the requests. It lowers typical acceptance.
        vary: Search only these axes: kv_heads, query_heads, head_dim, hidden_size, intermediate_size, layers, sliding_layers, mtp_layers, experts, top_k, shared_experts, linear_layers, latent_rank. Default: all.
        fix: Keep these axes as they are.
        parameter_tolerance: How far total and active parameters may each be from the original's: 0.03 or 3%.
        min_kv_heads: The fewest KV heads that a variant may have.
        max_variants: The most variants to score. Those nearest the original come first.
        emit: Write the Pareto set's configs in this folder.
        **scenario: The server, its load and its acceptance. `help` lists these keywords too.
    """

def inspect_model(model: str | PathLike[str] | Mapping[str, Any] | Any) -> Inspection:
    """Say what a config file, a GGUF file, a folder, a hub id, a dict or a transformers config describes.

    Example:
        print(specplan.inspect_model("examples/llama-3.1-70b.json").group_size)
    """

def predict_timings(
    path: str | PathLike[str], gpu: Profile | str | PathLike[str] | None = ...
) -> list[float]:
    """Seconds for each row of a kernel table, on `gpu` (a name, file or profile) or the GPU it names.

    Example:
        times_s = specplan.predict_timings("gemm.csv", gpu="h100")
    """

def profile_gpu(device: str | None = ...) -> Profile:
    """Measure `device` (cpu, cuda or cuda:N; by default the GPU, else the CPU), and save its profile.

    Example:
        profile = specplan.profile_gpu()
        plan = specplan.recommend(model="examples/qwen3-32b.json", method="eagle3", gpu=profile)
    """

def recommend(
    *,
    model: ModelLike,
    deployment: StrPath | Iterable[StrPath] | str | None = ...,
    draft: ModelLike | None = ...,
    method: _MethodName | None = ...,
    gpu: GpuLike | None = ...,
    batch: int | None = ...,
    requests_per_s: float | None = ...,
    context: int | str | None = ...,
    kv_tokens: int | str | None = ...,
    temperature: float | None = ...,
    **scenario: Unpack[_Scenario],
) -> Recommendation:
    """The draft length for one model, GPU and load.

    With a model alone it is the hardware's ceiling. With a drafter, a method or an acceptance, it is the
    length with the best predicted speedup.

    Example:
        plan = specplan.recommend(model="examples/qwen3-32b.json", method="eagle3", gpu="h200", batch=8)
        print(plan.draft_length, plan.speedup, plan.speedup_range)

    Keywords:
        model: The target: a config, a GGUF file, a model folder or a hub id.
        deployment: Your server: its launch command, a file that holds it, its log, its metrics or its address. May be repeated. Any other setting overrides it.
        draft: The drafter, from the same sources as the target.
        method: draft-model, eagle, eagle3, mtp, medusa, dflash, dspark, ngram, lookahead, layer-skip, expert-skip, pard, peagle, suffix. Default: read from the drafter.
        gpu: A name from `specplan gpus`, a cloud instance type, a profile file, or cpu. Default: the local GPU, else h100-sxm.
        batch: Requests in flight on one server.
        requests_per_s: Random arrivals at one server, in place of batch.
        context: Tokens cached for each sequence (32k works). Default: the prompt and half of the reply, else 2048.
        kv_tokens: The KV capacity that the engine logged, in place of specplan's estimate.
        temperature: Of the requests. It lowers typical acceptance.
        **scenario: The server, its load and its acceptance. `help` lists these keywords too.
    """

def schedule(
    *,
    model: ModelLike,
    deployment: StrPath | Iterable[StrPath] | str | None = ...,
    draft: ModelLike | None = ...,
    method: _MethodName | None = ...,
    gpu: GpuLike | None = ...,
    batch: int | None = ...,
    context: int | str | None = ...,
    kv_tokens: int | str | None = ...,
    temperature: float | None = ...,
    max_batch: int | None = ...,
    max_time_per_token_ms: float | None = ...,
    dynamic: bool | None = ...,
    **scenario: Unpack[_Scenario],
) -> Schedule:
    """The best draft length for each range of batch sizes.

    Example:
        plan = specplan.schedule(model="examples/qwen3-32b.json", method="eagle3", gpu="h200")
        print([(one.max_batch, one.draft_length) for one in plan.ranges])

    Keywords:
        model: The target: a config, a GGUF file, a model folder or a hub id.
        deployment: Your server: its launch command, a file that holds it, its log, its metrics or its address. May be repeated. Any other setting overrides it.
        draft: The drafter, from the same sources as the target.
        method: draft-model, eagle, eagle3, mtp, medusa, dflash, dspark, ngram, lookahead, layer-skip, expert-skip, pard, peagle, suffix. Default: read from the drafter.
        gpu: A name from `specplan gpus`, a cloud instance type, a profile file, or cpu. Default: the local GPU, else h100-sxm.
        batch: Requests in flight on one server.
        context: Tokens cached for each sequence (32k works). Default: the prompt and half of the reply, else 2048.
        kv_tokens: The KV capacity that the engine logged, in place of specplan's estimate.
        temperature: Of the requests. It lowers typical acceptance.
        max_batch: The largest batch to plan for.
        max_time_per_token_ms: A latency goal. Adds the largest batch that meets it.
        dynamic: Also simulate choosing each sequence's depth every round.
        **scenario: The server, its load and its acceptance. `help` lists these keywords too.
    """

def validate(
    *,
    output: str | Path | None = ...,
    model: ModelLike | None = ...,
    deployment: StrPath | Iterable[StrPath] | str | None = ...,
    draft: ModelLike | None = ...,
    method: _MethodName | None = ...,
    gpu: GpuLike | None = ...,
    batch: int | Iterable[int] | str | None = ...,
    context: int | str | None = ...,
    kv_tokens: int | str | None = ...,
    temperature: float | None = ...,
    prompts: StrPath | None = ...,
    max_new_tokens: int | str | None = ...,
    top_k: int | None = ...,
    top_p: float | None = ...,
    seed: int | None = ...,
    device: str | None = ...,
    draft_lengths: int | Iterable[int] | str | None = ...,
    repeats: int | None = ...,
    timed_prompts: int | None = ...,
    tolerance: float | None = ...,
    plan: StrPath | None = ...,
    random_weights: bool | None = ...,
    dynamic: bool | None = ...,
    audio: StrPath | Iterable[StrPath] | str | None = ...,
    baseline_url: StrPath | None = ...,
    speculative_url: StrPath | None = ...,
    baseline_from: StrPath | None = ...,
    served_model: str | None = ...,
    timeout_s: float | None = ...,
    launch: bool | None = ...,
    server_command: str | Iterable[str] | str | None = ...,
    server_args: str | Iterable[str] | str | None = ...,
    max_launches: int | None = ...,
    dry_run: bool | None = ...,
    save_profile: StrPath | None = ...,
    launch_dir: StrPath | None = ...,
    startup_timeout_s: float | None = ...,
    **scenario: Unpack[_Scenario],
) -> Validation:
    """Predict a speedup, measure it with our runner or on a serving engine, and compare the two.

    `output` gets JSON, or CSV or HTML by its suffix. If that fails, the report is returned with a warning.

    Example:
        report = specplan.validate(model="HuggingFaceTB/SmolLM2-135M-Instruct", method="ngram")
        print(report.verdict, report.reason)

    Keywords:
        model: The target: a config, a GGUF file, a model folder or a hub id.
        deployment: Your server: its launch command, a file that holds it, its log, its metrics or its address. May be repeated. Any other setting overrides it.
        draft: The drafter, from the same sources as the target.
        method: draft-model, eagle, eagle3, mtp, medusa, dflash, dspark, ngram, lookahead, layer-skip, expert-skip, pard, peagle, suffix. Default: read from the drafter.
        gpu: A name from `specplan gpus`, a cloud instance type, a profile file, or cpu. Default: the local GPU, else h100-sxm.
        batch: Batch sizes to run, as 1,8.
        context: Tokens cached for each sequence (32k works). Default: the prompt and half of the reply, else 2048.
        kv_tokens: The KV capacity that the engine logged, in place of specplan's estimate.
        temperature: The sampling temperature; 0 is greedy.
        prompts: A text file, one prompt a line, or JSONL. Default: a varied built-in set.
        max_new_tokens: New tokens for each prompt (validate on a CPU: 40).
        top_k: Sample among this many of the likeliest tokens.
        top_p: Sample among the likeliest tokens, up to this total probability.
        seed: The seed for sampling and for random prompts.
        device: cpu, cuda or cuda:N. Default: the GPU, if there is one.
        draft_lengths: Lengths to run, as 3,5,15. Default: the recommended, its neighbours and the tile's.
        repeats: Times to run each prompt.
        timed_prompts: How many prompts to time. Default: 8, or all of a short file.
        tolerance: How far a prediction may miss, as 0.15 or 15%.
        plan: Check a recommendation saved with --format json.
        random_weights: Build the models from their configs alone, and force the acceptance.
        dynamic: Also run with each sequence's depth chosen every round.
        audio: Transcribe this WAV, FLAC, MP3 or Ogg file with Whisper. May be repeated.
        baseline_url: An OpenAI-compatible server without speculation.
        speculative_url: The same model, served with speculation.
        baseline_from: A report of --baseline-url, measured earlier.
        served_model: The servers' name for the model. Default: ask them.
        timeout_s: Seconds to wait for a silent server.
        launch: Start --engine here, plain and speculative, and tune the draft length on it.
        server_command: The program to start in place of the engine's usual one.
        server_args: More flags for every server, as "--enforce-eager --seed 1".
        max_launches: The most servers to start, the plain one included.
        dry_run: Show the prediction and the commands, and start nothing.
        save_profile: Save the profile fitted to the launched engine here, for use as --gpu.
        launch_dir: A folder for the servers' logs. Default: one in specplan's data folder.
        startup_timeout_s: Seconds to wait for a server to become ready.
        **scenario: The server, its load and its acceptance. `help` lists these keywords too.
    """
