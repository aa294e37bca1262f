"""What a launch leaves behind: no secret, no conversation, no replaced file and no stale measurement."""

import pytest

import specplan
from specplan import SpecplanError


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
    monkeypatch.setattr("specplan.validation.launch.journal.Journal.finish", lambda _: None)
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
    monkeypatch.setattr("specplan.validation.launch.journal.Journal.finish", lambda _: None)
    output = tmp_path / "out/report.json"
    report = specplan.validate(**stand_in.settings, draft_length=4, max_launches=2, output=output)
    assert report.lossless
    for text in written(specplan_home, output.parent).values():
        assert "private" not in text
        assert "Explain topic" not in text
    assert {path.stat().st_mode & 0o077 for path in specplan_home.rglob("*")} == {0}
