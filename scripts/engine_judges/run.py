"""Ask the engines about the grid, store their answers and report. `scripts/test-engines` starts this."""

import argparse
import json
import os
import subprocess
import sys
from collections import Counter
from itertools import groupby
from pathlib import Path
from typing import Any

from scripts.engine_judges import answers, grid
from specplan.core.names import EngineName
from specplan.engines.memory import reported_bytes


def _question(ours: grid.Export) -> dict[str, Any]:
    profile = ours.setup.profile
    card = {"name": f"NVIDIA {profile.nvml_name}", "capability": profile.compute_capability}
    return {
        "card": card | {"memory_bytes": reported_bytes(profile)},
        "arguments": ours.command.arguments,
        "environment": ours.command.environment,
        "files": ours.files,
    }


def _ask(engine: EngineName, exports: list[grid.Export], tools: Path) -> list[answers.Row]:
    questions, replies, log = (tools / f"{engine}.{suffix}" for suffix in ("json", "jsonl", "log"))
    questions.write_text(json.dumps([_question(ours) for ours in exports]))
    environment = os.environ | {
        "PYTHONPATH": str(tools / engine),
        "HF_HUB_OFFLINE": "1",
        "VLLM_CACHE_ROOT": str(tools / "cache"),
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "CUDA_VISIBLE_DEVICES": "",  # vLLM then takes Triton without a driver
    }
    judge = [tools / "env/bin/python", "-m", f"scripts.engine_judges.ask_{engine}", questions, replies]
    with log.open("w") as file:
        if subprocess.run(judge, env=environment, stdout=file, stderr=file).returncode:
            sys.exit(f"The judge for {engine} stopped: see {log}.")
    return [_row(json.loads(line)) for line in replies.read_text().splitlines()]


def _row(reply: dict[str, Any]) -> answers.Row:
    runs = [(length, len(list(batches))) for length, batches in groupby(reply.get("lengths", ()))]
    reply["lengths"] = " ".join(f"{length}x{count}" for length, count in runs)
    reply["cache"] = reply.get("cache", "").removeprefix("torch.")
    reply["reason"] = reply.get("reason", "")[:300]
    return {key: "" if value is None else str(value) for key, value in reply.items()}


def _key(row: answers.Row) -> tuple[str, ...]:
    return tuple(row[name] for name in (*grid.SETTINGS, "room", "holds_longest", "command"))


def judge(engine: EngineName, data: Path, tools: Path, changed_only: bool) -> list[answers.Row]:
    earlier = answers.read(engine) if changed_only else []
    stored = {_key(row): row for row in earlier if row["verdict"] != "unloadable"}
    rows, asked = [], []
    for case in grid.cases(engine, data):
        ours = grid.export(engine, case, data)
        assert ours
        row = case | {"room": str(ours.plan.room), "holds_longest": f"{ours.plan.holds_longest:d}"}
        row["command"] = answers.checksum(ours)
        rows.append(stored.get(_key(row), row))
        asked += [] if _key(row) in stored else [(row, ours)]
    asked.sort(key=lambda pair: pair[0]["gpu"])  # a change of card empties the engine's caches
    print(f"{engine}: asking about {len(asked)} of {len(rows)} commands", flush=True)
    replies = _ask(engine, [ours for _, ours in asked], tools) if asked else []
    for (row, _), reply in zip(asked, replies, strict=True):
        row.update(reply)
    answers.write(engine, rows)
    return answers.read(engine)


def report(engine: EngineName, rows: list[answers.Row], data: Path, tools: Path) -> int:
    """Print the counts and each fault, and return the number of faults."""
    counts: Counter[str] = Counter()
    faults = []
    for row in rows:
        ours = grid.export(engine, row, data)
        assert ours
        verdict = row["verdict"]
        if verdict == "passed" and (rule := answers.late_rule(ours)):
            verdict = "refused only as it loads the weights, by its source"
            if rule.theirs not in (tools / engine / engine / rule.path).read_text():
                faults.append(f"{rule.path} no longer says: {rule.theirs}")
        elif verdict == "passed" and (why := answers.stricter(ours)):
            verdict = f"passed, but {why}"
        counts[f"commands that we {'refuse' if ours.refusal else 'export'}: {verdict}"] += 1
        if verdict == "passed" and not ours.refusal:
            for name, (agrees, _) in answers.agreement(ours, row).items():
                known = answers.known_difference(name, ours)
                counts[
                    f"its {name} {'agrees' if agrees else f'differs: {known}' if known else 'differs'}"
                ] += 1
        faults += [f"{ours.command}\n  on {row['gpu']}: {fault}" for fault in answers.faults(ours, row)]
    print(*(f"{count:5} {what}" for what, count in sorted(counts.items())), *faults, sep="\n")
    return len(faults)


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/test-engines", description=__doc__)
    parser.add_argument("tools", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--engine", type=EngineName, choices=answers.ENGINES)
    parser.add_argument(
        "--changed", action="store_true", help="ask only about commands with no stored answer"
    )
    arguments = parser.parse_args()
    data = Path(os.environ.get("SPECPLAN_DATA", "../shared")).resolve()
    if not (data / "configs").is_dir():
        parser.error("the grid needs the third-party configs: set SPECPLAN_DATA to their folder")
    faults, tools = 0, arguments.tools.resolve()
    for engine in [arguments.engine] if arguments.engine else answers.ENGINES:
        faults += report(engine, judge(engine, data, tools, arguments.changed), data, tools)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
