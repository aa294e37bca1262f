"""The attention kernels, several of which more than one engine uses.

The figures were read from the source of vLLM 0.36.0, SGLang 1.0.1,
FlashAttention 2.8.4 and 4.0, FlashInfer 0.7.8, FlashMLA and llama.cpp. Tiles are for a head size of 128.
"""

from specplan.cost.attention_kernel import AttentionKernel

FA2_PAGED = AttentionKernel("FlashAttention-2", (64,), packs=False, split_kv_tokens=1)
FA3 = AttentionKernel("FlashAttention-3", (128,))
FA3_VLLM = AttentionKernel("FlashAttention-3", (64, 128))
FA3_MLA = AttentionKernel("FlashAttention-3 MLA", (64,))
FA4 = AttentionKernel("FlashAttention-4", (128,))
FLASHINFER = AttentionKernel("FlashInfer", (16, 64, 128))
FLASHINFER_HOPPER = AttentionKernel("FlashInfer fa3", (128,), packs=False, split_kv_tokens=1)
FLASHINFER_MLA = AttentionKernel("FlashInfer MLA", (64,))
FLASHMLA = AttentionKernel("FlashMLA", (64,))
XQA = AttentionKernel("XQA", (32,))
XQA_HOPPER = AttentionKernel("XQA", (32, 64))
TRTLLM_GEN = AttentionKernel("trtllm-gen", (8, 16, 32, 64, 128))
TRTLLM_GEN_MLA = AttentionKernel("trtllm-gen MLA", (8, 16, 32, 64), packs=False, token_per_block=True)
# Its public timings show that it never splits the context.
TRTLLM_MLA = AttentionKernel("TensorRT-LLM MLA", (64,), split_kv_tokens=0)
TRITON = AttentionKernel("Triton", (16,), split_kv_tokens=8, most_splits=16, portable=True)
TRITON_MLA = AttentionKernel("Triton MLA", (16,), split_kv_tokens=8, portable=True)
# These two verify with a prefill kernel.
TRITON_EXTEND = AttentionKernel("SGLang's Triton", (64,), packs=False, split_kv_tokens=1, last_resort=True)
ROCM_PAGED = AttentionKernel("ROCm's paged attention", (64,), packs=False, split_kv_tokens=1)
TRITON_VERIFY = AttentionKernel("SGLang's Triton", (16,), packs=False, last_resort=True)
AITER = AttentionKernel("AITER", (16, 32, 64, 128))  # its tiles are assumed
LLAMA_CPP = AttentionKernel("llama.cpp MMA", (8, 16, 32, 64))
SDPA = AttentionKernel("PyTorch SDPA", (64, 128), packs=False)
RUNNER = AttentionKernel("specplan's attention", (64, 128))
WELL_TUNED = AttentionKernel("a well-tuned kernel", (16, 32, 64, 128))
