"""Comparing an engine's releases, and the ways of naming a build that give none."""

import re

from specplan.core.errors import SpecplanError

_CHECKOUT = re.compile(r"(?i)\b(?=[a-f]*\d)[0-9a-f]{7,40}\b|\bPR\W*\d+|\bbranch\b|\.dev")


def since(release: tuple[int, ...] | None, first: tuple[int, int]) -> bool:
    """None is the release that we export to."""
    return release is None or release >= first


def release_in(version: str) -> tuple[int, ...] | None:
    """The two or three numbers of a release such as v0.7.0, wherever it stands in the text."""
    numbers = re.search(r"(?<![\d.])(\d{1,3})\.(\d{1,3})(?!\d)(?:\.(\d{1,3}))?", version)
    return numbers and tuple(int(number) for number in numbers.groups() if number)


def is_current(version: str) -> bool:
    return version.strip().lower() in ("latest", "master", "main", "nightly")


def require_checkout(version: str, wanted: str) -> None:
    """Refuse a `version` that is not even a commit, a pull request or a branch."""
    if not _CHECKOUT.search(version):
        raise SpecplanError(
            f"engine_version {version!r} names no build. Give {wanted}, or leave it out for the current one."
        )
