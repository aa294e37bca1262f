"""The third-party measurements that the fits and the accuracy report read."""

import csv
import os
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent


def data_folder() -> Path:
    folder = ROOT / os.environ.get("SPECPLAN_DATA", "../shared")
    if not (folder / "published").is_dir():
        raise SystemExit("Skipped: this needs the third-party data. Set SPECPLAN_DATA to its folder.")
    return folder


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def equal_weights(groups: list) -> np.ndarray:
    """Weights under which every group counts the same, however many rows it has. They sum to 1."""
    _, which, sizes = np.unique([str(group) for group in groups], return_inverse=True, return_counts=True)
    return 1 / sizes[which] / len(sizes)


def quantile(values: np.ndarray, share: float, weights: np.ndarray | None = None) -> float:
    weights = np.ones(len(values)) if weights is None else weights
    order = np.argsort(values)
    middles = (np.cumsum(weights[order]) - weights[order] / 2) / weights.sum()
    return float(np.interp(share, middles, np.asarray(values)[order]))
