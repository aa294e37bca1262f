"""The shape of a request, from a preset or from traffic. A setting that the user gives always wins."""

from dataclasses import dataclass, replace

from specplan.core.errors import SpecplanError
from specplan.core.names import Workload
from specplan.core.notes import Notes
from specplan.core.settings import MAX_BATCH, Scenario
from specplan.core.traffic import Traffic
from specplan.setup.inputs import Inputs
from specplan.speculation.load import Load, written_tokens

_USUAL_CONTEXT = 2048


@dataclass(frozen=True, slots=True)
class Preset:
    meaning: str
    context: int
    prompt_tokens: int
    output_tokens: int
    streams: int = 1
    """Sequences that one request keeps in the batch."""
    resent: bool = False
    """The client sends the whole context, and all but `prompt_tokens` of it hit the prefix cache."""


PRESETS = {
    Workload.CHAT: Preset("a new turn on a cached conversation", 2048, 512, 512),
    Workload.LONG_CONTEXT: Preset("a short answer about a long, new document", 65_536, 65_536, 1024),
    Workload.AGENT: Preset(
        "a short step after a tool's output, on a cached prefix", 32_768, 2048, 128, resent=True
    ),
    # Half of the grid is cached on average.
    Workload.IMAGE: Preset("a 24 × 24 grid of tokens, and guidance doubles the rows", 64 + 288, 64, 576, 2),
}


def workload_of(inputs: Inputs) -> Workload | None:
    scenario = inputs.scenario
    usual = Workload.CHAT if scenario.requests_per_s else inputs.usual_workload
    return scenario.workload or (None if scenario.output_tokens or inputs.traffic else usual)


def read_load(inputs: Inputs, notes: Notes) -> Load:
    """The load that the scenario gives, with what it leaves open taken from its traffic or its workload."""
    scenario, workload = inputs.scenario, workload_of(inputs)
    if workload and scenario.prompt_tokens and not scenario.workload and scenario.requests_per_s:
        raise SpecplanError("The load of a request rate depends on the replies: give --output-tokens too.")
    given = Load(
        1 if scenario.requests_per_s else scenario.batch,
        scenario.context or 0,
        scenario.prompt_tokens,
        scenario.output_tokens,
        cached_share=scenario.cached_share or 0.0,
        requests_per_s=scenario.requests_per_s,
    )
    has_batch = "batch" in scenario.model_fields_set or bool(scenario.requests_per_s)
    if not has_batch and (running := _running_batch(inputs, notes)):
        given, has_batch = replace(given, batch=running), True
    if inputs.traffic:
        given = _with_traffic(given, inputs.traffic, scenario, has_batch, notes)
    preset = PRESETS[workload] if workload else None
    prompt, output = given.prompt_tokens, given.output_tokens or (preset.output_tokens if preset else None)
    context = int(given.context) or _default_context(
        preset, prompt, output, inputs.target.max_positions, notes
    )
    if prompt and prompt > context:
        short, context = context, _default_context(None, prompt, output, None, Notes())
        notes.warn(
            "context",
            f"The context of {short:,} tokens is shorter than the prompt of {prompt:,}, so this plans for "
            f"{context:,}. For less, lower --prompt-tokens.",
        )
    if preset:
        whole = preset.prompt_tokens == preset.context
        prompt = prompt or (context if whole else min(preset.prompt_tokens, context))
        if preset.resent and not given.prompt_tokens:
            new, prompt = prompt, max(context - (output or 0) // 2, prompt)
            if scenario.cached_share is None:
                given = replace(given, cached_share=1 - new / prompt)
        cached = f" ({given.cached_share:.0%} cached)" if given.cached_share else ""
        remedy = "" if scenario.workload else " (--prompt-tokens and --output-tokens, or --traffic)"
        notes.assume(
            "workload",
            f"Workload {workload}: {preset.meaning}. Context {context:,}, prompt tokens {prompt:,}{cached}, "
            f"output tokens {output:,}{remedy}.",
        )
    elif prompt and not output:
        notes.warn(
            "decode-only",
            "With no --output-tokens, the prompt only sets the context, and prefill is not counted.",
        )
    elif scenario.cached_share and not output:
        notes.warn("unused-setting", "cached_share does nothing without --output-tokens: it saves prefill.")
    streams = preset.streams if preset else 1
    return replace(given, context=context, prompt_tokens=prompt, output_tokens=output, streams=streams)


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


def _with_traffic(given: Load, traffic: Traffic, scenario: Scenario, has_batch: bool, notes: Notes) -> Load:
    notes.warn("traffic", *traffic.warnings)
    prompt = given.prompt_tokens or max(round(traffic.prompt_tokens.mean), 1)
    output = given.output_tokens or max(round(traffic.output_tokens.mean), 1)
    output_spread = traffic.output_tokens.variation or 0.0
    context = given.context or prompt + written_tokens(output, output_spread)
    cached_share, batch, at_once = given.cached_share, given.batch, ""
    prefilled = None if cached_share else traffic.prompt_tokens
    if scenario.cached_share is None and traffic.cached_share:
        cached_share, prefilled = traffic.cached_share, traffic.uncached_tokens
    if traffic.concurrency and not has_batch:
        batch = min(max(round(traffic.concurrency), 1), MAX_BATCH)
        at_once = f", batch {batch:,}"
    cached = f" ({cached_share:.0%} cached)" if cached_share else ""
    notes.assume(
        "traffic",
        f"From {traffic.source}: {prompt:,} tokens in{cached}, {output:,} out, "
        f"a mean context of {context:,}{at_once}.",
    )
    return replace(
        given,
        batch=batch,
        context=context,
        prompt_tokens=prompt,
        output_tokens=output,
        cached_share=cached_share,
        prompt_spread=(prefilled or traffic.prompt_tokens).variation or 0.0,
        output_spread=output_spread,
        prefilled=prefilled,
    )
