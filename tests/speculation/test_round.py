"""A round, against sums worked from single passes."""

from dataclasses import replace

import numpy as np
import pytest

from specplan.core.settings import Scenario
from specplan.cost.forward import forward
from specplan.cost.graphs import GraphMode, Graphs, launches_s
from specplan.cost.passes import Part, PassSize, Prefill
from specplan.cost.serving import Overheads
from specplan.setup.resolve import resolve
from specplan.speculation.drafter import Draft
from specplan.speculation.round import launch_wait_s, speculative_round
from specplan.speculation.server import Errors
from specplan.speculation.uncertainty import round_doubt
from specplan.speculation.widths import Widths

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


def with_serving(server, **changes):
    placement = replace(server.placement, serving=replace(server.placement.serving, **changes))
    return replace(server, placement=placement, draft_placement=placement)


def waited_s(alone_s, launches_s):
    return (alone_s**4 + launches_s**4) ** 0.25 - alone_s


@pytest.mark.parametrize(
    ("graphs", "draft_launches", "verify_launches"),
    [
        (Graphs(), 0, 0),
        (Graphs(draft=GraphMode.PIECEWISE), 32, 0),
        (Graphs(verify=GraphMode.PIECEWISE), 0, 80),
        (Graphs(verify=GraphMode.NONE), 0, 3 * 80),
        (Graphs(most_tokens=2 * BATCH - 1, raised=False), 0, 3 * 80),
        (Graphs(most_tokens=2 * BATCH, raised=False), 0, 0),
        (Graphs(most_tokens=1), 0, 0),
    ],
)
def test_a_pass_outside_a_full_graph_waits_for_the_host(server, graphs, draft_launches, verify_launches):
    bare, slow = server(), with_serving(server(layer_launch_s=1e-3), graphs=graphs)
    drafting_s = waited_s(pass_s(bare, bare.drafter.held[0].network, 2, 1), draft_launches * 1e-3)
    verifying_s = waited_s(pass_s(bare, bare.target, 2, 2), verify_launches * 1e-3)
    assert round_s(slow, 1) - round_s(bare, 1) == pytest.approx(drafting_s + verifying_s)
    assert round_s(slow, 0) == pytest.approx(round_s(bare, 0))


def test_a_step_with_a_prompt_has_its_own_mode_and_no_raised_limit(server):
    slow = with_serving(
        server(layer_launch_s=1e-3), graphs=Graphs(prefill=GraphMode.PIECEWISE, most_tokens=512)
    )
    for tokens, launches in ((512 - BATCH, 80), (513 - BATCH, 3 * 80)):
        size = PassSize(BATCH, 1, CONTEXT, 1, prefill=Prefill(1, tokens, 0))
        assert launch_wait_s(slow.placement, slow.target, size, 0.05) == pytest.approx(
            waited_s(0.05, launches * 1e-3)
        )


def test_a_recurrent_layer_costs_more_to_launch_and_its_accepted_state_may_be_copied(data):
    model = data / "configs/Qwen--Qwen3.5-27B.json"
    hybrid = resolve(Scenario(model=str(model), gpu="h200")).server
    assert launches_s(GraphMode.PIECEWISE, hybrid.target, 1, 10) == 64 + 48 * 10

    def state_s(server, batch, tokens):
        size = PassSize(batch, tokens, CONTEXT, tokens)
        return forward(server.placement, server.target, size).parts[Part.STATE].memory_s

    # One read and four writes, and then one more of each: as many as six tokens need without the copy.
    copying = with_serving(hybrid, commits_state=True)
    assert state_s(copying, BATCH, 4) == pytest.approx(state_s(hybrid, BATCH, 6))
    assert state_s(copying, BATCH, 1) == state_s(hybrid, BATCH, 1)


def test_a_range_widens_with_the_hosts_share_and_with_each_class():
    longer, shorter = round_doubt(Errors(host=np.log(3)), np.array(0.5), 0, 0.1)
    assert (np.exp(longer), shorter) == pytest.approx((0.9 + 0.1 * 3, 0))
    widths = Widths(added=1, any_server=0.03, sparse=0.04, several_gpus=0.12, amd=0.84)
    classes = [(0, 0, 0), (1, 0, 0), (1, 1, 0), (1, 1, 1)]
    assert [widths.whole(*one) for one in classes] == pytest.approx([0.03, 0.05, 0.13, 0.85])
