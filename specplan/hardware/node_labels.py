"""The GPU that a Kubernetes node's label names."""

import re

from specplan.hardware.catalogue import match_nvml_name, shipped_name
from specplan.hardware.instances import find_instance, instance_types

_KEYS = (
    r"gpu[./-](nvidia\.com/)?(product|class|name|type|model)(-name)?$|(^|[/.-])accelerator$"
    r"|instance-(type|family)$|machine-type$"
)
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
    of_family = (one for name, one in instance_types().items() if name.startswith(f"{value.lower()}."))
    if instance := find_instance(value) or next(of_family, None):
        return instance.gpu
    if re.search(r"(?i)mig|shared", value):
        return None
    bare = re.sub(r"(?i)^(nvidia[-_])?(tesla[-_]|amd_instinct_)?|(_oam|-hbm3e?)$", "", value)
    if name := _GKE.get(value) or shipped_name(re.sub(r"(?i)(?<=\d)g$", "gb", bare)):
        return name
    profile = match_nvml_name(re.sub("[-_]", " ", value)) or match_nvml_name(value)
    return profile.name if profile else None
