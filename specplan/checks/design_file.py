"""Read a design file and the files that it names.

Paths are resolved from the design file alone, never from this machine or the working folder.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from specplan.checks.baseline import StoredPlan
from specplan.checks.case import Case, ModelSource
from specplan.checks.lines import key_lines
from specplan.checks.schema import Checks, DesignFile
from specplan.core.acceptance import MeasuredAcceptance
from specplan.core.errors import SpecplanError
from specplan.core.files import at_home, parse_mapping, read_text
from specplan.core.notes import Notes
from specplan.core.secrets import remember_secrets
from specplan.core.settings import ACCEPTANCE_KEYS, Scenario
from specplan.core.traffic import Traffic
from specplan.hardware.catalogue import load_profile, match_nvml_name, shipped_name
from specplan.hardware.local import CPU, FALLBACK_GPU
from specplan.hardware.profile import Profile
from specplan.models.architecture import Architecture
from specplan.models.sources import FILE_SUFFIXES
from specplan.setup.inputs import read_inputs

DEFAULT_FILE = "specplan.yaml"
UNNAMED = "default"
"""The name of the only scenario in a file that lists none."""
MEASURED_AT_A_LENGTH = ("accept_length", "accepted_share", "acceptance_from")
"""Without accept_length_at, these count as measured at the draft_length that is given beside them."""
_HUB = re.compile(r"hf://|https://(huggingface|hf)\.co/")


@dataclass(frozen=True, slots=True)
class DeclaredScenario:
    """One scenario of a design file, merged over the top-level keys."""

    file: Path
    name: str
    scenario: Scenario
    checks: dict[str, Any]
    """The rules that are switched on, with their limits."""
    prefix: str
    """The start of this scenario's dotted keys: "scenarios.0.", or "" if the file lists no scenarios."""
    lines: dict[str, int]

    def line(self, key: str) -> int | None:
        """The line that sets `key` for this scenario, in its own section or else at the top level."""
        return self.lines.get(self.prefix + key) or self.lines.get(key)


class CaseReader:
    """Loads the files that a design's scenarios name, each of them once."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._source = cache(lambda model: ModelSource(model_location(file, "model", model)))
        self._draft = cache(self._read_draft)
        self._profile = cache(partial(read_profile, file))
        self._acceptance = cache(self._read_acceptance)
        self._traffic = cache(self._read_traffic)

    def read(self, name: str, scenario: Scenario, baseline: StoredPlan | None = None) -> Case:
        source, log = self._source(scenario.model), scenario.acceptance_from
        inputs = read_inputs(
            scenario,
            traffic=self._traffic(scenario.traffic, scenario.traffic_model, scenario.model)
            if scenario.traffic
            else None,
            target=source.template.model,
            draft=self._draft(scenario.draft, scenario.model) if scenario.draft else None,
            profile=self._profile(scenario.gpu or FALLBACK_GPU),
            acceptance=self._acceptance(log, scenario.accept_length_at or scenario.draft_length)
            if log
            else None,
        )
        return Case(name, scenario, source, inputs, baseline)

    def _read_draft(self, draft: str, model: str) -> Architecture:
        from specplan.setup.listed import read_draft

        return read_draft(
            model_location(self._file, "draft", draft), self._source(model).template.model, Notes()
        )

    def _read_traffic(self, location: str, model: str | None, planned: str) -> Traffic:
        from specplan.engines.readers.traffic import read_traffic

        return read_traffic(_saved(self._file, "traffic", location), model, planned)

    def _read_acceptance(self, location: str, depth: int | None) -> MeasuredAcceptance:
        from specplan.engines.readers.acceptance import read_acceptance

        return read_acceptance(_saved(self._file, "acceptance_from", location), depth)


@contextmanager
def naming(file: Path, scenario: str) -> Iterator[None]:
    """Say which file and scenario an error is about."""
    try:
        yield
    except SpecplanError as error:
        where = file if scenario == UNNAMED else f"{file}, scenario {scenario}"
        raise SpecplanError(f"{where}: {error}") from None


def read_design(file: Path, deployment: Sequence[str] = ()) -> tuple[list[DeclaredScenario], Path | None]:
    """The scenarios, and the baseline that the file names. A `deployment` replaces the file's own."""
    text = read_text(file)
    remember_secrets([*re.findall(r"\S+://\S+", text), *deployment])
    data = parse_mapping(text, str(file))
    _refuse_misplaced(data, file)
    lines, found = key_lines(text), []
    _refuse_blank_checks(text.splitlines(), lines, data, file)
    design = DesignFile.parse(data, str(file))
    names = [scenario.name for scenario in design.scenarios]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise SpecplanError(f"{file} has two scenarios named {repeated[0]}. Rename one.")
    scenarios = written = data.get("scenarios") or [{}]
    if deployment:
        sources = [
            one if _is_inline(one) or "://" in one else str(at_home(one).absolute()) for one in deployment
        ]
        scenarios = [one | {"deployment": sources} for one in scenarios]
    for index, (name, own) in enumerate(zip(names or [UNNAMED], scenarios, strict=True)):
        with naming(file, name):
            checks = Checks.parse((data.get("checks") or {}) | (own.get("checks") or {}))
            limits = {rule: limit for rule, limit in checks if limit is not None and limit is not False}
            prefix = f"scenarios.{index}." if names else ""
            scenario = _merged(data, own, file)
            if deployment and not written[index].get("deployment", data.get("deployment")):
                _refuse_another_server(scenario)
            found.append(DeclaredScenario(file, name, scenario, limits, prefix, lines))
    return found, Path(beside(file, design.baseline)) if design.baseline else None


