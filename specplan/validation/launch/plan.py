"""Everything that is settled before the first launch: the prediction, the requests and the commands."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from specplan.core.errors import SpecplanError
from specplan.core.files import at_home, data_folder
from specplan.core.own_files import OwnFiles
from specplan.engines.deployments.arguments import given_flags
from specplan.engines.launcher import get_launcher
from specplan.engines.plan import PLACEHOLDERS, TARGET_PLACEHOLDER
from specplan.engines.table import get_engine, inner_engine
from specplan.hardware.detect import local_gpu
from specplan.hardware.nvml import first_visible_gpu
from specplan.setup.resolve import resolve
from specplan.setup.setup import DraftingSetup
from specplan.speculation.lengths import require_length, taken_lengths
from specplan.validation.launch.checkpoints import configs_to_stage
from specplan.validation.launch.commands import Commands, longest_held
from specplan.validation.launch.journal import run_key
from specplan.validation.launch.server_args import uncosted_flags, with_server_args
from specplan.validation.report import Speedup
from specplan.validation.server.experiment import Experiment
from specplan.validation.server.load import Load
from specplan.validation.server.requests import RequestSet
from specplan.validation.server.timing import Waves
from specplan.validation.settings import ValidationSettings

_LONGEST = 32
_UNKNOWN_ACCEPTANCE_LENGTH = 4
"""Where to start with a method whose acceptance nobody has published."""
_MOST_WAVES = 32
"""A launch takes minutes and a wave seconds, so more of the prompts are timed than on running servers."""
_LENGTH_MARGIN = 1.15
"""A prompt is sized without a tokenizer, and may come out this much longer than was meant."""


@dataclass(frozen=True, slots=True)
class LaunchPlan(Experiment):
    setup: DraftingSetup
    commands: Commands
    configs: dict[str, dict[str, Any]]
    """Those to write into `folder` for the engine to load."""
    key: str
    folder: Path

    @property
    def files(self) -> OwnFiles:
        return OwnFiles(self.folder, "--launch-dir")

    @property
    def max_launches(self) -> int:
        """By default, enough for all the lengths that the user lists."""
        if "max_launches" in self.settings.model_fields_set:
            return self.settings.max_launches
        return max(self.settings.max_launches, 1 + len(self.settings.draft_lengths or ()))

    @property
    def first_lengths(self) -> list[int]:
        """The user's lengths, or else the best one at the first batch size, even if it is to lose."""
        if self.settings.lengths:
            return list(dict.fromkeys(self.settings.lengths))
        if self.setup.expectation is None:
            return [min(self.lengths, key=lambda length: abs(length - _UNKNOWN_ACCEPTANCE_LENGTH))]
        prediction = self.setup.predict(self.lengths, self.batches[0])
        return [prediction.lengths[int(prediction.best()) or 1 + int(prediction.speedup[1:].argmax())]]

    def first_prediction(self) -> list[Speedup]:
        return [
            Speedup(
                batch=batch,
                draft_length=length,
                speedup=float(self.setup.predict([length], batch).speedup[-1]),
            )
            for length in self.first_lengths
            for batch in self.batches
        ]


def plan_launches(settings: ValidationSettings) -> LaunchPlan:
    named = settings.engine or _setup(settings).engine
    engine = inner_engine(named)
    launcher = get_launcher(engine)
    assert engine is not None
    settings = with_server_args(settings, engine).model_copy(update={"engine": named})
    if any(one.key == "spreads_experts" for one in given_flags(engine, settings.server_args)):
        settings = settings.model_copy(update={"ep": _setup(settings).layout.tp})
    setup = _setup(settings)
    if uncosted := uncosted_flags(settings, engine):
        setup.notes.warn("unlike-the-plan", f"specplan cannot predict the cost of {' or '.join(uncosted)}.")
    if setup.engine is not engine:
        app = get_engine(setup.engine).title
        setup.notes.assume("app-launch", f"Your llama-server is timed in place of the build inside {app}.")
    _require_startable(setup)
    configs = configs_to_stage(settings, setup, launcher)
    planned = max(
        settings.lengths or [setup.choose()[0] if setup.expectation else _UNKNOWN_ACCEPTANCE_LENGTH]
    )
    held = max(longest_held(setup, launcher, planned), setup.context)
    requests = _requests(settings, setup, min(held, setup.target.max_positions or held))
    key = run_key(settings, repr((requests, setup.spec.limits) if settings.deployed else requests))
    folder = (
        at_home(settings.launch_dir) if settings.launch_dir else data_folder() / "launches" / key
    ).absolute()
    longest = min(round(requests.longest_tokens * _LENGTH_MARGIN), held)
    checkpoints = {role: str(folder / role) for role in configs}
    commands = Commands(engine, launcher, settings, setup, longest, folder, checkpoints)
    if isinstance(requests, Waves):
        # The servers are sized for the usual context if that fits, since the user will paste their settings.
        setup = setup.with_load(context=requests.likely_context, prompt_tokens=None, output_tokens=None)
        commands = commands if commands.fits(1) else replace(commands, setup=setup)
    batches = settings.batches if "batch" in settings.model_fields_set else [setup.batch]
    plan = LaunchPlan(
        settings, setup, batches, requests, _lengths(settings, commands), commands, configs, key, folder
    )
    if not settings.dry_run:
        _require_checkpoint(plan)
    if len(plan.first_lengths) >= plan.max_launches:
        raise SpecplanError(
            f"{len(plan.first_lengths)} draft lengths and plain decoding need "
            f"{len(plan.first_lengths) + 1} launches. Raise --max-launches."
        )
    return plan


