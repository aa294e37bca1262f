"""A seeded grid of plans, and for each the command that we export, or would if we did not refuse it."""

import json
import random
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

from specplan.core.dtypes import Dtype
from specplan.core.errors import SpecplanError
from specplan.core.methods import Method
from specplan.core.names import EngineName
from specplan.core.settings import Scenario
from specplan.engines.export import without_schedule, write_settings
from specplan.engines.flags import Command
from specplan.engines.plan import DraftRange, EnginePlan
from specplan.engines.table import get_engine
from specplan.models.architecture import Architecture, Moe
from specplan.models.reader import read_model
from specplan.planning.engine_settings import engine_plan
from specplan.setup.resolve import resolve
from specplan.setup.setup import Setup
from specplan.speculation.matching import why_unusable

Case = dict[str, str]
"""Settings, with each config as its path in the data folder. `schedule` asks for a length by batch.

A stored case also has what the cache held, so that its command outlasts a refit of the memory.
"""

SETTINGS = (
    "model", "draft", "method", "gpu", "tp", "ep", "attention_dp", "disaggregated", "weight_dtype",
    "kv_dtype", "attention_backend", "memory_fraction", "batch", "context", "draft_length", "tree_tokens",
    "schedule",
)  # fmt: skip
GPUS = ("a100-sxm-80gb", "l40s", "h100-sxm", "h200", "b200", "b300", "rtx-pro-6000-server")
_CASES_FOR_EACH_FAMILY = 5
_CASES_FOR_EACH_DRAFTER = 4
_CASES_FOR_EACH_REFUSAL = 2
_ATTEMPTS = 10


@dataclass(frozen=True)
class Export:
    setup: Setup
    plan: EnginePlan
    command: Command
    files: dict[str, str]
    refusal: str | None = None
    """Why we refuse the plan for the engine's sake. The command is then the one that we hold back."""


def export(engine: EngineName, case: Case, data: Path) -> Export | None:
    """None where the plan fails for a reason that is not the engine's, such as memory."""
    try:
        return _export(engine, case, data)
    except SpecplanError as error:
        refusal = str(error)
    if get_engine(engine).title not in refusal or re.search("specplan costs|the drafter makes", refusal):
        return None
    with _without_limits(engine), suppress(SpecplanError):
        held_back = _export(engine, case, data)
        return held_back and replace(held_back, refusal=refusal)
    return None


