"""`specplan gpus`."""

from typing import Annotated

import typer

from specplan.cli.options import FORMAT, Format


def command(
    name: Annotated[
        str | None,
        typer.Argument(metavar="[GPU]", help="Show this one in full: a name, a profile file, or cpu."),
    ] = None,
    output_format: Annotated[Format, FORMAT] = Format.TERMINAL,
) -> None:
    """List the shipped GPU profiles, or show one with the origin of each value.

    \b
    Examples:
      specplan gpus
      specplan gpus a100
      specplan gpus h200 --format json > my-gpu.json
    """
    from specplan.cli.output import deliver
    from specplan.hardware.catalogue import Catalogue, shipped_profiles
    from specplan.hardware.local import find_gpu
    from specplan.render.gpus import print_catalogue, print_profile

    if name is None:
        deliver(Catalogue(gpus=shipped_profiles()), output_format, None, print_catalogue)
    else:
        deliver(find_gpu(name)[0], output_format, None, print_profile)
