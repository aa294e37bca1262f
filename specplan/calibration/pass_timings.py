"""Read timings of whole passes: `llama-bench`, `llama-batched-bench`, or a table of time by tokens."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import ceil
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from specplan.calibration.timings.table import Table, column_name, read_table
from specplan.core.errors import SpecplanError
from specplan.core.names import ComputeBackend, EngineName
from specplan.core.syntax import parse_value, unwrapped, without_colour
from specplan.hardware.pass_curve import PassCurve, PassTiming

_TOKENS = ("tokens", "tokens_per_pass", "n_tokens", "num_tokens", "n")
_SECONDS_IN = {
    **dict.fromkeys(("pass_ms", "time_ms", "latency_ms", "ms"), 1e-3),
    **dict.fromkeys(("pass_s", "time_s", "seconds"), 1.0),
    **dict.fromkeys(("pass_us", "time_us"), 1e-6),
}
_SPEEDS = ("tokens_per_s", "tokens_per_second", "tokens_s", "tok_s", "t_s")
_KNOWN = (*_TOKENS, *_SECONDS_IN, *_SPEEDS, "test", "avg_ts", "n_prompt", "tg", "pl", "speed_tg", "s_tg_t_s")
# The short names in the Markdown tables, and the names of the same values in the other formats.
_LONG_NAMES = {
    "backend": "backends", "threads": "n_threads", "ngl": "n_gpu_layers", "fa": "flash_attn",
    "sm": "split_mode", "ts": "tensor_split", "dev": "devices", "ot": "tensor_buft_overrides", "b": "pl",
    "embd": "embeddings", "nkvo": "no_kv_offload", "s_pp_t_s": "speed_pp", "s_tg_t_s": "speed_tg",
}  # fmt: skip
_SETTINGS = (
    "backends", "gpu_info", "n_threads", "n_gpu_layers", "n_cpu_moe", "flash_attn", "type_k", "type_v",
    "split_mode", "tensor_split", "devices", "tensor_buft_overrides", "no_kv_offload",
    "gpu", "device", "quant", "cpu_info", "build_commit", "model_type", "poll", "main_gpu",
)  # fmt: skip
"""Timings that differ in one of these are not one curve."""
_BACKENDS = {
    "cuda": ComputeBackend.CUDA, "rocm": ComputeBackend.ROCM, "hip": ComputeBackend.ROCM,
    "vulkan": ComputeBackend.VULKAN, "metal": ComputeBackend.METAL, "mtl": ComputeBackend.METAL,
    "sycl": ComputeBackend.SYCL,
}  # fmt: skip
_SWITCHES = {"true": "1", "on": "1", "false": "0", "off": "0"}
_UNITS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "mib": 2**20, "gib": 2**30}
_TEST = re.compile(r"(pp|tg) ?(\d+)(\+tg ?\d+)?(?: ?@ ?d(\d+))?")
_MICRO_BATCH = 512
_PLAUSIBLE_S = (2e-5, 300)
_NOISY = 0.15


@dataclass(frozen=True, slots=True)
class Timed:
    """A curve, with what its source says of the machine."""

    curve: PassCurve
    tests: list[str]
    """A name for each of the curve's timings, equal for two that should take the same time."""
    gpu_name: str = ""
    threads: int | None = None
    noisy: bool = False
    settings: dict[str, str] = field(default_factory=dict)
    """Those of `_SETTINGS` that the source gives."""
    omits_defaults: bool = False
    """llama-bench's Markdown has a column only for a setting that was changed."""


def read_pass_timings(path: Path, text: str) -> list[Timed]:
    """One curve for each model in `text`, or none if it is some other kind of table."""
    text = unwrapped(without_colour(text))
    found: list[Timed] = []
    for table in _tables(path, text):
        columns = table.columns
        if {"avg_ts", "n_prompt"} <= columns.keys() or {"test", "t_s"} <= columns.keys():
            models = table.groups("model_filename", "model_type", "model", "size")
            found += [_bench(_one_setting(table.take(rows))) for _, rows in models]
        elif {"pl", "speed_tg"} <= columns.keys():
            found.append(_batched_bench(_one_setting(table)))
        elif _first(table, *_TOKENS) and _first(table, *_SECONDS_IN, *_SPEEDS):
            found.append(_plain(_one_setting(table, "model")))
    return found


