"""Our KV capacity against what engines logged at start-up. Writes reports/kv-capacity.md.

Run `python -m benchmarks.kv_capacity`. It takes a few seconds.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.public_data import ROOT, data_folder, equal_weights, quantile, read_rows
from specplan.core.settings import Scenario
from specplan.cost.budget import GIB, MIB, Workspace
from specplan.engines.memory import reported_bytes
from specplan.hardware.catalogue import load_profile
from specplan.models.architecture import Attention, Recurrent
from specplan.setup.resolve import resolve
from specplan.setup.setup import Setup
from specplan.speculation.memory import MemoryUse

_FOLDERS = ("serving/models", "published/models", "configs")
_SETTINGS = ("method", "gpu", "engine", "engine_version", "tp", "weight_dtype", "kv_dtype", "memory_fraction")
_CONTEXT = 8192


@dataclass(frozen=True)
class Start:
    """One logged start of a server."""

    row: dict[str, str]
    setup: Setup

    @property
    def full_attention(self) -> bool:
        return not any(
            isinstance(block, Recurrent) or (isinstance(block, Attention) and block.window)
            for block in self.setup.target.blocks
        )

    def _memory(self, workspace: Workspace) -> MemoryUse:
        memory = self.setup.server.memory
        budget = replace(memory.placement.budget, workspace=workspace)
        return replace(memory, placement=replace(memory.placement, budget=budget))

    def free_bytes(self, workspace: Workspace) -> float:
        return self._memory(workspace).free_bytes()

    def error(self, workspace: Workspace) -> float:
        """In tokens for full attention. Engines count other models' tokens in their own ways, so in bytes."""
        if self.full_attention:
            return _CONTEXT * self._memory(workspace).sequences(_CONTEXT) / float(self.row["kv_tokens"]) - 1
        share = 1 - (self.setup.server.placement.budget.state_share or 0)
        return share * self.free_bytes(workspace) / (float(self.row["kv_gib"]) * GIB) - 1

    def weights_error_bytes(self) -> float:
        memory = self.setup.server.memory
        return memory.weight_bytes + memory.drafter_bytes - float(self.row["weights_gib"]) * GIB


def logged_starts(data: Path) -> list[Start]:
    """Every row whose model has a config."""

    def config(name: str) -> Path | None:
        return next(path for one in _FOLDERS if (path := data / one / name).exists()) if name else None

    starts = []
    for row in read_rows(data / "serving" / "kv_capacity.csv"):
        if row["model"]:
            settings = {key: row[key] or None for key in _SETTINGS}
            files = {"model": config(row["model"]), "draft": config(row["draft"])}
            starts.append(Start(row, resolve(Scenario.parse(settings | files | {"context": _CONTEXT}))))
    return starts


def fit(starts: list[Start]) -> Workspace:
    """Least squares in bytes, with each model weighted equally, on the vLLM logs that give their weights.

    The logged weights stand in for ours, so that an error in them is not fitted as workspace. The cache is
    piecewise linear in the four values, so a few Newton steps from a rough guess reach the optimum.
    """
    used = [
        one for one in starts if one.row["engine"] == "vllm" and one.row["weights_gib"] and one.full_attention
    ]
    wanted = np.array([float(one.row["kv_gib"]) * GIB - one.weights_error_bytes() for one in used])
    scale = np.sqrt(equal_weights([one.row["model"] for one in used]))
    units = np.array([GIB, GIB, 1, MIB], dtype=float)
    values = np.array([1.0, 1, 16, 10])

    def predicted(values: np.ndarray) -> np.ndarray:
        return np.array([one.free_bytes(Workspace(*(values * units))) for one in used])

    for _ in range(3):
        now = predicted(values)
        slopes = np.stack([(predicted(values + step) - now) / 0.01 for step in 0.01 * np.eye(4)], axis=1)
        values += np.linalg.lstsq(slopes * scale[:, None], (wanted - now) * scale, rcond=None)[0]
    return Workspace(*map(float, values * units))


def held_out_errors(starts: list[Start]) -> list[float]:
    """Each start's error under a fit that saw no start of its model."""
    models = {one.row["model"] for one in starts}
    fits = {model: fit([one for one in starts if one.row["model"] != model]) for model in models}
    return [one.error(fits[one.row["model"]]) for one in starts]


