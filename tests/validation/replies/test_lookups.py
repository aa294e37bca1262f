"""Each engine's lookup, against its own code or a plain loop, one step at a time."""

import numpy as np
import pytest

from specplan.core.methods import Method
from specplan.engines.table import all_engines, get_engine
from specplan.validation.replies.lookups import look_up
from specplan.validation.replies.steps import walk
from specplan.validation.replies.tokens import Tokens
from tests.validation.replies.texts import replies, steps_taken

PAIRS = replies(0, 12)


def replayed(engine, method, pairs=PAIRS, release=None):
    rules = [get_engine(engine).lookup(Method(method), length, release) for length in range(1, 17)]
    texts = [Tokens(np.array(prompt + reply), len(prompt)) for prompt, reply in pairs]
    return walk(list(look_up(rules, texts)))


def first_of_the_longest(text, length, sizes):
    for size in reversed(sizes):
        for end in range(size, len(text)):
            if text[end - size : end] == text[-size:]:
                return text[end : end + length]
    return []


def ngram_simple(text, length):
    size, history = min(3, length), text[:-1]
    for end in range(len(history) - 1, size, -1):
        if history[end - size : end] == text[-size:]:
            draft = history[end : end + length]
            return draft if len(draft) >= size else []
    return []


def transformers_lookup(text, length):
    import torch
    from transformers.generation.candidate_generator import PromptLookupCandidateGenerator

    lookup = PromptLookupCandidateGenerator(
        num_output_tokens=length, max_matching_ngram_size=4, max_length=999
    )
    return lookup.get_candidates(torch.tensor([text]))[0][0, len(text) :].tolist()


def runner_lookup(text, length):
    from specplan.runner.drafters.untrained import Ngram

    return Ngram().continuation(text, length)


@pytest.mark.parametrize(
    ("engine", "release", "propose"),
    [
        ("vllm", (0, 32), lambda text, length: first_of_the_longest(text, length, range(2, 5))),
        ("trtllm", None, lambda text, length: first_of_the_longest(text, length, range(1, 40))),
        ("llama.cpp", None, ngram_simple),
        ("transformers", None, transformers_lookup),
        ("specplan", None, runner_lookup),
    ],
)
def test_a_replay_takes_the_steps_of_a_run(engine, release, propose):
    steps = replayed(engine, "ngram", PAIRS[:6], release).starts.sum(1)
    for length in (1, 2, 5, 16):
        assert steps[length - 1] == steps_taken(PAIRS[:6], lambda text: propose(text, length))  # noqa: B023


@pytest.mark.parametrize(("engine", "method"), [("vllm", "suffix"), ("sglang", "ngram")])
def test_a_shared_lookup_copies_an_earlier_reply(engine, method):
    reply = list(range(10, 60))
    steps = replayed(engine, method, [([1, 2], reply), ([1, 2], reply)])
    assert steps.starts[3, :49].sum() == 49
    assert steps.starts[3, 49:].sum() == 10  # 49 tokens, 5 in a step
    assert replayed("vllm", "ngram", [([1, 2], reply)] * 2).accepted.sum() == 0


def test_sglang_sees_only_the_end_of_a_prompt():
    quoted = list(range(10, 60))
    for gap, copies in ((900, True), (1100, False)):
        pair = (quoted + list(range(1000, 1000 + gap)), quoted)
        assert replayed("sglang", "ngram", [pair]).accepted.any() == copies


def test_every_engine_that_copies_text_has_a_rule():
    for engine in all_engines().values():
        for method in {Method.NGRAM, Method.SUFFIX} & set(engine.limits.methods):
            assert engine.lookup(method, 3, None).match


@pytest.mark.parametrize(
    ("engine", "method", "counted", "tolerance"),
    [
        ("vllm", "ngram", {3: 395, 8: 338}, 0),
        ("vllm", "suffix", {3: 324, 8: 256}, 0),
        ("sglang", "ngram", {1: 446, 3: 320, 8: 261, 16: 241}, 0.02),
    ],
)
def test_the_steps_are_those_of_the_engines_own_code(engine, method, counted, tolerance):
    """Counted on PAIRS by vLLM 0.36's kernels in Triton's interpreter, and by SGLang 1.0.1's trie.

    SGLang adds a step's tokens to its trie one step late, which the replay leaves out.
    """
    steps = replayed(engine, method).starts.sum(1)
    assert {length: steps[length - 1] for length in counted} == pytest.approx(counted, rel=tolerance)
