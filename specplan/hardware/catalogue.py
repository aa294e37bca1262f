"""The shipped GPU profiles, and profiles as files."""

import os
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from specplan.core.errors import SpecplanError, did_you_mean
from specplan.core.files import at_home, read_mapping, write_text
from specplan.core.records import Result
from specplan.core.rows import Row
from specplan.hardware.profile import Profile

if TYPE_CHECKING:
    from specplan.hardware.desktop import Datasheet

# Short forms that would match several cards, or that have words which the card's name lacks.
_SHORT_FORMS = {
    "a100": "a100-sxm-80gb",
    "a100sxm": "a100-sxm-80gb",
    "a10080gb": "a100-sxm-80gb",
    "a10040gb": "a100-sxm-40gb",
    "h100": "h100-sxm",
    "h10080gb": "h100-sxm",
    "h100sxm80gb": "h100-sxm",
    "h200sxm": "h200",
    "h200141gb": "h200",
    "b200sxm": "b200",
    "b300sxm": "b300",
    "dgxspark": "gb10",
    "pro6000": "rtx-pro-6000-server",
    "pro6000maxqworkstation": "rtx-pro-6000-max-q",
    "pro3000": "rtx-pro-3000-laptop",
    "v100": "v100-32gb",
    "aipror9700": "radeon-r9700",
    "prow7800": "radeon-w7800",
    "prow7900": "radeon-w7900",
}
_GENERIC_WORDS = re.compile(
    r"nvidia|geforce|tesla|amd|instinct|radeon(tm)?|[rg]tx|rx|apple|macbook(pro|air)?|macstudio|macmini"
    r"|intelr?|arc(tm)?(pro)?|graphics|gpu|generation|blackwell|edition"
)
_STRIX_HALO = re.compile(r"strixhalo|(ryzen)?aimax(pro)?395")
_FILE_SUFFIXES = (".yaml", ".yml", ".json")
_SLICE = re.compile(r"\bMIG\b|-\d+[ABCQ]\s*$")  # the second is a virtual GPU, such as NVIDIA A40-8Q
_SEVERAL = re.compile(r"(?i),|^\s*\d{1,3}\s*[x×*]|[\s\d][x×*]\s*\d{1,3}\s*$|:\d{1,3}\s*$")


class Catalogue(Result):
    gpus: tuple[Profile, ...]

    def _table(self, data: Row) -> list[Row]:
        return [row for gpu, one in zip(self.gpus, data["gpus"], strict=True) for row in gpu._table(one)]


def shipped_folder() -> Path:
    """gpu_profiles/, which is inside the package in a wheel and beside it in a checkout."""
    package = Path(__file__).parent.parent
    installed = package / "gpu_profiles"
    return installed if installed.is_dir() else package.parent / "gpu_profiles"


@cache
def datasheets() -> tuple["Datasheet", ...]:
    """The desktop devices, each in its usual memory size."""
    import csv

    from specplan.hardware.desktop import Datasheet

    with (shipped_folder() / "desktop.csv").open(encoding="utf-8", newline="") as file:
        return tuple(map(Datasheet.usual, csv.DictReader(file)))


@cache
def _file_names() -> list[str]:
    return [path.stem for path in shipped_folder().glob("*.yaml")]


def shipped_names() -> list[str]:
    return sorted([*_file_names(), *(sheet.name for sheet in datasheets())])


@cache
def shipped_profiles() -> tuple[Profile, ...]:
    return tuple(map(_shipped, shipped_names()))


@cache
def fitted_profiles() -> tuple[Profile, ...]:
    """The shipped profiles that hold kernel fits. Only those are parsed, for a quick start."""
    texts = {path.stem: path.read_text(encoding="utf-8") for path in shipped_folder().glob("*.yaml")}
    return tuple(_shipped(name) for name in sorted(texts) if "\nkernels:" in texts[name])


def shipped_name(text: str) -> str | None:
    """The shipped GPU that `text` names, in any case, with any separators, or in a short form."""
    wanted = _bare(text)
    for name in _file_names():
        if _bare(name) == wanted:
            return name
    if wanted in _SHORT_FORMS:
        return _SHORT_FORMS[wanted]
    sheet = _datasheets_by_name().get(wanted)
    return sheet.name if sheet else _without_its_size(wanted)


def _without_its_size(wanted: str) -> str | None:
    """The GPU in a name such as "RTX 3090 24GB", if that is the memory that it has."""
    for name in _file_names():
        size = re.fullmatch(rf"{_bare(name)}(\d+)gb", wanted)
        if size and abs(int(size[1]) * 2**30 / _shipped(name).memory_bytes.value - 1) < 0.1:
            return name
    return None


def find_datasheet(text: str) -> "Datasheet | None":
    """The desktop device that `text` names."""
    name = shipped_name(text)
    return None if name is None or name in _file_names() else _datasheets_by_name()[_bare(name)]


@cache
def _datasheets_by_name() -> dict[str, "Datasheet"]:
    sheets = [size for sheet in datasheets() for size in sheet.sizes]
    spelled = {_bare(name): sheet for sheet in reversed(sheets) for name in sheet.spellings()}
    return spelled | {_bare(sheet.name): sheet for sheet in sheets}


