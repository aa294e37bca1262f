"""Fit the shipped GPU profiles to the public kernel timings, and rewrite their files in gpu_profiles/.

python -m benchmarks.fit_gpu_profiles
"""

from pathlib import Path

from benchmarks.public_data import data_folder
from specplan.calibration.calibrate import calibrate_to
from specplan.calibration.timings.layouts import LAYOUTS, open_table
from specplan.hardware.catalogue import load_profile, save_profile, shipped_folder
from specplan.hardware.profile import Profile

SOURCE = "Fitted to the public timings of ai-dynamo/aiconfigurator (Apache-2.0, NVIDIA)"
SECOND_SOURCE = " and casys-kaist/LLMServingSim (MIT, CASYS Lab at KAIST)"
_SHARES_THE_H100S = "h200_sxm"
"""It has the same chip, and the H100's values predict its timings within half a point of its own."""


def datasheet(gpu: str) -> Profile:
    return load_profile(gpu).model_copy(update={"kernels": None})


def fitted_profiles(data: Path) -> list[Profile]:
    """Each fit starts from the parameters' defaults, so that none depends on the files that it replaces."""
    tables = [open_table(data / "measured" / f"{layout.name}.csv") for layout in LAYOUTS]
    profiles = []
    for gpu in sorted(set(tables[0].text("gpu")) - {_SHARES_THE_H100S}):
        profile = calibrate_to(datasheet(gpu), tables, donors=[]).profile
        source = SOURCE + (SECOND_SOURCE if profile.kernels.small_ops else "") + "."
        kernels = profile.kernels.model_copy(update={"source": source})
        profiles.append(profile.model_copy(update={"kernels": kernels}))
    return profiles


if __name__ == "__main__":
    for fitted in fitted_profiles(data_folder()):
        path = shipped_folder() / f"{fitted.name}.yaml"
        save_profile(fitted, path)
        print(f"Wrote gpu_profiles/{path.name}")
