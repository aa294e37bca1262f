"""Where each input of a plan came from. `python -m benchmarks.source_names` writes the names."""

import json
from functools import cache
from pathlib import Path

from specplan.core import units
from specplan.core.names import Origin
from specplan.cost.graphs import GraphMode
from specplan.engines.table import get_engine
from specplan.planning.ceiling import attention_tile
from specplan.setup.setup import Setup
from specplan.speculation.typical import STAND_INS

NAMES = Path(__file__).with_name("source_names.json")


@cache
def _names() -> dict[str, dict[str, list[str]]]:
    names: dict[str, dict[str, list[str]]] = json.loads(NAMES.read_bytes())
    return names


def sources(setup: Setup) -> dict[str, str]:
    texts = {
        "GPU rates": _rates(setup),
        "Overheads": _overheads(setup),
        "Drafter": _drafter(setup),
        "Acceptance": _acceptance(setup),
        "Tile": _tile(setup),
        "Memory": _memory(setup),
    }
    return {name: text for name, text in texts.items() if text}


def _rates(setup: Setup) -> str:
    profile = setup.profile
    bandwidth = profile.bandwidth_bytes_per_s
    rates = [f"{bandwidth.value / 1e9:,.0f} GB/s ({bandwidth.origin})"]
    for dtype, rate in profile.flops_per_s.items():
        rates.append(f"{rate.value / 1e12:,.4g} TFLOP/s in {dtype} ({rate.origin})")
    kernels = [note.text for note in setup.notes if note.key == "kernel-origin"]
    if profile.kernels and not (profile.measurements or get_engine(setup.engine).costing):
        kernels.append(profile.kernels.source)
    return " ".join(filter(None, [f"{profile.name}: {', '.join(rates)}.", profile.source, *kernels]))


def _overheads(setup: Setup) -> str:
    serving = setup.server.placement.serving
    times = serving.overheads
    each = {"step": times.step_s, "sequence": times.sequence_s, "layer": times.layer_s}
    if setup.drafter:
        each |= {"round": times.round_s, "draft pass": times.draft_pass_s, "drafted token": times.token_s}
        each["wait for the accepted tokens"] = 0 if serving.overlaps else times.sync_s
        if (serving.graphs.draft, serving.graphs.verify) != (GraphMode.FULL, GraphMode.FULL):
            each["layer that the host launches"] = times.layer_launch_s
    listed = ", ".join([f"{units.seconds(time_s)} a {unit}" for unit, time_s in each.items() if time_s])
    origin = "They are assumed: no published timings were fitted."
    if serving.origin is Origin.MEASURED:
        origin = f"They come from the measurements in the profile {setup.profile.name}."
    elif serving.origin is Origin.FITTED:
        names = _names()["overheads"]
        origin = (
            "They are fitted to public runs, and assumed where those do not settle them. The fit and its "
            f"checks use runs from: {', '.join(names.get(setup.engine or '', names['servers']))}."
        )
    if setup.load.has_shape and (front_end := serving.front_end).request_s:
        origin += (
            f" The front end takes {units.seconds(front_end.request_s)} a request, fitted to public runs of "
            f"vLLM, and an assumed {units.seconds(front_end.token_s)} a prompt token."
        )
    return f"{listed or 'None'}. {origin}"


def _acceptance(setup: Setup) -> str | None:
    expectation, drafter = setup.expectation, setup.drafter
    if expectation is None or drafter is None:
        return None
    if not expectation.guessed:
        return f"From {expectation.source}."
    names = _names()["acceptance"][STAND_INS.get(drafter.method, drafter.method)]
    return f"It is {expectation.source}, fitted to figures from: {', '.join(names)}."


def _drafter(setup: Setup) -> str | None:
    if not setup.scenario.draft:
        return None
    from specplan.models.catalogue.names import find_drafter

    if (listed := find_drafter(setup.scenario.draft)) is None:
        return None
    credit = f" from {'its card' if listed.credit == 'card' else listed.credit}" if listed.credit else ""
    figures = (
        f" Published accept lengths: {', '.join(map(str, listed.published))}." if listed.published else ""
    )
    return f"The catalogue has {listed.id}{credit}.{figures}"


def _tile(setup: Setup) -> str | None:
    tile = attention_tile(setup)
    if tile.group_size is None:
        return None
    origin = f"those of {tile.kernel}" if tile.origin == "engine" else f"which is {tile.origin}"
    return f"Attention has tiles of {tile.rows} rows, {origin}. G follows from the model's config."


def _memory(setup: Setup) -> str:
    total, budget = setup.profile.memory_bytes, setup.server.placement.budget
    workspace = "The engine's workspace is estimated."
    if budget.correction_bytes:
        workspace = "The engine's workspace follows from the KV capacity that your server logged."
    elif names := _names()["memory"].get(setup.engine or ""):
        workspace = f"Its workspace is estimated, and checked against logs from: {', '.join(names)}."
    return (
        f"{units.size(total.value)} on each device ({total.origin}). The weights and the cache are counted "
        f"from the model's config. {budget.fraction_meaning}. {workspace}"
    )
