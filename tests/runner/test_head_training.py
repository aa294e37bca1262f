"""Heads trained here, in plain torch and their published layouts, are accepted far above chance."""

import json
from functools import cache

import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.llama import modeling_llama as llama

from specplan.runner.decoder import generate
from specplan.runner.records import Options
from specplan.runner.replay import replay
from specplan.runner.sampling import Sampling
from tests.runner import tiny, tiny_heads

TARGET = {"initializer_range": 0.08}  # simple enough to be learnt in a second
HIDDEN, PROMPT, TOKENS, DEPTH, STEPS = 32, 4, 20, 2, 120
CHANCE = 1 / tiny.VOCAB


@cache
@torch.no_grad()
def corpus():
    """The target's own texts, its hidden states for them, and prompts that were not trained on."""
    prompts = torch.randint(tiny.VOCAB, (272, PROMPT), generator=torch.Generator().manual_seed(0))
    source, seen = tiny.source(**TARGET), prompts[16:]
    texts = source.generate(
        seen, attention_mask=torch.ones_like(seen), max_new_tokens=TOKENS, do_sample=False
    )
    return (
        texts,
        torch.stack(source(texts, output_hidden_states=True).hidden_states, 2),
        prompts[:16].tolist(),
    )


def train(head):
    texts, states, _ = corpus()
    optimizer = torch.optim.Adam(head.parameters(), 0.01)
    for _ in range(STEPS):
        batch = torch.randint(len(texts), (16,))
        optimizer.zero_grad()
        head.loss(texts[batch], states[batch]).backward()
        optimizer.step()


def accepted_shares(method, folder, config, weights):
    """By position, in real decoding. Replaying the same text must count the same rounds."""
    target, prompts = tiny.model(**TARGET), corpus()[2]
    head = tiny_heads.load(method, tiny_heads.save(folder, config, weights), target)
    result = generate(target, head, prompts, Options(TOKENS, DEPTH, batch=16))
    assert result.outputs == generate(target, None, prompts, Options(TOKENS, batch=16)).outputs
    counts = torch.tensor([count for entry in result.rounds for count in entry.accepted])
    assert replay(target, head, prompts, result.outputs, DEPTH, Sampling()).acceptance(DEPTH).rounds == len(
        counts
    )
    return [float((counts > position).float().mean()) for position in range(DEPTH)]


class Medusa(nn.ModuleList):
    def __init__(self):
        def head():
            block = nn.ModuleDict({"linear": nn.Linear(HIDDEN, HIDDEN)})
            return nn.ModuleList([block, nn.Linear(HIDDEN, tiny.VOCAB, bias=False)])

        super().__init__(head() for _ in range(DEPTH))

    def loss(self, texts, states):
        x = states[:, PROMPT - 1 :, -1]
        return sum(
            F.cross_entropy(
                output(x + F.silu(block.linear(x)))[:, :-ahead].mT, texts[:, PROMPT - 1 + ahead :]
            )
            for ahead, (block, output) in enumerate(self, 2)
        )


class Eagle3(nn.Module):
    """With a draft vocabulary of every token that the target wrote."""

    def __init__(self, config):
        super().__init__()
        kept = corpus()[0][:, PROMPT:].unique()
        self.register_buffer("t2d", torch.isin(torch.arange(tiny.VOCAB), kept))
        self.register_buffer("d2t", kept - torch.arange(len(kept)))
        self.fc, self.lm_head = (
            nn.Linear(3 * HIDDEN, HIDDEN, bias=False),
            nn.Linear(HIDDEN, len(kept), bias=False),
        )
        self.midlayer, self.norm = llama.LlamaDecoderLayer(config, 0), llama.LlamaRMSNorm(HIDDEN)
        self.midlayer.hidden_norm, self.rotary = (
            llama.LlamaRMSNorm(HIDDEN),
            llama.LlamaRotaryEmbedding(config),
        )
        for name, outputs in (("q_proj", HIDDEN), ("k_proj", 16), ("v_proj", 16)):
            setattr(self.midlayer.self_attn, name, nn.Linear(2 * HIDDEN, outputs, bias=False))

    def loss(self, texts, states):
        layer, x, loss = self.midlayer, self.fc(states.flatten(2)), 0
        for ahead in range(1, DEPTH + 1):
            x, embeddings = x[:, :-1], tiny.source(**TARGET).model.embed_tokens(texts[:, ahead:]).detach()
            inputs = torch.cat([layer.input_layernorm(embeddings), layer.hidden_norm(x)], -1)
            x = x + layer.self_attn(inputs, self.rotary(x, torch.arange(x.shape[1])[None]), None)[0]
            x = x + layer.mlp(layer.post_attention_layernorm(x))
            labels = (self.t2d.cumsum(0) - 1)[texts[:, PROMPT + ahead :]]
            loss += F.cross_entropy(self.lm_head(self.norm(x))[:, PROMPT - 1 : -1].mT, labels)
        return loss


def check_training(method, folder, config, head):
    before = accepted_shares(method, folder, config, head.state_dict())
    train(head)
    after = accepted_shares(method, folder, config, head.state_dict())
    assert before[0] < 5 * CHANCE
    assert after[0] > 20 * CHANCE
    assert after[1] > 10 * CHANCE


def test_medusa(tmp_path):
    torch.manual_seed(0)
    check_training("medusa", tmp_path, {"medusa_num_heads": DEPTH}, Medusa())


def test_eagle3(tmp_path):
    config = tiny.config(num_hidden_layers=1, attn_implementation="sdpa")
    corpus()
    torch.manual_seed(0)
    head = Eagle3(config)
    own = {"draft_vocab_size": len(head.d2t), "eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
    check_training("eagle3", tmp_path, json.loads(config.to_json_string()) | own, head)
