"""What `validate` decides for a GPU. Each decision is a function of a profile, so none needs a card."""

import json
import sys
from types import SimpleNamespace

import psutil
import pytest

import specplan
from specplan.core.errors import SpecplanError
from specplan.core.progress import Listener, listening
from specplan.core.settings import Scenario
from specplan.hardware.catalogue import load_profile
from specplan.models.reader import read_config
from specplan.runner.drafters.untrained import DraftModel
from specplan.runner.kernels.attention import CacheShape
from specplan.runner.records import Options, PlayedRound
from specplan.runner.sampling import Sampling
from specplan.runner.turns import Turns
from specplan.setup.resolve import resolve
from specplan.validation.local import default_models
from specplan.validation.local import validate as local
from specplan.validation.local.confirm import tile_step
from specplan.validation.local.forecast import default_lengths, forecast
from specplan.validation.local.memory import RunSize, require_room, working_bytes
from specplan.validation.local.models import assumed_config, read_configs
from specplan.validation.local.timing import ArmTiming
from specplan.validation.local.write_up import engine_warning
from specplan.validation.settings import ValidationSettings
from tests.profiler import devices
from tests.profiler.test_cuda_path import PeakMemory
from tests.runner import tiny

GB = 1e9


def settings_for(examples, model="8b", **changes):
    usual = {"model": examples / f"llama-3.1-{model}.json", "method": "eagle3", "gpu": "h100", "tile": 128}
    return ValidationSettings.parse(usual | {"engine": "specplan"} | changes)


def forecast_for(examples, **changes):
    settings = settings_for(examples, **changes)
    setup = resolve(settings.scenario(settings.batches[0]), needs_method=True)
    return forecast(setup, Options(64, batch=settings.batches[0]), settings, 8, None)


@pytest.mark.parametrize(
    ("model", "method", "recommended", "lengths"),
    [
        ("70b", "eagle3", 4, [3, 4, 5, 15, 16]),
        ("70b", "eagle3", 0, [1, 2, 15, 16]),
        ("8b", "eagle3", 1, [1, 2, 31, 32]),
        ("70b", "dflash", 4, [3, 4, 5, 15]),  # its block ends at 15
        ("8b", "dflash", 4, [3, 4, 5]),
    ],
)
def test_a_gpu_runs_both_sides_of_the_tile_where_the_drafter_reaches(
    examples, model, method, recommended, lengths
):
    setup = resolve(settings_for(examples, model, method=method).scenario(1), needs_method=True)
    assert default_lengths(setup, recommended, row_tokens=10**6) == lengths


def test_a_cpu_runs_the_tiles_length_unless_that_takes_minutes(examples, pair):
    setup = resolve(settings_for(examples, gpu=pair.profile).scenario(1), needs_method=True)
    assert default_lengths(setup, 4, row_tokens=20) == [3, 4, 5, 31]
    assert default_lengths(setup, 4, row_tokens=2000) == [3, 4, 5]


def timing_of(length, verify_s, noise=0.0):
    times = [verify_s * (1 + noise * (-1) ** (block * length)) for block in range(8)]
    rounds = [PlayedRound((0,), (9,), (length,), (0,), (1,), one, 0, one, False) for one in times]
    return ArmTiming(1, [(rounds[0], 0), *zip(rounds, range(8), strict=True)])


@pytest.mark.parametrize(("next_s", "noise", "seen"), [(30, 0, True), (20.3, 0, False), (21, 0.2, None)])
def test_a_jump_is_a_step_and_an_even_rise_is_not(examples, next_s, noise, seen):
    expected = forecast_for(examples, batch=32, context="8k", draft_lengths="31,32")
    step = tile_step(expected, [timing_of(0, 10), timing_of(31, 20, noise), timing_of(32, next_s)])
    assert (step.seen, step.draft_length) == (seen, 31)
    assert step.measured_step == pytest.approx(next_s / 20)
    assert step.even_step == pytest.approx((20 + 10 / 31) / 20)
    assert step.predicted_step > 1.1


def test_an_8b_model_at_batch_32_and_8k_fits_an_80_gb_card(examples):
    configs, lengths = read_configs(settings_for(examples).scenario(32)), [2, 3, 4, 31, 32]
    cache = 32 * 8192 * 32 * 8 * 256 * 2  # rows x tokens x layers x KV heads x (key + value) x bytes
    assert cache < working_bytes(configs, RunSize(32, 8160, 64, lengths), on_cpu=False) < 1.6 * cache
    require_room(configs, RunSize(32, 8160, 64, lengths), 80 * GB, on_cpu=False)
    with pytest.raises(SpecplanError, match=r"Lower --batch to (\d+)") as refusal:
        require_room(configs, RunSize(65536, 8160, 64, lengths), 80 * GB, on_cpu=False)
    most = int(str(refusal.value).split("--batch to ")[1].split()[0])
    require_room(configs, RunSize(most, 8160, 64, lengths), 80 * GB, on_cpu=False)
    with pytest.raises(SpecplanError, match="weights of"):
        require_room(configs, RunSize(1, 64, 64), 12 * GB, on_cpu=False)


def test_sampling_and_each_lengths_graphs_count_toward_memory(examples):
    configs, logits = read_configs(settings_for(examples).scenario(32)), 32 * 128_256

    def working(lengths, **sampling):
        return working_bytes(configs, RunSize(32, 100, 8, lengths, Sampling(**sampling)), on_cpu=False)

    assert working([31, 32]) - working([32]) > 32 * logits * 2  # another pool, with its own bf16 logits
    stored, temporaries, indices = 32 * logits * 4, 3 * 33 * logits * 4, 33 * logits * 8
    assert working([32], temperature=1) - working([32]) > stored + temporaries
    assert working([32], temperature=1, top_p=0.9) - working([32], temperature=1) > indices


