"""From a server's options to our settings, through its engine's table."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from specplan.core.deployment import Reading, ServerLimits, Speculation, Stated, Unsettled
from specplan.core.errors import SpecplanError
from specplan.core.methods import Method
from specplan.core.names import EngineName
from specplan.core.notes import Notes
from specplan.core.settings import Scenario
from specplan.engines.deployments.options import (
    Invocation,
    Option,
    Options,
    named_file,
    no_value,
    read_options,
)
from specplan.engines.deployments.text import Document, Text, Word
from specplan.engines.flag_table import Flag, FlagTable, Role, Values, switch

_OURS = {*Scenario.model_fields, *ServerLimits._fields, "replicas"} - {
    "method",
    "draft",
    "draft_length",
    "tree_tokens",
    "p_min",
}
_CHOSEN = ("model", "repository", "method", "draft", "draft_repository", "draft_length", "verified")


def read_arguments(engine: EngineName, words: Sequence[str], source: str) -> Reading:
    """What some of an engine's flags say. They need not be a whole command, so no default is filled in."""
    server = _invocation(engine, words, source)
    return as_reading(server, *read_values(server, read_options(server)._replace(unread=[])), source)


class GivenFlag(NamedTuple):
    path: str
    key: str | None
    is_chosen: bool
    """It chooses the model or the speculation."""
    is_uncosted: bool


def given_flags(engine: EngineName, words: Sequence[str]) -> list[GivenFlag]:
    server = _invocation(engine, words, "--server-args")
    table, options = server.table, read_options(server)
    values, _ = read_values(server, options)
    faults = {*values.unread, *(key for key, _, _ in values.refusals)}
    found = []
    for option in options.found:
        key = table.key(option.path)
        flag = table.flags.get(key or "", Flag(""))
        chooses = key in _CHOSEN or (key == "config" and table.keys_in_file)
        uncosted = key in faults or bool((flag.unmodelled or key == "eager") and values.get(key or ""))
        found.append(GivenFlag(option.path, key, chooses and bool(option.words or option.parent), uncosted))
    return found


def _invocation(engine: EngineName, words: Sequence[str], source: str) -> Invocation:
    """Flags alone. A file that they name is the engine's to read."""
    spot = (0, 0, Document(source, ""), str, None)
    arguments = [Word(Text(word, [spot] * len(word))) for word in words]
    return Invocation(engine=engine, program=[], arguments=arguments, read_file=lambda _: Text.of("{}"))


def read_values(
    server: Invocation, options: Options, gpus: int | None = None
) -> tuple[Values, list[Unsettled]]:
    table, values = server.table, Values()
    values.gpus = gpus
    # After a variable with no value, there is no telling what a word belongs to.
    unread = [word for word in options.unread if word.text.unresolved] or options.unread
    unsettled = [Unsettled(_stray(word)) for word in unread]
    last = latest(options.found, table)
    for key, option in last.items():
        flag = table.flags[key]
        values.where[key], values.spelled[key] = option.where, option.path
        setting = setting_of(key, flag)
        if option.value and (variable := option.value.unresolved) and not flag.approximate:
            remedy = f" Or give {as_flag(setting)}." if setting else ""
            unsettled.append(
                Unsettled(
                    f"{option.where} {no_value(variable)}{remedy}", setting or (key if key in _OURS else None)
                )
            )
            if key == "draft":  # so that a stand-in for it is no other drafter
                values[key] = option.value.shown
            continue
        text = (
            option.value.value if option.value else "true" if flag.read is switch or option.children else ""
        )
        try:
            value = flag.read(named_file(server, option).value if flag.in_file else text.strip())
            values[key] = value if value is None or key not in _OURS else _checked(key, value)
        except (ValueError, TypeError, LookupError, AttributeError):
            values.unread.add(key)
            remedy = f"Give the nearest as {as_flag(setting)}" if setting else "Correct it there"
            unsettled.append(
                Unsettled(f"{option.where} is {text!r:.60}, which specplan cannot cost. {remedy}.", setting)
            )
    for key in [key for key, value in values.items() if value is None]:
        del values[key]
    if values.get("dtype") and "weight_dtype" not in values:
        values.derive("weight_dtype", values["dtype"], "dtype")
    table.interpret(values)
    if table.keys_in_file:
        unsettled += _twice(options.found, last, table)
    return values, [*unsettled, *_refusals(values, table)]


