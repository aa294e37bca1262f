"""Write reports/arrivals.md: latency under random arrivals, against public runs of vLLM.

python -m benchmarks.arrivals
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.public_data import ROOT, data_folder, equal_weights, quantile, read_rows
from benchmarks.published_runs import stored_model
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
_OLD_RELEASE = "0.3.3"
"""For the one source that names none: that of March 2024."""
_UNKNOWN_HITS = "digitalocean"
"""It sent the same prompts at every rate with the prefix cache on, and logged no hits."""
_SOURCES = {"blis": "vLLM 0.15 on H100, A100 and L40S", "neuralmagic": "vLLM of March 2024 on 4 × A10G"}
_HITS_ROW = "vLLM 0.14 on H200, hits inferred"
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
    target = stored_model(data, row["model"])
    keys = ("engine", "tp", "weight_dtype", "kv_dtype", "requests_per_s", "cached_share", "method")
    keys += ("draft_length", "accept_length", "prompt_tokens", "output_tokens")
    settings = {key: row[key] for key in keys if row[key]}
    version = row["engine_version"] or _OLD_RELEASE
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


def _with_likely_hits(data: Path, row: dict[str, str]) -> Run:
    """At the cached share that best explains the mean first token, which leaves only its p99 to predict."""
    runs = [_predict(data, row | {"cached_share": str(share)}) for share in 1 - np.geomspace(1, 0.005, 40)]
    return min(runs, key=lambda run: abs(run.error("ttft_mean_ms", FRONT_END.request_s)))


def read_runs(data: Path, *, unknown_hits: bool = False) -> list[Run]:
    rows = [
        row for row in read_rows(data / "rigs" / "arrivals.csv") if row["model"] and _below_saturation(row)
    ]
    predict = _with_likely_hits if unknown_hits else _predict
    return [predict(data, row) for row in rows if row["sweep"].startswith(_UNKNOWN_HITS) == unknown_hits]


def fit_request_s(runs: list[Run]) -> float:
    """The front end's fixed time: the median of what the other parts leave unexplained."""
    left_ms = np.array([float(run.row["ttft_mean_ms"]) - run.predicted_ms["ttft_mean_ms"] for run in runs])
    return quantile(left_ms, 0.5, equal_weights([run.row["sweep"] for run in runs])) / 1e3


def errors(runs: list[Run], key: str, request_s: list[float]) -> tuple[float, float, float, int]:
    """The median and 90th percentile of absolute error, the bias, and the runs that have the figure."""
    known = [(run, fixed_s) for run, fixed_s in zip(runs, request_s, strict=True) if run.row[key]]
    signed = np.array([run.error(key, fixed_s) for run, fixed_s in known])
    weights = equal_weights([run.row["sweep"] for run, _ in known])
    return (
        quantile(abs(signed), 0.5, weights),
        quantile(abs(signed), 0.9, weights),
        quantile(signed, 0.5, weights),
        len(known),
    )


def held_out(runs: list[Run], group: Callable[[Run], str]) -> list[float]:
    """For each run, the fit that saw nothing of its group."""
    fits = {
        name: fit_request_s([run for run in runs if group(run) != name]) for name in set(map(group, runs))
    }
    return [fits[group(run)] for run in runs]


def _line(name: str, runs: list[Run], request_s: list[float]) -> str:
    cells = ("{:.0%} / {:.0%} ({:+.0%}; {})".format(*errors(runs, key, request_s)) for key in _FIGURES)
    return f"| {name} | {' | '.join(cells)} |"


def main() -> None:
    data = data_folder()
    runs, with_hits = read_runs(data), read_runs(data, unknown_hits=True)
    by_model, by_source = held_out(runs, lambda run: run.row["model"]), held_out(runs, lambda run: run.source)
    lines = [_line("Each model left out", runs, by_model), _line("Each source left out", runs, by_source)]
    for source, name in _SOURCES.items():
        own = [index for index, run in enumerate(runs) if run.source == source]
        lines.append(_line(name, [runs[index] for index in own], [by_model[index] for index in own]))
    lines.append(_line(_HITS_ROW, with_hits, [FRONT_END.request_s] * len(with_hits)))
    text = (
        Path(__file__)
        .with_name("arrivals_template.md")
        .read_text("utf-8")
        .format(
            figures=" | ".join(_FIGURES.values()),
            lines="\n".join(lines),
            fitted_ms=1e3 * fit_request_s(runs),
            least_ms=1e3 * min(*by_model, *by_source),
            most_ms=1e3 * max(*by_model, *by_source),
            token_us=1e6 * FRONT_END.token_s,
        )
    )
    (ROOT / "reports" / "arrivals.md").write_text(text, encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main()