def _refuse_another_server(scenario: Scenario) -> None:
    """Settings that were written with no deployment in view are no wish to change one."""
    deployed = scenario.deployed
    assert deployed
    keys = sorted(deployed.changed & deployed.settings.keys() - {"model"})
    if now := deployed.speculation:
        keys += [key for key in ("method", "draft") if key in deployed.given and not deployed.keeps_drafter]
        if "draft_length" in deployed.given and scenario.draft_length != now.length_at(scenario.batch or 1):
            keys.append("draft_length")
    if keys:
        raise SpecplanError(
            f"the deployment differs from this file in {', '.join(keys)}. To judge the server as it is, take "
            "those out of the file. To judge it with them, name it there as `deployment`."
        )


def _refuse_misplaced(data: dict[str, Any], file: Path) -> None:
    """Explain the common mistakes of layout, for which the schema's errors would give no remedy."""
    listed = data.get("scenarios") or []
    if not isinstance(listed, list) or not all(isinstance(one, dict) for one in listed):
        raise SpecplanError(f"{file}: scenarios should be a list. Start each with `- name: NAME`.")
    for part in (data, *listed):
        if isinstance(part.get("checks"), list):
            raise SpecplanError(f"{file}: checks is a list. Write each as `rule: limit`, with no dash.")
        for key, value in part.items():
            if key in Checks.model_fields:
                raise SpecplanError(f"{file}: {key} is a check. Indent it under `checks`.")
            if (
                key in Scenario.model_fields
                and key not in ("accept_rates", "deployment")
                and isinstance(value, list)
            ):
                raise SpecplanError(f"{file}: {key} is a list. Give each value an entry under `scenarios`.")


def _refuse_blank_checks(written: list[str], lines: dict[str, int], data: dict[str, Any], file: Path) -> None:
    """YAML reads a limit that was left out as `null`, which would switch its check off unnoticed."""
    parts = {"": data} | {f"scenarios.{index}.": one for index, one in enumerate(data.get("scenarios") or [])}
    for prefix, part in parts.items():
        checks = part.get("checks")
        for rule, limit in checks.items() if isinstance(checks, dict) else ():
            line = lines.get(f"{prefix}checks.{rule}")
            blank = rf"{re.escape(str(rule))}['\"]?\s*:\s*(?:[#,}}]|$)"
            if limit is None and line and re.search(blank, written[line - 1]):
                raise SpecplanError(
                    f"{file}, line {line}: {rule} has no limit. Give one, or write null to switch it off."
                )


