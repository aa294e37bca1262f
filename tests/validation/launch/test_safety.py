"""What a launch leaves behind: no secret, no conversation, no replaced file and no stale measurement."""

import pytest

import specplan
from specplan import SpecplanError
from specplan.hardware.measurements import NvmlGpu
from specplan.validation.launch import conditions
from specplan.validation.launch.journal import Journal
from specplan.validation.settings import ValidationSettings


def written(*folders):
    return {path: path.read_text() for folder in folders for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("suffix", ["json", "html"])
def test_no_planted_secret_is_in_anything_written(
    stand_in, cli, tmp_path, specplan_home, monkeypatch, suffix
):
    monkeypatch.setenv("SPECPLAN_API_KEY", "PLANTED-ours")
    monkeypatch.setenv("HF_TOKEN", "PLANTED<&>hub")
    monkeypatch.setenv("MIRROR", "https://me:PLANTED-mirror@mirror")
    stand_in.behave(prints_secrets=True, faults={"6": "dies loading"})
    given = "--api-key PLANTED-1 PLANTED-2 --hf_token=PLANTED-3 --to http://u:PLANTED-4@host"
    changes = {
        "server_args": [*stand_in.settings["server_args"], given, """--x '{"password":"PLANTED-5"}'"""],
        "server_command": ["env", "AWS_SECRET_ACCESS_KEY=PLANTED-6", *stand_in.settings["server_command"]],
    }
    monkeypatch.setattr(Journal, "finish", lambda _: None)
    output = tmp_path / f"out/report.{suffix}"
    run = cli("validate", *stand_in.flags(**changes, draft_length=6, max_launches=3, output=output))

    texts = written(specplan_home, output.parent) | {"stdout": run.out, "stderr": run.err}
    assert {"unfinished.json", "1-plain.log", output.name} <= {getattr(one, "name", one) for one in texts}
    assert [place for place, text in texts.items() if "PLANTED" in text] == []
    assert "bad arguments" in texts[output]
    assert '--api-key "${API_KEY:?}" "${API_KEY_2:?}"' in run.out
    assert "PLANTED-2" in stand_in.starts[0]["arguments"]


def test_python_gets_no_secret_in_an_error(stand_in):
    stand_in.behave(prints_secrets=True, faults={"0": "dies loading"})
    arguments = [*stand_in.settings["server_args"], "--api-key", "PLANTED-1"]
    for given, message in ((arguments, "bad arguments"), ("--api-key PLANTED-2 'open", "cannot be split")):
        with pytest.raises(SpecplanError, match=message) as error:
            specplan.validate(**stand_in.settings | {"server_args": given})
        assert "PLANTED" not in repr(error.value)


def test_no_conversation_is_stored_and_only_the_owner_reads_the_data_folder(
    stand_in, tmp_path, specplan_home, monkeypatch
):
    stand_in.behave(words={"0": "private ", "4": "private "})
    monkeypatch.setattr(Journal, "finish", lambda _: None)
    output = tmp_path / "out/report.json"
    report = specplan.validate(**stand_in.settings, draft_length=4, max_launches=2, output=output)
    assert report.lossless
    for text in written(specplan_home, output.parent).values():
        assert "private" not in text
        assert "Explain topic" not in text
    assert {path.stat().st_mode & 0o077 for path in specplan_home.rglob("*")} == {0}


@pytest.mark.parametrize("name", ["fitted.yaml", "unfinished.json", "drafter/config.json"])
def test_a_launch_replaces_no_file_of_the_users(stand_in, tmp_path, name):
    path = tmp_path / "work" / name
    path.parent.mkdir(parents=True)
    path.write_text("mine")
    untrained = {"draft": None, "method": "eagle3", "random_weights": True}
    untrained["server_args"] = [*stand_in.settings["server_args"], "--tokenizer", "some/tokenizer"]
    with pytest.raises(SpecplanError, match="give --launch-dir another folder"):
        specplan.validate(**stand_in.settings | untrained, launch_dir=tmp_path / "work")
    assert (path.read_text(), stand_in.starts) == ("mine", [])


def stopped(stand_in, monkeypatch, tmp_path):
    """A run's settings and its report, after Ctrl-C between the batch sizes of its speculative server."""
    settings = stand_in.settings | {"batch": [1, 2], "draft_length": 4, "max_launches": 2}
    settings |= {"launch_dir": tmp_path / "work", "max_new_tokens": 20}
    put = Journal.put

    def interrupt(journal, index, entry):
        put(journal, index, entry)
        if entry.length and entry.timings:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "put", interrupt)
        return settings, specplan.validate(**settings)


