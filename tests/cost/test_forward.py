"""The forward pass, on a device whose clock counts bytes or FLOPs, against sums worked step by step."""

from dataclasses import replace

import numpy as np
import pytest

from specplan.core.dtypes import Dtype
from specplan.core.names import Origin
from specplan.cost import memory
from specplan.cost.device import OpTime
from specplan.cost.forward import forward
from specplan.cost.layout import Layout, divides
from specplan.cost.passes import Part, PassSize, PassTime, Prefill
from specplan.cost.placement import Placement
from specplan.cost.routing import active_experts, busiest_group, busiest_share
from specplan.cost.serving import Overheads, Serving
from specplan.engines.kernels import WELL_TUNED
from specplan.models.reader import read_config

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 4,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 1000,
}
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
MLA = LLAMA | {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 8,
    "first_k_dense_replace": 4,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
}


class Counter:
    """`memory_s` is the bytes that an op must read, and `compute_s` its FLOPs."""

    def linear(self, rows, inputs, outputs, weight):
        return OpTime(0, inputs * outputs * weight.bytes_per_weight, 2 * rows * inputs * outputs)

    def attention(self, kernel, heads, batch, query_tokens, context):
        flops = 2 * batch * query_tokens * heads.query_heads * context * (heads.key_dim + heads.value_dim)
        return OpTime(0, batch * context * heads.kv_heads * heads.entry_bytes, flops)

    def experts(self, rows, active, inputs, width, gated, weight, routing):
        weights = (3 if gated else 2) * inputs * width
        return OpTime(0, active * weights * weight.bytes_per_weight, 2 * rows * weights)

    def all_reduce(self, message_bytes, gpus):
        return message_bytes

    def all_to_all(self, sent_bytes, gpus):
        return sent_bytes

    def small_ops(self, count, moved_bytes):
        return moved_bytes


def placement(kv_dtype=Dtype.BF16, **layout):
    return Placement(Counter(), WELL_TUNED, Serving(Overheads(), Origin.ASSUMED), Layout(**layout), kv_dtype)


def parts(config, batch=1, tokens=1, context=999, **changes):
    model = read_config(config, "test")
    return forward(placement(**changes), model, PassSize(batch, tokens, context, tokens)).parts


def test_a_dense_step_reads_each_weight_and_cache_entry_once():
    step = parts(LLAMA, batch=3)
    layer = 512 * (512 + 2 * 128) + 512 * 512 + 3 * 512 * 1024
    assert step[Part.LINEAR].memory_s == 4 * layer * 2
    assert step[Part.HEAD].memory_s == 512 * 1000 * 2
    assert step[Part.ATTENTION].memory_s == 4 * 3 * 1000 * (2 * 2 * 64) * 2
    assert Part.COMMUNICATION not in step


def test_linear_flops_equal_torchs_count_for_the_real_model():
    torch = pytest.importorskip("torch")
    from torch.utils.flop_counter import FlopCounterMode
    from transformers import LlamaConfig, LlamaForCausalLM

    model = LlamaForCausalLM(LlamaConfig(**LLAMA))
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(torch.zeros(2, 6, dtype=torch.long))
    ours = parts(LLAMA, batch=2, tokens=6, context=0)
    counted = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    assert ours[Part.LINEAR].compute_s + ours[Part.HEAD].compute_s == counted


@pytest.mark.parametrize(("tp", "group", "kv_heads"), [(1, 4, 2), (2, 4, 1), (4, 2, 1), (8, 1, 1)])
def test_kv_heads_are_replicated_beyond_their_number(tp, group, kv_heads):
    model, where = read_config(LLAMA, "test"), placement(tp=tp)
    assert where.group_size(model.main_attention) == group
    assert memory.sequence_bytes(where, model, 100) == 4 * 100 * kv_heads * 2 * 64 * 2
    weights = 512 * (512 / tp + 2 * 64 * kv_heads) + (512 * 512 + 3 * 512 * 1024) / tp
    assert parts(LLAMA, tp=tp)[Part.LINEAR].memory_s == 4 * weights * 2


