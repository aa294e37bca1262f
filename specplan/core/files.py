"""Read files as people save them, and write files atomically."""

import gzip
import io
import json
import math
import os
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from specplan.core.errors import SpecplanError
from specplan.core.secrets import without_secrets
from specplan.core.syntax import parse_value

MAX_FILE_BYTES = 64 * 2**20
"""The limit for a file that is read whole. `read_lines` takes any size."""
MAX_LINE_CHARACTERS = 32 * 2**20

_HEAD_BYTES, _BLOCK_CHARACTERS = 4096, 2**16
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
"""Ranked by how a text looks, a short UTF-8 file with one € or ± would be taken for another encoding."""
_DEVICE_FOLDERS = (Path("/dev"), Path("/dev/fd"))  # /dev/stdout may lead to a file that the shell holds open
_NOT_TEXT = (
    (rb"version https://git-lfs", "a Git LFS pointer, not the file itself. Run git lfs pull, or download it"),
    (
        rb"(?is:(\xef\xbb\xbf)?\s*(<!--.*?-->\s*)?<(!doctype html|html))",
        "a saved web page. Download the raw file instead (on the hub: /resolve/ in place of /blob/)",
    ),
    (rb"(?s:.{4})\0{4}\{", "a safetensors weights file. For a model, pass the config.json beside it"),
    (rb"\x80[\x02-\x05]", "a pickle, which is never opened. For a model, pass the config.json beside it"),
    (
        rb"PK\x03\x04",
        "a zip archive (PyTorch weights or a spreadsheet). Pass a text file, such as config.json or a CSV",
    ),
    (rb"PAR1\x15", "a Parquet file, which is read only as traffic or prompts, and not from a pipe"),
    (rb"\{\\rtf", "rich text. Save it as plain text"),
    (
        rb"(?!\xff\xfe|\xfe\xff|\0\0\xfe\xff|\0?(?:[\t-~]\0){16})(?s:.*?[\0-\6].?[\0-\6])",
        "binary data, or UTF-16 with no byte-order mark. Check the file, or save it as UTF-8",
    ),
)


def at_home(path: os.PathLike[str] | str) -> Path:
    """`path` with a leading ~ expanded. `Path.expanduser` would raise for a name such as ~notes.txt."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def data_folder() -> Path:
    """SPECPLAN_HOME if it is set, or else the platform's folder for an application's data."""
    if home := os.environ.get("SPECPLAN_HOME"):
        return at_home(home)
    from platformdirs import user_data_path

    if sys.platform == "darwin":  # saved profiles stay here even where XDG_DATA_HOME is set
        return at_home("~/Library/Application Support/specplan")
    return user_data_path("specplan", appauthor=False)


def as_path(value: object, name: str) -> Path:
    """The path that a Python caller passed as the argument `name`."""
    if not isinstance(value, str | os.PathLike):
        raise SpecplanError(f"{name} is {repr(value)[:60]}: it should be the path of a file.")
    return Path(value)


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    """The text of a file or pipe, in any usual encoding, with newlines as \\n."""
    with _open_text(path) as stream:
        data = stream.read(limit + 1)
    if len(data) > limit:
        raise SpecplanError(
            f"{path} is larger than the limit of {limit // 2**20} MiB. Check that it is the right file."
        )
    text = io.TextIOWrapper(io.BytesIO(data), _encoding(data)).read().removeprefix("\ufeff")
    if not text.strip():
        raise _empty(path)
    return text


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a file or pipe of any size, without their line ends.

    It is UTF-8 unless it has a byte-order mark. Only its figures matter, so any other byte is replaced.
    """
    with _open_text(path) as stream:
        text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek()), "replace")
        while block := text.read(_BLOCK_CHARACTERS):
            rest = text.readline(MAX_LINE_CHARACTERS + 1)
            if len(block.rpartition("\n")[2]) + len(rest) > MAX_LINE_CHARACTERS:
                raise SpecplanError(
                    f"{path} has a line of over {MAX_LINE_CHARACTERS:,} characters. "
                    "Check that it is the right file."
                )
            yield from (block + rest).replace("\ufeff", "").removesuffix("\n").split("\n")


def read_mapping(path: Path) -> dict[str, Any]:
    """The object in a JSON or YAML file."""
    return parse_mapping(read_text(path), str(path))


def parse_mapping(text: str, source: str) -> dict[str, Any]:
    """The object in JSON or YAML text. `source` names it in messages."""
    value = parse_value(text, source)
    if not isinstance(value, dict):
        found = {list: "a list", type(None): "only comments"}.get(type(value), "plain text")
        raise SpecplanError(f"{source} holds {found}, where keys with values were expected. Check the file.")
    return value


