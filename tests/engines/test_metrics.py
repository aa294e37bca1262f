"""Each source describes the same run where it can: 1,000 rounds of 3, accepted 70%, 40% and 20% deep."""

import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specplan import SpecplanError
from specplan.engines.readers.acceptance import read_acceptance

RATES = [0.7, 0.4, 0.2]


def counters(prefix, labels, rounds, drafted, accepted_at, verified_at=()):
    def sample(name, value, position=None):
        pairs = ",".join(filter(None, [labels, position is not None and f'position="{position}"']))
        return f"{prefix}:spec_decode_{name}_total{f'{{{pairs}}}' if pairs else ''} {float(value)}\n"

    return "".join(
        [
            f"# TYPE {prefix}:spec_decode_num_drafts_total counter\n",
            sample("num_drafts", rounds),
            f"{prefix}:spec_decode_num_drafts_created 1.79e+09\n",
            sample("num_draft_tokens", drafted),
            sample("num_accepted_tokens", sum(accepted_at)),
            *(sample("num_accepted_tokens_per_pos", n, i) for i, n in enumerate(accepted_at)),
            *(sample("num_verified_tokens_per_pos", n, i) for i, n in enumerate(verified_at)),
        ]
    )


def vllm_line(rounds, rates, engine=0):
    accepted, drafted = round(rounds * sum(rates)), rounds * len(rates)
    return (
        f"\x1b[1;36m(APIServer pid=7)\x1b[0;0m INFO 12-01 10:00:00 [metrics.py:101] Engine {engine:03d}: "
        f"SpecDecoding metrics: Mean acceptance length: \x1b[32m{1 + sum(rates):.2f}\x1b[0m, "
        "Accepted throughput: 9.00 tokens/s, Drafted throughput: 20.00 tokens/s, "
        f"Accepted: {accepted} tokens, Drafted: {drafted} tokens, Verified: {drafted} tokens, "
        f"Per-position acceptance rate: {', '.join(f'{rate:.3f}' for rate in rates)}, "
        f"Avg Draft acceptance rate: {100 * accepted / drafted:.1f}%\n"
    )


def sglang_line(running, length, rate):
    return (
        f"[2026-12-01 10:00:00 TP0] Decode batch, #running-req: {running}, #token: 900, "
        f"accept len: {length:.2f}, accept rate: {rate:.2f}, cap len: 9.00, cuda graph: True\n"
    )


