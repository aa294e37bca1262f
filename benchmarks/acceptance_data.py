"""Published accept lengths, as series that the fit of the typical acceptance can use."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from benchmarks.public_data import read_rows
from specplan.core.methods import Method
from specplan.core.names import Task
from specplan.models.catalogue.names import find_drafter
from specplan.models.catalogue.table import targets
from specplan.speculation.typical import Reach

METHODS = {"parallel_eagle": Method.PEAGLE, "draft_model": Method.DRAFT_MODEL, "dflash2": Method.DFLASH}
METHODS |= {method.value: method for method in Method}
CASE_TABLES = ("serving/cases", "desktop/cases", "rigs/serving", "rigs/desktop")
SHORT_CONTEXT = 4096

_ALPHA_DEPTH = 4  # a published alpha is turned into the accept length at this depth
_UNSTATED_DEPTH = {Method.DFLASH: 15, Method.EAGLE3: 3}  # for the sweeps of context that give no length
_TASKS = {"code": Task.CODE, "math": Task.MATH, "gsm8k": Task.MATH, "math500": Task.MATH}
_UNTYPICAL_TASKS = ("copy", "translation", "vision")
_ENGINE_PROJECTS = ("vllm-project", "ggml-org", "NVIDIA", "lm-sys")
_SAME_AUTHORS = {"arXiv 2602.06036": "z-lab"}
_FAMILIES = {
    "Llama-3": "llama",
    "Llama-4": "llama4",
    r"Qw(en|opus)3\.\d": "qwen35",
    "Qwen3-Next": "qwen3next",
    "Qwen3-VL": "qwen3vl",
    "Qwen3": "qwen3",
    "Qwen2": "qwen2",
    "DeepSeek-R1$": "deepseekv3",
    "DeepSeek-V4": "deepseekv4",
    "Kimi-K2": "kimik2",
    "Kimi-K3": "kimilinear",
    "MiniMax-M3": "minimaxm3",
    "gpt-oss": "gptoss",
    "gemma-4": "gemma4",
    "GLM-5": "glmdsa",
}
_REACHES = {
    "tuned on long text": Reach(32_768),
    "sliding window|DFlash2|dflash2|glimmer": Reach(full_share=0),
    "qwen3.6-27b-dflash|4x3090-27b-dflash": Reach(full_share=0.2),
    "EAGLE-LLaMA3-Instruct-70B|audit-h100-(llama|deepseek)": Reach(2048),
}
"""What the sources say of the drafters that ran at a long context, and that are not named by a listed id."""


class Setting(NamedTuple):
    """One drafter on one set of prompts."""

    source: str
    url: str
    method: Method
    family: str
    target: str
    name: str
    """The source's own for the drafter."""
    drafter: str | None
    """Its id in the catalogue or, for the layers in a target's checkpoint, the target's."""
    task: Task | None
    """None where the source does not say."""
    dataset: str
    temperature: float
    """0 where the source does not say."""
    context: int = 0
    """0 for short prompts."""
    length_assumed: bool = False

    @property
    def reach(self) -> Reach:
        if listed := self.drafter and find_drafter(self.drafter):
            layers = listed.sizes.get("layers", 1)
            windowed = listed.sizes.get("windowed", layers) if "window" in listed.sizes else 0
            return Reach(listed.trained_context, 1 - windowed / layers)
        return next((reach for name, reach in _REACHES.items() if re.search(name, self.name)), Reach())


Point = tuple[int, float]
"""A draft length and its accept length."""


@dataclass(frozen=True, eq=False)
class Series:
    of: Setting
    points: tuple[Point, ...]


@cache
def read_series(data: Path) -> list[Series]:
    points = defaultdict(list)
    for setting, point in (*_table_points(data), *_case_points(data)):
        points[setting].append(point)
    return [Series(setting, tuple(dict.fromkeys(found))) for setting, found in points.items()]