def _setup(settings: ValidationSettings) -> DraftingSetup:
    """With no --batch, the batch size is left for --traffic to give."""
    changes: dict[str, Any] = {}
    if settings.prompt_tokens and not (settings.output_tokens or settings.workload or settings.traffic):
        changes["output_tokens"] = settings.max_new_tokens
    batch = max(settings.batches) if "batch" in settings.model_fields_set else None
    setup = resolve(settings.scenario(batch, **changes), needs_method=True)
    if settings.gpu is None and first_visible_gpu() is None and local_gpu() is None:
        setup.notes.warn(
            "unlike-the-plan",
            f"No GPU was found, so the prediction and the fit are for {setup.profile.name}. The "
            "measurements hold all the same. Name this machine's device with --gpu.",
        )
    return setup


def _require_startable(setup: DraftingSetup) -> None:
    if setup.obstacle:
        raise SpecplanError(setup.obstacle)
    if setup.scenario.disaggregated:
        raise SpecplanError(
            "--launch starts one server at a time, and a disaggregated deployment has several. Start them "
            "yourself, and give --baseline-url and --speculative-url."
        )
    if setup.target.encoder_layers or setup.load.streams > 1:
        raise SpecplanError("--launch sends text to a decoder-only model, so it cannot time this workload.")


def _require_checkpoint(plan: LaunchPlan) -> None:
    """A command to paste may leave the model for the user to fill in. One to start may not."""
    commands = (plan.commands.to_launch(length) for length in (0, *plan.first_lengths))
    texts = (text for one in commands for text in (*one.arguments, one.file.content if one.file else ""))
    blank = re.search(rf"(?:{'|'.join(PLACEHOLDERS)})[\w./-]*", " ".join(texts))
    if blank is None:
        return
    if not blank[0].startswith(TARGET_PLACEHOLDER):
        raise SpecplanError(f"The engine has no drafter to load. Give --draft in place of {blank[0]}.")
    if plan.setup.target.installed or blank[0].endswith(".gguf"):
        raise SpecplanError(f"The engine has no file to load for {blank[0]}. Give --model as a GGUF file.")
    if dtype := plan.settings.weight_dtype:
        raise SpecplanError(
            f"{plan.settings.model} does not have {dtype} weights, and the engine cannot convert them. Give "
            f"--model a checkpoint in {dtype}, or leave out the type."
        )
    raise SpecplanError(
        "A config from Python has no weights to start. Give a folder or a hub id as the model."
    )


def _requests(settings: ValidationSettings, setup: DraftingSetup, most_tokens: int) -> Waves | Load:
    """A request is shortened where the server would refuse it, or run out of memory."""
    most = round(most_tokens / _LENGTH_MARGIN)
    prompts = replace(RequestSet.of(settings), most_waves=_MOST_WAVES)
    shape = setup.predict([0]).served.requests
    if shape is None:
        context = settings.context and min(settings.context, max(most - settings.max_new_tokens, 1))
        return Waves(prompts, settings.max_new_tokens, context)
    lengths = [(round(float(np.mean(shape.prompt_tokens))), round(shape.output_tokens))]
    traffic = setup.inputs.traffic
    if traffic and traffic.sample:  # a length that the user gives still wins
        new = 1 - setup.load.cached_share
        lengths = [
            (max(round(new * (settings.prompt_tokens or p)), 1), settings.output_tokens or o)
            for p, o in traffic.sample
        ]
    prefix = round(float(np.mean(shape.prefix_tokens)))
    prefix = min(prefix, max(most - min(map(sum, lengths)), 0))
    room = max(most - prefix, 2)
    lengths = [(max(p * room // max(p + o, room), 1), o * room // max(p + o, room)) for p, o in lengths]
    return Load(prompts, [(prompt, max(output, 2)) for prompt, output in lengths], prefix)


def _lengths(settings: ValidationSettings, commands: Commands) -> list[int]:
    """Those that the engine takes and that leave room for the largest batch."""
    setup = commands.setup
    for length in settings.lengths:
        require_length(setup.server, length)
    wanted = sorted({*taken_lengths(setup.server, _LONGEST), *settings.lengths})
    lengths = [length for length in wanted if commands.fits(length)]
    if lengths and set(settings.lengths) <= set(lengths):
        return lengths
    if setup.drafter.hypothetical and not setup.scenario.acceptance_keys:
        raise SpecplanError(setup.drafter.hypothetical)
    raise SpecplanError(
        f"{setup.batch:,} requests of {setup.context:,} tokens do not fit beside the weights and "
        f"the drafter on {setup.layout.tp} × {setup.profile.name}. Lower --batch or --context, or raise "
        "--tp. If the engine logs more room than that, give it as --kv-tokens."
    )
