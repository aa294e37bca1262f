"""Against stand-in engines whose true speedup is known: rounds of 3 drafts that accept 2, 1, 3 and 0."""

from pathlib import Path

import pytest

import specplan
from specplan import SpecplanError
from specplan.engines.readers.acceptance import read_acceptance
from specplan.validation.server.validate import validate_servers
from specplan.validation.settings import ValidationSettings

DRAFTING = {"draft_length": 3, "accepts": (2, 1, 3, 0), "step_s": 0.0125}
RATES = [0.75, 0.5, 0.25]


@pytest.fixture
def validate(examples):
    def run(plain=None, speculative=None, **changes):
        settings = {
            "model": examples / "llama-3.1-8b.json",
            "method": "eagle3",
            "gpu": "h100-sxm",
            "max_new_tokens": 42,  # prefill's token, four turns of the four rounds, and a round cut short
            "baseline_url": plain and plain.url,
            "speculative_url": speculative and f"{speculative.url}/v1",
        }
        return validate_servers(ValidationSettings.parse(settings | changes))

    return run


@pytest.mark.parametrize("owner", ["vllm", "sglang", "someone else"])
def test_speedup_leaves_prefill_out_and_counts_tokens_not_chunks(owner, start, validate):
    speculative = start(owner=owner, metrics=owner != "sglang", **DRAFTING)
    report = validate(
        start(owner=owner), speculative, batch="1,8", max_new_tokens=42 - (owner == "someone else")
    )
    assert [baseline.tokens_per_s for baseline in report.baselines] == pytest.approx([100, 800])
    assert [baseline.prefill_s for baseline in report.baselines] == [5, 5]
    assert [(run.batch, run.draft_length) for run in report.runs] == [(1, 3), (8, 3)]
    assert [run.measured_speedup for run in report.runs] == pytest.approx([2, 2])
    assert report.acceptance.per_position == pytest.approx(RATES, abs=0.04)
    assert (report.lossless, report.acceptance_origin) == (True, "measured")
    assert report.scenario.engine == (None if owner == "someone else" else owner)


@pytest.mark.parametrize(("slowdown", "verdict"), [(1, "confirmed"), (1.5, "refuted")])
def test_the_verdict_follows_the_cost_of_a_round(slowdown, verdict, start, validate, examples):
    given = {"alpha": 0.7, "draft_length": 3}
    plan = specplan.recommend(
        model=examples / "llama-3.1-8b.json",
        method="eagle3",
        gpu="h100-sxm",
        engine="vllm",
        context=121,
        **given,
    )
    speculative = start(**DRAFTING | {"step_s": slowdown * plan.candidates[0].round_s})
    report = validate(start(step_s=plan.baseline_step_s), speculative, **given)
    assert (report.verdict, report.acceptance_origin) == (verdict, "given")
    assert report.runs[0].predicted_speedup == pytest.approx(plan.speedup)
    assert report.runs[0].cost_factor == pytest.approx(1 / slowdown, rel=0.02)


def test_the_prediction_never_sees_the_timed_prompts(start, validate):
    speculative = start(**DRAFTING)
    validate(start(), speculative)
    prompts = [str(request["messages"]) for request in speculative.requests[1:]]
    assert len(prompts) == len(set(prompts)) == 4 + 8


def test_one_server_at_a_time(start, validate, tmp_path):
    saved = tmp_path / "baseline.json"
    alone = validate(start(), batch="1,4", method=None)
    assert (alone.verdict, alone.runs, alone.lossless) == ("inconclusive", [], None)
    saved.write_text(alone.model_dump_json())

    speculative = start(**DRAFTING)
    joined = validate(None, speculative, baseline_from=saved, batch=4)
    assert (joined.runs[0].measured_speedup, joined.lossless) == (pytest.approx(2), True)
    saved.with_name("joined.json").write_text(joined.model_dump_json())
    assert read_acceptance(str(saved.with_name("joined.json"))).per_position == joined.acceptance.per_position

    sent = len(speculative.requests)
    with pytest.raises(SpecplanError, match="no baseline at batch 2, only at 1, 4"):
        validate(None, speculative, baseline_from=saved, batch=2)
    with pytest.raises(SpecplanError, match="timed other requests"):
        validate(None, speculative, baseline_from=saved, max_new_tokens=30)
    assert len(speculative.requests) == sent


@pytest.mark.parametrize(("gap", "lossless"), [(0.1, True), (3, False), (None, False)])
def test_different_text_is_excused_only_by_a_near_tie(gap, lossless, start, validate):
    report = validate(start(gap=gap), start(word="ward ", **DRAFTING))
    assert report.lossless is lossless
    assert [(d.position, d.logit_gap) for d in report.runs[0].divergences] == [
        (1, gap and pytest.approx(gap))
    ]
    assert lossless or report.verdict == "refuted"


