"""`modelkiln native pack`."""

from pathlib import Path
from typing import Annotated

import typer

from modelkiln.contract.command import Command, print_path
from modelkiln.nativebuild.packing.api import pack


def pack_command(
    project: Annotated[
        Path, typer.Argument(metavar="PROJECT", help="The folder that holds build.toml.")
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="DIST", help="Gets linux-<arch>/. Default: PROJECT/dist."
        ),
    ] = None,
    variant: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="May be repeated. Default: all that are built."),
    ] = None,
    install: Annotated[
        bool, typer.Option("--install", help="Also put them where an installed engine looks.")
    ] = False,
    jobs: Annotated[
        int | None, typer.Option(metavar="N", help="Threads that compress. Default: one a CPU.")
    ] = None,
) -> None:
    """Pack the built variants, with the run-time libraries that they need.

    Example: modelkiln native pack my-kernels
    """
    for folder in pack(project, output, variants=variant or (), install=install, jobs=jobs):
        print_path(folder)


COMMANDS: dict[str, Command] = {"pack": pack_command}
