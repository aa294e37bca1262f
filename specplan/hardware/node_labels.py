"""The GPU that a Kubernetes node's label names."""

import re

from specplan.hardware.catalogue import match_nvml_name, shipped_name
from specplan.hardware.instances import find_instance

_KEYS = r"gpu[./-](product|class|name|type|model)(-name)?$|(^|[/.-])accelerator$|instance-type$|machine-type$"
# Google's names, where the same words elsewhere mean another card.
_GKE = {
    "nvidia-tesla-a100": "a100-sxm-40gb",
    "nvidia-h100-mega-80gb": "h100-sxm",
    "nvidia-rtx-pro-6000": "rtx-pro-6000-server",
}


def is_gpu_label(key: str) -> bool:
    return bool(re.search(_KEYS, key))


def gpu_of_label(value: str) -> str | None:
    """A shipped GPU's name. A slice of a GPU has none."""
    if instance := find_instance(value):
        return instance.gpu
    if re.search(r"(?i)mig|shared", value):
        return None
    bare = re.sub(r"(?i)^(nvidia[-_])?(tesla[-_]|amd_instinct_)?|(_oam|-hbm3e?)$", "", value)
    if name := _GKE.get(value) or shipped_name(re.sub(r"(?i)(?<=\d)g$", "gb", bare)):
        return name
    profile = match_nvml_name(re.sub("[-_]", " ", value)) or match_nvml_name(value)
    return profile.name if profile else None
