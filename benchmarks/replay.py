"""`acceptance --replies` against what a real llama.cpp and a real vLLM then measure.

Each engine answers the built-in prompts without speculation, and its replies are logged as a gateway would
log them. It then answers them again with each drafter. The servers' logs and counts are kept under
.tools/replay, so that only the replays run again: delete that folder to start afresh.

LLAMA_SERVER and VLLM name the programs. The default ones are those of scripts/test-server and test-vllm.
"""

import json
import os
import pydoc_data.topics
import random
import re
import resource
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import httpx

import specplan
from benchmarks.llama_server import SMALL_MODEL, TOOLS, convert, download, serve, server_version
from benchmarks.local_runs import table, this_cpu, write_page
from specplan.validation.launch.commands import LOOPBACK, ServerCommand, free_port
from specplan.validation.launch.process import running
from specplan.validation.prompts import read_prompts

TARGET, DRAFT = SMALL_MODEL, "HuggingFaceTB/SmolLM2-135M"
LENGTH, P_MIN, NEW_TOKENS, AT_ONCE = 3, 0.7, 128, 20
REPEATS = {0: 1, 1: 3}  # by temperature
_FEWER_REPEATS = {("llama.cpp", "gated"): {0: 1}, ("vllm", "draft-model"): {0: 1, 1: 1}}  # the slowest
VLLM_VERSION = "0.32.0"
KEPT = TOOLS / "replay"

_DRAFT_FLAGS = f"--spec-type draft-simple --spec-draft-n-max {LENGTH} --spec-draft-p-min"
_SERVERS = {
    "llama.cpp": {
        "plain": "",
        "ngram": f"--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m {LENGTH}",
        "draft-model": f"{_DRAFT_FLAGS} 0",
        "gated": f"{_DRAFT_FLAGS} {P_MIN}",
    },
    "vllm": {
        "plain": {},
        "ngram": {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 4},
        "draft-model": {"method": "draft_model", "model": DRAFT},
    },
}
_VLLM_ENVIRONMENT = {
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": LOOPBACK,
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "PYTHONPATH": str(Path(__file__).parent.parent),
}


@contextmanager
def serving(engine: str, drafter: str) -> Iterator[str]:
    log, settings = KEPT / f"{engine}-{drafter}.log", _SERVERS[engine][drafter]
    if engine == "llama.cpp":
        draft = ("-md", str(convert(DRAFT, "Q8_0"))) if "draft" in settings else ()
        command = f"llama-server -c {512 * AT_ONCE} --parallel {AT_ONCE} --metrics -t 1 {settings}"
        with serve(command, log, "-m", str(convert(TARGET, "Q8_0")), *draft) as url:
            yield url
        return
    port = free_port()
    arguments = [os.environ.get("VLLM", str(TOOLS / "vllm/bin/vllm")), "serve", TARGET, "--enforce-eager"]
    arguments += f"--max-model-len 512 --dtype float32 --host {LOOPBACK} --port {port}".split()
    arguments += ["--max-num-seqs", str(AT_ONCE), "--max-num-batched-tokens", "512"]
    if settings:
        arguments += ["--worker-extension-cls", "benchmarks.vllm_cpu_fix.Extension"]
        arguments += ["--speculative-config", json.dumps(settings | {"num_speculative_tokens": LENGTH})]
    log.unlink(missing_ok=True)
    with running(ServerCommand(arguments, _VLLM_ENVIRONMENT, port, None), log) as server:
        server.wait_until_ready("vLLM", {}, 1800)
        yield server.url


def counters(url: str) -> dict[str, float]:
    text = httpx.get(f"{url}/metrics", timeout=600).text
    return {
        name: sum(map(float, re.findall(rf"(?m)^\w+:spec_decode_num_{name}_total\S* (\S+)", text)))
        for name in ("drafts", "draft_tokens", "accepted_tokens")
    }


def collect(url: str, temperature: int, times: int, path: Path) -> None:
    """Writes the gateway's log, and beside it what the engine's counters gained."""

    def ask(messages: list) -> dict:
        request = {"model": TARGET, "messages": messages, "max_tokens": NEW_TOKENS}
        request |= {"temperature": temperature, "top_k": 0, "top_p": 1, "min_p": 0}
        answer = httpx.post(f"{url}/v1/chat/completions", json=request, timeout=3600)
        return {"request": request, "response": answer.raise_for_status().json()}

    before = counters(url)
    with ThreadPoolExecutor(AT_ONCE) as pool:
        rows = list(pool.map(ask, [one.messages for one in read_prompts(None)] * times))
    counts = {name: count - before[name] for name, count in counters(url).items()}
    # A reply's first token comes from its prefill.
    counts["tokens"] = sum(row["response"]["usage"]["completion_tokens"] - 1 for row in rows)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    path.with_suffix(".counts").write_text(json.dumps(counts))


def log_of(engine: str, drafter: str, temperature: int) -> Path:
    return KEPT / f"{engine}-{drafter}-{temperature}.jsonl"


def repeats(engine: str, drafter: str) -> dict[int, int]:
    return _FEWER_REPEATS.get((engine, drafter), REPEATS)


def run_servers(engine: str) -> None:
    KEPT.mkdir(parents=True, exist_ok=True)
    for drafter in _SERVERS[engine]:
        paths = {
            temperature: log_of(engine, drafter, temperature) for temperature in repeats(engine, drafter)
        }
        if missing := {key: path for key, path in paths.items() if not path.with_suffix(".counts").exists()}:
            with serving(engine, drafter) as url:
                for temperature, path in missing.items():
                    collect(url, temperature, repeats(engine, drafter)[temperature], path)


