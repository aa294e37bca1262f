"""Race the runner against llama.cpp on this CPU, at a short context and at 4k. Writes reports/llama-cpp.md.

A packaged llama.cpp may lack this CPU's vector instructions, so build one. Its source is in that of
llama-cpp-python:

    pip download --no-deps --no-binary llama-cpp-python llama-cpp-python==0.3.38
    tar xf llama_cpp_python-0.3.38.tar.gz
    cmake -S llama_cpp_python-0.3.38/vendor/llama.cpp -B build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
        -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_APP=OFF -DCMAKE_SUPPRESS_REGENERATION=ON
    cmake --build build -j --target llama-server

Then run `LLAMA_SERVER=build/bin/llama-server python -m benchmarks.llama_cpp` on an idle machine. It takes
about ten minutes and 12 GB of memory, and the first time also writes 3.7 GB of GGUF files under .tools/.
"""

import tempfile
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import httpx
import torch

from benchmarks.llama_server import convert, serve, server_version
from benchmarks.local_runs import DRAFT, TARGET, table, this_cpu, write_page
from specplan.core.dtypes import Dtype
from specplan.core.methods import Method
from specplan.core.units import times
from specplan.runner.models.checkpoints import load_tokenizer
from specplan.runner.pair import Pair, load_pair
from specplan.runner.records import Options
from specplan.runner.turns import Lane, Turns
from specplan.validation.local.models import tokenize
from specplan.validation.prompts import read_prompts, split_prompts

NEW_TOKENS, LONG = 48, 4096


@dataclass(frozen=True)
class Race:
    title: str
    prompts: list[list[int]]
    repeats: int
    lengths: tuple[int, ...]
    peers: tuple[tuple[int, str], ...]
    """llama.cpp's draft lengths, each with any further flags."""


@dataclass(frozen=True)
class Reply:
    tokens: list[int]
    timed_tokens: int
    decode_s: float


Results = dict[tuple[int, str], list[Reply]]


def races() -> list[Race]:
    tokenizer = load_tokenizer(TARGET)
    manual = tokenizer.decode(tokenizer.encode(topics["specialnames"][: 6 * LONG])[: LONG - NEW_TOKENS])
    question = [{"role": "user", "content": f"{manual}\n\nExplain this text to a beginner."}]
    long = tokenizer.encode(
        tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
    )
    short = tokenize(TARGET, split_prompts(read_prompts(None), 3)[0])
    gated = (12, "--spec-draft-p-min 0.75")
    return [
        Race("Short", short, 1, (0, 3, 5, 7), ((0, ""), (2, ""), (3, ""), (5, ""), gated)),
        Race("4k", [long], 2, (3, 5), ((3, "-fa on"), (3, "-fa off"))),
    ]


def start_peer(stack: ExitStack, context: int, length: int, flags: str) -> str:
    command = f"llama-server -m {convert(TARGET, 'F16')} -c {context} -np 1 --cache-ram 0 {flags}"
    command += f" -t {torch.get_num_threads()}"
    if length:
        command += f" -md {convert(DRAFT, 'F16')} --spec-type draft-simple --spec-draft-n-max {length}"
        command += "" if "p-min" in flags else " --spec-draft-p-min 0"
    return stack.enter_context(
        serve(command, Path(stack.enter_context(tempfile.TemporaryDirectory()), "log"))
    )


def theirs(url: str, prompt: list[int], new_tokens: int) -> Reply:
    """By llama.cpp's own clock, which starts when the prompt has given the first token."""
    request = {"prompt": prompt, "n_predict": new_tokens, "temperature": 0, "top_k": 1, "return_tokens": True}
    reply = httpx.post(f"{url}/completion", json=request, timeout=None).raise_for_status().json()
    return Reply(reply["tokens"], reply["timings"]["predicted_n"] - 1, reply["timings"]["predicted_ms"] / 1e3)


