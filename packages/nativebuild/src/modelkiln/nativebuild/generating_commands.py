"""`modelkiln native init` and `modelkiln native generate`."""

from pathlib import Path
from typing import Annotated

import typer

from modelkiln.contract.command import Command, print_path
from modelkiln.nativebuild import generating


def init(
    project: Annotated[Path, typer.Argument(metavar="PROJECT", help="The folder to start it in.")],
    name: Annotated[
        str | None, typer.Option(help="The project's name. Default: the folder's.")
    ] = None,
    backend: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="cpu, cuda, rocm or xpu; may be repeated. Default: cpu."),
    ] = None,
    binding: Annotated[
        str, typer.Option(metavar="KIND", help="tvm-ffi, pybind11, or c for a plain library.")
    ] = "tvm-ffi",
) -> None:
    """Start a project with one small kernel for each back end, and list its files.

    Example: modelkiln native init my-kernels --backend cpu --backend cuda
    """
    for path in generating.init(project, name=name, backends=backend or ["cpu"], binding=binding):
        print_path(path)


def generate(
    project: Annotated[Path, typer.Argument(metavar="PROJECT", help="The folder of build.toml.")],
    cmake_only: Annotated[
        bool, typer.Option("--cmake-only", help="Write no pyproject.toml.")
    ] = False,
    ops_id: Annotated[
        str | None,
        typer.Option(
            metavar="ID",
            help="Label of the libraries. Default: the git commit, or a hash of the sources.",
        ),
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Write nothing; fail if a file is out of date.")
    ] = False,
) -> None:
    """Write a project that pip or CMake builds without modelkiln, and list the changed files.

    Example: modelkiln native generate my-kernels --cmake-only --ops-id v1
    """
    for path in generating.generate(project, cmake_only=cmake_only, ops_id=ops_id, check=check):
        print_path(path)


COMMANDS: dict[str, Command] = {"init": init, "generate": generate}