def test_a_second_run_goes_on_after_ctrl_c_beside_a_new_plain_server(stand_in, monkeypatch, tmp_path):
    settings, first = stopped(stand_in, monkeypatch, tmp_path)
    assert "Run the same command again" in first.interrupted
    assert (first.verdict, [run.batch for run in first.runs], stand_in.survivors()) == (
        "inconclusive",
        [1],
        [],
    )
    logs = {path: path.read_text() for path in (tmp_path / "work").glob("*.log")}

    resumed = specplan.validate(**settings)
    assert [(one.draft_length, one.resumed) for one in resumed.launches] == [(0, False), (4, True)]
    assert (resumed.interrupted, resumed.lossless, len(stand_in.starts)) == (None, True, 4)
    assert [run.batch for run in resumed.runs] == [1, 2]
    assert resumed.runs[0].speedup_samples == first.runs[0].speedup_samples
    assert any("resumed an unfinished one" in one for one in resumed.assumptions)
    assert {path: path.read_text() for path in logs} == logs
    assert not (tmp_path / "work/unfinished.json").exists()


@pytest.mark.parametrize("change", ["version", "speed"])
def test_nothing_is_reused_from_another_engine_or_a_slower_machine(stand_in, change, monkeypatch, tmp_path):
    settings, _ = stopped(stand_in, monkeypatch, tmp_path)
    if change == "version":
        (stand_in.folder / "version").write_text("0.33.0")
    else:
        monkeypatch.setattr("specplan.validation.server.measure.decode_time_s", lambda _: 0.008)
    assert not any(one.resumed for one in specplan.validate(**settings).launches)


def test_the_conditions_follow_all_that_sets_a_servers_speed(tmp_path, monkeypatch):
    files = [
        "model/config.json",
        "model/model.safetensors",
        "parts/d-1.gguf",
        "parts/d-2.gguf",
        "env/bin/engine",
    ]
    files += ["env/bin/libggml.so.1", "engine.yaml", "env/lib/python3/site-packages/torch-2.dist-info"]

    def write(name):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        with (tmp_path / name).open("a") as file:
            file.write("more")

    for name in files:
        write(name)
    given = {"model": tmp_path / "model", "draft": tmp_path / "parts/d-1.gguf", "launch": True}
    settings = ValidationSettings.parse(given | {"server_args": [f"--config={tmp_path}/engine.yaml"]})

    def now():
        return conditions.conditions(settings, str(tmp_path / "env/bin/engine"), "1.0", drafting=True)

    seen = [now()]
    write("model/report.json")
    monkeypatch.setenv("SSH_TTY", "/dev/pts/9")
    assert now() == seen[0]
    for name in (*files[:-1], "env/lib/python3/site-packages/torch-3.dist-info"):
        write(name)
        seen.append(now())
    monkeypatch.setenv("VLLM_USE_FLASHINFER_SAMPLER", "0")
    seen.append(now())
    monkeypatch.setattr(conditions, "first_visible_gpu", lambda: NvmlGpu(name="NVIDIA H200"))
    seen.append(now())
    assert len(set(seen)) == len(seen)


def test_the_conditions_follow_a_hub_models_commit(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    settings, ref, seen = (
        ValidationSettings(model="org/model"),
        tmp_path / "models--org--model/refs/main",
        set(),
    )
    ref.parent.mkdir(parents=True)
    for commit in ("a", "b", "a"):
        ref.write_text(commit)
        seen.add(conditions.conditions(settings, "vllm", "1.0", drafting=False))
    assert len(seen) == 2