def _setting(
    row: dict[str, str], target: str, name: str, task: Task | None, dataset: str, context: str
) -> Setting:
    method, listed = METHODS[row["method"]], find_drafter(name)
    drafter = listed.id if listed and listed.method is method and method.traits.weights == "head" else None
    if method.traits.may_be_bundled and not drafter and not name.count("/"):
        short = target.rpartition("/")[2].partition(" ")[0]
        drafter = next((one.id for one in targets() if one.name == short and one.holds == method), None)
    family = next((family for part, family in _FAMILIES.items() if re.search(part, target, re.I)), "")
    tokens = int(float(context or 0))
    return Setting(
        source_of(row["source_url"]),
        row["source_url"] if "InferenceX" in row["source_url"] else row["source_url"].partition("/blob/")[0],
        method,
        family,
        target,
        name,
        drafter,
        task,
        dataset,
        float(row.get("temperature") or 0),
        tokens if tokens > SHORT_CONTEXT or (row.get("series") == "context" and tokens >= 2048) else 0,
    )


def _table_points(data: Path) -> Iterator[tuple[Setting, Point]]:
    older = read_rows(data / "published" / "acceptance.csv")
    older = [
        row for row in older if "SpecForge/blob" not in row["source_url"]
    ]  # the newer table has them all
    for row in (*older, *read_rows(data / "drafters" / "acceptance.csv")):
        tree = row["tree_tokens"] or row.get("structure") == "tree"
        foreign = row.get("language") not in (None, "", "en") or "multilingual-eagle3" in row["drafter"]
        if tree or foreign or row["task"] in _UNTYPICAL_TASKS or row["method"] not in METHODS:
            continue
        depth = int(row["draft_length"] or 0)
        if row.get("series") == "context" and not depth:
            depth = 3 if "about 3" in row["notes"] else _UNSTATED_DEPTH[METHODS[row["method"]]]
        task = _TASKS.get(row["task"], Task.CHAT) if row["task"] else None
        dataset = row["dataset"] + row.get("thinking", "")
        setting = _setting(row, row["target"], row["drafter"], task, dataset, row["context_tokens"])
        setting = setting._replace(length_assumed=bool(depth and not row["draft_length"]))
        if row.get("alpha"):
            yield setting, (_ALPHA_DEPTH, sum(float(row["alpha"]) ** i for i in range(_ALPHA_DEPTH + 1)))
        elif depth:
            yield setting, (depth, float(row["accept_length"]))


def case_task(row: dict[str, str]) -> Task | None:
    dataset = "".join(re.findall(r"dataset=(\w+)", row.get("notes", "")))
    if "humaneval" in row["sweep"]:
        return Task.CODE
    return Task.CHAT if dataset == "mtbench" else _TASKS.get(dataset)


def on_random_tokens(row: dict[str, str]) -> bool:
    return "dataset=random" in row.get("notes", "")


def _case_points(data: Path) -> Iterator[tuple[Setting, Point]]:
    """Of the timed runs, less those that the newer table repeats and those with two tokenizers."""
    for row in (row for table in CASE_TABLES for row in read_rows(data / f"{table}.csv")):
        gated = float(row.get("p_min") or 0) or row["sweep"].endswith("pmin")
        other = re.search("amdblog|crossvocab", row["sweep"]) or on_random_tokens(row)
        if (
            row["tree_tokens"]
            or not row["accept_length"]
            or gated
            or other
            or row["method"] in ("pard", "ngram")
        ):
            continue
        target = row.get("target") or row["model"].rpartition("--")[2].removesuffix(".json")
        if named := re.search(r"qwen3\.\d-27b", row["sweep"]):
            target = named[0].replace("qwen", "Qwen").replace("b", "B")
        elif "alesha" in row["sweep"]:
            target = "Qwen3.8-27B"
        task = case_task(row)
        setting = _setting(row, target, row["sweep"], task, str(task), row["context"])
        yield setting, (int(row["draft_length"]), float(row["accept_length"]))


def source_of(url: str) -> str:
    """A paper, or a repository's owner. In an engine's project, each thread or post has its own authors."""
    host, owner, name, *rest = [*url.split("#")[0].split("/")[2:], "", ""]
    if owner == "abs":
        paper = f"arXiv {name.partition('v')[0]}"
        return _SAME_AUTHORS.get(paper, paper)
    if host not in ("github.com", "huggingface.co"):
        return host
    post = re.search(r"(?:issues|pull|discussions)/\d+|[^/]+(?=\.md)", "/".join(rest))
    return f"{owner} {post[0]}" if post and owner in _ENGINE_PROJECTS else owner
