"""Fetch a config, a GGUF header or a model's files from the Hugging Face hub. No code is fetched."""

import logging
import re
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import cache
from io import BufferedReader
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from huggingface_hub import (
    HfApi,
    HfFileSystem,
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils.tqdm import (
    are_progress_bars_disabled,
    disable_progress_bars,
    enable_progress_bars,
    tqdm,
)

from specplan.core.errors import HubError, SpecplanError, summary
from specplan.core.gguf_types import type_in_file_name
from specplan.core.progress import listener
from specplan.models.gguf import DRAFTER_FILE, gguf_config, model_files, projector_files

Answer = TypeVar("Answer")

# The bases of the hub's error are OSError and the error of whichever HTTP library this release of it uses.
FAILURES: tuple[type[Exception], ...] = (ValueError, *errors.HfHubHTTPError.__bases__)
_REQUEST_BYTES = 2**21
"""How much of a GGUF file each request fetches. A header with a large tokenizer takes about four."""
_QUIET_S, _ANSWER_S, _TRANSFER_S = 2.0, 15.0, 120.0
"""How long before a wait is shown, and the most for a first answer and for a config or a header."""
_LIMITS = {
    429: "the hub's rate limit was reached (HTTP 429). Wait a few minutes, run hf auth login",
    402: "the hub says that your quota is used up (HTTP 402). Check your account's plan",
}
_SMALL_FILES = ("*.json", "*.txt", "*.jinja", "tokenizer.model")


def download_config(repository: str, revision: str | None, names: Sequence[str]) -> Path:
    """The cached path of the first of `names` that the repository has. A cached copy needs no request."""
    try:
        for name in names:
            if isinstance(cached := try_to_load_from_cache(repository, name, revision=revision), str):
                return Path(cached)
        require_hub(repository, revision)
        with _no_progress_bars():
            return _within(_TRANSFER_S, repository, lambda: _download(repository, revision, names))
    except FAILURES as error:
        raise HubError(_explain(repository, revision, error)) from None


class _LateBar(tqdm):
    """A progress bar that appears after two seconds, and so not for files already in the hub's cache."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": 2, "leave": False})


@cache
def download_folder(hub_id: str, revision: str | None, weights: bool = False) -> Path:
    """A cached folder with the repository's config and tokenizer, and its safetensors if asked."""
    patterns = [*_SMALL_FILES, *(["*.safetensors"] if weights else [])]
    refusal = None
    try:
        require_hub(hub_id, revision)
    except SpecplanError as error:  # a copy in the cache still serves
        refusal = error
    try:
        return Path(
            snapshot_download(
                hub_id,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns=["*/*", "consolidated*"],
                tqdm_class=_LateBar,
                local_files_only=refusal is not None,
            )
        )
    except Exception as error:  # the hub's own errors, and those of whichever HTTP client it uses
        raise refusal or SpecplanError(
            f"{hub_id} is not a local path, and could not be downloaded from the hub: {summary(error)} "
            "Check the name and the network; for a gated model, run `hf auth login`."
        ) from None


def read_gguf_config(repository: str, revision: str | None, tag: str) -> dict[str, Any]:
    """The config of the GGUF model that `tag` names. A copy in the hub's cache needs no request."""
    if cached := _cached_gguf(repository, revision, tag):
        beside = projector_files([path.name for path in Path(cached).parent.iterdir()])
        return gguf_config(cached) | {"gguf_projector_bytes": 0 if beside else None}
    require_hub(repository, revision)
    return _within(_TRANSFER_S, repository, lambda: _read_header(repository, revision, tag))


def require_hub(repository: str, revision: str | None) -> None:
    """Refuse if the hub is silent or limits us. The library would quietly retry either for minutes."""
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)

    def ask() -> None:
        get_hf_file_metadata(hf_hub_url(repository, "config.json", revision=revision), timeout=2 * _ANSWER_S)

    try:
        _within(_ANSWER_S, repository, ask)
    except FAILURES as error:
        if _status(error) in _LIMITS:  # any other fault is for the real request to explain
            raise HubError(_explain(repository, revision, error)) from None


def _within(limit_s: float, repository: str, work: Callable[[], Answer]) -> Answer:
    """Some of the library's requests have no time-out, so they run in a thread that can be left behind."""
    answer: Future[Answer] = Future()

    def run() -> None:
        try:
            answer.set_result(work())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    if wait([answer], _QUIET_S).not_done:
        listener().note(f"Waiting for the hub to send {repository}, for up to {limit_s:g} s...")
    if wait([answer], limit_s - _QUIET_S).not_done:
        raise HubError(
            f"The hub did not send {repository} within {limit_s:g} s. Check the network, any proxy and "
            "HF_ENDPOINT, or pass a local copy."
        )
    return answer.result()


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)


