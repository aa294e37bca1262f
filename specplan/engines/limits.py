"""Checking a method, a tree or a draft length against an engine's limits."""

from specplan.core.errors import SpecplanError
from specplan.core.methods import Method
from specplan.core.names import EngineName
from specplan.engines.engine import DrafterLengths, Engine
from specplan.engines.table import get_engine


def has_method(engine: EngineName | None, method: Method, *, tree: bool = False) -> bool:
    limits = get_engine(engine).limits
    return method in (limits.tree_methods if tree else limits.methods)


def require_method(engine: EngineName | None, method: Method, *, tree: bool = False) -> None:
    """Refuse a method, or a tree of its drafts, that `engine` lacks. With no engine, all are allowed."""
    title, limits = get_engine(engine).title, get_engine(engine).limits
    if method not in limits.methods:
        raise SpecplanError(
            f"{title} has no {method} speculation. It has {', '.join(limits.methods)}: "
            "choose one of those, or another engine."
        )
    if tree and method not in limits.tree_methods:
        others = f" It has trees for {', '.join(limits.tree_methods)}." if limits.tree_methods else ""
        raise SpecplanError(
            f"{title} verifies {method} drafts only as a chain.{others} "
            "Leave out tree_tokens (--tree-tokens), or choose another engine."
        )


def length_refusal(
    engine: Engine,
    method: Method,
    length: int,
    mtp_modules: int,
    depth_limit: int | None,
    bundled: bool = False,
    release: tuple[int, ...] | None = None,
) -> str | None:
    """Why the drafter or the engine refuses `length`, or None if both accept it."""
    if depth_limit is not None and length > depth_limit:
        return f"the drafter makes at most {depth_limit}"
    rule = engine.limits.length_rule
    if rule is None or length == 0:
        return None
    return rule(method, length, DrafterLengths(max(mtp_modules, 1), depth_limit, bundled, release))
