"""Layers on the host, against worked sums."""

import pytest

import specplan
from specplan.core.settings import Scenario
from specplan.cost.forward import forward
from specplan.cost.passes import Part, PassSize
from specplan.engines.llama_cpp.fitted import COSTS
from specplan.setup.resolve import resolve

# Llama-3.1-8B's matrices in one layer, and the bytes of a weight in Q8_0.
LAYER_BYTES = (4096 * 6144 + 4096 * 4096 + 3 * 4096 * 14336) * 34 / 32
GIB = 2**30


@pytest.fixture
def llama(examples):
    return {"model": str(examples / "llama-3.1-8b.json"), "weight_dtype": "Q8_0"}


def linear_s(settings, tokens):
    setup = resolve(Scenario(**settings))
    return float(forward(setup.server.placement, setup.target, PassSize(1, tokens, 0, 1)).part_s(Part.LINEAR))


@pytest.mark.parametrize(("gpu", "bytes_per_s"), [("p40", 16e9), ("5090", COSTS.host_bytes_per_s)])
def test_from_32_tokens_the_hosts_weights_cross_at_the_slower_of_link_and_host(llama, gpu, bytes_per_s):
    card = llama | {"gpu": gpu}
    crossing_s = linear_s(card | {"gpu_layers": 25}, 64) - linear_s(card, 64)
    assert crossing_s == pytest.approx(8 * LAYER_BYTES / bytes_per_s, rel=0.01)


@pytest.mark.parametrize(
    ("mtp_layers", "given", "on_host", "written"),
    [(0, 33, 0, "all"), (1, 33, 1, "33"), (1, 34, 0, "all"), (1, 1, 32, "2"), (1, 0, 33, "0")]
    + [(1, every, 0, "all") for every in ("all", "-1", -1)],
)
def test_an_mtp_layer_counts_towards_ngl(llama, config, mtp_layers, given, on_host, written):
    """llama.cpp's first layer on the GPU is the file's blocks + 1 − ngl."""
    model = config(num_nextn_predict_layers=mtp_layers)
    settings = llama | {"model": model, "gpu": "4090", "gpu_layers": given, "method": "ngram"}
    assert resolve(Scenario(**settings)).layout.cpu_layers == on_host
    assert f"-ngl {written} " in specplan.recommend(**settings).engine_settings.command


def test_no_draft_relies_on_that_copy_on_a_mac(llama):
    mac = llama | {"gpu": "m4-max", "gpu_layers": 20}
    assert linear_s(mac, 32) > linear_s(mac, 31)
    assert specplan.recommend(**mac, method="mtp").draft_length < 8


def test_a_drafter_of_the_targets_shape_stays_on_the_gpu(llama, config):
    def draft_s(draft):
        settings = {"gpu": "4090", "gpu_layers": 8, "draft": draft, "draft_dtype": "Q2_K", "draft_length": 1}
        return specplan.recommend(**llama, **settings, method="draft-model").chosen.draft_s

    assert draft_s(llama["model"]) == pytest.approx(draft_s(config(num_hidden_layers=31)), rel=0.05)


def test_offloaded_layers_stay_in_a_macs_one_memory(examples):
    mac = {"gpu": "m4", "weight_dtype": "Q8_0", "gpu_layers": 5, "method": "ngram"}
    plan = specplan.recommend(model=examples / "llama-3.1-70b.json", **mac)
    assert not plan.memory.fits
    assert plan.engine_settings is None
    assert specplan.recommend(model=examples / "llama-3.1-8b.json", **mac).memory.fits


def test_the_hosts_memory_is_counted(llama):
    def plan(**settings):
        return specplan.recommend(**llama, gpu="4090", gpu_layers=13, method="ngram", **settings)

    cache_bytes = 2048 * 8 * 2 * 128 * 2
    embedding = 128_256 * 4096 * 8.5 / 8
    assert plan().memory.host_bytes == pytest.approx(20 * (LAYER_BYTES + cache_bytes) + embedding, rel=0.01)
    assert "GiB of the host's RAM" in " ".join(plan().warnings)
    needed_gib = plan().memory.host_bytes / GIB
    assert plan(host_memory_gib=1.01 * needed_gib).memory.fits
    assert not plan(host_memory_gib=0.99 * needed_gib).memory.fits
    assert "Offload less" in " ".join(plan(host_memory_gib=1).warnings)
