"""Write variants as model folders that transformers can load, or else in specplan's own YAML."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import yaml

from specplan.core.files import at_home, keep_inputs
from specplan.core.notes import Notes
from specplan.core.own_files import OwnFiles
from specplan.designs.reasons import is_variant_name
from specplan.designs.search import Sizing
from specplan.designs.template import Template
from specplan.models.sketch import family_config, sketch_of

_YAML_HEADER = "# No transformers family builds these layers. Pass this file to specplan as --model.\n"


def check_folder(folder: Path) -> None:
    """Before the search, so any folder that is named like a variant counts."""
    names = {"original", *filter(is_variant_name, (path.name for path in at_home(folder).glob("*/")))}
    files = (f"{name}/{file}" for name in sorted(names) for file in ("config.json", "model.yaml"))
    OwnFiles(folder, "--emit").check(files)


def write_configs(
    folder: Path, template: Template, variants: Mapping[str, Sizing], inputs: Iterable[Path], notes: Notes
) -> dict[str, str]:
    """Each variant's file, by its name. Nothing is written if any of them is an input or the user's own."""
    files = {name: _file(template, one, notes) for name, one in variants.items()}
    places = {name: f"{name}/{file}" for name, (file, _) in files.items()}
    own, inputs = OwnFiles(folder, "--emit"), list(inputs)
    for place in places.values():
        keep_inputs(folder / place, inputs)
    own.check(places.values())
    return {name: str(own.write(places[name], text)) for name, (_, text) in files.items()}


def _file(template: Template, one: Sizing, notes: Notes) -> tuple[str, str]:
    config = template.edited(one.sizes)
    config.pop("gguf_parameters", None)
    family = template.model.model_type
    origin = {"variant_of": template.model.variant_of or family or "a new design"}
    if family is None or template.foreign & one.sizes.keys():
        sketch = sketch_of(config, one.model)
        if (other := family_config(sketch, one.model.name)) is None:
            return "model.yaml", _YAML_HEADER + yaml.safe_dump(sketch | origin, sort_keys=False)
        config = other
        if family:
            notes.assume(
                "emitted-family",
                f"Variants that {family} cannot hold are written as {config['model_type']}, which has the "
                "same matrices but may differ in its norms, biases and RoPE.",
            )
    if config.get("model_type") != template.config.get("model_type"):
        config |= origin
    return "config.json", json.dumps(config, indent=2) + "\n"