def _tables(path: Path, text: str) -> Iterator[Table]:
    """The tables in any of the output formats. Log lines that `2>&1` put between them are skipped."""
    groups = list(_markdown(text)) or _grouped([*_json_objects(path, text), *_sql_rows(text)])
    for rows in groups:
        names = rows[0][1]
        columns = {name: np.array([row.get(name, "") for _, row in rows], dtype=object) for name in names}
        yield _renamed(Table(path, columns, np.array([line for line, _ in rows])))
    if not groups:
        header = re.split(r"[,;\t|\n]", text[:20_000])
        if len({column_name(cell) for cell in header} & set(_KNOWN)) > 1:
            yield _renamed(read_table(path, _KNOWN, text))


_Rows = list[tuple[int, dict[str, str]]]


def _renamed(table: Table) -> Table:
    columns = {_LONG_NAMES.get(name, name): cells for name, cells in table.columns.items()}
    return Table(table.path, columns, table.lines, table.decimal_mark)


def _grouped(rows: _Rows) -> list[_Rows]:
    by_keys: dict[tuple[str, ...], _Rows] = {}
    for row in rows:
        by_keys.setdefault(tuple(sorted(row[1])), []).append(row)
    return list(by_keys.values())


def _markdown(text: str) -> list[_Rows]:
    header: list[str] = []
    rows = []
    for number, line in enumerate(text.split("\n"), 1):
        cells = [cell.strip() for cell in line.strip().strip("|").split("|")]
        names = [column_name(cell) for cell in cells]
        if not line.lstrip().startswith("|"):
            continue
        if len(set(names) & set(_KNOWN)) > 1:
            header = names
        elif len(cells) == len(header) and names[-1]:  # the rule under a header has no words
            rows.append((number, dict(zip(header, cells, strict=True))))
    return _grouped(rows)


def _by_line(pattern: str, text: str) -> Iterator[tuple[int, re.Match[str]]]:
    line, counted = 1, 0
    for match in re.finditer(pattern, text):
        line, counted = line + text.count("\n", counted, match.start()), match.start()
        yield line, match


def _json_objects(path: Path, text: str) -> _Rows:
    """Every flat object, so that an array, JSON Lines and a run that was interrupted all read alike."""
    rows = []
    for line, match in _by_line(r"\{[^{}]*\}", text):
        if len(set(re.findall(r'"(\w+)" *:', match[0])) & set(_KNOWN)) < 2:
            continue
        values = parse_value(match[0], f"{path}, in the object from line {line},")
        row = {column_name(key): _cell(value) for key, value in values.items()}
        rows.append((line, row))
    return rows


def _cell(value: Any) -> str:
    """A list is a test's repeats, of which the median is the least disturbed."""
    if isinstance(value, list):
        numbers = [one for one in value if isinstance(one, int | float)]
        return str(median(numbers)) if numbers else ""
    return "" if value is None else str(int(value) if isinstance(value, bool) else value)


def _sql_rows(text: str) -> _Rows:
    rows = []
    for line, match in _by_line(r"INSERT INTO \w+ \(([^)]*)\) VALUES \((.*)\);", text):
        names, values = match[1].split(", "), re.findall(r"'([^']*)'", match[2])
        rows.append((line, dict(zip(names, values, strict=False))))
    return rows


def _first(table: Table, *names: str) -> str:
    return next((name for name in names if name in table.columns), "")


def _one_setting(table: Table, *others: str) -> Table:
    if not len(table):
        raise SpecplanError(f"{table.path} has a header but no rows. Add the timings.")
    for name in (*_SETTINGS, *others):
        if len(values := sorted(set(table.text(name)))) > 1:
            raise SpecplanError(
                f"{table.path} times one model under several values of {name} ({', '.join(values[:6])}). "
                "Keep the rows of the one that you serve with."
            )
    return table


