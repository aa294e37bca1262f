"""Sources as the programs print them: older releases, routers, terminals' transcripts and pasted tables."""

import json

import pytest

import specplan
from specplan.engines.readers.acceptance import read_acceptance


@pytest.fixture
def read(tmp_path):
    def read(text, draft_length=None):
        (tmp_path / "source").write_text(text)
        return read_acceptance(str(tmp_path / "source"), draft_length)

    return read


def vllm_interval(seconds=10):
    return (
        "Engine 000: Avg generation throughput: 230.0 tokens/s\n"
        f"SpecDecoding metrics: Mean acceptance length: 2.30, Accepted throughput: {1300 / seconds:.2f} "
        "tokens/s, Accepted: 1300 tokens, Drafted: 3000 tokens, Per-position acceptance rate: 0.7, 0.4, 0.2\n"
    )


def llama_request(accepted, prefix=""):
    return (
        f"{prefix}eval time = 9000.00 ms / {accepted + 1001} tokens\n"
        f"{prefix}draft acceptance = 0.5 ({accepted} accepted / 3000 generated), "
        f"mean len = {1 + accepted / 1000:.2f}\n"
    )


def chunk(steps, finish_reason):
    timings = {"predicted_n": 1 + 2.3 * steps, "draft_n": 3 * steps, "draft_n_accepted": 1.3 * steps}
    reply = {"choices": [{"delta": {}, "finish_reason": finish_reason}], "timings": timings}
    return f"data: {json.dumps(reply)}\n\n"


LM_STUDIO = {
    "usage": {"completion_tokens": 2300},
    "stats": {"total_draft_tokens_count": 3000, "accepted_draft_tokens_count": 1300},
}
SAME_FIGURES = {
    "early V1": "SpecDecoding metrics: Draft acceptance rate: 43.3%, Accepted: 1300 tokens, Drafted: 3000",
    "positions only": "Acceptance length: 2.30\n Position 0: 70.00\n Position 1: 40.00\n Position 2: 20.00",
    "offline example": "acceptance at token 0:0.70\nacceptance at token 1:0.40\nacceptance at token 2:0.20",
    "offline example with the bonus": "".join(
        f"acceptance at token {index}:{rate:.2f}\n" for index, rate in enumerate([1, 0.7, 0.4, 0.2])
    ),
    "SGLang's batch benchmark": "batch size: 1\nacc_length: 2.30 \n",
    "trtllm-bench": "[DAR] MINIMUM: 0.20\n[DAR] AVERAGE: 0.43\n[AL] MINIMUM: 1.60\n[AL] AVERAGE: 2.30\n",
    "mtp-bench.py": "  code_python   pred= 231 draft= 300 acc= 130 rate=0.433 tok/s=21.6\n" * 9,
    "speed_bench.py": "category  samples  accept_rate\ncoding  5  0.8000\noverall  10  0.4333\n",
    "LM Studio's log": f"[INFO] Generated prediction: {json.dumps(LM_STUDIO, indent=2)}\n[INFO] Done\n",
    "a transcript": f"$ curl localhost:1234 | jq\n{json.dumps(LM_STUDIO, indent=2)}\n",
}


@pytest.mark.parametrize("name", SAME_FIGURES)
def test_every_form_gives_the_same_share(name, read):
    assert read(SAME_FIGURES[name], 3).accepted_per_drafted == pytest.approx(1.3 / 3, abs=1e-3)


def test_an_idle_hour_is_not_counted_as_steps_without_a_draft(read):
    assert read(vllm_interval() * 2 + vllm_interval(3600)).drafting_share == pytest.approx(1)


def test_running_totals_in_a_stream_count_once(read):
    assert read(chunk(100, None) + chunk(500, None) + chunk(1000, "stop")).rounds == 1000


@pytest.mark.parametrize(
    "log",
    [
        llama_request(2400, "[53409] ") + llama_request(600, "[55335] "),
        f"loading model 'a.gguf'\n{llama_request(2400)}loading model 'b.gguf'\n{llama_request(600)}",
    ],
)
def test_two_models_of_llama_server_are_not_pooled(log, read):
    found = read(log)
    assert found.accept_length == pytest.approx(1.6)
    assert "cannot be pooled" in found.warnings[0]


def test_a_lookups_limit_is_not_the_drafters(read):
    settings = (
        "common_speculative: - n_max=3, n_min=0, p_min=0.00\ncommon_speculative: - n_match=24, n_max=64\n"
    )
    found = read(settings + llama_request(1300))
    assert (found.draft_length, found.gated_length) == (3, None)


def test_totals_with_one_count_of_calls(read):
    found = read("statistics ngram_mod: #calls = 800, #gen drafts = 40, #gen tokens = 960, #acc tokens = 720")
    assert (found.accept_length, found.drafting_share) == (19, 0.05)


def test_a_command_over_several_lines(read):
    flags = ["algorithm EAGLE3", "num-steps 5", "eagle-topk 8", "num-draft-tokens 32"]
    found = read("".join(f" --speculative-{flag} \\\n" for flag in flags) + "accept len: 3.45\n" * 9)
    assert found.draft_length == 5
    assert found.tree_tokens == 32


def vllm_table(accepted):
    return f"Drafts: 1000\nDraft tokens: 3000\nAccepted tokens: {accepted}\n"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("'speculative_config': {'rejection_sample_method': 'synthetic'}\n" + vllm_interval(), "simulate"),
        ("SGLANG_SIMULATE_ACC_LEN=3\naccept len: 3.00, accept rate: 0.67", "simulate"),
        ("llama-server --spec-synth-len 2.3\n" + llama_request(1300), "simulate"),
        ("llama-server --spec-type ngram-mod,draft-mtp\n" + llama_request(1300), "together"),
        ("Decode batch, #running-req: 1, accept len: 3.90, accept rate: 0.97", "only 40 rounds"),
        ("Decode batch, #running-req: 9, accept len: 4.10, accept rate: 0.10", "If they were a tree"),
        (vllm_table(2400) + vllm_table(300), "1.30 and 3.40"),
    ],
)
def test_doubts_are_said(text, words, read):
    assert words in read(text).warnings[0]


def test_a_lookups_rare_long_drafts_are_not_taken_for_short_ones(tmp_path, examples):
    log = tmp_path / "log"
    log.write_text(
        "eval time = 9 ms / 15401 tokens\ndraft acceptance rate = 0.76 (7300 accepted / 9600 generated)"
    )
    settings = {"model": examples / "llama-3.1-8b.json", "gpu": "h100", "method": "ngram"}
    with pytest.raises(specplan.SpecplanError, match=r"1\.90 tokens a step"):
        specplan.recommend(**settings, acceptance_from=log)
    assert specplan.recommend(**settings, acceptance_from=log, accept_length_at=64).speedup < 2