@cache
def replayed(log: Path, engine: str, is_lookup: bool) -> specplan.AcceptanceReport:
    drafter = {"method": "ngram"} if is_lookup else {"draft": DRAFT, "device": "cpu"}
    version = {"engine_version": VLLM_VERSION} if engine == "vllm" else {}
    return specplan.acceptance(model=TARGET, replies=log, engine=engine, **drafter, **version)


def compared(engine: str, drafter: str, temperature: int) -> tuple[object, ...]:
    report = replayed(log_of(engine, "plain", temperature), engine, drafter == "ngram")
    overall, at = report.tasks[0], LENGTH - 1
    steps, rounds = overall.steps[at], overall.rounds[at]
    accepted = (overall.accept_lengths[at] - 1) * steps
    if drafter == "gated":
        gate = next(one for one in report.acceptance.gates if one.p_min == P_MIN)
        steps, rounds, accepted = gate.steps[at], gate.rounds[at], gate.accepted[at]
    counts = json.loads(log_of(engine, drafter, temperature).with_suffix(".counts").read_text())
    pairs = [
        (1 + accepted / rounds, 1 + counts["accepted_tokens"] / counts["drafts"]),
        (1 + accepted / steps, counts["tokens"] / (counts["tokens"] - counts["accepted_tokens"])),
    ]
    cells = [f"{ours:.3f} / {theirs:.3f} ({ours / theirs - 1:+.1%})" for ours, theirs in pairs]
    name = f"draft-model, `p_min` {P_MIN}" if drafter == "gated" else drafter
    return (
        engine,
        name,
        temperature,
        f"{overall.tokens:,}",
        f"{counts['tokens']:,}",
        f"{counts['drafts']:,.0f}",
        *cells,
    )


def timed_log(name: str, prompt_characters: int) -> Path:
    """Pieces of Python's manual as prompts, and replies that quote a part of them: 100,000 tokens or more."""
    text, draw = " ".join(" ".join(pydoc_data.topics.topics.values()).split()), random.Random(0)

    def piece(source: str, size: int) -> str:
        return source[(start := draw.randrange(len(source) - size)) : start + size]

    prompts = [piece(text, prompt_characters) for _ in range(400)]
    rows = [{"prompt": prompt, "response": piece(prompt, 300) + piece(text, 800)} for prompt in prompts]
    (path := KEPT / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def timed(log: Path, engine: str, method: str) -> tuple[float, int]:
    """The CPU's seconds for the whole command, and the reply tokens."""
    flags = ["--model", download(TARGET), "--engine", engine, "--method", method, "--replies", log]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "specplan", "acceptance", *flags, "--format", "json"]
    printed = subprocess.run(command, capture_output=True, check=True).stdout
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return seconds, json.loads(printed)["tasks"][0]["tokens"]


def speeds() -> str:
    logs, rows = [timed_log("short", 2_000), timed_log("long", 20_000)], []
    lookups = [
        *((engine, "ngram") for engine in ("vllm", "sglang", "trtllm", "llama.cpp")),
        ("vllm", "suffix"),
    ]
    for engine, method in lookups:
        (short_s, tokens), (long_s, _) = (timed(log, engine, method) for log in logs)
        rows.append((engine, method, f"{tokens:,}", f"{short_s:.1f}", f"{long_s:.1f}"))
    return table(("Rule", "Method", "Reply tokens", "Prompts of 2,000 characters, s", "Of 20,000, s"), rows)


def main() -> None:
    for engine in _SERVERS:
        run_servers(engine)
    rows = [
        compared(engine, drafter, temperature)
        for engine, drafters in _SERVERS.items()
        for drafter in list(drafters)[1:]
        for temperature in repeats(engine, drafter)
    ]
    header = ("Engine", "Drafter", "Temperature", "Tokens replayed", "Engine's tokens", "Its drafts")
    write_page(
        "replay",
        "Replayed acceptance against real engines",
        f"{this_cpu()}; llama-server {server_version()}; vllm-cpu {VLLM_VERSION}",
        f"{TARGET} answers the {len(read_prompts(None))} built-in prompts with up to {NEW_TOKENS} tokens: "
        f"once greedily, and up to {REPEATS[1]} times at temperature 1 with no other sampler. Its replies "
        f"without speculation are replayed, and the engine then answers again with drafts of {LENGTH}. The "
        f"draft model is {DRAFT}. llama.cpp holds both in Q8_0; vLLM and the replay use float32. Each pair "
        "is replayed / measured by the engine.",
        table((*header, "Accept length of the steps with a draft", "Tokens a step"), rows),
        "At temperature 1 the engine writes other replies than those that were logged, so the two differ by "
        "chance too, most of all where there are few drafts.",
        "vllm-cpu is a third party's build, and it verifies sampled drafts at an uninitialised temperature. "
        "Its rows at temperature 1 were run with that one function corrected (`benchmarks/vllm_cpu_fix.py`). "
        "Without that its replies are not the target's, and no replay of the target's can match them.",
        "## Speed",
        "Seconds of CPU for the whole command, on 400 replies made from Python's manual.",
        speeds(),
    )


if __name__ == "__main__":
    main()