def _summary(name: str, starts: list[Start], errors: list[float], full_attention: bool) -> str:
    chosen = [pair for pair in zip(starts, errors, strict=True) if pair[0].full_attention == full_attention]
    sizes = np.abs([error for _, error in chosen])
    models = len({one.row["model"] for one, _ in chosen})
    figures = " | ".join(f"{one:.1%}" for one in (quantile(sizes, 0.5), quantile(sizes, 0.9), sizes.max()))
    return f"| {name} | {len(chosen)} | {models} | {figures} |"


def report(starts: list[Start]) -> str:
    errors, fitted = held_out_errors(starts), fit(starts)
    totals = {one.row["gpu"]: one.row["total_gib"] for one in starts if one.row["total_gib"]}
    memory = "; ".join(
        f"{gpu} {reported_bytes(load_profile(gpu)) / GIB:.2f} GiB against {total}"
        for gpu, total in totals.items()
    )
    rows = [
        f"| {one.row['model_name']} | {one.row['method']} | {one.row['tp']} × {one.row['gpu']} "
        f"| {one.row['engine']} {one.row['engine_version'].split('+')[0]} "
        f"| {one.row['weight_dtype']}, {one.row['kv_dtype']} | {'tokens' if one.full_attention else 'bytes'} "
        f"| {error:+.1%} | {f'{one.weights_error_bytes() / GIB:+.2f}' if one.row['weights_gib'] else ''} |"
        for one, error in zip(starts, errors, strict=True)
    ]
    return _TEMPLATE.format(
        full=_summary("Full attention, in tokens", starts, errors, True),
        other=_summary("Sliding windows and recurrent layers, in bytes", starts, errors, False),
        library=fitted.library_bytes / GIB,
        collective=fitted.collective_bytes / GIB,
        logit=fitted.logit_bytes,
        graph=fitted.graph_bytes_per_layer / MIB,
        memory=memory,
        rows="\n".join(rows),
    )


_TEMPLATE = """\
# KV capacity against engines' logs

Written by `python -m benchmarks.kv_capacity`. [The cost model](../docs/dev/cost-model.md#memory) gives the
formulas.

| Models | Starts | Configs | Median error | 90th percentile | Worst |
|---|---|---|---|---|---|
{full}
{other}

## Method

Each start is a public log of a server, most of them from llm-d-incubation/llm-d-planner (Apache-2.0).
specplan is given the model's config, the GPU, the engine's version, `tp`, the types and the memory
fraction, and nothing that the engine measured. Starts whose model has no config are left out.

Four values are fitted, to the full-attention vLLM logs that state their weights. Each start is predicted by
a fit that saw no start of its model. On all of them, the fit gives:

| Value | Size |
|---|---|
| Libraries and fixed buffers | {library:.2f} GiB |
| Collective buffers, on each GPU that NVLink joins | {collective:.2f} GiB |
| The sampler, for each logit | {logit:.1f} bytes |
| CUDA graphs, for each layer | {graph:.0f} MiB |

Some choices were made with these logs in view, and so are not held out: the form of the model; that vLLM
counts its graphs from release 0.20; the driver's share of a card ({memory}); and two terms that were added
after the RTX PRO 6000 rows missed, with sizes from elsewhere. Those are the small collective buffers over
PCIe (a log in vLLM's pull request 14447) and the workspace of sparse attention (vLLM's source).

## What this does not show

- Nearly all the starts are vLLM 0.19 to 0.23 on H100s, and one is SGLang. The rules for vLLM 0.35, for
  SGLang's default fraction, for TensorRT-LLM, for llama.cpp and for data-parallel attention follow their
  source or documentation, and no log here checks them.
- A vision encoder's weights and activations are not counted, so such a model's estimate is high.
- Where the weights nearly fill the GPUs, an error of a GiB or two is a large share of the cache.
- One config can log 1% to 3% differently from one start to the next.

## Every start

The last column is our weights less the logged ones, in GiB on each GPU. Some configs stand in for a close
relative.

| Model | Method | GPUs | Engine | Weights, KV | In | Error | Weights |
|---|---|---|---|---|---|---|---|
{rows}
"""

if __name__ == "__main__":
    text = report(logged_starts(data_folder()))
    (ROOT / "reports" / "kv-capacity.md").write_text(text, encoding="utf-8")
    print(text)
