"""Read the files that a scenario names. A search then deploys them many ways without reading them again."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from specplan.core.acceptance import MeasuredAcceptance
from specplan.core.methods import Method
from specplan.core.names import Workload
from specplan.core.notes import Notes
from specplan.core.setting_types import as_list
from specplan.core.settings import Scenario
from specplan.core.traffic import Traffic
from specplan.engines.table import get_engine
from specplan.hardware.catalogue import shipped_name
from specplan.hardware.local import FALLBACK_GPU, find_gpu
from specplan.hardware.profile import Profile
from specplan.models.architecture import Architecture
from specplan.models.reader import read_model, read_target
from specplan.setup.desktop import usual_type

if TYPE_CHECKING:
    from specplan.core.activity import Activity


@dataclass(frozen=True, slots=True)
class Inputs:
    scenario: Scenario
    """As the user gave it."""
    target: Architecture
    draft: Architecture | None
    """Both models are as their configs describe them, before the scenario's types are applied."""
    profile: Profile
    acceptance: MeasuredAcceptance | None
    traffic: Traffic | None
    notes: Notes
    instance_gpus: int | None = None
    """Those of the cloud instance type that `gpu` names."""
    host_memory_bytes: float | None = None
    """This machine's, if the plan is for its own GPU."""
    usual_workload: Workload | None = None
    """Planned where nothing gives the shape of a request, by a command that cannot do without one."""
    published: bool = False
    """A drafter that is not given comes from the catalogue, if the model is listed there."""
    activity: "Activity | None" = None
    """What the user's server was seen to do."""
    running_draft: Architecture | None = None
    """The server's own drafter, where the plan is for another."""
    as_it_runs: bool = False
    """The user's server is costed as it is, so its tree of drafts stays."""

    @property
    def is_measured(self) -> bool:
        return bool(self.activity or self.scenario.kv_tokens or self.scenario.measured_time_per_token_ms)

    @property
    def may_drop_tree(self) -> bool:
        """The tree is the deployment's and not the user's choice, so a chain competes with it."""
        scenario, deployed = self.scenario, self.scenario.deployed
        if not (deployed and deployed.speculation and scenario.tree_tokens) or self.as_it_runs:
            return False
        return (
            "tree_tokens" not in deployed.given and scenario.draft_length != deployed.speculation.draft_length
        )

    def changed(self, **settings: Any) -> "Inputs":
        """The same files as if the user had given other settings, none of which may name a file."""
        return replace(self, scenario=self.scenario.model_copy(update=settings))


def with_deployment(settings: dict[str, Any], *, stored: bool = False) -> dict[str, Any]:
    """A command's settings over those of its `deployment`, or of a server's log that it names otherwise."""
    named = ("deployment",) if stored else ("deployment", "acceptance_from", "traffic")
    if not any(as_list(settings.get(key)) for key in named):
        return settings
    from specplan.setup.deployment import read_deployment

    return read_deployment(settings, stored=stored)


