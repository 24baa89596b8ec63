"""Actions on the repository: `invoke --list`. Checks are in noxfile.py."""

import shlex
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from invoke.collection import Collection
from invoke.context import Context
from invoke.tasks import Task, task

ROOT = Path(__file__).parent
ENGINE = ROOT / "packages/engine"
EXAMPLE = ROOT / "examples/kernels"
RECIPE = ROOT / "examples/recipes/smolvlm.toml"

# Fixed, so that the committed CMake files change only with build.toml and the list of sources.
ENGINE_OPS_ID = "engine"

GPU_BACKENDS = ("cuda", "rocm", "oneapi")
STAGES = {
    "export": "Export a recipe's model",
    "slim": "Slim a recipe's graphs",
    "quantize": "Quantize a recipe's graphs",
    "size-limit": "Leave out what is over a recipe's size limit",
    "fix-gpu-buffers": "Fit a recipe's graphs to WebGPU's limits",
    "merge": "Merge the weights of a recipe's graphs",
    "all": "Run every stage of a recipe",
}
PROJECT_HELP = "A folder with a build.toml."


def _python(context: Context, *arguments: str | Path) -> None:
    context.run(shlex.join([sys.executable, "-m", *map(str, arguments)]))


def _native(context: Context, *arguments: str | Path) -> None:
    _python(context, "modelkiln.nativebuild", *arguments)


def _build(context: Context, project: Path, *flags: str) -> None:
    print(f"Building {project}", file=sys.stderr)
    if project.resolve() == ENGINE.resolve():
        _native(context, "generate", ENGINE, "--cmake-only", f"--ops-id={ENGINE_OPS_ID}")
    _native(context, "build", project, *flags)


def _name(project: Path) -> str:
    return str(tomllib.loads((project / "build.toml").read_text("utf-8-sig"))["general"]["name"])


def _install_runners(context: Context, project: Path) -> None:
    """Every GPU runner that is built. Installed CPU tiers would hide the wheel's newer ones."""
    from modelkiln.nativebuild.inventory import built_variants

    names = [one.name for one in built_variants(project) if one.backend in GPU_BACKENDS]
    _native(context, "pack", project, "--install", *(f"--variant={name}" for name in names))
    print("`modelkiln doctor` shows whether engines will use it.", file=sys.stderr)


@task(
    iterable=["variant"],
    help={
        "variant": "A CPU tier to build; may be repeated. Default: all that the compiler can.",
        "project": f"{PROJECT_HELP} Default: the engine.",
    },
)
def cpu(context: Context, variant: list[str], project: str = "") -> None:
    """Build the CPU tiers into the project's build/. Regenerates the engine's CMake files."""
    others = [f"--skip={name}" for name in (*GPU_BACKENDS, "aarch64")]
    flags = [f"--variant={name}" for name in variant] or others
    _build(context, Path(project or ENGINE), *flags)


def _gpu_task(backend: str) -> Task[Any]:
    def build(context: Context, project: str = "", install: bool = True) -> None:
        folder = Path(project or ENGINE)
        _build(context, folder, f"--variant={backend}")
        if install and _name(folder) == _name(ENGINE):
            _install_runners(context, folder)

    build.__doc__ = f"Build and install the {backend} runner. A missing toolkit is an error."
    options = {
        "project": f"{PROJECT_HELP} Default: the engine.",
        "install": "Put the engine's GPU runners where engines find them. Default: yes.",
    }
    return Task(build, name=backend, help=options)


@task(name="all", help={"project": f"{PROJECT_HELP} Default: the engine and examples/kernels."})
def everything(context: Context, project: str = "") -> None:
    """Build every variant that this machine has a toolkit for."""
    for one in [Path(project)] if project else [ENGINE, EXAMPLE]:
        _build(context, one)


@task(help={"project": f"{PROJECT_HELP} Only its payloads are made, in its own dist/."})
def dist(context: Context, project: str = "") -> None:
    """Make dist/: every package's sdist and wheel, and the engine's runners as payloads."""
    if project:
        _build(context, Path(project))
        _native(context, "pack", project)
        return
    output = ROOT / "dist"
    output.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output) as staging:
        for settings in sorted(ROOT.glob("packages/*/pyproject.toml")):
            _python(context, "build", "--outdir", staging, settings.parent)
        for path in sorted(Path(staging).iterdir()):
            print(path.replace(output / path.name))
    _build(context, ENGINE)
    _native(context, "pack", ENGINE, "--output", output)


def _model_task(stage: str) -> Task[Any]:
    def make(context: Context, recipe: str = str(RECIPE)) -> None:
        _python(context, "modelkiln.cli", "make", recipe, stage)

    make.__doc__ = f"{STAGES[stage]}, after whatever that needs and is out of date."
    return Task(make, name=stage, help={"recipe": f"Default: {RECIPE.relative_to(ROOT)}."})


namespace = Collection(
    dist,
    build=Collection(cpu, *map(_gpu_task, GPU_BACKENDS), everything),
    model=Collection(*map(_model_task, STAGES)),
)
