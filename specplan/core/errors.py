"""The one error that users see, and the pieces that its messages share."""

from collections.abc import Iterable
from importlib.util import find_spec

from specplan.core.secrets import without_secrets

_EXTRA_MODULES = {"run": ("torch", "transformers")}


class SpecplanError(Exception):
    """specplan cannot give an answer. The message names the cause and the remedy; the CLI exits with 2."""

    def __init__(self, message: str) -> None:
        super().__init__(without_secrets(message))


def summary(error: Exception) -> str:
    """A library's error as one short sentence."""
    return f"{' '.join(str(error).split())[:240].rstrip('.') or type(error).__name__}."


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choices, with a leading space, or "" when none is near."""
    from difflib import get_close_matches

    near = get_close_matches(word, list(choices), n=3, cutoff=0.6)
    return f" Did you mean {' or '.join(near)}?" if near else ""


def require_extra(extra: str, purpose: str, *, modules: Iterable[str] = ()) -> None:
    """Refuse, saying what to install, unless an optional extra's main packages (or `modules`) are present."""
    missing = [module for module in modules or _EXTRA_MODULES[extra] if find_spec(module) is None]
    if missing:
        raise SpecplanError(
            f"{purpose} needs {' and '.join(missing)}. Install specplan[{extra}]: "
            f"run pip install '.[{extra}]' in a checkout of specplan."
        )


class HubError(SpecplanError):
    """The hub did not send what was asked for."""
