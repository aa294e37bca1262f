"""What the benchmarks of runs on this machine share."""

import datetime
from collections.abc import Iterable, Sequence
from pathlib import Path

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def this_cpu() -> str:
    import torch

    from specplan.profiler.identity import identify

    cpu, vectors = identify(torch.device("cpu")), torch.backends.cpu.get_cpu_capability()
    return f"{cpu.name}, {cpu.workers} threads, {vectors}; torch {torch.__version__}"


def write_page(name: str, title: str, machine: str, *paragraphs: str) -> None:
    """reports/NAME.md, headed by its command and its machine."""
    origin = (
        f"Written by `python -m benchmarks.{name.replace('-', '_')}` on {datetime.date.today()}. {machine}."
    )
    text = "\n\n".join([f"# {title}", origin, *paragraphs]) + "\n"
    path = Path(__file__).parent.parent / "reports" / f"{name}.md"
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, encoding="utf-8")
    print(text)
