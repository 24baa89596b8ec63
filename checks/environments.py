"""A session's environment, its own or a shared one, and the wheels that go into it."""

import hashlib
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import nox

from checks.programs import locked
from checks.repository import ROOT, files, is_compiled, is_tested_with_torch

TORCH = "torch==2.13.0"  # the reference that results are compared with
# For tests/fuzz, tasks.py, the benchmarks' plot, and to make real adapters and foreign decoders.
TEST_TOOLS = ("hypothesis>=6", "invoke", "matplotlib", "onnxruntime-genai>=0.18", "peft>=0.17")

# An environment that `test` has made, such as .nox/test. Sessions then run in it and make none.
SHARED = os.getenv("NOX_SHARED_ENV")


def configure() -> None:
    """Call this before nox makes an environment."""
    # Packages are installed without bytecode, as compiling all of torch takes longer than compiling
    # what gets imported. That must then be kept.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    if not SHARED:
        return
    if not Path(SHARED, "bin/python").exists():
        raise SystemExit(f"NOX_SHARED_ENV is {SHARED}, which is no environment. Run `nox -s test`.")
    os.environ["PATH"] = os.pathsep.join([str(Path(SHARED, "bin").resolve()), os.environ["PATH"]])
    nox.options.force_venv_backend = "none"


def pytest(session: nox.Session, *arguments: str) -> None:
    pip(session, "pytest-xdist")
    workers = ("--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile")
    # With a worker on each core, torch's own threads would only spin.
    session.run("pytest", *workers, *arguments, *session.posargs, env={"OMP_NUM_THREADS": "1"})


def install_for_tests(session: nox.Session, *packages: str) -> None:
    """Install `packages` with their `test` extras."""
    reference = [TORCH] if any(map(is_tested_with_torch, packages)) else []
    install(session, [f"{name}[test]" for name in packages], *reference)


def install(session: nox.Session, packages: Sequence[str], *others: str) -> None:
    """Install our `packages` from wheels. Each may end in extras, as in `export[test]`."""
    parts = [package.partition("[") for package in packages]
    wheels = {wheel(session, name): bracket + extras for name, bracket, extras in parts}
    # In a reused environment pip would keep the old code, as the version has not changed.
    if not SHARED:  # where another session may be running that code
        session.install("--force-reinstall", "--no-deps", *wheels)
    pip(session, *(path + extras for path, extras in wheels.items()), *others)


def pip(session: nox.Session, *arguments: str) -> None:
    """Install what is missing, in the session's environment or the shared one."""
    if not SHARED:
        session.install("--no-compile", *arguments)
        return
    with locked(session, "pip"):
        session.run_install(
            "python", "-m", "pip", "install", "--no-compile", *arguments, silent=True
        )


def needs_own_environment(session: nox.Session) -> None:
    if SHARED:
        session.error(f"{session.name} needs an environment of its own. Unset NOX_SHARED_ENV")


def wheel(session: nox.Session, package: str) -> str:
    """The package's wheel, built from its sdist."""

    def build(output: Path) -> None:
        pip(session, "build")
        folder = ROOT / "packages" / package
        session.run("python", "-m", "build", "--outdir", output, folder, silent=True)

    return kept_wheel(session, package, "newest", build)


def kept_wheel(
    session: nox.Session, package: str, tools: str, build: Callable[[Path], None]
) -> str:
    """Sessions with the same Python and build `tools` share a wheel until its sources change."""
    folder = ROOT / "packages" / package
    digest = hashlib.sha256(os.getenv("CMAKE_ARGS", "").encode() if is_compiled(package) else b"")
    for path in files(folder):
        name = path.relative_to(folder)
        if name.parts[0] != "tests":
            digest.update(hashlib.sha256(f"{name}\0".encode() + path.read_bytes()).digest())
    kind = f"{package}-{python_tag(session)}-{tools}"
    store = session.cache_dir.resolve() / "wheels" / kind
    output = store / digest.hexdigest()[:16]
    with locked(session, kind):
        if not any(output.glob("*.whl")):
            shutil.rmtree(store, ignore_errors=True)
            build(output)
    return str(next(output.glob("*.whl")))


def python_tag(session: nox.Session) -> str:
    """As in `cpython-311`. The session's Python need not be the one that runs nox."""
    code = "import sys; print(sys.implementation.cache_tag)"
    return str(session.run("python", "-Sc", code, silent=True, log=False, stderr=None)).strip()