def _export(engine: EngineName, case: Case, data: Path) -> Export | None:
    configs = {key: data / f"{case[key]}.json" for key in ("model", "draft") if case.get(key)}
    settings: dict[str, Any] = {key: case[key] for key in SETTINGS[:-1] if case.get(key)}
    settings |= {key: str(path) for key, path in configs.items()}
    setup = resolve(Scenario.parse(settings | {"engine": engine, "alpha": 0.7}))
    if setup.obstacle:
        raise SpecplanError(setup.obstacle)
    batch, length = setup.batch, int(case["draft_length"])
    ranges = [DraftRange(batch, batch, length)]
    if case.get("schedule"):
        ranges = [
            DraftRange(1, 4, length),
            DraftRange(5, batch // 2, 1),
            DraftRange(batch // 2 + 1, batch, 0),
        ]
    if (plan := engine_plan(setup, ranges, is_schedule=bool(case.get("schedule")))) is None:
        return None
    # A checkpoint is a folder that holds only its config.
    plan = replace(plan, target=configs["model"].stem, drafter=plan.drafter and configs["draft"].stem)
    if case.get("room"):
        plan = replace(plan, room=int(case["room"]), holds_longest=case["holds_longest"] == "1")
    written = write_settings(engine, plan)
    assert isinstance(written.command, Command)
    if any("YOUR_" in word for word in written.command.arguments):
        return None
    files = {f"{path.stem}/config.json": path.read_text() for path in configs.values()}
    files |= {written.file.name: written.file.content} if written.file else {}
    return Export(setup, without_schedule(plan, get_engine(engine), []), written.command, files)


def _without_limits(engine: EngineName) -> ExitStack:
    """Let the exporter write what we refuse, with our own name for a method or a type that it lacks."""
    stack, limits = ExitStack(), get_engine(engine).limits
    for name in ("build.first_obstacle", "export.length_refusal"):
        stack.enter_context(mock.patch(f"specplan.engines.{name}", return_value=None))
    for names, kind in ((limits.methods, Method), (limits.kv_dtypes, Dtype)):
        stack.enter_context(mock.patch.dict(names, {one: one.value for one in kind if one not in names}))
    return stack


def cases(engine: EngineName, data: Path) -> Iterator[Case]:
    models = _models(data)
    targets = {name: model for name, model in models.items() if not model.drafter}
    kinds = {name: str(model.model_type) for name, model in targets.items()}
    families = {kind: [name for name in kinds if kinds[name] == kind] for kind in kinds.values()}

    refusals: Counter[str] = Counter()

    def some(seed: str, names: list[str], count: int, **fixed: str) -> Iterator[Case]:
        """`count` that we export, and on the way the first few of each refusal."""
        rng = random.Random(f"{engine} {seed}")
        for _ in range(_ATTEMPTS * count):
            case = _draw(rng, engine, rng.choice(names), models) | fixed
            if not count or not (ours := export(engine, case, data)):
                continue
            if not ours.refusal:
                count -= 1
                yield case
            elif case["draft_length"] != "0":
                case, refusal = _with_one_fault(engine, case, data)
                refusals[kind := re.sub(r"\S+--\S+|\b\d[\d,]*", "", refusal)] += 1
                if refusals[kind] <= _CASES_FOR_EACH_REFUSAL:
                    yield case

    for family, names in families.items():
        yield from some(family, names, _CASES_FOR_EACH_FAMILY + len(names))
    for name, head in models.items():
        if head.drafter and (suited := [one for one in targets if _suits(head, targets[one])]):
            yield from some(name, suited, _CASES_FOR_EACH_DRAFTER, draft=name, method=head.drafter.method)
    for method in Method:
        if method not in get_engine(engine).limits.methods and not method.traits.weights:
            yield from some(method, families["qwen3_moe"], 1, draft="", method=method)


def _with_one_fault(engine: EngineName, case: Case, data: Path) -> tuple[Case, str]:
    """Without each setting that we refuse it without, so that the engine has no other reason. And ours."""
    optional = ("kv_dtype", "attention_backend", "tree_tokens", "weight_dtype", "disaggregated", "schedule")
    simpler = [{key: ""} for key in (*optional, "attention_dp", "ep")]
    simpler += [{"method": Method.NGRAM.value, "draft": ""}] if case["draft"] else []
    refusal = ""
    for change in ({}, *simpler):
        if (ours := export(engine, case | change, data)) and ours.refusal:
            case, refusal = case | change, ours.refusal
    return case, refusal


def _models(data: Path) -> dict[str, Architecture]:
    """Each config.json of a model that generates text, once."""
    found: dict[str, tuple[str, Architecture]] = {}
    for pattern in ("configs/*.json", "*/models/*.json", "field/target-*.json"):
        for path in sorted(data.glob(pattern)):
            with suppress(SpecplanError):
                if "architectures" in json.loads(path.read_text()):
                    name = str(path.relative_to(data)).removesuffix(".json")
                    found.setdefault(path.name, (name, read_model(str(path))))
    return dict(found.values())


def _suits(draft: Architecture, target: Architecture) -> bool:
    if draft.drafter:
        return why_unusable(draft.drafter.method, target, draft) is None
    related = (draft.model_type or "")[:4] == (target.model_type or "")[:4]
    small = draft.parameters < min(target.parameters / 3, 5e9)
    return related and small and why_unusable(Method.DRAFT_MODEL, target, draft) is None


def _draw(rng: random.Random, engine: EngineName, name: str, models: dict[str, Architecture]) -> Case:
    target, limits = models[name], get_engine(engine).limits

    def sometimes(chance: float, *values: object) -> object:
        return rng.choice(values) if rng.random() < chance else ""

    ways: list[tuple[str, str]] = [(Method.NGRAM, "")]
    ways += [(Method.SUFFIX, "")] * (Method.SUFFIX in limits.methods)
    ways += [(Method.MTP, "")] * 3 * bool(target.mtp_layers) + [(Method.DSPARK, "")] * 3 * bool(
        target.bundled_drafter
    )
    small = [one for one, draft in models.items() if not draft.drafter and _suits(draft, target)]
    ways += [(Method.DRAFT_MODEL, rng.choice(small))] * 2 if small else []
    method, draft = rng.choice(ways)
    tp = rng.choice((1, 1, 2, 4, 8) if target.parameters < 1e11 else (4, 8, 8, 16))
    has_experts = any(isinstance(block, Moe) for block in target.blocks)
    ep, groups = rng.choice(((1, 1), (tp, 1), (tp, tp), (tp, max(tp // 2, 1)))) if has_experts else (1, 1)
    batch, length = rng.choice((1, 16, 64, 256, 600)), rng.choice((0, 1, 2, 3, 3, 4, 5, 5, 7, 7))
    tree = sometimes(0.15 * (method in limits.tree_methods and length > 1), 16)
    plain = not target.precision.quantized
    case = {
        "model": name, "draft": draft, "method": method, "gpu": rng.choice(GPUS), "tp": tp, "ep": ep,
        "attention_dp": groups, "disaggregated": sometimes(0.1, "true"),
        "weight_dtype": sometimes(0.25 * plain, "fp8", "fp8", "fp8", "fp16", "bf16"),
        "kv_dtype": sometimes(0.35, "fp8", "fp8", "fp8", "fp8", "nvfp4", "fp16", "bf16", "int8"),
        "attention_backend": sometimes(0.1, "flashinfer", "triton"), "memory_fraction": sometimes(0.1, 0.85),
        "batch": batch, "context": min(rng.choice((1024, 1024, 4096)), (target.max_positions or 8192) // 2),
        "draft_length": length, "tree_tokens": tree,
        "schedule": sometimes(0.2 * (batch > 1 and length > 0), "true"),
    }  # fmt: skip
    return {key: str(value) for key, value in case.items()}
