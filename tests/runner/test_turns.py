"""Ways of decoding that share one cache must each do exactly what they would do alone."""

import random
from collections import defaultdict

import pytest

from specplan.core.methods import Method
from specplan.runner.batch import Batch
from specplan.runner.decoder import Decoder
from specplan.runner.drafters.lookahead import Lookahead
from specplan.runner.drafters.untrained import DraftModel, Ngram, layer_skip
from specplan.runner.records import Options
from specplan.runner.rounds import Rounds
from specplan.runner.tree import DraftTree
from specplan.runner.turns import Turns
from tests.runner import tiny
from tests.runner.test_cuda import on_gpu
from tests.runner.test_head_decoding import drafter_for
from tests.runner.tiny import PROMPTS

DRAFTERS = {
    "draft-model": lambda target: DraftModel(tiny.model("llama", 0.02)),
    "layer-skip": layer_skip,
    "ngram": lambda target: Ngram(),
    "lookahead": lambda target: Lookahead(),
    "eagle3": lambda target: drafter_for(Method.EAGLE3, target),
    "dflash": lambda target: drafter_for(Method.DFLASH, target),
}


@pytest.fixture
def proposals(monkeypatch):
    """What each decoder drafted for each prompt. Outputs alone would hide a drafter's wrong state."""
    seen, step = defaultdict(lambda: defaultdict(list)), Decoder.step

    def recording(self):
        played = step(self)
        for row, (index, depth) in enumerate(zip(played.prompts, played.depths, strict=True)):
            if index < len(PROMPTS):
                seen[self][index].append(self._rounds._tokens[row, : 1 + depth].tolist())
        return played

    monkeypatch.setattr(Decoder, "step", recording)
    return seen


@pytest.mark.parametrize("name", DRAFTERS)
def test_lanes_in_any_order_match_transformers_and_draft_as_they_do_alone(name, proposals):
    target, order = tiny.model(), random.Random(0)
    drafter = DRAFTERS[name](target)
    ways = [Options(20, length, batch=3) for length in (0, 1, 3)]
    if drafter.has_logits:
        ways.append(Options(20, 2, DraftTree.of([-1, 0, 0, 1, 2], [0, 0, 1, 0, 0]), batch=3))
    turns = Turns(target, drafter, PROMPTS, ways)
    for first in (0, 3):
        turns.load(first)
        while unfinished := [lane for lane in turns.lanes if lane.progress < 1]:
            assert len(turns.step(order.choice(unfinished)).prompts) == 3
    for lane, way in zip(turns.lanes, ways, strict=True):
        assert lane.generation.outputs == tiny.expected()
        alone = Decoder(target, drafter, PROMPTS, way)
        alone.run()
        assert len(proposals[lane]) == len(PROMPTS)
        assert proposals[lane] == proposals[alone]


def test_all_lanes_share_one_cache_and_a_repeated_prompt_is_prefilled_once(monkeypatch):
    target, calls = tiny.model(), []
    for owner, name in ((Batch, "new_cache"), (Rounds, "prefill")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, name=name, real=real: calls.append(name) or real(*a))
    turns = Turns(target, Ngram(), PROMPTS[:2], [Options(4, length, batch=500) for length in range(4)])
    turns.load(0)
    for lane in turns.lanes:
        turns.step(lane)
    assert calls == ["new_cache", "prefill", "prefill"]


@pytest.mark.pretend_card
@pytest.mark.usefixtures("card")
def test_captured_steps_see_the_cache_that_was_put_back():
    target, drafter = on_gpu("qwen2"), DraftModel(on_gpu("qwen2", 0.02))
    turns = Turns(target, drafter, PROMPTS, [Options(20, length, batch=2) for length in (0, 2)])
    for first in (0, 2):
        turns.load(first)
        while (lane := min(turns.lanes, key=lambda lane: lane.progress)).progress < 1:
            turns.step(lane)
    for lane in turns.lanes:
        assert (lane.generation.outputs, lane.why_no_graphs) == (tiny.expected("qwen2"), None)
