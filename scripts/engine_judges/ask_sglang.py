"""SGLang's own parser and config checks, with no GPU."""

# ruff: noqa: E402 (the stand-ins come before the engine)

from typing import Any

import torch
from transformers import AutoImageProcessor, AutoProcessor, AutoTokenizer  # noqa: F401 (while they are real)

from scripts.engine_judges.stand_ins import card, judge, pretend_cuda, stand_in

pretend_cuda()
stand_in("soundfile sgl_kernel flashinfer cutlass cuda.bindings deep_gemm deep_ep")

from sglang.srt import utils

for probes in (utils, utils.device):
    probes.is_cuda = probes.is_flashinfer_available = lambda: True
    probes.get_nvgpu_memory_capacity = lambda: card.memory_bytes / 2**20
    probes.get_device_sm = lambda *_: 10 * card.capability[0] + card.capability[1]
    probes.get_device_capability = lambda *_: card.capability
    probes.get_device_name = lambda *_: card.name
torch.version.cuda = "13.0"

from sglang.srt.arg_groups.model_override_base import model_config_of, resolved_view
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.server_args import prepare_server_args
from sglang.srt.speculative.adaptive_spec_params import _load_adaptive_config


def _lengths(view: Any) -> list[int]:
    """The draft length at each batch from 1, in one attention group."""
    batches = range(1, view.max_running_requests // view.attn_dp_size + 1)
    if view.speculative_adaptive:
        _, entries = _load_adaptive_config(view.speculative_adaptive_config)
        return [entries[max(low for low in entries if low <= n)]["candidate_steps"][0] for n in batches]
    tree = (view.speculative_eagle_topk or 1) > 1
    length = view.speculative_num_steps if tree else (view.speculative_num_draft_tokens or 1) - 1
    return [length] * len(batches)


def ask(arguments: list[str]) -> dict[str, Any]:
    args = prepare_server_args([*arguments, "--device", "cuda"])
    args.resolve_once()
    args.check_server_args()
    view, model = resolved_view(args), model_config_of(args)
    if path := view.speculative_draft_model_path:  # as the drafter's worker reads it
        ModelConfig.from_server_args(
            args, model_path=path, is_draft_model=True, context_length=model.context_len
        )
    graphs = view.cuda_graph_config.decode
    return {
        "backend": view.decode_attention_backend or view.attention_backend,
        "graphs": "none" if graphs.backend == "disabled" else graphs.backend,
        "cache": str(model.dtype) if view.kv_cache_dtype == "auto" else view.kv_cache_dtype,
        "fraction": round(view.mem_fraction_static, 3),
        "step_tokens": view.chunked_prefill_size,
        "context_limit": model.context_len,
        "graph_requests": graphs.max_bs,
        "lengths": _lengths(view),
    }


if __name__ == "__main__":
    judge("sglang", ask)