@contextmanager
def open_binary(path: Path) -> Iterator[io.BufferedReader]:
    """Open a file for reading. A failure to open or read it becomes a SpecplanError."""
    if "\0" in str(path):
        raise SpecplanError(f"{str(path)!r} is not a path. Check it.")
    try:
        with at_home(path).open("rb") as stream:
            yield stream
    except IsADirectoryError:
        raise SpecplanError(f"{path} is a folder. Pass a file in it.") from None
    except OSError as error:
        raise SpecplanError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


@contextmanager
def _open_text(path: Path) -> Iterator[io.BufferedReader]:
    """The bytes of a text file, which may be packed with gzip."""
    with open_binary(path) as stream:
        is_packed = stream.peek().startswith(b"\x1f\x8b")
        text: Any = io.BufferedReader(gzip.GzipFile(fileobj=stream)) if is_packed else stream
        try:
            _require_text(text, path)
            yield text
        except (EOFError, zlib.error, gzip.BadGzipFile):
            raise SpecplanError(
                f"{path} is a gzip file that is cut short or damaged. Copy it again."
            ) from None


def _require_text(stream: io.BufferedReader, path: Path) -> None:
    """A file that people often pass by mistake is refused by name."""
    if not (head := stream.peek()[:_HEAD_BYTES]):
        raise _empty(path)
    for signature, description in _NOT_TEXT:
        if re.match(signature, head):
            raise SpecplanError(f"{path} is {description}.")


def _encoding(data: bytes) -> str:
    """The first of `_ENCODINGS` that fits. Noise rules none out: a log is full of colour codes and bars."""
    if b"\0" in data[:2]:  # UTF-16 with no byte-order mark
        return json.detect_encoding(data)
    matches = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    return min((match.encoding for match in matches), key=_ENCODINGS.index)


def _empty(path: Path) -> SpecplanError:
    return SpecplanError(f"{path} is empty. Check that it was saved or downloaded whole.")


def check_writable(path: Path) -> None:
    """Check before a long run that `write_text` will accept `path`. Nothing is created."""
    try:
        target = at_home(path)
        nearest = next(place for place in (target, *target.absolute().parents) if place.exists())
    except OSError as error:
        raise _unwritable(path, error.strerror) from None
    if target.is_dir():
        raise _unwritable(path, "it is a folder")
    if nearest != target and not nearest.is_dir():
        raise _unwritable(path, f"{nearest} is not a folder")
    needed = [nearest, target.resolve().parent] if target.is_file() else [nearest]
    if not all(os.access(place, os.W_OK) for place in needed):
        raise _unwritable(path, "permission denied")


def keep_inputs(output: Path | None, inputs: Iterable[str | Path | None]) -> None:
    """Refuse to write over a file that the command reads."""
    if output is None or not os.path.isfile(at_home(output)):  # noqa: PTH113 (Path.is_file can raise)
        return
    for given in filter(None, inputs):
        with suppress(OSError, ValueError):
            if at_home(output).samefile(at_home(given)):
                raise SpecplanError(f"Writing {output} would replace an input. Choose another path.")


def write_text(path: Path, text: str) -> None:
    """Replace `path` in one step, so that an interruption leaves the old file or the new one.

    A link is followed, a replaced file keeps its permissions, and a pipe or device is written in place.
    In the data folder, only its owner may read it.
    """
    check_writable(path)
    data = without_secrets(text).encode(errors="replace")
    target = at_home(path)
    try:
        if target.exists() and (not target.is_file() or target.parent in _DEVICE_FOLDERS):
            target.write_bytes(data)
        else:
            _replace(target.resolve(), data)
    except OSError as error:
        raise _unwritable(path, error.strerror) from None


def make_folder(folder: Path) -> None:
    """Those in the data folder are for their owner alone, as it is itself if we make it."""
    home, folder = data_folder().resolve(), folder.resolve()
    if folder.is_relative_to(home):
        home.mkdir(0o700, parents=True, exist_ok=True)
        for inner in reversed((folder, *folder.parents)[: len(folder.relative_to(home).parts)]):
            inner.mkdir(0o700, exist_ok=True)
    folder.mkdir(parents=True, exist_ok=True)


def _replace(target: Path, data: bytes) -> None:
    make_folder(target.parent)
    scratch = target.with_name(f".specplan-{os.urandom(6).hex()}.tmp")
    private = target.is_relative_to(data_folder().resolve())
    try:
        scratch.touch(0o600 if private else 0o666)
        if target.exists() and not private:
            scratch.chmod(target.stat().st_mode)
        scratch.write_bytes(data)
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def _unwritable(path: Path, reason: str | None) -> SpecplanError:
    return SpecplanError(f"Cannot write {path}: {reason}. Choose another path.")