def test_sampled_text_is_not_compared(start, validate):
    speculative = start(word="ward ", **DRAFTING)
    assert validate(start(), speculative, temperature=0.7, top_p=0.9).lossless is None
    assert (speculative.requests[-1]["temperature"], speculative.requests[-1]["top_p"]) == (0.7, 0.9)


def test_a_model_without_a_chat_template_gets_plain_completions(start, validate):
    assert validate(start(chat=False), start(chat=False, **DRAFTING)).runs[
        0
    ].measured_speedup == pytest.approx(2)


def test_a_server_that_hides_its_acceptance_needs_the_length(start, validate):
    plain, speculative = start(), start(metrics=False, **DRAFTING)
    with pytest.raises(SpecplanError, match="--draft-length"):
        validate(plain, speculative)
    report = validate(plain, speculative, draft_length=3)
    assert (report.runs[0].accept_length, report.acceptance_origin) == (None, "typical")


def test_mix_ups_are_pointed_out(start, validate):
    report = validate(start(models=("other",), **DRAFTING), start(**DRAFTING), draft_length=5)
    for words in ("baseline server speculates", "different models", "drafted 3 tokens a round"):
        assert any(words in warning for warning in report.warnings)


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ({20: "drop"}, "dropped the stream"),
        ({20: "hang"}, "timed out"),
        ({20: "ping"}, "timed out"),
        ({20: "abort"}, "finish_reason abort"),
        ({20: "error"}, "out of memory"),
        ({20: 500}, "HTTP 500"),
        ({20: 302}, "Redirects are not followed"),
        (dict.fromkeys(range(20, 99), 429), "limits the rate"),
    ],
)
def test_a_fault_is_explained_and_what_was_measured_is_kept(faults, message, start, validate):
    report = validate(
        start(),
        start(faults=faults, **DRAFTING),
        batch="1,2",
        timeout_s=1 if {"hang", "ping"} & set(faults.values()) else 60,
    )
    assert message in report.interrupted
    assert [(run.batch, len(run.speedup_samples)) for run in report.runs] == [(1, 8), (2, 1)]
    assert report.verdict != "confirmed"


def test_a_passing_429_repeats_the_wave(start, validate):
    report = validate(start(), start(faults={0: 429, 6: 429}, **DRAFTING))
    assert (report.interrupted, len(report.runs[0].speedup_samples)) == (None, 8)


def test_model_names(start, validate):
    plain = start(models=("big", "small"))
    with pytest.raises(SpecplanError, match=r"several models.*big, small"):
        validate(plain)
    with pytest.raises(SpecplanError, match=r"no model named 'smal'.*Did you mean small"):
        validate(plain, served_model="smal")
    validate(plain, served_model="small")
    assert {request["model"] for request in plain.requests} == {"small"}


def test_the_key_reaches_the_server_and_nothing_else(start, validate, monkeypatch):
    plain = start(key="sk-right")
    with pytest.raises(SpecplanError, match=r"Put its API key in \$SPECPLAN_API_KEY"):
        validate(plain)
    monkeypatch.setenv("SPECPLAN_API_KEY", "sk-wrong")
    with pytest.raises(SpecplanError, match=r"Incorrect API key: Bearer \[secret\]"):
        validate(plain)
    monkeypatch.setenv("SPECPLAN_API_KEY", "sk-right\n")
    assert "sk-right" not in validate(plain).model_dump_json()
    with pytest.raises(SpecplanError, match="holds a password") as refusal:
        validate(baseline_url=plain.url.replace("//", "//me:sk-right@"))
    assert "sk-right" not in str(refusal.value)


def test_settings_that_cannot_work_are_refused_before_any_request(start, validate):
    server = start()
    for sides, changes, message in [
        ((None, server), {}, "needs both sides"),
        ((server, server), {}, "same server"),
        ((server,), {"baseline_from": "old.json"}, "keep one"),
        ((server,), {"draft_lengths": "2,3"}, "length that it was started with"),
        ((server,), {"random_weights": True}, "own runner"),
        ((server,), {"timed_prompts": 2}, "own runner"),
        ((), {"baseline_url": server.url.replace("http", "ftp")}, "not valid"),
    ]:
        with pytest.raises(SpecplanError, match=message):
            validate(*sides, **changes)
    assert server.requests == []


def test_acceptance_from_a_servers_address(start, validate):
    speculative = start(**DRAFTING)
    speculative.counts.update({0: 25, 1: 25, 2: 25, 3: 25})
    assert read_acceptance(speculative.url).per_position == RATES
    assert read_acceptance(f"{speculative.url}/metrics?token=secret").source.endswith("/metrics")
    with pytest.raises(SpecplanError, match="HTTP 404"):
        read_acceptance(f"{speculative.url}/other")