def read_inputs(
    scenario: Scenario,
    *,
    target: Architecture | None = None,
    draft: Architecture | None = None,
    profile: Profile | None = None,
    acceptance: MeasuredAcceptance | None = None,
    traffic: Traffic | None = None,
    published: bool = False,
    one_card: bool = True,
) -> Inputs:
    """A keyword stands in for the file that the scenario names.

    With `one_card`, a desktop card is taken to be the user's only one.
    """
    notes = Notes(scenario.deployed.notes if scenario.deployed else ())
    target = target or read_target(scenario.model, scenario.engine)
    if scenario.deployed and (longest := scenario.deployed.limits.max_context):
        target = replace(target, max_positions=longest)
    app = target.installed
    if app and app.draft and not scenario.draft:
        own = replace(read_model(app.draft), name=f"the drafter of {app.name}")
        if own.drafter and scenario.method in (None, own.drafter.method):
            notes.assume("drafter-choice", f"Drafter: the one that comes with {app.name} (--draft).")
            scenario, draft = scenario.model_copy(update={"draft": app.draft}), own
    if draft is None and scenario.draft is not None:
        from specplan.setup.listed import read_draft

        draft = read_draft(scenario.draft, target, notes, app.app if app else scenario.engine)
    if published and (target.mtp_layers or target.precision.from_gguf_file):
        target = _with_real_mtp(target, scenario, notes)
    host_memory_bytes = None
    if profile is None:
        profile, chosen = find_gpu(scenario.gpu)
        _note_gpu(chosen, scenario, profile, notes)
        if scenario.gpu is None and profile.name != FALLBACK_GPU:
            host_memory_bytes = _own_memory_bytes(scenario)
    acceptance = acceptance or _read_acceptance(scenario)
    _note_other_model(acceptance.model if acceptance else None, target, scenario, notes)
    # Engines also call MTP and EAGLE-3 by the name EAGLE.
    if acceptance and acceptance.method not in (None, Method.EAGLE) and not (scenario.method or draft):
        notes.assume("method", f"Method: {acceptance.method}, whose acceptance was given (--method).")
        scenario = scenario.model_copy(update={"method": acceptance.method})
    traffic = traffic or getattr(scenario.traffic, "content", None)
    if traffic is None and scenario.traffic is not None:
        from specplan.engines.readers.traffic import read_traffic

        traffic = read_traffic(scenario.traffic, scenario.traffic_model, scenario.model)
    if usual := usual_type(scenario, target, profile, notes, one_card=one_card):
        scenario = scenario.model_copy(update=usual)
    inputs = Inputs(
        scenario,
        target,
        draft,
        profile,
        acceptance,
        traffic,
        notes,
        _instance_gpus(scenario.gpu),
        host_memory_bytes,
        published=published and not (scenario.deployed and scenario.deployed.keeps_drafter),
    )

    if not scenario.deployed:
        return inputs
    from specplan.setup.observed import with_observed

    return with_observed(inputs)


def _read_acceptance(scenario: Scenario) -> MeasuredAcceptance | None:
    if (location := scenario.acceptance_from) is None:
        return None
    from specplan.engines.readers.acceptance import read_acceptance

    length = scenario.accept_length_at or scenario.draft_length
    return getattr(location, "content", None) or read_acceptance(location, length)


def _note_gpu(chosen: list[str], scenario: Scenario, profile: Profile, notes: Notes) -> None:
    """A server that exists has a GPU. Only a desktop's is likely to be this machine's."""
    deployed = scenario.deployed
    is_local = profile.name != FALLBACK_GPU and get_engine(scenario.engine).reads_gguf
    if scenario.gpu is None and deployed and deployed.start and not is_local:
        notes.warn(
            "gpu", f"{deployed.start.name} names no GPU, so this plans for {profile.name}: give --gpu."
        )
    else:
        notes.assume("gpu", *chosen)


def _note_other_model(measured: str | None, target: Architecture, scenario: Scenario, notes: Notes) -> None:
    if measured is None:
        return
    from specplan.models.catalogue.names import may_be_called

    if not may_be_called(target, scenario.model, measured):
        notes.warn(
            "acceptance-model",
            f"The acceptance was measured on {measured}. If {target.name} is another model, measure it too.",
        )


def _with_real_mtp(target: Architecture, scenario: Scenario, notes: Notes) -> Architecture:
    from specplan.models.catalogue.names import identify

    identity = identify(target, scenario.model)
    listed = [identity.target] if identity.target else identity.same_shape
    if not target.mtp_layers:
        if listed and all(one.holds == "mtp" for one in listed) and not (scenario.draft or scenario.method):
            notes.warn(
                "mtp-dropped",
                f"This GGUF was made without the MTP layer of {listed[0].id}. To draft with MTP, download "
                "one that kept it: look for MTP in its name.",
            )
        return target
    if not listed or not all(one.holds == "nothing" for one in listed):
        return target
    notes.assume("mtp", f"The config counts MTP layers, but {listed[0].id} was published without them.")
    return replace(target, mtp_layers=0)


def _instance_gpus(gpu: str | None) -> int | None:
    if gpu is None or shipped_name(gpu):
        return None
    from specplan.hardware.instances import find_instance

    instance = find_instance(gpu)
    return instance.gpus if instance else None


def _own_memory_bytes(scenario: Scenario) -> float | None:
    """This machine's RAM, where the settings may leave some of the model in it."""
    if scenario.gpu_layers is None and not scenario.cpu_moe_layers and not scenario.backend:
        return None
    import psutil

    return float(psutil.virtual_memory().total)
