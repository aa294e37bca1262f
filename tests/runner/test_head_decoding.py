"""Heads and lookahead in the decoding loop: lossless, with a cache that stays true, and fit for a graph."""

import itertools
from dataclasses import replace

import pytest
import torch

from specplan.runner import rounds
from specplan.runner.decoder import Decoder, generate
from specplan.runner.drafters.drafter import Proposal
from specplan.runner.drafters.lookahead import Lookahead
from specplan.runner.records import Forced, Options
from specplan.runner.tree import DraftTree
from tests.runner import test_sampling, tiny, tiny_heads
from tests.runner.test_cuda import needs_cuda, on_gpu
from tests.runner.tiny import PROMPTS

TREE = DraftTree.of([-1, 0, 0, 1, 2, 2, 3, 5], [0, 0, 1, 0, 0, 1, 0, 0])
METHODS = [*tiny_heads.METHODS, "lookahead"]
TEXT = [5, 9, 2, 20, 5, 13, 2, 7, 11]


def drafter_for(method, target, **changes):
    return Lookahead() if method == "lookahead" else tiny_heads.at_random(method, target, **changes)


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "deepseek_v3"])
@pytest.mark.parametrize("method", METHODS)
def test_greedy_output_is_transformers(method, family):
    target, depths = tiny.model(family), itertools.cycle([3, 0, 1, 0, 0, 0, 2])
    drafter = drafter_for(method, target)
    varied = Options(20, 3, batch=3, policy=lambda rows: [next(depths) for _ in rows])
    assert generate(target, drafter, PROMPTS, varied).outputs == tiny.expected(family)
    if drafter.has_logits:
        assert generate(target, drafter, PROMPTS, Options(20, tree=TREE, batch=4)).outputs == tiny.expected(
            family
        )


def test_forced_drafts_reach_as_many_experts_as_distinct_tokens_would(monkeypatch):
    target = tiny.model("qwen3_moe")
    drafter = drafter_for("eagle3", target)
    monkeypatch.setattr(type(drafter), "propose", lambda _, rows, draft: draft.tokens[:, 1:].fill_(7))
    (output,) = generate(target, drafter, [TEXT], Options(4, 4, forced=Forced([1.0] * 4))).outputs
    assert len(set(output)) == 4


@pytest.mark.parametrize("method", METHODS)
def test_sampled_output_follows_the_target(method):
    """Where there is a draft vocabulary, it lacks half of the tokens."""
    reduced = {"draft_vocab_size": 2} if method in ("eagle3", "dspark", "medusa") else {}
    drafter = drafter_for(method, tiny.model(**test_sampling.SHAPE), **reduced)
    assert test_sampling.p_value(drafter, draft_length=2) > 0.001


@pytest.fixture
def drafts(monkeypatch):
    """Each call of `choose`: the depth, the logits, and the draft's tokens afterwards."""
    calls, choose = [], Proposal.choose

    def watched(self, depth, logits):
        chosen = choose(self, depth, logits)
        calls.append((depth, logits.clone(), self.tokens.clone()))
        return chosen

    monkeypatch.setattr(Proposal, "choose", watched)
    return calls


@pytest.mark.parametrize("shape", ["chain", "tree", "pauses"])
@pytest.mark.parametrize("name", ["eagle3-deep", "mtp", "dflash", "dspark"])
def test_every_round_drafts_as_a_fresh_cache_would(name, shape, drafts, monkeypatch):
    """Rows of different lengths, prefilled in parts, that accept none, some and all, and change places."""
    monkeypatch.setattr(rounds, "PREFILL_TOKENS", 3)
    target = tiny.ours(tiny_heads.stored_source())
    head, prompts, pauses = (
        tiny_heads.stored(name, target),
        [TEXT, TEXT[:2], TEXT[3:]],
        itertools.cycle([3, 0, 0]),
    )
    settings = {
        "chain": {"draft_length": 3},
        "tree": {"tree": TREE},
        "pauses": {"draft_length": 3, "policy": lambda rows: [next(pauses)] * len(rows)},
    }[shape]
    result = generate(target, head, prompts, Options(10, batch=2, forced=Forced([0.8, 0.6, 0.3]), **settings))
    tree, played = (
        settings.get("tree", DraftTree.chain(3)),
        [entry for entry in result.rounds if any(entry.depths)],
    )
    path = tree.path(tree.size - 1)
    for number, entry in enumerate(played):
        levels = drafts[3 * number : 3 * number + 3]
        for row, (prompt, context) in enumerate(zip(entry.prompts, entry.contexts, strict=True)):
            text = (prompts[prompt] + result.outputs[prompt])[:context] + levels[-1][2][row, path].tolist()
            seen = [x[row, (path[d - 1] - tree.level(d - 1).start) % x.shape[1]] for d, x, _ in levels]
            fresh = tiny_heads.logits_after(target, head, text, context + 1, 3)
            torch.testing.assert_close(torch.stack(seen), fresh, atol=2e-4, rtol=1e-4)
    assert {0, 3} <= {count for entry in played for count in entry.accepted}


@pytest.mark.pretend_card
@pytest.mark.usefixtures("card")
@pytest.mark.parametrize("method", METHODS)
def test_replayed_steps_draft_what_eager_ones_do(method):
    """With forced acceptance, the drafts are the output."""
    target = on_gpu("llama")
    drafter = drafter_for(method, target, **({} if method == "mtp" else {"draft_vocab_size": 20}))
    options = Options(10, 2, batch=2, forced=Forced([0.9, 0.6]))
    eager = generate(target, drafter, PROMPTS[2:], replace(options, graphs=False)).outputs
    decoder = Decoder(target, drafter, PROMPTS[2:], options)
    assert decoder.run().outputs == eager
    assert decoder.uses_graphs


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("method", METHODS)
def test_on_a_gpu(method):
    target = on_gpu("llama")
    decoder = Decoder(target, drafter_for(method, target), PROMPTS, Options(20, 3, batch=3))
    assert decoder.run().outputs == tiny.expected()
    assert decoder.uses_graphs
