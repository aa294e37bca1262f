"""The shape of a request, from a preset or from traffic. A setting that the user gives always wins."""

from dataclasses import dataclass, replace

from specplan.core.names import Workload
from specplan.core.notes import Notes
from specplan.core.settings import MAX_BATCH
from specplan.core.traffic import Traffic
from specplan.setup.inputs import Inputs
from specplan.speculation.load import Load

_USUAL_CONTEXT = 2048


@dataclass(frozen=True, slots=True)
class Preset:
    meaning: str
    context: int
    prompt_tokens: int
    output_tokens: int
    streams: int = 1
    """Sequences that one request keeps in the batch."""


PRESETS = {
    Workload.CHAT: Preset("a new turn on a cached conversation", 2048, 512, 512),
    Workload.LONG_CONTEXT: Preset("a short answer about a long, new document", 65_536, 65_536, 1024),
    Workload.AGENT: Preset("a short step after a tool's output, on a cached prefix", 32_768, 2048, 128),
    # Half of the grid is cached on average.
    Workload.IMAGE: Preset("a 24 × 24 grid of tokens, and guidance doubles the rows", 64 + 288, 64, 576, 2),
}


def workload_of(inputs: Inputs) -> Workload | None:
    scenario = inputs.scenario
    return scenario.workload or (None if scenario.output_tokens or inputs.traffic else inputs.usual_workload)


def read_load(inputs: Inputs, notes: Notes) -> Load:
    """The load that the scenario gives, with what it leaves open taken from its traffic or its workload."""
    scenario, workload = inputs.scenario, workload_of(inputs)
    given = Load(scenario.batch, scenario.context or 0, scenario.prompt_tokens, scenario.output_tokens)
    has_batch = "batch" in scenario.model_fields_set or bool(scenario.requests_per_s)
    if not has_batch and (running := _running_batch(inputs, notes)):
        given, has_batch = replace(given, batch=running), True
    if inputs.traffic:
        given = _with_traffic(given, inputs.traffic, has_batch, notes)
    preset = PRESETS[workload] if workload else None
    prompt, output = given.prompt_tokens, given.output_tokens or (preset.output_tokens if preset else None)
    context = int(given.context) or _default_context(
        preset, prompt, output, inputs.target.max_positions, notes
    )
    if prompt and prompt > context:
        notes.warn(
            "context",
            f"The context of {context:,} tokens is shorter than the prompt of {prompt:,}, so this "
            "understates the KV cache and the attention time. Leave out --context, or raise it.",
        )
    if preset:
        whole = preset.prompt_tokens == preset.context
        prompt = prompt or (context if whole else min(preset.prompt_tokens, context))
        remedy = "" if scenario.workload else " (--prompt-tokens and --output-tokens, or --traffic)"
        notes.assume(
            "workload",
            f"Workload {workload}: {preset.meaning}. Context {context:,}, prompt tokens {prompt:,}, "
            f"output tokens {output:,}{remedy}.",
        )
    elif prompt and not output:
        notes.warn(
            "decode-only",
            "With no --output-tokens, the prompt only sets the context, and prefill is not counted.",
        )
    return replace(
        given,
        context=context,
        prompt_tokens=prompt,
        output_tokens=output,
        streams=preset.streams if preset else 1,
        cached_share=_cached_share(inputs),
        requests_per_s=scenario.requests_per_s,
    )


def _running_batch(inputs: Inputs, notes: Notes) -> int | None:
    """The requests on the user's server, unless other traffic was given. A worker may be a replica."""
    running, scenario = inputs.activity and inputs.activity.running, inputs.scenario
    if not running or (
        scenario.traffic and inputs.traffic and inputs.traffic.concurrency and not inputs.traffic.activity
    ):
        return None
    batch = min(max(round(running.requests * scenario.attention_dp), 1), MAX_BATCH)
    each = f" on each of its {running.workers} workers" if running.workers > scenario.attention_dp else ""
    notes.assume("traffic", f"Batch: {batch:,}, the requests that run{each} in {running.source} (--batch).")
    return batch


def _cached_share(inputs: Inputs) -> float:
    given, traffic = inputs.scenario.cached_share, inputs.traffic
    return given if given is not None else (traffic and traffic.cached_share) or 0.0


def chat_load(inputs: Inputs) -> Load:
    """What `--workload chat` would make of a scenario that gives no shape."""
    return read_load(replace(inputs, usual_workload=Workload.CHAT), Notes())


def _default_context(
    preset: Preset | None, prompt: int | None, output: int | None, max_positions: int | None, notes: Notes
) -> int:
    usual = preset.context if preset else _USUAL_CONTEXT
    usual = min(usual, max_positions or usual)
    if not prompt:
        if not preset:
            notes.assume("context", f"Context: {usual:,} tokens cached for each sequence (--context).")
        return usual
    # On average, a running request has written half of its reply.
    context = prompt + (output or 0) // 2
    if preset and preset.prompt_tokens < preset.context:
        return max(context, usual)  # the rest is a cached prefix
    notes.assume("context", f"Context: {context:,} tokens, the prompt and half of the reply (--context).")
    return context


def _with_traffic(given: Load, traffic: Traffic, has_batch: bool, notes: Notes) -> Load:
    notes.warn("traffic", *traffic.warnings)
    prompt = given.prompt_tokens or max(round(traffic.prompt_tokens.mean), 1)
    output = given.output_tokens or max(round(traffic.output_tokens.mean), 1)
    # Long replies stay in the batch for longer, so the running requests are longer than the average one.
    written = round(output * (1 + (traffic.output_tokens.variation or 0) ** 2) / 2)
    context, batch, at_once = given.context or prompt + written, given.batch, ""
    if traffic.concurrency and not has_batch:
        batch = min(max(round(traffic.concurrency), 1), MAX_BATCH)
        at_once = f", batch {batch:,}"
    notes.assume(
        "traffic",
        f"From {traffic.source}: {prompt:,} tokens in, {output:,} out, "
        f"a mean context of {context:,}{at_once}.",
    )
    return Load(batch, context, prompt, output, traffic.prompt_tokens.variation or 0.0)
