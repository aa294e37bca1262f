"""`specplan profile-gpu`."""

from typing import Annotated

import typer

from specplan.cli.options import FORMAT, Output, PageFormat
from specplan.cli.output import deliver
from specplan.core.errors import require_extra
from specplan.core.files import check_writable

DEVICE = typer.Option("--device", help="cpu, cuda or cuda:N. Default: the GPU, if there is one.")


def command(
    *,
    device: Annotated[str | None, DEVICE] = None,
    output_format: Annotated[PageFormat, FORMAT] = PageFormat.TERMINAL,
    output: Output = None,
) -> None:
    """Measure this machine's GPU, or its CPU if it has none. Takes a minute or two.

    The profile is kept in your data folder, where the other commands find it. --output also writes it to a
    file that --gpu takes on any machine.

    \b
    Examples:
      specplan profile-gpu
      specplan profile-gpu --device cuda:1 --output my-gpu.yaml
    """
    from specplan.hardware.catalogue import save_profile
    from specplan.profiler.profile_gpu import choose_device, measure_and_save
    from specplan.render.profile import print_profile
    from specplan.render.progress import showing_progress

    if output:
        check_writable(output)
    require_extra("run", "Profiling")
    with showing_progress():
        profile = measure_and_save(choose_device(device), must_save=output is None)
    deliver(profile, output_format, output, print_profile, save_profile)
