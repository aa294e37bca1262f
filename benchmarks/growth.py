"""Time and memory to read each kind of file, at a usual size and at ten times that.

`python -m benchmarks.growth` writes reports/growth.md. Each reading is in a process of its own.
"""

import json
import resource
import tempfile
import time
from collections.abc import Callable
from multiprocessing import get_context
from pathlib import Path

from benchmarks.local_runs import table, this_cpu, write_page
from specplan.calibration.calibrate import calibrate
from specplan.engines.readers.acceptance import read_acceptance
from specplan.engines.readers.traffic import read_traffic

_PROMPT = "word " * 20_000
_DECODE = "Decode batch, #running-req: 8, #token: 3200, accept len: 2.{:02}, accept rate: 0.60"


def _request(index: int) -> dict[str, object]:
    return {"timestamp_s": index * 1.5, "prompt_tokens": 1 + index % 9000, "output_tokens": 1 + index % 700}


def _response(index: int) -> str:
    prompt, output = 1 + index % 9000, 1 + index % 700
    usage = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
    cached = {"prompt_tokens_details": {"cached_tokens": prompt // 2}}
    return json.dumps(
        {"id": f"chat-{index}", "created": 1_800_000_000 + index, "model": "m", "usage": usage | cached}
    )


def _us_date(index: int) -> str:
    return time.strftime("%m/%d/%Y %I:%M:%S %p", time.gmtime(1.8e9 + index / 9))


def _bench(index: int) -> str:
    test = {
        "model_size": 4912898304,
        "n_prompt": 1 + index % 16,
        "n_gen": 0,
        "n_depth": index,
        "avg_ts": 90.0,
    }
    return json.dumps(test | {f"setting_{number}": "its value" for number in range(30)}, indent=2)


def _calibrate(path: str) -> object:
    return calibrate("3090", path)


# The reader, the usual number of rows, the header, and the row at an index.
_FILES: dict[str, tuple[Callable[[str], object], int, str, Callable[[int], str]]] = {
    "Traffic, CSV": (
        read_traffic,
        200_000,
        ",".join(_request(0)),
        lambda i: ",".join(map(str, _request(i).values())),
    ),
    "Traffic, JSON Lines": (read_traffic, 200_000, "", lambda i: json.dumps(_request(i))),
    "Traffic, CSV with US dates": (
        read_traffic,
        100_000,
        "time,isl,osl",
        lambda i: f"{_us_date(i)},{1 + i % 9000},{1 + i % 700}",
    ),
    "Traffic, OpenAI's responses": (read_traffic, 100_000, "", _response),
    "Traffic with 100 kB prompts": (
        read_traffic,
        200,
        "",
        lambda i: json.dumps(_request(i) | {"text": _PROMPT}),
    ),
    "Traffic, printed Python dicts": (read_traffic, 2000, "", lambda i: repr(_request(i) | {"error": None})),
    "An engine's log": (read_acceptance, 20_000, "", lambda i: _DECODE.format(i % 100)),
    "llama-bench's JSON, read whole": (_calibrate, 800, "", _bench),
}


def _read(name: str, path: str) -> tuple[float, float]:
    """Seconds, and the MB by which the process's peak grew. Linux gives that in kB."""
    before, began_s = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    _FILES[name][0](path)
    return time.perf_counter() - began_s, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e3


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "source"
        for name, (_, usual, header, row) in _FILES.items():
            measured = []
            for count in (usual, 10 * usual):
                with path.open("w", encoding="utf-8") as file:
                    print(header, file=file)
                    file.writelines(f"{row(index)}\n" for index in range(count))
                with get_context("fork").Pool(1) as pool:
                    measured.append(pool.apply(_read, (name, str(path))))
            (usual_s, usual_mb), (large_s, large_mb) = measured
            size = f"{10 * usual:,} rows, {path.stat().st_size / 1e6:.0f} MB"
            rows.append(
                (name, size, f"{usual_s:.2f} → {large_s:.2f} s", f"{usual_mb:.0f} → {large_mb:.0f} MB")
            )
    write_page(
        "growth",
        "Reading files of ten times the size",
        this_cpu(),
        "Each is read once at a tenth of this size, and once at this size. Memory is the growth of the "
        "process's peak.",
        table(("File", "Size", "Time", "Memory"), rows),
    )


if __name__ == "__main__":
    main()
