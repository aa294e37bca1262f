"""Every command says what `recommend` does, over seeded real configs, engines, layouts and loads."""

import json
import math
import random
from contextlib import suppress
from pathlib import Path

import pytest

import specplan
from specplan import SpecplanError
from specplan.models.reader import read_model

_LAYOUTS = [{}, {}, {"tp": 2}, {"tp": 8}, {"tp": 8, "ep": 8}, {"tp": 8, "ep": 8, "attention_dp": 8}]
_DESKTOP_LAYOUTS = [{}, {}, {"layer_split": 2}, {"gpu_layers": 20}, {"cpu_moe_layers": 12}]
_SHAPES = [
    {},
    {"context": 8192},
    {"workload": "chat"},
    {"prompt_tokens": 1500, "output_tokens": 100},
    {"prompt_tokens": 200, "output_tokens": 1000},
]
_LAYOUT_KEYS = ("tp", "ep", "attention_dp", "layer_split")
_TIMES = ("time_per_token_s", "time_to_first_token_s", "time_per_token_p99_s", "time_to_first_token_p99_s")


def drawn(rng, models):
    engine = rng.choice([None, "vllm", "vllm", "sglang", "trtllm", "llama.cpp", "llama.cpp", "transformers"])
    settings = {"model": str(rng.choice(models)), "engine": engine} | rng.choice(_SHAPES)
    settings["method"] = rng.choice(["eagle3", "mtp", "ngram", "draft-model", "dflash"])
    if engine == "llama.cpp":
        settings |= {
            "gpu": rng.choice(["3090", "5090", "m4-max", "7900 XTX"]),
            "batch": rng.choice([1, 1, 4]),
        }
        return settings | {"weight_dtype": rng.choice(["Q4_K_M", "IQ4_XS"])} | rng.choice(_DESKTOP_LAYOUTS)
    settings |= {"gpu": rng.choice(["h100", "h200", "b200", "a100", "l40s"]), "batch": rng.choice([1, 8, 64])}
    return settings | rng.choice(_LAYOUTS) | {"disaggregated": rng.random() < 0.2}


@pytest.fixture(params=range(20), scope="module")
def case(request, examples):
    """Settings that run, and their plan. The third-party configs widen the draw where they are present."""
    models = [examples / name for name in ("llama-3.1-8b.json", "qwen3-32b.json", "new-moe.yaml")]
    with suppress(pytest.skip.Exception):
        models += sorted((request.getfixturevalue("data") / "configs").glob("*.json"))
    rng = random.Random(request.param)
    while True:
        settings = drawn(rng, models)
        with suppress(SpecplanError):
            plan = specplan.recommend(**settings)
            if (
                plan.memory.fits
                and plan.speedup
                and not plan.hypothetical
                and read_model(settings["model"]).kind == "decoder"
            ):
                return settings, plan


def token_s(plan):
    return plan.end_to_end.time_per_token_s if plan.end_to_end else plan.baseline_step_s / plan.speedup


def plain_token_s(plan):
    return plan.end_to_end.baseline_time_per_token_s if plan.end_to_end else plan.baseline_step_s


def tokens_per_s_per_gpu(plan):
    if plan.end_to_end:
        return plan.end_to_end.tokens_per_s_per_gpu
    return plan.scenario.batch / token_s(plan) / plan.gpus


def test_schedule(case):
    settings, plan = case
    for point in specplan.schedule(**settings, max_batch=48).points[::2]:
        same = settings | {"tp": plan.tp, "batch": point.batch, "draft_length": point.draft_length}
        alone = specplan.recommend(**same)
        if alone.obstacle:  # the engine speculates at no such batch
            assert point.draft_length == 0
            continue
        assert (point.speedup, point.decode_speedup) == pytest.approx((alone.speedup, alone.decode_speedup))
        assert 1 / point.baseline_tokens_per_s_per_user == pytest.approx(plain_token_s(alone))
        if point.fits:
            assert alone.memory.fits
            assert 1 / point.tokens_per_s_per_user == pytest.approx(token_s(alone))
            assert point.speedup >= 0.9 * specplan.recommend(**same | {"draft_length": None}).speedup


def test_compare(case):
    settings, _ = case
    try:
        comparison = specplan.compare(**settings | {"method": [settings["method"], "draft-model"]})
    except SpecplanError:
        comparison = specplan.compare(**settings)
    for entry in comparison.entries:
        alone = specplan.recommend(**settings | {"method": entry.method, "tp": comparison.tp})
        keys = ("draft_length", "speedup", "speedup_range", "decode_speedup", "chat_speedup", "gpus")
        assert [getattr(entry, key) for key in keys] == [getattr(alone, key) for key in keys]
        assert (entry.fits, entry.matches) == (alone.memory.fits, alone.obstacle is None)
        assert 1 / entry.baseline_tokens_per_s_per_user == pytest.approx(plain_token_s(alone))


def as_a_fleet(settings):
    shape = {} if settings.keys() & {"output_tokens", "workload"} else {"workload": "chat"}
    return {key: value for key, value in settings.items() if key != "batch"} | shape


