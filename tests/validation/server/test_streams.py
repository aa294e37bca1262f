"""From events to times, counts and differences, on small written-out streams."""

import pytest

from specplan import SpecplanError
from specplan.engines.readers.prometheus import Scrape
from specplan.validation.report import Divergence
from specplan.validation.server.lossless import compare_replies, logit_gap, reply_hash
from specplan.validation.server.measure import _from_metrics, decode_time_s
from specplan.validation.server.reply import Mark, read_events, reply_of


def chunk(text, **more):
    return {"choices": [{"delta": {"content": text}}], **more}


def usage(tokens, **more):
    return (99, {"choices": [], "usage": {"completion_tokens": tokens}, **more})


def test_llama_cpp_totals_give_each_step_even_with_a_chunk_for_each_token():
    # Seconds, tokens, drafted, accepted: prefill, a plain step, rounds that accept 2 and 0 of 2, a last one.
    states = [
        (1, 1, 0, 0),
        (2, 2, 0, 0),
        (4, 3, 2, 2),
        (4.01, 4, 2, 2),
        (4.02, 5, 2, 2),
        (6, 6, 4, 2),
        (7, 7, 5, 2),
    ]
    keys = ("predicted_n", "draft_n", "draft_n_accepted")
    events = [
        (time_s, chunk("a", timings=dict(zip(keys, totals, strict=True)))) for time_s, *totals in states
    ]
    reply = reply_of([*events, usage(7)], 0, "server")
    assert reply.marks == [(1, 1), (2, 2), (4.02, 5), (6, 6)]
    found = reply.tally.acceptance("server")
    assert (found.per_position, found.rounds, found.drafting_share) == ([0.5, 0.5], 2, pytest.approx(2 / 3))


def test_timings_only_at_the_end():
    timings = {"predicted_n": 9, "draft_n": 12, "draft_n_accepted": 4}
    reply = reply_of(
        [(1, chunk("a")), (2, chunk("bbbb")), (3, chunk("cccc")), usage(9, timings=timings)], 0, ""
    )
    assert reply.marks == [(1, 1), (2, 5), (3, 9)]
    assert (reply.tally.drafted, reply.tally.accepted, reply.tally.steps) == (12, 4, 4)


def test_a_stream_without_usage_is_refused_rather_than_counted_in_chunks():
    with pytest.raises(SpecplanError, match="include_usage"):
        reply_of([(1, chunk("a")), (2, chunk("b"))], 0, "server")


@pytest.mark.parametrize(
    ("lines", "message"),
    [(['{"choices": []}'], "did not stream"), (['data: {"choi'], "not JSON"), ([], "dropped the stream")],
)
def test_broken_streams(lines, message):
    with pytest.raises(SpecplanError, match=message):
        read_events(lines, "server")


def test_another_requests_prefill_and_a_thinning_batch_are_not_timed():
    stalled = [Mark(1, 1), Mark(10, 2), Mark(12, 3), Mark(14, 4), Mark(16, 5)]
    late = [Mark(10, 1), Mark(12, 2), Mark(14, 3), Mark(16, 4), Mark(16.5, 5), Mark(17, 6)]
    assert decode_time_s([stalled, late]) == 2


def test_replies_that_never_overlap_are_timed_one_by_one():
    assert decode_time_s([[Mark(0, 1), Mark(4, 3)], [Mark(10, 1), Mark(18, 3)]]) == 3


def test_logit_gap_is_taken_at_the_token_where_the_texts_part():
    choices = [("I", {"I": -0.1, "A": -3}), (" the", {" the": -1, " them": -1.25, " a": -4})]
    assert logit_gap(choices, "I the cat", "I them all") == 0.25
    assert logit_gap(choices, "I the cat", "I zebra") == 3
    assert logit_gap(choices, "A b", "A c") is None


def test_a_rare_difference_without_logits_is_left_open():
    plain = [f"{number} and so on" for number in range(8)]
    compared = compare_replies([], ["0 or", *plain[1:]], list(map(reply_hash, plain)), plain, None)
    assert compared == ([Divergence(prompt=0, position=2)], None)


def test_the_tokens_of_a_tool_call_are_timed_like_any_others():
    def call(**function):
        return {"choices": [{"delta": {"tool_calls": [{"id": "random", "function": function}]}}]}

    events = [(1, call(name="go")), (2, call(arguments='{"a"')), (3, call(arguments=": 1}")), usage(5)]
    reply = reply_of(events, 0, "server")
    assert (reply.text, reply.marks) == ('go{"a": 1}', [(1, 1), (2, 3), (3, 5)])


def test_the_steps_of_a_wave_with_no_draft_count():
    def scrape(drafts, accepted):
        counts = {"drafts": drafts, "draft_tokens": 4 * drafts, "accepted_tokens": accepted}
        return Scrape(f"vllm:spec_decode_num_{name}_total {count}" for name, count in counts.items())

    drafting = _from_metrics(scrape(0, 0), scrape(20, 40), 140, None)
    idle = _from_metrics(scrape(20, 40), scrape(20, 40), 100, None)
    assert ((drafting + idle).steps, (drafting + idle).rounds) == (200, 20)
