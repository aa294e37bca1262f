import json
import math
import os
import threading
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specplan import SpecplanError
from specplan.core.files import check_writable, parse_mapping, read_lines, read_mapping, read_text, write_text
from specplan.core.records import Result

posix = pytest.mark.skipif(os.name != "posix", reason="needs pipes, links and devices")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_encodings(tmp_path, encoding, newline):
    path = tmp_path / "saved"
    path.write_bytes("name: café\nsize: 4\n".replace("\n", newline).encode(encoding))
    assert read_mapping(path) == {"name": "café", "size": 4}
    assert list(read_lines(path)) == ["name: caf\ufffd" if encoding == "cp1252" else "name: café", "size: 4"]


@pytest.mark.parametrize(
    "text",
    [
        '{"a": [1, 2], "url": "http://x/*y*/,]"}',
        '// note\n{"a": [1, 2,], /* it\'s "odd" */ "url": "http://x/*y*/,]", // last\n}',
        '# note\n{\n\t"a": [1, 2,], # it\'s "odd"\n\t"url": "http://x/*y*/,]"\n}',
        "{'a': [1, 2], 'url': 'http://x/*y*/,]'}",
        '```json\n{"a": [1, 2], "url": "http://x/*y*/,]"}\n```\n',
        '```yaml\na:\xa0[1, 2]\nurl: "http://x/*y*/,]"\n```',
        '{a: [1, 2], url: "http://x/*y*/,]"}',
        '# note\n---\na:\n\t- 1\n\t- 02\nurl: "http://x/*y*/,]"\n...\n',
    ],
)
def test_spellings(text):
    assert parse_mapping(text, "file") == {"a": [1, 2], "url": "http://x/*y*/,]"}


def test_a_printed_python_dict_keeps_its_escapes():
    value = {"text": 'it\'s "quoted"\n# not a comment', "flag": True, "none": None}
    assert parse_mapping(repr(value), "file") == value


def test_a_large_file_must_be_strict_json():
    text = json.dumps({"ignore": [f"model.layers.{layer}.mlp" for layer in range(30_000)]})
    assert len(parse_mapping(text, "file")["ignore"]) == 30_000
    with pytest.raises(SpecplanError, match=r"line 1, column 1\..*must be strict JSON"):
        parse_mapping(f"// note\n{text}", "file")


@given(st.text(st.characters(exclude_categories=("Cc", "Cs", "Cf")), min_size=1))
def test_utf_8_is_never_taken_for_another_encoding(tmp_path_factory, text):
    path = tmp_path_factory.mktemp("text") / "prompts.txt"
    path.write_bytes(f"Say {text}".encode())
    assert read_text(path) == f"Say {text}"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_long_coloured_log_is_streamed_whole(tmp_path, encoding):
    lines = [f"\x1b[32mINFO\x1b[0m Loading shard {number}: ██████▏ 61%" for number in range(5000)]
    (tmp_path / "log").write_bytes("\n".join(lines).encode(encoding))
    assert list(read_lines(tmp_path / "log")) == lines


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("shift", range(4))
def test_a_streamed_file_may_be_cut_into_buffers_anywhere(tmp_path, encoding, shift):
    line = "x" * shift + "😀" * 50_000
    (tmp_path / "log").write_bytes(line.encode(encoding))
    assert list(read_lines(tmp_path / "log")) == [line]


def test_a_log_that_ends_in_half_a_character_is_read(tmp_path):
    text = "\x1b[32mINFO\x1b[0m Loading ███▏ 61%\n" + "INFO Mean acceptance length: 2.5\n" * 20
    (tmp_path / "log").write_bytes(text.encode() + "█".encode()[:2])
    assert "INFO Mean acceptance length: 2.5" in read_lines(tmp_path / "log")