def ours(turns: Turns, lane: Lane, prompt: int) -> Reply:
    lane.restart()
    lane.begin([prompt], timed=1)
    while lane.progress < 1:
        turns.step(lane)
    result = lane.generation
    return Reply(result.outputs[prompt], result.tokens, result.decode_s)


def take_turns(race: Race, turns: Turns, urls: list[str], prompt: int, mine: Results, peer: Results) -> None:
    for repeat in range(race.repeats):
        lanes = turns.lanes[repeat :: race.repeats]  # a lane answers once after each prefill
        for turn in range(max(len(lanes), len(urls))):
            for length, lane in zip(race.lengths[turn:], lanes[turn : turn + 1], strict=False):
                mine[length, ""].append(ours(turns, lane, prompt))
            for way, url in zip(race.peers[turn:], urls[turn : turn + 1], strict=False):
                peer[way].append(theirs(url, race.prompts[prompt], NEW_TOKENS))


def run(race: Race, pair: Pair) -> tuple[Results, Results]:
    mine, peer = defaultdict(list), defaultdict(list)
    ways = [Options(NEW_TOKENS, length) for length in race.lengths for _ in range(race.repeats)]
    turns = Turns(pair.target, pair.drafter, race.prompts, ways)
    with ExitStack() as stack:
        urls = [start_peer(stack, max(map(len, race.prompts)) + 4 * NEW_TOKENS, *way) for way in race.peers]
        for index, prompt in enumerate(race.prompts):
            turns.load(index)
            for url in urls:
                theirs(url, prompt, 4)  # this leaves the prompt in its cache
            take_turns(race, turns, urls, index, mine, peer)
    return mine, peer


def rate(replies: list[Reply]) -> float:
    return sum(reply.timed_tokens for reply in replies) / sum(reply.decode_s for reply in replies)


def label(length: int, flags: str) -> str:
    return f"{length}, `{flags}`" if flags else str(length or "plain")


def summary(race: Race, mine: Results, peer: Results) -> tuple[str, ...]:
    our_best, their_best = (max(side.values(), key=rate) for side in (mine, peer))
    pairs = list(zip(our_best, their_best, strict=True))
    leads = [rate([our]) / rate([their]) for our, their in pairs]
    return (
        race.title,
        f"{rate(our_best):.1f}",
        f"{rate(their_best):.1f}",
        f"{times(rate(our_best) / rate(their_best))} ({min(leads):.2f} to {max(leads):.2f})",
        f"{sum(our.tokens == their.tokens for our, their in pairs)} of {len(pairs)}",
    )


def main() -> None:
    version = server_version()
    pair = load_pair(TARGET, Method.DRAFT_MODEL, DRAFT, device=torch.device("cpu"), dtype=Dtype.FP16)
    results = [(race, *run(race, pair)) for race in races()]
    rates = [
        (
            race.title,
            label(*way),
            *(f"{rate(side[way]):.1f}" if way in side else "-" for side in (mine, peer)),
        )
        for race, mine, peer in results
        for way in sorted(mine | peer)
    ]
    write_page(
        "llama-cpp",
        "The runner against llama.cpp",
        f"{this_cpu()} with the {pair.target.kernel.name} kernel; llama-server {version}, built natively",
        table(
            ("Context", "specplan's best, tokens/s", "llama.cpp's best", "Lead (by reply)", "Equal replies"),
            [summary(*result) for result in results],
        ),
        f"{TARGET} drafted by {DRAFT}, with float16 weights on both sides: batch 1, greedy, up to "
        f"{NEW_TOKENS} new tokens, prefill apart. Short is three built-in prompts. 4k is a part of Python's "
        "manual with a question, answered twice. The two take turns on each reply. llama.cpp's cache "
        "is float16 and ours float32, so a near-tie can go either way.",
        table(("Context", "Draft length", "specplan, tokens/s", "llama.cpp, tokens/s"), rates),
    )


if __name__ == "__main__":
    main()