def test_only_sizes_that_divide_the_heads_are_valid():
    model = read_config(LLAMA | {"num_attention_heads": 12, "num_key_value_heads": 3, "head_dim": 64}, "test")
    assert [tp for tp in range(1, 13) if divides(model, tp)] == [1, 3, 6, 12]


def test_each_layer_reduces_its_hidden_state_twice():
    logits = 5 * 1000 * 2 / 2
    assert parts(LLAMA, tokens=5, tp=2)[Part.COMMUNICATION].total_s == 4 * 2 * 5 * 512 * 2 + logits


def test_a_latent_cache_is_whole_on_every_gpu():
    for tp in (1, 8):
        assert parts(MLA, tp=tp)[Part.ATTENTION].memory_s == 4 * 1000 * 576 * 2


def test_a_quantised_cache_is_read_at_its_own_width():
    assert parts(LLAMA, kv_dtype=Dtype.FP8)[Part.ATTENTION].memory_s == 4 * 1000 * 2 * 2 * 64


def test_a_window_caps_what_is_read_and_kept():
    config = LLAMA | {"model_type": "mistral", "sliding_window": 128}
    entry = 2 * 2 * 64 * 2
    assert parts(config, context=50_000)[Part.ATTENTION].memory_s == 4 * 128 * entry
    assert parts(config, context=9)[Part.ATTENTION].memory_s == 4 * 10 * entry
    assert memory.sequence_bytes(placement(), read_config(config, "test"), 50_000) == 4 * 128 * entry


def test_sparse_attention_reads_again_for_every_verified_token():
    config = MLA | {"model_type": "deepseek_v32", "index_topk": 64, "index_n_heads": 4, "index_head_dim": 128}
    read = parts(config, tokens=5, context=9997)[Part.ATTENTION].memory_s
    assert read == 4 * (10_000 * 128 + 5 * 64 * 576 * 2)


def test_cross_attention_reads_the_encoder_whatever_the_context():
    whisper = {"model_type": "whisper", "d_model": 384, "decoder_layers": 4, "decoder_attention_heads": 6}
    read = parts(whisper | {"max_source_positions": 1500}, context=99)[Part.ATTENTION].memory_s
    assert read == 4 * (100 + 1500) * 2 * 384 * 2


def test_verifying_touches_more_experts_even_at_batch_one():
    expert = 3 * 512 * 1024 * 2
    assert parts(MIXTRAL)[Part.EXPERTS].memory_s == pytest.approx(4 * 2 * expert)
    assert parts(MIXTRAL, tokens=4)[Part.EXPERTS].memory_s == pytest.approx(4 * 8 * (1 - 0.75**4) * expert)
    assert parts(MIXTRAL, batch=500)[Part.EXPERTS].memory_s == pytest.approx(4 * 8 * expert)


def test_expert_parallelism_waits_for_the_busiest_gpu():
    def read(batch, **changes):
        return parts(MIXTRAL, batch=batch, tp=4, **changes)[Part.EXPERTS].memory_s

    assert read(1, ep=4) > 1.5 * read(1)
    assert read(500, ep=4) == pytest.approx(read(500))


def test_routing_formulas_agree_with_a_simulation():
    random = np.random.default_rng(0)
    chosen = random.random((2000, 12, 64)).argsort(axis=-1) < 4  # [trial, token, expert]
    touched = chosen.any(axis=1)
    active = active_experts(64, 4, batch=3, tokens=4)
    assert active == pytest.approx(touched.sum(axis=1).mean(), rel=0.01)
    busiest = touched.reshape(2000, 8, 8).sum(axis=-1).max(axis=-1).mean()
    assert active * busiest_share(active, 8, 64) == pytest.approx(busiest, rel=0.05)


def test_a_hybrid_keeps_and_writes_a_state_for_each_drafted_position():
    model = read_config({"model_type": "mamba2", "num_hidden_layers": 2}, "test")
    one = memory.sequence_bytes(placement(), model, 100)
    assert memory.sequence_bytes(placement(), model, 100_000) == one
    assert memory.sequence_bytes(placement(), model, 100, drafted=3) == 4 * one
    assert forward(placement(), model, PassSize(1, 4, 100, 4)).part_s(Part.STATE) == (1 + 4) * one


