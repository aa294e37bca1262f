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
    from specplan.hardware.catalogue import Catalogue, shipped_profiles
    from specplan.hardware.local import find_gpu
    from specplan.render.gpus import print_catalogue, print_profile
    from specplan.render.terminal import print_json

    result = Catalogue(gpus=shipped_profiles()) if name is None else find_gpu(name)[0]
    if output_format is Format.JSON:
        print_json(result)
    elif isinstance(result, Catalogue):
        print_catalogue(result)
    else:
        print_profile(result)