def test_capacity(case):
    settings = as_a_fleet(case[0])
    need = specplan.capacity(**settings, requests_per_s=3)
    for fleet in [need.best, need.baseline, *need.frontier[::7]]:
        same = {key: getattr(fleet, key) for key in (*_LAYOUT_KEYS, "requests_per_s", "draft_length")}
        alone = specplan.recommend(**settings | same | ({} if fleet.draft_length else {"method": None}))
        request, kind = alone.end_to_end, "" if fleet.draft_length else "baseline_"
        assert alone.failure is None
        for key in _TIMES:
            assert getattr(fleet, key) == pytest.approx(getattr(request, kind + key))
        most = getattr(request, f"{kind}max_requests_per_s")
        assert fleet.utilization == pytest.approx(fleet.requests_per_s / most)
        assert fleet.utilization <= 0.85 + 1e-9
        assert fleet.batch <= math.ceil(getattr(request, f"{kind}concurrency"))
        if fleet is need.best:
            assert fleet.requests_per_s * fleet.replicas == pytest.approx(3)
            assert not fleet.draft_length or need.engine_settings == alone.engine_settings
        assert fleet.gpus == fleet.replicas * alone.gpus + fleet.prefill_gpus
        assert fleet.tokens_per_s_per_gpu <= 1.000001 * getattr(request, f"{kind}tokens_per_s_per_gpu")


@pytest.mark.parametrize("load", [0.5, 1.02])
def test_arrivals(case, load):
    """`compare` says what `recommend` does, and Little's law holds for each server that keeps up."""
    settings = as_a_fleet(case[0]) | {"tp": case[1].tp}
    most = specplan.recommend(**settings, requests_per_s=1e-3).end_to_end.baseline_max_requests_per_s
    settings["requests_per_s"] = rate = load * most
    entry = specplan.compare(**settings).entries[0]
    plan = specplan.recommend(**settings)
    request = plan.end_to_end
    assert (entry.draft_length, entry.speedup) == (plan.draft_length, plan.speedup)
    assert (entry.overloaded, entry.max_requests_per_s) == (plan.overloaded, request.max_requests_per_s)
    assert (request.baseline_request_s is None) == (plan.speedup is None) == (load > 1)
    if not plan.overloaded:
        assert request.concurrency == pytest.approx(rate * request.request_s)
        assert request.time_to_first_token_p99_s >= 0.999 * request.time_to_first_token_s


def test_the_baseline_does_not_depend_on_the_method(case):
    settings, plan = case
    plain = specplan.recommend(**settings | {"method": None, "tp": plan.tp})
    assert plain_token_s(plain) == pytest.approx(plain_token_s(plan))
    fleets = []
    for method in (settings["method"], "ngram" if settings["method"] != "ngram" else "eagle3"):
        with suppress(SpecplanError):
            fleets.append(specplan.capacity(**as_a_fleet(settings) | {"method": method}, requests_per_s=3))
    assert fleets[0].baseline == fleets[-1].baseline


def unnamed(settings, folder):
    """`design` and `check` assume a drafter, as `recommend` does for a model that it does not know."""
    model = Path(settings["model"])
    copy = folder / f"unnamed{model.suffix}"
    copy.write_text(model.read_text().replace("_name_or_path", "_once_called"))
    settings = settings | {"model": str(copy)}
    return settings, specplan.recommend(**settings)


def test_design(case, tmp_path):
    settings, plan = unnamed(case[0], tmp_path)
    search = specplan.design(**settings, max_variants=8, emit=tmp_path)
    assert search.variants[0].tp == plan.tp
    for variant in search.variants:
        if variant.config is None:
            continue
        alone = specplan.recommend(**settings | {"model": variant.config, "tp": variant.tp})
        assert (variant.draft_length, variant.fits) == (alone.draft_length, alone.memory.fits)
        # A variant that is written as another family differs in its norms and biases.
        assert variant.speedup == pytest.approx(alone.speedup, rel=0.002)
        if variant.fits:
            assert variant.tokens_per_s_per_gpu == pytest.approx(tokens_per_s_per_gpu(alone), rel=0.002)


def test_check(case, tmp_path):
    settings, plan = unnamed(case[0], tmp_path)
    (tmp_path / "specplan.yaml").write_text(json.dumps(settings | {"checks": {"min_speedup": 0.01}}))
    (outcome,) = specplan.check(tmp_path / "specplan.yaml").scenarios
    keys = ("draft_length", "speedup", "decode_speedup", "gpus")
    assert [getattr(outcome, key) for key in keys] == pytest.approx([getattr(plan, key) for key in keys])
    assert outcome.time_per_token_s == pytest.approx(token_s(plan))
    assert outcome.tokens_per_s_per_gpu == pytest.approx(tokens_per_s_per_gpu(plan))
    assert outcome.kv_tokens == plan.memory.kv_tokens


@pytest.mark.parametrize("crowd", [1, 40])
def test_littles_law(case, crowd):
    """Throughput times the time of a request is the requests in flight, also past a full cache."""
    settings, plan = case
    batch = min(crowd * settings["batch"], 256) if settings["engine"] != "transformers" else 1
    loaded = specplan.recommend(**as_a_fleet(settings) | {"batch": batch, "tp": plan.tp})
    request = loaded.end_to_end
    tokens_per_s = request.tokens_per_s_per_gpu * (loaded.gpus + (request.prefill_gpus or 0))
    assert tokens_per_s / request.output_tokens * request.request_s == pytest.approx(batch)


def test_nothing_beats_the_cards_bandwidth(case):
    """A step reads every weight that one token uses, the embedding table apart."""
    settings, plan = case
    model = read_model(settings["model"])
    used = model.active_parameters - model.vocab_size * model.hidden_size - model.other_parameters
    held_bytes = plan.memory.weight_bytes * plan.scenario.layer_split + plan.memory.host_bytes
    least_s = 0.9 * held_bytes * used / model.parameters / plan.roofline.bandwidth_bytes_per_s
    assert plan.baseline_step_s >= least_s
    for one in plan.candidates:
        assert one.verify_s >= least_s
        if not plan.scenario.disaggregated:  # where faster decoding also leaves a smaller batch
            assert one.decode_speedup <= one.accept_length * (1 + 1e-9)
