"""Actions on the repository: `invoke --list`. Checks are in noxfile.py."""

import shlex
import sys
import tempfile
from pathlib import Path

from invoke.collection import Collection
from invoke.context import Context
from invoke.tasks import task

ROOT = Path(__file__).parent
ENGINE = ROOT / "packages/engine"

# Fixed, so that the committed CMake files change only with build.toml and the list of sources.
ENGINE_OPS_ID = "engine"


def _python(context: Context, *arguments: str | Path) -> None:
    context.run(shlex.join([sys.executable, "-m", *map(str, arguments)]))


@task(
    iterable=["variant"],
    help={"variant": "A CPU tier to build; may be repeated. Default: all that the compiler can."},
)
def cpu(context: Context, variant: list[str]) -> None:
    """Regenerate the engine's CMake files, and build its runners into packages/engine/build/."""
    native = "modelkiln.nativebuild"
    _python(context, native, "generate", ENGINE, "--cmake-only", f"--ops-id={ENGINE_OPS_ID}")
    _python(context, native, "build", ENGINE, *(f"--variant={name}" for name in variant))


@task
def dist(context: Context) -> None:
    """Build every package's sdist, and from that its wheel, into dist/."""
    output = ROOT / "dist"
    output.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output) as staging:
        for settings in sorted(ROOT.glob("packages/*/pyproject.toml")):
            _python(context, "build", "--outdir", staging, settings.parent)
        for path in sorted(Path(staging).iterdir()):
            print(path.replace(output / path.name))


namespace = Collection(dist, build=Collection(cpu))