def load_profile(name_or_path: str | os.PathLike[str]) -> Profile:
    """A shipped profile by name, or the profile in a file."""
    text = os.fspath(name_or_path)
    if os.sep in text or "/" in text or text.lower().endswith(_FILE_SUFFIXES):
        return _read(at_home(text))
    if name := shipped_name(text):
        return _shipped(name)
    from specplan.hardware.instances import find_instance

    if instance := find_instance(text):
        return _shipped(instance.gpu)
    if os.path.isfile(text):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        return _read(Path(text))
    if _SEVERAL.search(text):
        raise SpecplanError(
            f"{text!r} is not one GPU's name. Give the number of GPUs as --tp (or --layer-split for "
            "llama.cpp), and repeat --gpu to compare."
        )
    if profile := match_nvml_name(text):
        return profile
    raise SpecplanError(
        f"Unknown GPU {text!r}.{_suggestion(text)} `specplan gpus` lists the names; "
        "for any other device, give a profile file."
    )


def match_nvml_name(name: str) -> Profile | None:
    """The shipped profile of the GPU that NVML calls `name`. A MIG slice or virtual GPU has none."""
    if _SLICE.search(name):
        return None
    for sheet in datasheets():
        if (pattern := sheet.row["nvml_name"]) and re.search(pattern, name.strip()):
            return _shipped(sheet.name)
    profiles = map(_shipped, sorted(_file_names()))
    return next((p for p in profiles if p.nvml_name and re.search(p.nvml_name, name.strip())), None)


def save_profile(profile: Profile, path: Path) -> None:
    """Write JSON for a .json path, and YAML for any other."""
    is_json = path.suffix.lower() == ".json"
    write_text(
        path, profile.model_dump_json(indent=2, exclude_none=True) + "\n" if is_json else as_yaml(profile)
    )


def as_yaml(profile: Profile) -> str:
    data = profile.model_dump(mode="json", exclude_none=True)
    if profile.kernels:
        data["kernels"] = profile.kernels.model_dump(mode="json", exclude_none=True, exclude_unset=True)
    # Unset keys are left out, so that a shipped profile is a short example to copy.
    data = {
        key: value for key, value in data.items() if key == "schema_version" or not _is_default(key, value)
    }
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=100)


def _is_default(key: str, value: object) -> bool:
    return value in ({}, Profile.model_fields[key].default)


class _Dumper(yaml.SafeDumper):
    """Writes 132 and 3.35e+12 where PyYAML would write 132.0 and 3350000000000.0."""

    def represent_float(self, data: float) -> yaml.ScalarNode:
        mantissa, exponent = f"{data:.5e}".split("e")
        if abs(data) >= 1e6 and float(f"{mantissa}e{exponent}") == data:
            digits = mantissa.rstrip("0")
            text = f"{digits}{'0' if digits.endswith('.') else ''}e{exponent}"
            return self.represent_scalar("tag:yaml.org,2002:float", text)
        return self.represent_int(int(data)) if data.is_integer() else super().represent_float(data)


_Dumper.add_representer(float, _Dumper.represent_float)


def _read(path: Path) -> Profile:
    return _parse(read_mapping(path), path)


@cache
def _shipped(name: str) -> Profile:
    path = shipped_folder() / f"{name}.yaml"
    if not path.is_file():
        return _datasheets_by_name()[_bare(name)].profile()
    # Our own files need none of the care that a user's do, and libyaml's loader is several times as fast.
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    return _parse(yaml.load(path.read_bytes(), loader), path)


def _parse(data: Mapping[str, Any], path: Path) -> Profile:
    """`kernels` may name a shipped GPU with the same chip, whose fit it then shares."""
    if isinstance(twin := data.get("kernels"), str) and twin in _file_names():
        data = {**data, "kernels": _shipped(twin).kernels}
    return Profile.parse(data, str(path))


@cache
def _bare(text: str) -> str:
    """A name without separators, or generic words such as the vendor's."""
    letters = re.sub(r"[^a-z0-9]", "", re.sub(r"sxm[2-6](?!\d)", "sxm", text.lower()))
    letters = _STRIX_HALO.sub("8060s", letters.replace("mobile", "laptop").replace("core", "c"))
    return _GENERIC_WORDS.sub("", letters)


def _suggestion(text: str) -> str:
    names = shipped_names()
    if sheet := _datasheets_by_name().get(_bare(re.sub(r"(?i)\d+\W*gb\s*$", "", text))):
        sizes = {size.memory_gib for one in datasheets() if one.chip == sheet.chip for size in one.sizes}
        return f" The {sheet.chip} comes with {' or '.join(map(str, sorted(sizes)))} GB."
    if "xlarge" in text.lower():
        from specplan.hardware.instances import instance_types

        return did_you_mean(text.lower(), instance_types())
    family = [name for name in names if len(_bare(text)) > 1 and _bare(text) in _bare(name)]
    if family:
        return f" Did you mean {' or '.join(family[:8])}?"
    spelled = text.lower().replace("_", "-").replace(" ", "-")
    return did_you_mean(spelled, names) or did_you_mean(
        spelled, {name.split("-")[0] for name in names} - {"rtx"}
    )