@pytest.mark.parametrize(
    "name",
    ["v1/server-baseline", "v1/servers-95c2f82", "v1/servers-eff9c40", "v1/launch-eff9c40", "v2/servers"],
)
def test_stored_reports_open_whole(name, opens_whole):
    assert opens_whole(specplan.Validation, f"{name}.json")


def test_a_stored_baseline_is_joined_only_if_it_had_the_same_controls(start, validate, tmp_path):
    (tmp_path / "prompts.txt").write_text("One.\nTwo.\n")
    stored = Path(__file__).parents[2] / "fixtures/v1"
    load = {"prompts": tmp_path / "prompts.txt", "max_new_tokens": 7}
    speculative = start(**DRAFTING)
    with pytest.raises(SpecplanError, match=r"own repetition penalty.*Measure it again"):
        validate(None, speculative, baseline_from=stored / "servers-95c2f82.json", **load)
    assert speculative.requests == []

    report = validate(None, speculative, baseline_from=stored / "servers-eff9c40.json", **load)
    assert (report.baseline_tokens_per_s, report.lossless) == (pytest.approx(100), True)
    assert "measured earlier" in report.conditions["Baseline"]
    low, high = report.runs[0].measured_range
    assert high / low == pytest.approx(1.05**2)  # the stand-in has no noise, so this is the assumed drift


def test_two_plain_servers_confirm_nothing(start, validate):
    report = validate(start(), start(), draft_length=0)
    assert (report.verdict, report.runs[0].measured_speedup) == ("inconclusive", pytest.approx(1))


def test_a_prediction_with_no_acceptance_is_not_refuted(start, validate):
    servers = start(owner="other"), start(owner="other", metrics=False, **DRAFTING)
    report = validate(*servers, method="layer-skip", draft_length=3)
    assert (report.verdict, "--alpha" in report.reason) == ("inconclusive", True)


def test_a_wave_larger_than_the_prompts_has_no_two_alike(start, validate, tmp_path):
    (tmp_path / "prompts.txt").write_text("One.\nTwo.\nOne.\nThree.\nFour.\nFive.\n")
    plain = start()
    report = validate(plain, batch=5, prompts=tmp_path / "prompts.txt", max_new_tokens=6)
    sent = [request["messages"][0]["content"] for request in plain.requests[1:]]
    assert [len(set(sent[first : first + 5])) for first in range(0, len(sent), 5)] == [5] * 5
    assert any("copies of only 2 prompts" in warning for warning in report.warnings)


@pytest.mark.parametrize(
    ("owner", "off"),
    [
        ("vllm", {"top_k": -1, "min_p": 0, "repetition_penalty": 1}),
        ("sglang", {"top_k": -1, "min_p": 0, "repetition_penalty": 1}),
        ("llamacpp", {"top_k": 0, "min_p": 0, "repeat_penalty": 1}),
    ],
)
def test_the_models_own_samplers_are_off_unless_asked_for(owner, off, start, validate):
    plain = start(owner=owner)
    validate(plain, temperature=0.7, top_p=0.9, max_new_tokens=6)
    assert plain.requests[-1].items() >= (off | {"top_p": 0.9}).items()


def test_the_default_tp_holds_the_measured_load(start, validate):
    # 30% of an H100 is 26 GB. That holds 16 GB of weights, but not 8 more for 8 caches of 8,000 tokens
    # together with the engine's workspace.
    load = {"memory_fraction": 0.3, "method": None, "batch": "1,8"}
    assert validate(start(), max_new_tokens=6, **load).scenario.tp == 1
    assert validate(start(prompt_tokens=8000), max_new_tokens=6, **load).scenario.tp == 2


def test_a_line_separator_inside_a_reply_does_not_split_its_event(start, validate):
    assert validate(start(word="a\u2028b"), max_new_tokens=3).baselines[0].texts[0] == "a\u2028b" * 3