def test_values():
    assert parse_mapping('{"a": Infinity, "b": null,}', "file") == {"a": math.inf, "b": None}
    found = parse_mapping("rate: 1e12\nday: 2026-01-02\n8: 010\nx: &x {a: 1}\ny: {<<: *x, a: 2}", "file")
    assert found == {"rate": 1e12, "day": "2026-01-02", "8": 10, "x": {"a": 1}, "y": {"a": 2}}


ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b" \n", "is empty"),
        (b"# nothing\n", "only comments"),
        (b"[1]", "holds a list"),
        (b"Entry not found", "plain text"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "Git LFS pointer"),
        (b'\x08\0\0\0\0\0\0\0{"a":{}}', "safetensors"),
        (b"PK\x03\x04", "zip archive"),
        (bytes(range(256)), "binary data"),
        ("a: 1".encode("utf-16-le"), "UTF-16 with no byte-order mark"),
        ("{“a”: 1}".encode(), "curly quotes"),
        (b'// note\n{"a": 1,\n "b": }', "line 3, column 7"),
        (b'{"a": 1, # note\n "a": 2}', "gives a twice"),
        (b'{"a": 1, "b": [', "ends early"),
        (b'{"a": 1\n "b": 2}', "line 2, column 2"),
        (b'{"a": 1, "a": 2}', "gives a twice"),
        (b"a: 1\na: 2", "gives a twice"),
        (b"a: [1\nb: 2", "not valid YAML at line 2"),
        (b"a: !!python/object/apply:len [[]]", "not valid YAML"),
        (b"a: !!bool maybe", "cannot be read"),
        (b"a: 1\n---\na: 2", "2 YAML documents"),
        (b'{"a": ' + b"9" * 5000 + b"}", "cannot be read"),
        (b'{"a":' * 100 + b"1" + b"}" * 100, "nested over 64"),
        (b'{"a":' + b"[" * 100_000, "nested over 64"),
        (b"a: " + b"[" * 100 + b"]" * 100, "nested over 64"),
        (ALIAS_BOMB.encode(), "aliases"),
        (b"a: &a [*a]", "aliases"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_files(tmp_path, content, message):
    (tmp_path / "wrong").write_bytes(content)
    with pytest.raises(SpecplanError, match=f"wrong .*{message}"):
        read_mapping(tmp_path / "wrong")


def test_wrong_paths(tmp_path):
    with pytest.raises(SpecplanError, match="is a folder"):
        read_text(tmp_path)
    with pytest.raises(SpecplanError, match="Check the path"):
        list(read_lines(tmp_path / "absent"))
    (tmp_path / "big").write_text("x" * (2**20 + 1))
    with pytest.raises(SpecplanError, match="limit of 1 MiB"):
        read_text(tmp_path / "big", limit=2**20)


@posix
def test_pipes_and_devices(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_bytes, args=("a: 1".encode("utf-16"),), daemon=True).start()
    assert read_mapping(pipe) == {"a": 1}
    with pytest.raises(SpecplanError, match="binary data"):
        read_text(Path("/dev/zero"))


@given(st.dictionaries(st.text(), st.text() | st.integers() | st.lists(st.text()), min_size=1))
def test_a_comment_and_a_trailing_comma_change_nothing(value):
    assert parse_mapping(f"/* note */ {json.dumps(value)[:-1]},}}", "file") == value


@given(st.text("{}[]:,'\"#/*&!-?|> \n\ta1\\"))
def test_any_text_is_read_or_refused(text):
    try:
        assert isinstance(parse_mapping(text, "file"), dict)
    except SpecplanError as error:
        assert str(error).startswith("file")  # noqa: PT017


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "new/report.json"
    write_text(path, "old")

    def full_disk(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "replace", full_disk)
    with pytest.raises(SpecplanError, match="No space left"):
        write_text(path, "new")
    assert [(entry.name, entry.read_text()) for entry in path.parent.iterdir()] == [("report.json", "old")]


@posix
def test_writing_follows_a_link_and_keeps_permissions(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch(mode=0o600)
    link.symlink_to(real)
    write_text(link, "text")
    assert (link.is_symlink(), real.read_text(), real.stat().st_mode & 0o777) == (True, "text", 0o600)


def test_check_writable(tmp_path):
    check_writable(tmp_path / "a/b/c")
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "file").touch()
    for path, message in ((tmp_path, "it is a folder"), (tmp_path / "file/x", "is not a folder")):
        with pytest.raises(SpecplanError, match=message):
            check_writable(path)


def test_a_newer_schema_is_refused_before_its_keys():
    assert Result.parse({"schema_version": "1"}).schema_version == 1
    with pytest.raises(SpecplanError, match=r"report.json has schema_version 2.*Upgrade"):
        Result.parse({"schema_version": 2, "new_key": 0}, "report.json")


def test_a_printed_dict_may_not_repeat_a_key_and_no_comment_becomes_a_value():
    with pytest.raises(SpecplanError, match="gives a twice"):
        parse_mapping("{'a': 1, 'b': None, 'a': 2}", "file")
    with pytest.raises(SpecplanError, match="not valid JSON"):
        parse_mapping('{"a": 1, # one\n"b": 2 // two\n}', "file")