def latest(options: Sequence[Option], table: FlagTable) -> dict[str, Option]:
    """The option that holds for each key. JSON that is given again replaces the earlier as a whole."""
    found: dict[str, Option] = {}
    for option in options:
        if option.children is not None:
            found = {
                key: one for key, one in found.items() if not (one.parent and one.parent.path == option.path)
            }
        elif option.parent is None and "." in option.path:  # so do its dotted keys
            group = option.path.partition(".")[0]
            found = {key: one for key, one in found.items() if not (one.parent and one.parent.path == group)}
        if key := table.key(option.path):
            found[key] = option
    return found


def setting_of(key: str, flag: Flag) -> str | None:
    return flag.setting or (
        key if key in Scenario.model_fields else "draft_length" if flag.role is Role.LENGTH else None
    )


def as_flag(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"


def _checked(key: str, value: object) -> object:
    if key not in Scenario.model_fields:
        if isinstance(value, int) and not 0 <= value < 2**31:
            raise ValueError
        return value
    try:
        return getattr(Scenario.parse({"model": "-", key: value}), key)
    except SpecplanError:
        raise ValueError from None


def _stray(word: Word) -> str:
    if variable := word.text.unresolved:
        return f"{word.text.place}: the server's command {no_value(variable)} The value may be empty."
    shown = word.value.split()[0].partition("=")[0] if word.value.strip() else word.value
    cause = (
        "has white space in it, so it is one word"
        if len(word.value.split()) > 1 or word.value != word.value.strip()
        else "belongs to no flag"
    )
    return f"{word.text.place}: {shown!r:.60} {cause}, and the engine would refuse it. Correct it there."


def _twice(options: Sequence[Option], last: dict[str, Option], table: FlagTable) -> Iterator[Unsettled]:
    """TensorRT-LLM's releases differ on whether a flag or the config file wins."""
    for option in options:
        key = table.key(option.path)
        if (
            key
            and option.node is not None
            and option.value
            and (flag := last.get(key))
            and flag.words
            and flag.value
            and flag.value.value != option.value.value
        ):
            yield Unsettled(
                f"{flag.where} and {option.where} differ, and releases differ on which holds. Keep one."
            )


def _refusals(values: Values, table: FlagTable) -> Iterator[Unsettled]:
    for key, fault, setting in values.refusals:
        remedy = f"Give the nearest as {as_flag(setting)}." if setting else "Give the server that decodes."
        yield Unsettled(f"{values.where[key]} {fault}. {remedy}", setting)
    for key, flag in table.flags.items():
        if flag.unmodelled and not flag.approximate and values.get(key):
            fact = f"{values.where[key]} means {flag.unmodelled}, which specplan cannot cost."
            remedy = f"give {as_flag(flag.setting)}" if flag.setting else "give a copy that leaves it out"
            yield Unsettled(
                f"{fact} To plan without it, {remedy}.", flag.setting, f"{fact} The plan is without it."
            )


def as_reading(server: Invocation, values: Values, unsettled: Sequence[Unsettled], source: str) -> Reading:
    notes = Notes()
    notes.assume("deployment", *values.remarks)
    for key, flag in server.table.flags.items():
        if flag.approximate and flag.unmodelled and values.get(key):
            notes.warn("unmodelled", f"The plan leaves out {values.where[key]}: {flag.unmodelled}.")
    settings = {
        key: Stated(value, values.where.get(key, source)) for key, value in values.items() if key in _OURS
    }
    if values.get("prefix_caching") is False:
        settings["cached_share"] = Stated(0.0, values.where["prefix_caching"])
    return Reading(
        source=source,
        settings={"engine": Stated(server.engine, source), **settings},
        speculation=_speculation(values),
        unsettled=unsettled,
        notes=list(notes),
    )


def _speculation(values: Values) -> Speculation | None:
    method: Method | None = values.get("method")
    if method is None:
        return None
    length = values.get("draft_length")
    return Speculation(
        values.where["method"],
        method,
        values.get("draft") if method.traits.weights else None,
        length,
        values.get("tree_tokens"),
        tuple((first, last, min(one, length or one)) for first, last, one in values.get("schedule", ())),
        values.get("p_min"),
        "stacks_lookup" in values,
    )