def test_proxy_variables_are_ignored_and_the_address_is_not_logged(start, monkeypatch, caplog):
    proxy, speculative = start(), start(**DRAFTING)
    speculative.counts.update({0: 25, 1: 25, 2: 25, 3: 25})
    for name in ("http_proxy", "all_proxy"):
        monkeypatch.setenv(name, proxy.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    caplog.set_level("DEBUG")
    assert read_acceptance(f"{speculative.url}/metrics?token=secret").per_position == RATES
    assert "secret" not in caplog.text


def test_the_key_never_goes_to_a_files_address(start, monkeypatch):
    files, engine = start(key="another"), start(key="sk-engine", **DRAFTING)
    unguarded = start(**DRAFTING)
    monkeypatch.setenv("SPECPLAN_API_KEY", "sk-engine")
    with pytest.raises(SpecplanError, match="download the file"):
        read_acceptance(f"{files.url}/logs/server.log")
    for server in (engine, unguarded):
        server.counts.update({0: 25, 1: 25, 2: 25, 3: 25})
        assert read_acceptance(server.url).per_position == RATES
    assert files.keys_seen == unguarded.keys_seen == {None}


def test_the_key_never_goes_to_an_address_that_only_a_plan_names(start, examples, tmp_path, monkeypatch):
    other, saved = start(**DRAFTING), tmp_path / "plan.json"
    other.counts.update({0: 25, 1: 25, 2: 25, 3: 25})
    plan = specplan.recommend(model=examples / "llama-3.1-8b.json", method="ngram", acceptance_from=other.url)
    saved.write_text(plan.model_dump_json())
    monkeypatch.setenv("SPECPLAN_API_KEY", "sk-engine")
    settings = {"plan": saved, "launch": True, "engine": "vllm", "dry_run": True}
    assert specplan.validate(**settings).estimates
    other.key = "another"
    with pytest.raises(SpecplanError, match="only the plan names"):
        specplan.validate(**settings)
    assert other.keys_seen == {None}


@pytest.mark.parametrize("command", ["init", "recommend", "schedule"])
@pytest.mark.parametrize("flag", ["--traffic", "--acceptance-from", "--model", "--gpu"])
def test_a_token_in_an_address_is_never_printed(command, flag, start, cli, examples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = {"--model": examples / "llama-3.1-8b.json", flag: f"{start().url}/log.csv?token=PLANTED-1"}
    run = cli(command, "--method", "eagle3", *(word for pair in given.items() for word in pair))
    assert (run.code, "PLANTED" in run.out + run.err) == (2, False)


@pytest.mark.parametrize(("differs_at", "position"), [(0, 0), (31, 0), (32, 32), (99, 96)])
def test_a_stored_baseline_holds_no_reply_and_still_shows_where_one_differs(
    differs_at, position, start, validate, tmp_path
):
    word, saved = "private " * 13, tmp_path / "baseline.json"
    saved.write_text(validate(start(word=word), max_new_tokens=9).model_dump_json())
    assert "private" not in saved.read_text()
    other = start(word=f"{word[:differs_at]}#{word[differs_at + 1 :]}", **DRAFTING)
    report = validate(None, other, baseline_from=saved, max_new_tokens=9)
    assert (report.lossless, report.runs[0].divergences[0].position) == (False, position)


def test_a_stored_baseline_of_another_deployment_is_refused(start, validate, tmp_path, examples):
    saved = tmp_path / "baseline.json"
    saved.write_text(validate(start()).model_dump_json())
    for server, changes, named in [
        ({"models": ("other",)}, {}, "served model served"),
        ({"owner": "sglang"}, {}, "engine vllm"),
        ({}, {"model": examples / "qwen3-32b.json"}, "--model llama-3.1-8b.json"),
        ({}, {"gpu": "h200"}, "--gpu h100-sxm"),
    ]:
        with pytest.raises(SpecplanError, match=f"was timed with {named}"):
            validate(None, start(**server, **DRAFTING), baseline_from=saved, **changes)


@pytest.mark.parametrize(
    ("name", "start_of"), [("r.csv", "batch,"), ("r.html", "<!doctype"), ("r.json", "{")]
)
def test_output_from_python_follows_its_suffix(name, start_of, start, examples, tmp_path):
    specplan.validate(model=examples / "llama-3.1-8b.json", baseline_url=start().url, output=tmp_path / name)
    assert (tmp_path / name).read_text().lower().startswith(start_of)


@pytest.mark.parametrize(
    ("plain", "changes", "reason"),
    [
        (DRAFTING, {}, "speculates too"),
        ({"models": ("other",), "word": "ward "}, {}, "different models"),
        ({}, {"draft_length": 5}, "drafted 3 tokens"),
        ({}, {"gpu": None}, "with --gpu"),
        ({"models": ("another name",)}, {}, None),
    ],
)
def test_a_mix_up_refutes_nothing(plain, changes, reason, start, validate, monkeypatch):
    monkeypatch.setattr("specplan.validation.server.validate._THIS_MACHINE", ())
    report = validate(start(**plain), start(**DRAFTING | {"step_s": 0.05}), alpha=0.7, **changes)
    assert report.verdict == ("inconclusive" if reason else "refuted")
    assert (reason or "in cost") in report.reason