def _speeds(table: Table, name: str) -> list[float]:
    """Tokens a second. The Markdown table writes them as `mean ± deviation`."""
    means = np.array([re.split(r"\s*±|\s+[^\d\s]", cell)[0] for cell in table.text(name)], dtype=object)
    cleaned = Table(table.path, {name: means}, table.lines, table.decimal_mark)
    return list(cleaned.numbers(name, least=1e-3, whole=False))


def _whole(table: Table, name: str) -> int | None:
    """A count that all rows share, written in full or with a unit (8.03 B, 4.58 GiB). None if negative."""
    cell = table.text(name)[0].lower()
    if re.fullmatch(r"\d{1,3}(\W\d{3}){2,}", cell):  # a spreadsheet's separators
        cell = re.sub(r"\W", "", cell)
    match = re.fullmatch(r"(\d[\d.]*(?:e\+?\d+)?) ?([a-z]*)", cell)
    try:
        return round(float(match[1]) * _UNITS[match[2]]) if match else None
    except (KeyError, ValueError, OverflowError):
        return None


def _timing(table: Table, row: int, **values: Any) -> PassTiming:
    if not _PLAUSIBLE_S[0] <= values["time_s"] <= _PLAUSIBLE_S[1]:
        raise SpecplanError(
            f"{table.path}, line {table.lines[row]}: no model takes {values['time_s']:.3g} s for a pass. "
            "Check the column's unit."
        )
    return PassTiming.parse(values, f"{table.path}, line {table.lines[row]}")


def _tests(table: Table) -> Iterator[tuple[int, int, int]]:
    """Each row's prompt tokens, generated tokens and cached tokens."""
    if "test" not in table.columns:
        depths = table.numbers("n_depth", default=0, least=0)  # older builds have no -d
        sizes = (table.numbers("n_prompt", least=0), table.numbers("n_gen", least=0), depths)
        yield from ((int(prompt), int(new), int(depth)) for prompt, new, depth in zip(*sizes, strict=True))
        return
    for row, name in enumerate(table.text("test")):
        if not (match := _TEST.fullmatch(name)):
            raise table.error(row, "test", "it should be a test of llama-bench, such as pp8 or tg128 @ d2048")
        count, is_prompt = int(match[2]), match[1] == "pp"
        yield count * is_prompt, count if match[3] or not is_prompt else 0, int(match[4] or 0)


def _bench(table: Table) -> Timed:
    speeds = _speeds(table, _first(table, "samples_ts", "avg_ts", "t_s"))
    widths = np.minimum(*(table.numbers(name, default=_MICRO_BATCH) for name in ("n_ubatch", "n_batch")))
    timings, tests, embeddings = [], [], table.text("embeddings")
    for row, (prompt, generated, depth) in enumerate(_tests(table)):
        if bool(prompt) == bool(generated):
            continue  # -pg times a prompt and a reply together
        passes = ceil(prompt / widths[row]) if prompt else generated
        total = prompt or generated
        tokens = round(total / passes)
        # Only a prompt's last token goes through the output head, unless embeddings were asked for.
        logits = tokens if embeddings[row] == "1" else int(not prompt or passes == 1)
        context, time_s = depth + (total - tokens) // 2, total / speeds[row] / passes
        tests.append(
            f"{'pp' if prompt else 'tg'}{total} at a depth of {depth}{', with embeddings' * (logits > 1)}"
        )
        timings.append(_timing(table, row, tokens=tokens, context=context, logits=logits, time_s=time_s))
    if not timings:
        raise SpecplanError(f"{table.path} has no test of passes alone. Run llama-bench with -p 1-17 -n 0.")

    words = re.findall(r"[a-z]+", table.text("backends")[0].lower())
    on_cpu = ComputeBackend.CPU if {"cpu", "blas"} & set(words) else None
    curve = PassCurve(
        source=table.path.name,
        engine=EngineName.LLAMA_CPP,
        backend=next((_BACKENDS[word] for word in words if word in _BACKENDS), on_cpu),
        model=re.split(r"[/\\]", table.text(_first(table, "model_filename", "model"))[0])[-1] or None,
        parameters=_whole(table, _first(table, "model_n_params", "params")) or None,
        weight_bytes=_whole(table, _first(table, "model_size", "size")) or None,
        kv_dtype=table.text("type_k", "f16")[0],
        gpu_layers=_whole(table, "n_gpu_layers"),
        cpu_moe_layers=_whole(table, "n_cpu_moe") or 0,
        timings=timings,
    )
    is_markdown, settings = "test" in table.columns, _settings(table)
    if is_markdown:
        settings["model_type"] = table.text("model")[0].lower()
    noisy = _is_noisy(table, speeds)
    return Timed(
        curve, tests, table.text("gpu_info")[0], _whole(table, "n_threads"), noisy, settings, is_markdown
    )