def test_weights_in_memory_are_the_parameters_at_their_width():
    for config in (LLAMA, MIXTRAL, LLAMA | {"tie_word_embeddings": True}):
        model = read_config(config, "test")
        assert memory.weight_bytes(Layout(), model) == 2 * model.parameters


def test_rows_are_padded_to_a_captured_graph():
    padding = replace(placement(), serving=Serving(Overheads(), Origin.ASSUMED, graph_step=8))
    load = PassSize(np.array([1.0, 8, 9, 16]), 1, 100, 1)
    flops = forward(padding, read_config(LLAMA, "test"), load).parts[Part.LINEAR].compute_s
    assert (flops / flops[0]).tolist() == [1, 8, 16, 16]


def test_a_chunk_of_prefill_shares_the_weight_reads_and_adds_its_own_arithmetic():
    model = read_config(LLAMA, "test")
    plain = forward(placement(), model, PassSize(3, 1, 999, 1)).parts
    mixed = forward(placement(), model, PassSize(3, 1, 999, 1, Prefill(1, 99, 950))).parts
    assert mixed[Part.LINEAR].memory_s == plain[Part.LINEAR].memory_s
    assert mixed[Part.LINEAR].compute_s == plain[Part.LINEAR].compute_s * (3 + 99) / 3
    assert mixed[Part.ATTENTION].compute_s == plain[Part.ATTENTION].compute_s * (3 + 99) / 3
    assert mixed[Part.HEAD] == plain[Part.HEAD]


def test_a_prompt_is_read_with_mla_expanded_into_ordinary_heads():
    size = PassSize(1, 199, 900, 1, reads_prompts=True)
    attention = forward(placement(), read_config(MLA, "test"), size).parts[Part.ATTENTION]
    assert attention.compute_s == 4 * 2 * 199 * 8 * 1000 * (192 + 128)


def test_with_data_parallel_attention_a_gpu_holds_whole_heads_for_its_own_sequences():
    shared, parallel = (parts(MLA, batch=400, tp=4, attention_dp=groups) for groups in (1, 4))
    busiest = busiest_group(400, 4)
    assert parallel[Part.ATTENTION].memory_s == pytest.approx(shared[Part.ATTENTION].memory_s * busiest / 400)
    assert parallel[Part.LINEAR].memory_s == parts(MLA)[Part.LINEAR].memory_s
    assert Part.COMMUNICATION not in parallel


def test_experts_serve_every_groups_tokens_which_are_gathered_or_sent_to_them():
    gathered, sent = (parts(MIXTRAL, batch=400, tp=4, ep=ep, attention_dp=4) for ep in (1, 4))
    assert gathered[Part.EXPERTS] == parts(MIXTRAL, batch=400, tp=4)[Part.EXPERTS]
    group_bytes = busiest_group(400, 4) * 512 * 2
    assert gathered[Part.COMMUNICATION].total_s == pytest.approx(4 * 4 * group_bytes)
    assert sent[Part.COMMUNICATION].total_s == pytest.approx(
        4 * 2 * 2 * group_bytes
    )  # two experts, both ways


@pytest.mark.parametrize(("sequences", "groups"), [(1, 8), (8, 8), (480, 8), (4096, 32)])
def test_the_busiest_group_is_near_that_of_random_draws(sequences, groups):
    draws = np.random.default_rng(0).multinomial(sequences, [1 / groups] * groups, 2000)
    assert busiest_group(sequences, groups) == pytest.approx(draws.max(axis=1).mean(), rel=0.1)


def test_a_time_below_the_first_is_replaced_by_it_part_for_part():
    linear, attention = np.array([5.0, 4, 6]), np.array([2.0, 2.5, 1.5])
    time = PassTime({Part.LINEAR: OpTime(linear, 1.0, 0.0), Part.ATTENTION: OpTime(attention, 0.0, 0.0)})
    assert time.at_least_first(True).part_s(Part.LINEAR).tolist() == [5, 5, 6]
    assert time.at_least_first(True).total_s.tolist() == [7, 7, 7.5]
    assert time.at_least_first(False).total_s.tolist() == [7, 6.5, 7.5]
