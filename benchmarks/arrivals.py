"""Write reports/arrivals.md: latency under random arrivals, against public runs of vLLM.

python -m benchmarks.arrivals
"""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.public_data import read_rows
from benchmarks.published_runs import _model
from specplan.core.settings import Scenario
from specplan.engines.serving import FRONT_END
from specplan.hardware.catalogue import load_profile
from specplan.setup.resolve import resolve

_FIGURES = {
    "tpot_mean_ms": "Mean time per token",
    "ttft_mean_ms": "Mean time to the first token",
    "tpot_p99_ms": "p99 time per token",
    "ttft_p99_ms": "p99 time to the first token",
}
_RELEASES = {"neuralmagic": "0.3.3", "inferno": "0.11.0"}
"""For the sources that name none: March 2024, and one whose first tokens show that it had no pipelining."""
_KEEPS_UP = 0.9
"""A run is below saturation if it ended this share of its rate, with first tokens within a second."""


@dataclass(frozen=True)
class Run:
    row: dict[str, str]
    predicted_ms: dict[str, float]
    """With nothing for the front end's fixed time."""

    @property
    def source(self) -> str:
        return self.row["sweep"].split("-")[0]

    def error(self, key: str, request_s: float) -> float:
        return (self.predicted_ms[key] + 1e3 * request_s * key.startswith("ttft")) / float(self.row[key]) - 1


def _below_saturation(row: dict[str, str]) -> bool:
    achieved = float(row["achieved_requests_per_s"] or row["requests_per_s"]) / float(row["requests_per_s"])
    return achieved >= _KEEPS_UP and float(row["ttft_mean_ms"]) < 1000


def _predict(data: Path, row: dict[str, str]) -> Run:
    target, source = _model(data, row["model"]), row["sweep"].split("-")[0]
    keys = ("engine", "tp", "weight_dtype", "kv_dtype", "requests_per_s", "cached_share", "method")
    keys += ("draft_length", "accept_length", "prompt_tokens", "output_tokens")
    settings = {key: row[key] for key in keys if row[key]}
    version = row["engine_version"] or _RELEASES[source]
    scenario = Scenario(model=target.name, engine_version=version, **settings)
    setup = resolve(scenario, target=target, profile=load_profile(row["gpu"]))
    spreads = {
        f"{part}_spread": float(row[f"{part}_tokens_std"] or 0) / float(row[f"{part}_tokens"])
        for part in ("prompt", "output")
    }
    prediction = setup.with_load(**spreads).predict([scenario.draft_length or 0])
    (first, token), (first_99, token_99) = (prediction.served.times_at(one) for one in (None, 99))
    times_s = token, first - FRONT_END.request_s, token_99, first_99 - FRONT_END.request_s
    return Run(row, {key: 1e3 * float(time_s[-1]) for key, time_s in zip(_FIGURES, times_s, strict=True)})


def read_runs(data: Path, name: str = "arrivals.csv") -> list[Run]:
    rows = read_rows(data / "rigs" / name)
    return [_predict(data, row) for row in rows if row["model"] and _below_saturation(row)]
