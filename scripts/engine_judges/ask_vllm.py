"""vLLM's own parser, config checks and choice of attention backend, with no GPU."""

# ruff: noqa: E402 (the stand-ins come before the engine)

from typing import Any

import torch

from scripts.engine_judges.stand_ins import judge, pretend_cuda, stand_in

pretend_cuda()
stand_in(
    "vllm._C vllm._C_stable_libtorch vllm._moe_C_stable_libtorch vllm._flashmla_C vllm._flashmla_extension_C "
    "vllm._flashkda_C vllm._deepselect_C vllm.vllm_flash_attn._vllm_fa2_C vllm.vllm_flash_attn._vllm_fa3_C "
    "flashinfer flashinfer_cubin nixl"
)

import vllm.platforms
from vllm.platforms.cuda import NonNvmlCudaPlatform


class Platform(NonNvmlCudaPlatform):
    @classmethod
    def device_count(cls) -> int:
        return 64


_look_up = type(torch.ops._C).__getattr__


def _compiled(namespace: Any, name: str) -> Any:
    """The compiled library says yes to each question of what it supports, and has every other operator."""
    if namespace.name != "_C" or name.startswith("__"):
        return _look_up(namespace, name)
    return (lambda *_: True) if "support" in name else torch.ops.aten.add


vllm.platforms._current_platform = Platform()
type(torch.ops._C).__getattr__ = _compiled
_empty = torch.empty  # some backends allocate a workspace as they are imported
torch.empty = lambda *size, device=None, **rest: _empty(
    *size, device="meta" if device == "cuda" else device, **rest
)
torch.library.register_fake = lambda *_, **__: lambda function: function

from vllm.config import VllmConfig, set_current_vllm_config
from vllm.config.compilation import decode_cudagraph_capture_max_tokens
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.models import registry
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.attention.selector import get_attn_backend
from vllm.v1.kv_cache_interface import AttentionSpec, get_kv_quant_mode
from vllm.v1.spec_decode.dynamic.utils import build_dynamic_sd_schedule_lookup

PARSER = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
registry._run_in_subprocess = lambda function: function()


def _attention(config: VllmConfig) -> dict[str, Any]:
    """What the model's attention layers would ask for, and the graphs that their backend then allows."""
    model, cache = config.model_config, config.cache_config.cache_dtype
    text, size = model.hf_text_config, model.get_head_size()
    sparse = any(hasattr(text, key) for key in ("index_topk", "indexer_budget", "sparse_attention_config"))
    if hasattr(text, "o_lora_rank") or (sparse and not model.use_mla):
        return {}  # the model's own code has its backend
    with set_current_vllm_config(config):
        backend = get_attn_backend(
            size,
            model.dtype,
            cache,
            use_mla=model.use_mla,
            has_sink=text.model_type == "gpt_oss",
            use_sparse=sparse,
            use_mm_prefix=model.is_mm_prefix_lm,
            num_heads=model.get_num_attention_heads(config.parallel_config),
        )
        layer = AttentionSpec(
            block_size=16,
            num_kv_heads=model.get_num_kv_heads(config.parallel_config),
            head_size=size,
            dtype=model.dtype,
            kv_quant_mode=get_kv_quant_mode(cache),
        )
        support = backend.get_builder_cls().get_cudagraph_support(config, layer)
    mode = config.compilation_config.resolve_cudagraph_mode_and_sizes(
        support, backend.get_name(), config.uniform_decode_query_len
    )
    return {"backend": backend.get_name(), "graphs": mode.decode_mode().name.lower()}


def _lengths(config: VllmConfig) -> list[int]:
    """The draft length at each batch from 1."""
    drafting, requests = config.speculative_config, config.scheduler_config.max_num_seqs
    if drafting is None or drafting.num_speculative_tokens_per_batch_size is None:
        return [config.num_speculative_tokens] * requests
    schedule = drafting.num_speculative_tokens_per_batch_size
    return build_dynamic_sd_schedule_lookup(schedule, requests, drafting.num_speculative_tokens)[1:]


def ask(arguments: list[str]) -> dict[str, Any]:
    engine_args = AsyncEngineArgs.from_cli_args(PARSER.parse_args(["--model", *arguments]))
    config = engine_args.create_engine_config(UsageContext.OPENAI_API_SERVER)
    model, graphs, drafting = config.model_config, config.compilation_config, config.speculative_config
    cache, lookup = config.cache_config.cache_dtype, drafting and drafting.method == "ngram"
    return _attention(config) | {
        "cache": str(model.dtype) if cache == "auto" else cache,
        "fraction": config.cache_config.resolved_gpu_memory_utilization,
        "step_tokens": config.scheduler_config.max_num_batched_tokens,
        "context_limit": model.max_model_len,
        "graph_requests": max(graphs.decode_cudagraph_capture_request_sizes or [0]),
        "graph_tokens": decode_cudagraph_capture_max_tokens(graphs),
        "match": f"{drafting.prompt_lookup_min}-{drafting.prompt_lookup_max}" if lookup else None,
        "lengths": _lengths(config),
    }


if __name__ == "__main__":
    judge("vllm", ask)