def _merged(shared: dict[str, Any], own: dict[str, Any], file: Path) -> Scenario:
    """A scenario's own settings over the top-level ones.

    Its acceptance replaces the top-level one, even if they use different keys. A top-level accept length
    still counts as measured at the top-level draft length when the scenario sets another.
    """
    if any(own.get(key) is not None for key in ACCEPTANCE_KEYS):
        shared = {key: value for key, value in shared.items() if key not in ACCEPTANCE_KEYS}
    elif "draft_length" in own and any(shared.get(key) for key in MEASURED_AT_A_LENGTH):
        measured_at = shared.get("accept_length_at") or shared.get("draft_length") or None
        shared = shared | {"accept_length_at": measured_at}
    settings = {key: value for key, value in (shared | own).items() if key in Scenario.model_fields}
    return Scenario.parse(with_saved_deployment(settings, file))


def with_saved_deployment(settings: dict[str, Any], file: Path) -> dict[str, Any]:
    """The server as its files have it. Its checkpoints, too, come back as paths from the folder of `file`."""
    if not (sources := Scenario.parse({"model": "-", "deployment": settings.get("deployment")}).deployment):
        return settings
    from specplan.setup.deployment import read_deployment

    paths = [one if _is_inline(one) else _saved(file, "deployment", one) for one in map(str.strip, sources)]
    own = {key: str(settings[key]) for key in ("model", "draft") if settings.get(key)}
    located = {key: model_location(file, key, name).removeprefix("hf://") for key, name in own.items()}
    read = read_deployment(settings | located | {"deployment": paths}, stored=True, guards=True)
    found = {key: read[key] for key in ("model", "draft") if read.get(key) and os.path.lexists(read[key])}
    return read | {key: os.path.relpath(path, file.parent) for key, path in found.items()} | own


def _is_inline(source: str) -> bool:
    """A variable or a command, and not the name of a file."""
    return bool(re.match(r"\w+=|(?!https?:).*\s-", source))


def beside(file: Path, location: str) -> str:
    """`location` as a path from the folder of `file`."""
    return str(file.parent / at_home(location))


def hub_id(location: str, folder: Path) -> str | None:
    """hf://org/name, if `location` has that form and `folder` holds nothing called org. Otherwise None."""
    is_id = re.fullmatch(r"\w[\w.-]*/[\w.@:-]+", location) and not location.lower().endswith(FILE_SUFFIXES)
    return f"hf://{location}" if is_id and not os.path.lexists(folder / location.partition("/")[0]) else None


def model_location(file: Path, key: str, location: str) -> str:
    if _HUB.match(location):
        return location
    path = beside(file, location)
    if os.path.lexists(path):
        return path
    if on_hub := hub_id(location, file.parent):
        return on_hub
    raise SpecplanError(
        f"{key} is {location}, but no file or folder is at {path}. Paths are relative to {file.name}."
    )


def _saved(file: Path, key: str, location: str) -> str:
    if "://" in location:
        raise SpecplanError(
            f"{key} is a server ({location}), but a check depends on files alone. "
            "Save what it serves in a file, and name that."
        )
    return beside(file, location)


def read_profile(file: Path, gpu: str) -> Profile:
    if gpu.strip().lower() == CPU:
        raise SpecplanError(
            "gpu: cpu means this machine's saved profile, but a check depends on files alone. "
            "Save one beside the design (specplan profile-gpu --device cpu --output cpu.json), and name that."
        )
    looks_like_file = "/" in gpu or os.sep in gpu or gpu.lower().endswith((".json", ".yaml", ".yml"))
    if not looks_like_file and (shipped_name(gpu) or match_nvml_name(gpu)):
        return load_profile(shipped_name(gpu) or gpu)
    path = beside(file, gpu)
    # Pass anything that may be a path as one, or load_profile would look for it in the working folder.
    is_path = looks_like_file or os.path.lexists(path) or os.path.lexists(gpu)
    return load_profile(os.path.join(os.curdir, path) if is_path else gpu)  # noqa: PTH118 (Path drops "./")
