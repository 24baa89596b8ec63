"""`modelkiln native ...`, also the script `modelkiln-nativebuild`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from modelkiln.contract.command import Command, make_app, print_path
from modelkiln.contract.progress import printable
from modelkiln.nativebuild import api
from modelkiln.nativebuild.packing import api as packing

DESCRIPTION = """Build native libraries for CPU tiers, CUDA, ROCm and oneAPI from one build.toml.

Example: modelkiln native build my-kernels
"""

_Project = Annotated[Path, typer.Argument(metavar="PROJECT", help="The folder of build.toml.")]
_Many = list[str] | None


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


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
    for path in api.init(project, name=name, backends=backend or ["cpu"], binding=binding):
        print_path(path)


def generate(
    project: _Project,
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
    for path in api.generate(project, cmake_only=cmake_only, ops_id=ops_id, check=check):
        print_path(path)


def build(
    project: _Project,
    variant: Annotated[
        _Many,
        _option(
            "NAME",
            "A CPU tier, or cuda, rocm, oneapi or aarch64; may be repeated. "
            "Default: all that the toolkits can build.",
        ),
    ] = None,
    skip: Annotated[
        _Many, _option("NAME", "Leave out cpu, cuda, rocm, oneapi or aarch64; may be repeated.")
    ] = None,
    cpu_target: Annotated[
        str | None, _option("TIER", "Of the CPU tiers, build this one alone.")
    ] = None,
    cuda_architectures: Annotated[
        _Many, _option("LIST", "Such as 8.6,9.0a,12.0+PTX; or native, all or all-major.")
    ] = None,
    amdgpu_targets: Annotated[_Many, _option("LIST", "Such as gfx90a:xnack-,gfx1030.")] = None,
    cpu_defs: Annotated[
        _Many, _option("DEFS", "CMake definitions, as -DNAME=VALUE. Builds one tier only.")
    ] = None,
    cuda_defs: Annotated[_Many, _option("DEFS", "CMake definitions for CUDA.")] = None,
    rocm_defs: Annotated[_Many, _option("DEFS", "CMake definitions for ROCm.")] = None,
    oneapi_defs: Annotated[_Many, _option("DEFS", "CMake definitions for oneAPI.")] = None,
    jobs: Annotated[
        int | None, _option("N", "Compilers at once. Default: what CPUs and memory fit.")
    ] = None,
    compiler_cache: Annotated[
        str | None, _option("PROGRAM", "Or none. Default: ccache or sccache, if installed.")
    ] = None,
    ops_id: Annotated[str | None, _option("ID", "Label of the libraries, as in generate.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the plan, and write nothing.")
    ] = False,
) -> None:
    """Compile the variants into PROJECT/build/, and print their folder.

    An option that takes a value is also a variable: --cpu-target is MODELKILN_CPU_TARGET, and
    --variant is MODELKILN_VARIANTS.

    Example: modelkiln native build my-kernels --skip rocm --cuda-architectures 8.6,9.0
    """
    defs = {"cpu": cpu_defs, "cuda": cuda_defs, "rocm": rocm_defs, "oneapi": oneapi_defs}
    options: dict[str, Any] = {
        "variants": variant or (),
        "skip": skip or (),
        "cpu_target": cpu_target,
        "defs": {backend: given or () for backend, given in defs.items()},
        "cuda_architectures": cuda_architectures or (),
        "amdgpu_targets": amdgpu_targets or (),
        "jobs": jobs,
        "compiler_cache": compiler_cache,
        "ops_id": ops_id,
    }
    if not dry_run:
        print_path(api.build(project, **options))
        return
    from modelkiln.nativebuild.building import describe_plan
    from modelkiln.nativebuild.controls import read_controls
    from modelkiln.nativebuild.project import Project

    print(printable(describe_plan(Project.load(project), read_controls(**options))))


def pack(
    project: _Project,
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
    for folder in packing.pack(project, output, variants=variant or (), install=install, jobs=jobs):
        print_path(folder)


def list_variants(
    project: _Project,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
) -> None:
    """List the project's variants: which are built or stale, and which this machine can build.

    Example: modelkiln native list my-kernels
    """
    from modelkiln.nativebuild import listing
    from modelkiln.nativebuild.project import Project

    rows = listing.rows(Project.load(project))
    table = printable(listing.table(rows))
    print(json.dumps([vars(row) for row in rows], indent=2) if as_json else table)


COMMANDS: dict[str, Command] = {
    "init": init,
    "generate": generate,
    "build": build,
    "pack": pack,
    "list": list_variants,
}


def main() -> None:
    make_app(DESCRIPTION, COMMANDS)()
