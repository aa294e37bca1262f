"""A fit to one length of a made-up deployment, whose true costs the test alone knows."""

import json
from pathlib import Path

import pytest

import specplan
from specplan.calibration.deployment import calibrate_deployment
from specplan.core.settings import Scenario
from specplan.hardware.catalogue import load_profile, save_profile
from specplan.hardware.local import saved_path
from specplan.setup.resolve import resolve

CONTEXT = 512


@pytest.fixture
def settings(examples):
    model = str(examples / "llama-3.1-8b.json")
    return {"model": model, "method": "eagle3", "gpu": "h100-sxm", "engine": "vllm", "context": CONTEXT}


@pytest.fixture
def true_s(settings):
    """Kernels 15% slower than the profile's, and 2 ms more a step, 0.5 ms a round and 0.3 ms a draft pass."""

    def time_s(batch, length):
        setup = resolve(Scenario.parse(settings | {"batch": batch}))
        usual = setup.predict([length])
        kernels_s = (usual.round.total_s - usual.round.overhead_s)[-1]
        return float(usual.round_s[-1] + 0.15 * kernels_s + 2e-3 + bool(length) * 5e-4 + length * 3e-4)

    return time_s


@pytest.fixture
def report(settings, true_s, tmp_path):
    def write(length, batches=(1, 32), **changes):
        path = tmp_path / f"report-{length}.json"
        stored = json.loads((Path(__file__).parents[1] / "fixtures/v1/servers-eff9c40.json").read_text())
        run, baseline = (
            stored["runs"][0] | {"draft_length": length, "acceptance": None},
            stored["baselines"][0],
        )
        stored["runs"] = [run | {"batch": b, "round_s": true_s(b, length)} for b in batches if length]
        stored["baselines"] = [
            baseline | {"batch": b, "context": CONTEXT, "step_s": true_s(b, 0)} for b in batches
        ]
        stored["scenario"] = settings | {"acceptance_from": "long-gone.log"} | changes
        path.write_text(json.dumps(stored))
        return path

    return write


def round_s(settings, **changes):
    return specplan.recommend(**settings | changes).candidates[0].round_s


def test_one_length_predicts_the_others_through_a_saved_profile(settings, true_s, report, cli, tmp_path):
    fitted = tmp_path / "fitted.yaml"
    page = cli("calibrate", "--from-validation", report(4), "--output", fitted)
    assert page.code == 0
    assert "--engine vllm" in " ".join(page.out.split())
    for batch, length in [(1, 0), (1, 1), (1, 8), (8, 2), (32, 6)]:
        load = {"batch": batch, "draft_length": length}
        assert round_s(settings, gpu=fitted, **load) == pytest.approx(true_s(batch, length), rel=0.1)
        assert round_s(settings, **load) < 0.8 * true_s(batch, length)


def test_a_second_length_settles_what_grows_with_the_draft(settings, true_s, report, tmp_path):
    fitted = tmp_path / "fitted.json"
    save_profile(specplan.calibrate(from_validation=[report(2), report(6)]), fitted)
    assert round_s(settings, gpu=fitted, draft_length=12) == pytest.approx(true_s(1, 12), rel=0.03)


def test_a_fit_serves_its_own_engine_and_warns_of_another_model(settings, report, tmp_path, examples):
    fitted = tmp_path / "fitted.yaml"
    save_profile(calibrate_deployment([report(4)]).profile, fitted)
    other = specplan.recommend(**settings | {"gpu": fitted, "engine": "sglang"})
    assert other.speedup == specplan.recommend(**settings | {"engine": "sglang"}).speedup
    assert any("add --engine vllm" in warning for warning in other.warnings)
    larger = specplan.recommend(**settings | {"gpu": fitted, "model": examples / "qwen3-32b.json"})
    assert any("may not hold" in warning for warning in larger.warnings)


def test_fitting_again_replaces_only_that_engines_fit(report):
    first = calibrate_deployment([report(4)])
    both = calibrate_deployment([report(4, engine="sglang")], first.profile).profile
    again = calibrate_deployment([report(4)], both)
    assert [fit.engine for fit in again.profile.engine_fits] == ["vllm", "sglang"]
    assert again.fit == first.fit