def _settings(table: Table) -> dict[str, str]:
    cells = {name: table.text(name)[0].lower() for name in _SETTINGS if name in table.columns}
    return {name: _SWITCHES.get(cell, cell) for name, cell in cells.items()}


def _is_noisy(table: Table, speeds: list[float]) -> bool:
    cells = table.text(_first(table, "stddev_ts", "t_s"))
    deviation = re.compile(r"^(\d+\.\d+)$" if "stddev_ts" in table.columns else r"\s(\d+\.\d+)$")
    found = map(deviation.search, cells)
    return (
        median(float(one[1]) / speed if one else 0 for one, speed in zip(found, speeds, strict=True)) > _NOISY
    )


def _named(timings: list[PassTiming]) -> list[str]:
    return [f"{one.sequences} × {one.tokens} tokens at a context of {one.context or 0}" for one in timings]


def _batched_bench(table: Table) -> Timed:
    """Its generation gives each of `pl` sequences one token a pass."""
    prompts, replies, sequences = (table.numbers(name, least=0) for name in ("pp", "tg", "pl"))
    table = table.take(kept := replies * sequences > 0)
    timings = [
        _timing(
            table, row, tokens=1, sequences=count, context=prompt + reply // 2, logits=1, time_s=count / speed
        )
        for row, (prompt, reply, count, speed) in enumerate(
            zip(prompts[kept], replies[kept], sequences[kept], _speeds(table, "speed_tg"), strict=True)
        )
    ]
    if not timings:
        raise SpecplanError(f"{table.path} times no generation. Run llama-batched-bench with -ntg 32.")
    curve = PassCurve(source=table.path.name, engine=EngineName.LLAMA_CPP, timings=timings)
    return Timed(curve, _named(timings), threads=_whole(table, "n_threads"), settings=_settings(table))


def _plain(table: Table) -> Timed:
    """`tokens` counts those of all `sequences`, and every one of them goes through the output head."""
    name = _first(table, *_TOKENS)
    rows, sequences = table.numbers(name), table.numbers("sequences", default=1)
    if (uneven := np.flatnonzero(rows % sequences)).size:
        raise table.error(
            uneven[0], name, "it counts the tokens of all sequences, so it should be a multiple"
        )
    if unit := _first(table, *_SECONDS_IN):
        times_s = table.numbers(unit, least=1e-9, whole=False) * _SECONDS_IN[unit]
    else:
        times_s = rows / _speeds(table, _first(table, *_SPEEDS))
    contexts = table.numbers("context", default=-1, least=0)
    model = {"model": table.text("model")[0]} if "model" in table.columns else {}
    timings = [
        _timing(
            table,
            row,
            tokens=tokens,
            sequences=sequences[row],
            context=None if contexts[row] < 0 else contexts[row],
            logits=tokens,
            time_s=times_s[row],
        )
        for row, tokens in enumerate(rows // sequences)
    ]
    return Timed(
        PassCurve(source=table.path.name, timings=timings), _named(timings), settings=_settings(table) | model
    )
