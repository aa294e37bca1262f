"""Fit what verifying adds to an attention kernel's memory time: `Rereads` in specplan/cost/attention.py.

    python -m benchmarks.fit_verify_kernels

Each timing is divided by that of the fewest query rows at the same batch and context. That ratio is what a
speedup depends on, and it cancels the differences between the sources' ways of timing.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from benchmarks.public_data import data_folder, equal_weights, read_rows
from specplan.cost.attention import Rereads, attention_time
from specplan.cost.attention_kernel import AttentionKernel
from specplan.cost.device import Heads
from specplan.cost.ops import FittedDevice, attention_section
from specplan.engines import kernels
from specplan.hardware.carry_over import resolve_fits
from specplan.hardware.catalogue import load_profile

_NOISE = 0.08
_LATENT_DIM = 512
_KERNELS = {  # by the table's name, and whether it packs
    ("cudnn open engine", "1"): AttentionKernel("cuDNN", (128,)),
    ("trtllm-gen", "1"): kernels.TRTLLM_GEN,
    ("trtllm-gen", "0"): AttentionKernel("trtllm-gen", (8, 16), packs=False, token_per_block=True),
    ("trtllm-gen mla", "1"): kernels.TRTLLM_GEN_MLA,
    ("flashinfer cute-dsl", "1"): kernels.WELL_TUNED,
    ("flashinfer cute-dsl mla", "1"): AttentionKernel("CuTe DSL MLA", (128,)),
    ("flashmla (February 2025)", "1"): kernels.FLASHMLA,
}


@dataclass(frozen=True)
class Sweep:
    """One kernel's timings on one GPU."""

    name: str
    rows: list[dict[str, str]]

    @property
    def source(self) -> str:
        first = self.name.split("-")[0]
        return first if first in ("cudnn", "flashmla") else "flashinfer"

    def column(self, name: str) -> np.ndarray:
        return np.array([float(row[name]) for row in self.rows])

    def times_s(self, rereads: Rereads) -> np.ndarray:
        first = self.rows[0]
        profile, latent = load_profile(first["gpu"]), first["attention"] == "mla"
        width, value_bytes = int(first["head_dim"]), 1 if first["kv_dtype"] == "fp8" else 2
        gpu = FittedDevice(profile, resolve_fits(profile)).roofline(attention_section(latent, value_bytes))
        entry_bytes = value_bytes * width * (1 if latent else 2)
        value_dim = _LATENT_DIM if latent else width
        heads = Heads(self.column("q_heads"), int(first["kv_heads"]), width, value_dim, entry_bytes)
        sizes = map(self.column, ("batch", "query_len", "context"))
        return attention_time(gpu, _KERNELS[first["kernel"], first["packed"]], heads, *sizes, rereads).total_s


class VerifyTimings:
    def __init__(self, data: Path) -> None:
        table = read_rows(data / "serving" / "verify_kernels.csv")
        # cuDNN's closed engine is left out: its tiles are not known, and no engine that we model uses it.
        names = dict.fromkeys(row["sweep"] for row in table if (row["kernel"], row["packed"]) in _KERNELS)
        self._sweeps = [Sweep(name, [row for row in table if row["sweep"] == name]) for name in names]
        rows = [row for sweep in self._sweeps for row in sweep.rows]
        self._measured_s = np.array([float(row["latency_us"]) / 1e6 for row in rows])

        # The unpacked trtllm-gen sweeps have no plain step, and are set against their packed twins.
        loads = [(row["sweep"].replace("unpacked", "packed"), row["batch"], row["context"]) for row in rows]
        fewest: dict[tuple[str, ...], int] = {}
        for index in np.argsort([int(row["rows"]) for row in rows], kind="stable"):
            fewest.setdefault(loads[index], index)
        bases = np.array([fewest[load] for load in loads])
        self._longer = np.flatnonzero(bases != np.arange(len(rows)))
        self._bases = bases[self._longer]
        self.sources = np.array([one.source for one in self._sweeps for _ in one.rows])[self._longer]
        self.packs = np.array([rows[index]["packed"] == "1" for index in self._longer])
        self.weights = equal_weights([rows[index]["sweep"] for index in self._longer])

    def errors(self, rereads: Rereads) -> np.ndarray:
        """The log error of each ratio."""
        logs = np.log(np.concatenate([sweep.times_s(rereads) for sweep in self._sweeps]) / self._measured_s)
        return logs[self._longer] - logs[self._bases]

    def fit(self, without: str | None = None) -> Rereads:
        """`tiles` is not fitted: the kernels with a second tile are compute-bound there, which hides it."""
        scales = np.sqrt(self.weights * (self.sources != without))

        def residuals(shares: np.ndarray) -> np.ndarray:
            return scales * np.arcsinh(self.errors(Rereads(tokens=shares[0], parts=shares[1])) / _NOISE)

        tokens, parts = least_squares(residuals, [0.25, 0.25], bounds=(0, 1), ftol=1e-5).x.round(2).tolist()
        return Rereads(tokens=tokens, parts=parts)

    def held_out_errors(self) -> np.ndarray:
        return sum(self.errors(self.fit(one)) * (self.sources == one) for one in set(self.sources))


if __name__ == "__main__":
    print(VerifyTimings(data_folder()).fit())