@pytest.mark.parametrize(
    ("family", "vocabulary", "prompt", "sampling"),
    [
        ("llama", 48, 400, Sampling()),
        ("qwen3_moe", 48, 9, Sampling()),
        ("llama", 9000, 9, Sampling(1.0)),
        ("llama", 9000, 9, Sampling(1.0, 50, 0.9)),
    ],
)
def test_the_memory_estimate_bounds_what_the_runner_allocates(tmp_path, family, vocabulary, prompt, sampling):
    target, path = tiny.model(family, vocab_size=vocabulary), tmp_path / "config.json"
    tiny.config(family, vocab_size=vocabulary).to_json_file(path, use_diff=False)
    ways = [Options(8, length, batch=32, sampling=sampling) for length in (0, 7)]
    with PeakMemory() as memory:
        turns = Turns(target, DraftModel(target), [[1] * prompt], ways)
        turns.load(0)
        while (lane := min(turns.lanes, key=lambda lane: lane.progress)).progress < 1:
            turns.step(lane)
    configs = read_configs(Scenario.parse({"model": path, "draft": path}))
    estimate = working_bytes(configs, RunSize(32, prompt, 8, [7], sampling), on_cpu=True)
    assert memory.peak < estimate < 2.2 * memory.peak  # it also counts Python's objects and the allocator


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has this limit")
def test_a_huge_batch_of_a_toy_is_refused_at_once_under_a_cap_of_20_gb(pair, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000 * GB))
    monkeypatch.setattr(psutil.Process, "rlimit", lambda self, resource: (20 * GB, 20 * GB))
    monkeypatch.setattr(local, "load_models", None)
    with pytest.raises(SpecplanError, match="Lower --batch to"):
        specplan.validate(
            model=pair.model, gpu=pair.profile, method="eagle3", random_weights=True, batch=65536
        )


@pytest.mark.parametrize("name", ["h100-sxm", "a100-sxm-80gb", "rtx-4090"])
def test_the_default_pair_on_a_gpu_gains_and_says_what_it_downloads(name):
    gpu, notes = load_profile(name), []
    settings = ValidationSettings.parse({"model": "the default"})
    pair, speedup = default_models.choose_pair(settings, gpu, 0.95 * gpu.memory_bytes.value)
    assert speedup >= default_models.CLEAR_GAIN
    heard = Listener()
    heard.note = notes.append
    with listening(heard):
        chosen = default_models.with_default_models(settings, gpu, 0.95 * gpu.memory_bytes.value)
    assert (chosen.model, chosen.draft) == (pair.model, pair.draft)
    assert f"downloads at most {pair.download_gb} GB" in notes[0]


@pytest.mark.parametrize(
    ("free", "model"), [(80, "Qwen3-8B"), (24, "Qwen3-8B"), (20, "Qwen3-4B"), (5, "SmolLM2"), (2, None)]
)
def test_the_default_pair_fits_the_free_memory(free, model):
    settings = ValidationSettings.parse({"model": "the default"})
    chosen = default_models.choose_pair(settings, load_profile("h100-sxm"), free * GB)
    assert model in chosen[0].model if model else chosen is None


def test_the_default_targets_have_their_published_sizes():
    counts = [read_config(one.target_sizes, one.model).parameters for one in default_models.GPU_PAIRS]
    assert counts == pytest.approx([1.71e9, 8.19e9, 4.02e9], rel=0.005)


def test_a_long_context_on_flash_attention_2_is_said_not_to_carry_over(examples, tmp_path):
    def vllm(folder, **changes):
        expected = forecast_for(folder, draft_length=3, **changes)
        return next(one for one in expected.engines if one.engine == "vllm")

    # FlashInfer has no kernel for heads of 96, so vLLM stays on its default.
    odd = json.loads((examples / "llama-3.1-8b.json").read_text()) | {"head_dim": 96}
    (tmp_path / "llama-3.1-odd.json").write_text(json.dumps(odd))
    slow = vllm(tmp_path, model="odd", gpu="a100-sxm-80gb", context="32k", tile=None)
    assert slow.speedup < 0.7 * slow.runner_speedup
    assert "FlashAttention-2" in engine_warning(slow)
    assert engine_warning(vllm(examples, context="2k")) is None


def test_the_random_draft_model_is_the_one_that_the_planner_assumes(examples):
    drafter = read_configs(settings_for(examples, method="draft-model").scenario(1)).drafter
    built = read_config(assumed_config(drafter), "assumed")
    assert built.parameters == pytest.approx(drafter.parameters, rel=0.001)
    assert len(built.layers) == len(drafter.held[0].network.layers)


def test_a_profile_of_an_earlier_release_is_measured_again(pair):
    current = devices.profile()
    assert local._unless_outdated(current) is current
    assert local._unless_outdated(load_profile(pair.profile)) is None


@pytest.mark.parametrize("measured", [False, True])
def test_the_step_is_looked_for_at_the_tile_that_the_run_has(examples, measured):
    attention = devices.profile().measurements.attention.model_copy(update={"tile_rows": 128})
    profile = devices.profile(devices.H100, attention=attention) if measured else load_profile("rtx-4090")
    kernel = SimpleNamespace(attention_tile_rows={128: 128, 256: 64}.get)
    for dim, length in ((128, 31), (256, 15)):
        target = SimpleNamespace(kernel=kernel, cache_shapes=[CacheShape(8, dim, dim)])
        scenario = settings_for(examples, tile=None).scenario(1)
        setup = resolve(scenario, profile=local._with_runner_tile(profile, target), needs_method=True)
        assert default_lengths(setup, 1, row_tokens=64)[-2:] == [length, length + 1]
