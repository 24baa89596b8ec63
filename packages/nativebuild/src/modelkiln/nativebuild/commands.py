"""`modelkiln native ...`, also the script `modelkiln-nativebuild`."""

from pathlib import Path
from typing import Annotated

import typer

from modelkiln.contract.command import Command, make_app
from modelkiln.nativebuild import api

DESCRIPTION = "Build native libraries, one for each CPU tier, from a build.toml."

_Project = Annotated[Path, typer.Argument(metavar="PROJECT", help="The folder of build.toml.")]


def generate(
    project: _Project,
    cmake_only: Annotated[
        bool, typer.Option("--cmake-only", help="Write no pyproject.toml.")
    ] = False,
    ops_id: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Label of the libraries. Default: a hash of the sources."),
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Write nothing; fail if a file is out of date.")
    ] = False,
) -> None:
    """Write a CMake project that builds without modelkiln, and list the files that changed.

    Example: modelkiln native generate my-kernels --cmake-only --ops-id v1
    """
    for path in api.generate(project, cmake_only=cmake_only, ops_id=ops_id, check=check):
        print(path)


def build(
    project: _Project,
    variant: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A variant to build; may be repeated. Default: all."),
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option(metavar="N", help="Compilers at once. Default: what CPUs and memory fit."),
    ] = None,
) -> None:
    """Compile the variants into PROJECT/build/, and print their folder.

    Example: modelkiln native build my-kernels --variant cpu --variant cpu_avx2
    """
    print(api.build(project, variants=variant or (), jobs=jobs))


COMMANDS: dict[str, Command] = {"generate": generate, "build": build}


def main() -> None:
    make_app(DESCRIPTION, COMMANDS)()