VLLM_METRICS = counters("vllm", 'engine="0",model_name="a} 5"', 900, 2700, [650, 380, 190]) + counters(
    "vllm", 'engine="1",model_name="a} 5"', 100, 300, [50, 20, 10]
)
VLLM_LOG = vllm_line(800, [0.75, 0.45, 0.25]) + "INFO other\n" + vllm_line(200, [0.5, 0.2, 0], engine=1)
BENCH = {
    "spec_decode_acceptance_rate": 43.33,
    "spec_decode_acceptance_length": 2.3,
    "spec_decode_num_drafts": 1000,
    "spec_decode_draft_tokens": 3000,
    "spec_decode_accepted_tokens": 1300,
    "spec_decode_per_position_acceptance_rates": RATES,
}
RESPONSES = [
    {"meta_info": {"spec_num_proposed_drafts": 2700, "spec_correct_drafts_histogram": [250, 250, 200, 200]}},
    {"meta_info": {"spec_num_proposed_drafts": 300, "spec_correct_drafts_histogram": [50, 50]}},
]
OLD_LLAMA_LOG = "draft acceptance rate = 0.43333 (  650 accepted /  1500 generated)\n" * 2
FULL_CURVES = {
    "vllm metrics": VLLM_METRICS,
    "collected metrics": VLLM_METRICS.replace("vllm:", "ray_vllm_"),
    "two scrapes": counters("vllm", 'engine="0",model_name="a} 5"', 9, 27, [1, 1, 1]) + VLLM_METRICS,
    "llama.cpp metrics": counters("llamacpp", "", 1000, 3000, [700, 400, 200]),
    "vllm log": VLLM_LOG,
    "docker log": "\n".join(json.dumps({"log": line}) for line in VLLM_LOG.splitlines(keepends=True)),
    "exported log": json.dumps([{"text": line} for line in VLLM_LOG.splitlines()], indent=2),
    "exported log on one line": json.dumps([{"text": line} for line in VLLM_LOG.splitlines()]),
    "log that starts with its settings": '{\n  "port": 8000\n}\n' + VLLM_LOG,
    "log cut off": VLLM_LOG + vllm_line(500, [0.9, 0.8, 0.7]).split(", 0.800")[0],
    "log pasted from a web page": VLLM_LOG.replace(" ", "\xa0"),
    "bench in Markdown": f"```json\n{json.dumps(BENCH, indent=2)}\n```",
    "bench": json.dumps(BENCH),
    "bench, indented": json.dumps(BENCH, indent=2),
    "bench summary": "Acceptance rate (%):  43.33\nAcceptance length:  2.30\nDrafts:   1000  \n"
    "Draft tokens:  3000\nAccepted tokens:  1300\n  Position 0:  70.00\n  Position 1:  40.00\n"
    "  Position 2:  20.00\n",
    "responses in a list": json.dumps(RESPONSES, indent=1),
    "responses a line": "\n".join(map(json.dumps, RESPONSES)),
    "responses printed": "\n".join(map(repr, RESPONSES)),
    "responses through jq": "\n".join(json.dumps(item, indent=2) for item in RESPONSES),
    "bare histograms": '{"spec_correct_drafts_histogram": [250, 250, 200, 200]}\n'
    '{"spec_correct_drafts_histogram": [50, 50]}',
    "vllm stream": 'data: {"metrics": {"speculative_decoding": '
    '{"acceptance_histogram": [300, 300, 200, 200]}}}',
    "llama.cpp log": "slot print_timing: id  0 | task 0 | draft acceptance = 0.43333 ( 1300 accepted /  3000 "
    "generated), mean len =  2.30\n"
    "slot print_timing: id  0 | task 0 |  acc per pos = (0.700, 0.400, 0.200)\n",
}
MEANS = {
    "sglang log": sglang_line(3, 2.5, 0.5) + sglang_line(1, 1.7, 0.2333),
    "older sglang log, whose rate counts the bonus": sglang_line(1, 2.3, 2.3 / 4),
    "sglang gauges": 'sglang:spec_accept_length{dp_rank="0"} 2.3\n'
    'sglang:spec_accept_length{dp_rank="1"} 0.0\n'
    'sglang:spec_num_steps{dp_rank="0"} 3.0\nsglang:spec_num_draft_tokens{dp_rank="0"} 4.0\n',
    "sglang dflash": "server_args=ServerArgs(speculative_num_steps=1, speculative_num_draft_tokens=4)\n"
    "Decode batch. #running-req: 1, accept len: 2.30, cuda graph: True",
    "sglang bench": json.dumps({"accept_length": 2.3, "server_info": {"speculative_num_steps": 3}}),
    "older llama.cpp log": OLD_LLAMA_LOG + "statistics draft-simple: #calls(b,g,a) = 2 1000 1000, "
    "#gen drafts = 1000, #acc drafts = 700, #gen tokens = 3000, #acc tokens = 1300, dur(b,g,a) = 0, 1, 0 ms",
    "llama.cpp timings": '{"timings": {"predicted_n": 2301, "draft_n": 3000, "draft_n_accepted": 1300}}',
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("metrics") / "source.txt"

    def run(text, draft_length=None, encoding="utf-8"):
        path.write_text(text, encoding=encoding)
        return read_acceptance(str(path), draft_length)

    return run


@pytest.mark.parametrize("name", [*FULL_CURVES, *MEANS])
def test_every_source_gives_the_same_figures(name, read):
    found = read((FULL_CURVES | MEANS)[name])
    assert found.accept_length == pytest.approx(2.3)
    assert found.draft_length == pytest.approx(3)
    assert found.accepted_per_drafted == pytest.approx(1300 / 3000)
    assert found.per_position == (pytest.approx(RATES) if name in FULL_CURVES else [])
    assert found.drafting_share == 1


def test_a_log_saved_by_powershell(read):
    found = read(VLLM_LOG.replace("\n", "\r\n"), encoding="utf-16")
    assert (found.rounds, found.source[:8]) == (1000, "vLLM log")


def test_under_a_schedule_a_position_counts_only_where_it_was_verified(read):
    scheduled = ("vllm", "", 1000, 1200, [700, 40, 20, 0])
    assert read(counters(*scheduled, [1000, 100, 100, 0])).per_position == pytest.approx(RATES)
    assert "look too poor" in read(counters(*scheduled)).warnings[0]


def test_steps_without_a_draft_are_counted_where_the_source_allows(read):
    traffic = 'vllm:generation_tokens_total 5310\nvllm:request_success_total{finished_reason="stop"} 10\n'
    assert read(VLLM_METRICS + traffic).drafting_share == 0.25
    timings = read('{"predicted_n": 5301, "draft_n": 3000, "draft_n_accepted": 1300}', draft_length=3)
    assert (timings.drafting_share, timings.accept_length) == (0.25, 2.3)


def test_a_source_without_rounds_leaves_the_length_open_or_takes_the_given_one(read):
    assert (read(OLD_LLAMA_LOG).draft_length, read(OLD_LLAMA_LOG).accept_length) == (None, None)
    assert read(OLD_LLAMA_LOG, draft_length=3).accept_length == 2.3
    assert read(VLLM_LOG, draft_length=7).draft_length == 3


def test_doubtful_sources_warn(read):
    two_models = VLLM_METRICS + counters("vllm", 'model_name="b"', 10, 30, [1, 1, 1])
    assert "pooled" in read(two_models).warnings[0]
    assert "only 10 rounds" in read(vllm_line(10, RATES)).warnings[0]
    tree = "speculative_num_steps=5, speculative_num_draft_tokens=8\n" + sglang_line(1, 3.1, 0.3)
    assert (read(tree).draft_length, read(tree).tree_tokens) == (5, 8)


def test_nothing_accepted_is_a_measurement(read):
    found = read(vllm_line(500, [0, 0, 0]))
    assert (found.accept_length, found.per_position, found.rounds) == (1, [0, 0, 0], 500)


def test_our_own_reports(read):
    stored = {"source": "validate", "per_position": RATES, "rounds": 1000}
    report = {"schema_version": 1, "runs": [{"accept_length": 9}], "acceptance": stored}
    assert read(json.dumps(report, indent=2)).per_position == RATES
    with pytest.raises(SpecplanError, match="Upgrade specplan"):
        read(json.dumps(report | {"schema_version": 3}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hello\n", "holds no acceptance figures"),
        ("vllm:num_requests_running 0\n", "vLLM metrics, but none about speculation"),
        ("llamacpp:n_decode_total 4\n", "give the server's log"),
        (counters("vllm", "", 0, 0, [0]), "nothing was drafted"),
        (counters("vllm", "", 10, 30, [40]), "only 30 drafted"),
        (counters("vllm", "", 10, 30, [20]), "more often than it was drafted"),
        (counters("vllm", "", 10, 30, [5]).replace("30.0", "NaN"), "not a number"),
        ("vllm:spec_decode_num_drafts_total 5\n", "lack some"),
        ("sglang:spec_accept_length 0.0\n", "while requests are running"),
        ("sglang:spec_accept_length 9\nsglang:spec_num_steps 3\n", "impossible at a draft length of 3"),
        (json.dumps(BENCH)[:-20], "not valid JSON"),
        (json.dumps(BENCH | {"spec_decode_draft_tokens": "many"}), "spec_decode_draft_tokens does not hold"),
        ('{"schema_version": 1, "candidates": [{"accept_length": 3}]}', "no measured acceptance"),
    ],
)
def test_refusals_name_the_cause(text, message, read):
    with pytest.raises(SpecplanError, match=message):
        read(text)


@given(st.sampled_from(sorted((FULL_CURVES | MEANS).values())), st.data())
def test_a_damaged_source_is_read_or_refused(read, text, data):
    start = data.draw(st.integers(0, len(text)))
    damaged = text[:start] + data.draw(st.sampled_from(["", "0", "9999", "-", "\n"])) + text[start + 3 :]
    try:
        found = read(damaged)
    except SpecplanError:
        return
    assert found.per_position == sorted(found.per_position, reverse=True)


def test_a_large_log_is_streamed(tmp_path):
    path = tmp_path / "large.log"
    path.write_text(("INFO " + "request received " * 60 + "\n") * 8000 + VLLM_LOG)
    tracemalloc.start()
    found = read_acceptance(str(path))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.rounds == 1000
    assert peak_bytes < path.stat().st_size / 8


@pytest.mark.parametrize("lost", [4, 80])
def test_positions_that_were_cut_off_give_way_to_the_totals(lost, read):
    found = read(counters("vllm", "", 1000, 3000, [700, 400, 200])[:-lost])
    assert (found.per_position, found.accept_length, found.draft_length) == ([], 2.3, 3)
    assert "do not add up" in found.warnings[0]


def test_a_histogram_that_stops_early_accepted_nothing_deeper(read):
    found = read('{"spec_correct_drafts_histogram": [300, 300, 400]}', draft_length=4)
    assert (found.per_position, found.draft_length) == ([0.7, 0.4, 0, 0], 4)
