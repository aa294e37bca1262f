"""`specplan calibrate`."""

from pathlib import Path
from typing import Annotated

import typer

from specplan.cli.options import FORMAT, Format
from specplan.core.errors import SpecplanError


def command(
    more_timings: Annotated[list[Path] | None, typer.Argument(hidden=True, metavar="[FILE]...")] = None,
    *,
    gpu: Annotated[
        str, typer.Option(metavar="GPU", help="The profile to fit: a name from `specplan gpus`, or a file.")
    ],
    timings: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE...", help="CSV tables of kernel timings, laid out as in docs/gpus.md."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the fitted profile here, for --gpu FILE.")
    ] = None,
    output_format: Annotated[Format, FORMAT] = Format.TERMINAL,
) -> None:
    """Fit a GPU's profile to timings of its kernels.

    \b
    Examples:
      specplan calibrate --gpu h20 --timings gemm.csv moe.csv --output my-h20.yaml
      specplan recommend --model examples/llama-3.1-70b.json --gpu my-h20.yaml
    """
    from specplan.core.files import check_writable
    from specplan.hardware.catalogue import save_profile
    from specplan.planning.calibrate import calibration
    from specplan.render.calibrate import print_calibration, print_warnings
    from specplan.render.terminal import print_json

    # An option takes one value, so in `--timings a b` the parser sees b as an argument.
    paths = [*(timings or []), *(more_timings or [])]
    if output:
        check_writable(output)
        _keep_timings(output, paths)
    result = calibration(gpu, paths)
    if output:
        save_profile(result.profile, output)
    if output_format is Format.JSON:
        print_json(result.profile)
        print_warnings(result)
    else:
        print_calibration(result, output)


def _keep_timings(output: Path, timings: list[Path]) -> None:
    if output.expanduser().resolve() in {path.expanduser().resolve() for path in timings}:
        raise SpecplanError(f"--output {output} would replace a table of timings. Choose another path.")
