"""Resolve the `gpu` setting to a profile: a shipped one, a file, or one saved for this machine."""

import os
import re
from pathlib import Path
from typing import cast

from specplan.core.errors import SpecplanError
from specplan.core.files import data_folder
from specplan.core.setting_types import InlineProfile
from specplan.hardware.catalogue import find_datasheet, load_profile, match_nvml_name
from specplan.hardware.measurements import NvmlGpu
from specplan.hardware.nvml import first_visible_gpu
from specplan.hardware.profile import Profile

CPU = "cpu"
FALLBACK_GPU = "h100-sxm"


def find_gpu(name: str | None) -> tuple[Profile, list[str]]:
    """The profile that the `gpu` setting means, and what was assumed to choose it."""
    if name is None:
        return _local_gpu()
    if isinstance(name, InlineProfile):
        return cast(Profile, name.profile), []
    if name.strip().lower() != CPU:
        profile = load_profile(name)
        return profile, _other_sizes(name, profile)
    if saved := saved_profile(CPU):
        return saved, []
    raise SpecplanError(
        "This machine's CPU has no profile yet. Run `specplan profile-gpu --device cpu` or, for llama.cpp, "
        "give the output of `llama-bench -m FILE -p 1-17 -n 0` to `specplan calibrate --timings`."
    )


def _other_sizes(typed: str, profile: Profile) -> list[str]:
    """Say which memory was taken for a device that is sold with several, if its name gave none."""
    sheet = find_datasheet(typed)
    if sheet is None or len(sheet.sizes) == 1 or "gb" in typed.lower():
        return []
    other = next(size for size in reversed(sheet.sizes) if size != sheet)
    return [f"The {profile.name} is taken to have {sheet.memory_gib} GB. For another, name it: {other.name}."]


def profile_key(gpu: NvmlGpu) -> str:
    """Cards of the same name share a saved profile. If the driver gives no name, the UUID is used."""
    return gpu.name or gpu.uuid or "gpu"


def saved_path(key: str) -> Path:
    return data_folder() / "profiles" / f"{re.sub('[^a-z0-9]+', '-', key.lower()).strip('-')}.json"


def saved_profile(key: str) -> Profile | None:
    """What `profile-gpu` last measured for `CPU` or for a `profile_key`."""
    path = saved_path(key)
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises if the folder is not readable)
        return None
    try:
        return load_profile(str(path))
    except SpecplanError as error:
        raise SpecplanError(f"{error} To replace this saved profile, run `specplan profile-gpu`.") from None


def _local_gpu() -> tuple[Profile, list[str]]:
    gpu = first_visible_gpu()
    if gpu is None:
        from specplan.hardware.detect import local_gpu

        if profile := local_gpu():
            return profile, [f"GPU: the local {profile.name}, from its datasheet (--gpu)."]
        return _fallback("No NVIDIA GPU, Mac or known AMD GPU was found here")
    label = gpu.name or "this machine's GPU"
    if profile := saved_profile(profile_key(gpu)):
        return profile, [f"GPU: the local {label}, as `specplan profile-gpu` measured it."]
    if gpu.mig:
        return _fallback(f"{label} is a MIG slice, which only `specplan profile-gpu` can describe")
    if profile := match_nvml_name(gpu.name or ""):
        if gpu.memory_bytes and (sheet := find_datasheet(profile.name)):
            from specplan.hardware.detect import nearest_size

            profile = nearest_size(sheet, gpu.memory_bytes).profile()
        return profile, [f"GPU: the local {label}, as shipped. `specplan profile-gpu` measures it."]
    return _fallback(f"No shipped profile matches {label} (`specplan profile-gpu` measures one)")


def _fallback(reason: str) -> tuple[Profile, list[str]]:
    return load_profile(FALLBACK_GPU), [f"{reason}, so this plans for {FALLBACK_GPU}. Choose with --gpu."]