def _read_header(repository: str, revision: str | None, tag: str) -> dict[str, Any]:
    hub = HfFileSystem(skip_instance_cache=True)
    root = f"{repository}@{quote(revision, safe='')}" if revision else repository

    def open_part(name: str) -> BufferedReader | None:
        return (
            BufferedReader(hub.open(f"{root}/{name}", block_size=_REQUEST_BYTES)) if name in names else None
        )

    try:
        names = HfApi().list_repo_files(repository, revision=revision)
        if chosen := _named_file(names, tag):
            # llama-server -hf downloads and loads the repository's projector too.
            return gguf_config(chosen, open_part) | {
                "gguf_projector_bytes": 0 if projector_files(names) else None
            }
    except FAILURES as error:
        raise HubError(_explain(repository, revision, error)) from None
    types = sorted(set(filter(None, map(type_in_file_name, model_files(names)))))
    remedy = (
        f"It has {', '.join(types)}." if types else "Pass a repository of GGUF files, or leave out the type."
    )
    raise HubError(f"The hub repository {repository} has no GGUF file of {tag}. {remedy}")


def _cached_gguf(repository: str, revision: str | None, tag: str) -> str | None:
    snapshots = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}", "snapshots")
    names = [path.relative_to(snapshots).as_posix().partition("/")[2] for path in snapshots.glob("**/*.gguf")]
    name = _named_file(names, tag, exactly=True)
    cached = try_to_load_from_cache(repository, name, revision=revision) if name else None
    return cached if isinstance(cached, str) else None


def _named_file(names: Collection[str], tag: str, *, exactly: bool = False) -> str | None:
    """The file of type `tag`. As in llama.cpp, Q4_K_XL also finds UD-Q4_K_XL, unless `exactly` is set.

    A repository may also hold a drafter of the same type, so the model's own file is preferred.
    """
    files = model_files(names)
    found = [name for name in files if tag == name or tag.upper() == type_in_file_name(name)]
    if not found and not exactly:
        word = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}([.-]|$)", re.IGNORECASE)
        found = [name for name in files if word.search(name)]
    return min(found, key=lambda name: (bool(DRAFTER_FILE.search(name)), len(name)), default=None)


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    """Hide the download's progress bars. Older releases of huggingface_hub lack a context for this."""
    shown = not are_progress_bars_disabled()
    if shown:
        disable_progress_bars()
    try:
        yield
    finally:
        if shown:
            enable_progress_bars()


def _download(repository: str, revision: str | None, names: Sequence[str]) -> Path:
    for name in names:
        with suppress(errors.RemoteEntryNotFoundError):
            path = Path(hf_hub_download(repository, name, revision=revision))
            # ModelOpt checkpoints state their format in a file of its own.
            if re.search("(?i)fp[48]", repository):
                with suppress(errors.RemoteEntryNotFoundError):
                    hf_hub_download(repository, "hf_quant_config.json", revision=revision)
            return path
    raise HubError(
        f"The hub repository {repository} has no config.json or params.json. "
        f"Pass the model that it was made from, or add the type of a GGUF file: {repository}:Q4_K_M."
    )


def _explain(repository: str, revision: str | None, error: BaseException) -> str:
    own_copy = "or pass a copy of its config.json"
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{repository} is gated. Accept its licence at https://huggingface.co/{repository} "
            f"and run hf auth login, {own_copy}."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repository} has no revision {revision}. Check the branch, tag or commit."
    if (status := _status(error)) in _LIMITS:
        return f"{repository} could not be fetched: {_LIMITS[status]}, {own_copy}."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status in (
        401,
        403,
        404,
    ):
        return (
            f"{repository} is not a file or folder here, and the hub has no such model that you may read. "
            f"Check the spelling. For a private or gated model, run hf auth login, {own_copy}."
        )
    if constants.HF_HUB_OFFLINE:
        return (
            f"{repository} is not a file and is not cached, and HF_HUB_OFFLINE is set. Unset it, {own_copy}."
        )
    if isinstance(error, OSError) and error.strerror and error.filename:
        return f"Cannot cache {repository} in {error.filename}: {error.strerror}. Set HF_HOME, {own_copy}."
    return (
        f"{repository} is not a file and is not cached, and the hub could not be reached. "
        f"Check the network, {own_copy}."
    )
