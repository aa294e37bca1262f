"""Desktop cards and Macs, which are known only by their datasheets and share one table.

A plan reads that one small file and builds one profile, however many devices it lists.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from specplan.core.names import Origin
from specplan.hardware.profile import APPLE, Profile

_GIB = 2**30
_CONSUMER = re.compile(r"(gtx|rtx|rx)-\d{4}(?!-ada)|arc-[ab]\d")
"""GeForce, Radeon RX and Arc cards, as against those for workstations."""
_SOURCE = (
    "Figures marked datasheet were checked against published tables, and the others are recalled. Matrix "
    "rates are worked out from the cores and the clock, which on a laptop varies with the power limit."
)


@dataclass(frozen=True, slots=True)
class Datasheet:
    """One row of gpu_profiles/desktop.csv, in one of the memory sizes that the device is sold with."""

    row: Mapping[str, str]
    memory_gib: int

    @classmethod
    def usual(cls, row: Mapping[str, str]) -> "Datasheet":
        return cls(row, int(row["memory_gib"].split()[0]))

    @property
    def sizes(self) -> list["Datasheet"]:
        """The device in each of its memory sizes, the usual one first."""
        return [replace(self, memory_gib=int(size)) for size in self.row["memory_gib"].split()]

    @property
    def cores(self) -> int:
        return int(self.row["cores"])

    @property
    def chip(self) -> str:
        """The name without a count of cores or a memory size: m3-max, rtx-3080."""
        return re.sub(r"-\d+(c|gb)$", "", self.row["name"])

    @property
    def name(self) -> str:
        listed = self.row["name"]
        if self == self.sizes[0]:
            return listed
        stem = f"{self.chip}-{self.cores}c" if listed.endswith("gb") else listed
        return f"{stem}-{self.memory_gib}gb"

    def spellings(self) -> Iterator[str]:
        """The other names that it goes by. Several devices may claim one, and the first listed gets it."""
        stems = [self.chip]
        if self.row["architecture"] == APPLE:
            stems.append(f"{self.chip}-{self.cores}c")
        for stem in stems:
            yield f"{stem}-{self.memory_gib}gb"
            yield stem

    def profile(self) -> Profile:
        row, confirmed = self.row, self.row["confirmed"].split()

        def figure(value: float, name: str = "") -> dict[str, Any]:
            return {"value": value, "origin": Origin.DATASHEET if name in confirmed else Origin.ASSUMED}

        def column(name: str, unit: float) -> dict[str, Any] | None:
            return figure(round(float(row[name]) * unit)) if row[name] else None

        nvidia = row["architecture"][0].isdigit()
        return Profile.model_validate(
            {
                "name": self.name,
                "source": _SOURCE,
                "nvml_name": row["nvml_name"] or None,
                "compute_capability" if nvidia else "architecture": row["architecture"],
                "sm_count": figure(self.cores, "cores"),
                "clock_hz": column("clock_ghz", 1e9),
                "memory_bytes": figure(self.memory_gib * _GIB, "memory"),
                "unified_memory": bool(row["unified_memory"]),
                "bandwidth_bytes_per_s": figure(float(row["bandwidth_gb_s"]) * 1e9, "bandwidth"),
                "flops_per_s": {dtype: column(f"{dtype}_tflops", 1e12) for dtype in ("bf16", "fp8", "nvfp4")},
                "l2_bytes": column("l2_mib", 2**20),
                "nvlink_bytes_per_s": column("nvlink_gb_s", 1e9),
                # Ampere's desktop cards are joined in pairs, by a bridge.
                "nvlink_gpus": 2 if row["nvlink_gb_s"] and row["architecture"] == "8.6" else None,
                "pcie_bytes_per_s": column("pcie_gb_s", 1e9),
                "peer_to_peer": not _CONSUMER.match(self.name),
            }
        )
