"""A round, against sums worked from single passes."""

from dataclasses import replace

import numpy as np
import pytest

from specplan.core.settings import Scenario
from specplan.cost.forward import forward
from specplan.cost.passes import PassSize
from specplan.cost.serving import Overheads
from specplan.setup.resolve import resolve
from specplan.speculation.drafter import Draft
from specplan.speculation.round import speculative_round

BATCH, CONTEXT, DEPTH = 6, 3000, 4


@pytest.fixture
def server(examples):
    """Llama 70B drafted by Llama 8B, with these overheads and no others."""

    def build(**overheads):
        models = {"model": str(examples / "llama-3.1-70b.json"), "draft": str(examples / "llama-3.1-8b.json")}
        built = resolve(Scenario(**models, gpu="h200", tp=2)).server
        serving = replace(built.placement.serving, overheads=Overheads(**overheads))
        placement = replace(built.placement, serving=serving)
        return replace(built, placement=placement, draft_placement=placement)

    return build


def round_s(server, depth=DEPTH):
    return float(speculative_round(server, Draft(depth, depth + 1), BATCH, CONTEXT).total_s)


def pass_s(server, network, tokens, logits):
    return float(forward(server.placement, network, PassSize(BATCH, tokens, CONTEXT, logits)).total_s)


def test_a_round_is_its_draft_passes_and_its_verify_pass(server):
    bare = server()
    draft = bare.drafter.held[0].network
    # The first draft pass reads the five tokens just verified, and each of the other three reads one.
    drafting_s = pass_s(bare, draft, 5, 1) + 3 * pass_s(bare, draft, 1, 1)
    assert round_s(bare) == pytest.approx(drafting_s + pass_s(bare, bare.target, 5, 5))
    assert round_s(bare, depth=0) == pytest.approx(pass_s(bare, bare.target, 1, 1))


@pytest.mark.parametrize(
    ("overhead", "in_a_round", "in_a_step"),
    [
        ("step_s", 1, 1),
        ("sequence_s", BATCH, BATCH),
        ("round_s", 1, 0),
        ("draft_pass_s", DEPTH, 0),
        ("token_s", BATCH * DEPTH, 0),
        ("layer_s", 80 + DEPTH * 32, 80),
        ("tree_pass_s", 0, 0),
    ],
)
def test_each_overhead_is_paid_so_many_times(server, overhead, in_a_round, in_a_step):
    bare, paying = server(), server(**{overhead: 1e-3})
    assert round_s(paying) - round_s(bare) == pytest.approx(1e-3 * in_a_round, abs=1e-9)
    assert round_s(paying, 0) - round_s(bare, 0) == pytest.approx(1e-3 * in_a_step, abs=1e-9)


def test_a_draft_pass_waits_for_a_host_that_launches_its_layers_slowly(server):
    bare = server()
    alone_s = pass_s(bare, bare.drafter.held[0].network, 2, 1)
    waited_s = np.hypot(alone_s, 32 * 1e-3) - alone_s
    assert round_s(server(layer_launch_s=1e-3), 1) - round_s(bare, 1) == pytest.approx(waited_s)