def test_a_baseline_alone_fits_the_step_and_says_so(report, true_s):
    result = calibrate_deployment([report(0)])
    assert result.timings[0].predicted_s(result.fit.costs) == pytest.approx(true_s(1, 0), rel=0.02)
    assert "only the plain step" in result.warnings[0]


@pytest.mark.parametrize("factor", [5, 50])
def test_a_server_on_other_hardware_is_still_fitted_but_flagged(factor, report):
    path = report(4, batches=[1])
    data = json.loads(path.read_text())
    data["baselines"][0]["step_s"] *= factor
    data["runs"][0]["round_s"] *= factor
    path.write_text(json.dumps(data))
    result = calibrate_deployment([path])
    for timing in result.timings:
        assert timing.predicted_s(result.fit.costs) == pytest.approx(timing.measured_s, rel=0.05)
    assert "Check --gpu" in result.warnings[-1]


def test_a_cost_for_each_sequence_is_found_on_an_engine_that_assumes_none(report):
    path = report(0, engine="llama.cpp")
    data = json.loads(path.read_text())
    data["baselines"][1]["step_s"] += 31 * 1e-3
    path.write_text(json.dumps(data))
    assert calibrate_deployment([path]).fit.costs.sequence_s == pytest.approx(1e-3, rel=0.15)


def test_a_noisy_report_is_flagged(report):
    path = report(4)
    data = json.loads(path.read_text())
    data["runs"][0]["measured_range"] = [1, 1.44]
    path.write_text(json.dumps(data))
    assert "uncertain by ±20%" in calibrate_deployment([path]).warnings[0]


def test_refusals(settings, report, cli):
    for arguments, message in [
        ([settings["model"]], "not a validation report"),
        ([report(2), "--from-validation", report(3, engine="sglang")], "different deployments"),
        ([report(2), "--from-validation", report(6, weight_dtype="fp8")], "different deployments"),
        ([report(2), "--from-validation", report(7, gpu="h200")], "different GPUs"),
        ([report(2), "--gpu", "l4"], "just to read the weights"),
        ([report(4, model="gone.json")], "gone.json"),
        ([report(5), "--output", report(5)], "would replace"),
        ([report(5), "--timings", "gemm.csv"], "one at a time"),
    ]:
        outcome = cli("calibrate", "--from-validation", *arguments)
        assert (outcome.code, message in outcome.err) == (2, True), outcome.err


def test_a_cpus_report_is_fitted_only_to_a_cpu(settings, tmp_path):
    stored = Path(__file__).parents[1] / "fixtures/v1"
    data = json.loads((stored / "validation.json").read_text())
    data["scenario"] |= {"model": settings["model"], "draft": settings["model"]}
    (path := tmp_path / "report.json").write_text(json.dumps(data))
    with pytest.raises(specplan.SpecplanError, match="CPU has no profile yet"):
        specplan.calibrate(from_validation=path)
    with pytest.raises(specplan.SpecplanError, match="measured on a CPU"):
        specplan.calibrate("h100-sxm", from_validation=path)
    save_profile(load_profile(stored / "cpu-profile.yaml"), saved_path("cpu"))
    fitted = specplan.calibrate(from_validation=path)
    assert (fitted.kind, fitted.engine_fits[0].engine) == ("cpu", "specplan")


@pytest.mark.parametrize(
    ("part", "key", "value"),
    [("baselines", "step_s", 0), ("runs", "round_s", -1), ("runs", "draft_length", -1)],
)
def test_an_impossible_value_is_named(report, part, key, value):
    data = json.loads((path := report(4)).read_text())
    data[part][0][key] = value
    path.write_text(json.dumps(data))
    with pytest.raises(specplan.SpecplanError, match=f"{key} is {value}"):
        calibrate_deployment([path])


@pytest.mark.parametrize("path", [None, 5, [None]])
def test_a_path_of_the_wrong_type_is_refused(path):
    for call in (specplan.predict_timings, lambda path: specplan.calibrate("h100-sxm", path)):
        with pytest.raises(specplan.SpecplanError, match=r"path|no timings"):
            call(path)


def test_a_stored_fit_opens():
    (fit,) = load_profile(Path(__file__).parents[1] / "fixtures/v1/fitted-deployment.yaml").engine_fits
    assert (fit.engine, fit.draft_lengths, fit.costs.round_s) == ("vllm", [4], 0.0012)
