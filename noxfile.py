"""Checks on the repository: `nox --list`. Their parts are in checks/, and actions in tasks.py."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).resolve().parent))  # nox does not

from checks import environments
from checks.environments import (
    TEST_TOOLS,
    TORCH,
    install,
    install_for_tests,
    needs_own_environment,
    pip,
    pytest,
    python_tag,
    wheel,
)
from checks.gpu import test_gpu_runner
from checks.matrix import cells, install_cell
from checks.programs import stdout
from checks.repository import (
    PACKAGES,
    ROOT,
    STAGES,
    files,
    group,
    is_compiled,
    is_tested_with_torch,
    requirements,
)
from checks.toolkits import actionlint, provide_toolkit

nox.needs_version = ">=2025.2.9"
nox.options.sessions = ["lint", "types", "test"]
nox.options.error_on_missing_interpreters = True
environments.configure()

OLDEST_ONNXRUNTIME = "onnxruntime==1.24.*"
MAIN_JOB = ("run", "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?")
NATIVE_SUFFIXES = (".cpp", ".cu", ".h", ".hip")
OWN_SESSIONS = (
    "tests/browser",
    "tests/docs",
    "tests/flow",
    "tests/gpu",
    "tests/providers",
    "tests/ray",
    "tests/sanitizers",
    "tests/tiers",
    "tests/toolchains",
)
FLOW_MODELS = ("linear", "add", "add_mul", "mv2", "resnet50", "vit", "bert")


@nox.session
def lint(session: nox.Session) -> None:
    """Style, import layers, workflows, and freshness of the engine's generated CMake files."""
    install(session, ["contract", "nativebuild"], *group("lint"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    sources = os.pathsep.join(f"packages/{name}/src" for name in PACKAGES)
    session.run("lint-imports", "--no-logo", env={"PYTHONPATH": sources})
    native = [path.relative_to(ROOT) for path in files(ROOT) if path.suffix in NATIVE_SUFFIXES]
    session.run("clang-format", "--dry-run", "--Werror", *native)
    session.run(actionlint(session), *sorted(ROOT.glob(".github/workflows/*")), external=True)
    generate = ("generate", "packages/engine", "--cmake-only", "--ops-id=engine")
    session.run("modelkiln-nativebuild", *generate, "--check")


@nox.session
def types(session: nox.Session) -> None:
    """mypy, strict, on the sources."""
    needs_own_environment(session)
    session.install("--no-compile", *group("types"), *requirements("cli"))
    session.run("mypy")


@nox.session
def test(session: nox.Session) -> None:
    """The packages' and the end-to-end tests, from wheels. `-- -m slow` runs the slow ones."""
    install_for_tests(session, *PACKAGES)
    pip(session, *TEST_TOOLS)
    pytest(session, "-m", "not slow", *(f"--ignore={folder}" for folder in OWN_SESSIONS))


def _test_package(session: nox.Session, name: str) -> None:
    """`test` runs those that need the Hub, or a torch that the package's `test` extra lacks."""
    wanted = "not hub" if is_tested_with_torch(name) else "not hub and not torch"
    pytest(session, f"packages/{name}/tests", "-m", wanted)


def _add_package_session(name: str) -> None:
    def alone(session: nox.Session) -> None:
        needs_own_environment(session)
        install_for_tests(session, *dict.fromkeys(("contract", name)))
        _test_package(session, name)
        if name == "export":
            session.install(OLDEST_ONNXRUNTIME)
            session.run("pytest", "packages/export/tests/test_export_parity.py::test_family")
            session.install("--upgrade", "onnxruntime")  # for a run that reuses the environment

    alone.__doc__ = f"The tests of {name}, with no other stage installed."
    nox.session(name=f"test-{name}")(alone)


for _name in ("contract", *STAGES):
    _add_package_session(_name)


@nox.session
@nox.parametrize("python,package,lowest", cells())
def matrix(session: nox.Session, package: str, lowest: bool) -> None:
    """A package alone, on one Python or at its lowest versions. `-t 3.13` is a column."""
    needs_own_environment(session)
    install_cell(session, package, lowest)
    _test_package(session, package)


@nox.session
def wheels(session: nox.Session) -> None:
    """Every wheel, into dist/manylinux. cibuildwheel tests the compiled ones, and needs Docker."""
    pip(session, *group("wheels"))
    for name in PACKAGES:
        folder = f"packages/{name}"
        if is_compiled(name):
            options = ("--config-file=pyproject.toml", "--output-dir=dist/manylinux")
            session.run("cibuildwheel", folder, *options, *session.posargs)
        else:
            session.run("python", "-m", "build", "--wheel", "--outdir=dist/manylinux", folder)


@nox.session(name="test-install")
@nox.parametrize("source", ["wheels", "git"], ids=["wheels", "git"])
def test_install(session: nox.Session, source: str) -> None:
    """The main job as a user gets it: from wheels, or from the last commit by its git URL."""
    if source == "wheels":
        wanted = [wheel(session, name) for name in PACKAGES]
    else:
        commit = stdout(session, "git", "rev-parse", "HEAD")
        url = f"git+{ROOT.as_uri()}@{commit}#subdirectory=packages"
        wanted = [f"{url}/{name}" for name in PACKAGES]
        session.env["CMAKE_ARGS"] = "-DMODELKILN_VARIANTS=cpu"  # the wheels have the other tiers
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        session.env.update(MODELKILN_CACHE=f"{folder}/cache", PYTHONPATH=None)
        stdout(session, sys.executable, "-m", "venv", "venv")
        stdout(session, "venv/bin/pip", "install", "--no-compile", *wanted)
        installed = stdout(session, "venv/bin/pip", "freeze").lower().splitlines()
        if heavy := [line for line in installed if line.startswith(("torch", "transformers"))]:
            session.error(f"The main job must not need {', '.join(heavy)}.")
        answer = stdout(session, "venv/bin/modelkiln", *MAIN_JOB)
        session.log(answer)
        if "Paris" not in answer:
            session.error("The answer does not name Paris.")


@nox.session(name="test-docs")
def test_docs(session: nox.Session) -> None:
    """The examples of the README and the manual. `-- --real-models` uses no stand-ins."""
    install_for_tests(session, *PACKAGES)
    pip(session, *TEST_TOOLS)
    session.run("pytest", "tests/docs", *session.posargs, env={"OMP_NUM_THREADS": "1"})


@nox.session(name="test-quantize-flow")
def test_quantize_flow(session: nox.Session) -> None:
    """Export, quantize and run with the operator library: `-- mv2`, or else every model."""
    if unknown := [name for name in session.posargs if name not in FLOW_MODELS]:
        session.error(f"There is no model {unknown[0]!r}. Choose from: {', '.join(FLOW_MODELS)}.")
    install_for_tests(session, *PACKAGES)
    chosen = [f"tests/flow/test_flow_models.py::test_flow[{name}]" for name in session.posargs]
    # With no model named, the operators' own tests run too. Workers would each build the library.
    session.run("pytest", "--capture=no", *(chosen or ["tests/flow"]), env={"OMP_NUM_THREADS": "1"})


@nox.session(name="test-tiers")
def test_tiers(session: nox.Session) -> None:
    """Every CPU tier, emulated if need be. Needs qemu-user, g++-aarch64-linux-gnu, libsimde-dev."""
    install_for_tests(session, "contract", "nativebuild", "engine")
    session.run("pytest", "tests/tiers", *session.posargs)  # workers would each build every tier


@nox.session(name="test-sanitizers")
def test_sanitizers(session: nox.Session) -> None:
    """The CPU runner and the quantizer under ASan, UBSan and TSan."""
    install_for_tests(session, "contract", "nativebuild", "engine")
    session.run("pytest", "tests/sanitizers", *session.posargs)


@nox.session
def fuzz(session: nox.Session) -> None:
    """Our parsers under atheris, ten minutes each. For fewer: `-- plan onnx --seconds 60`."""
    install_for_tests(session, *PACKAGES)
    pip(session, "atheris")
    session.run("python", "tests/fuzz/fuzzer.py", *session.posargs, env={"OMP_NUM_THREADS": "1"})


@nox.session(name="test-browser")
def test_browser(session: nox.Session) -> None:
    """Our bundles in transformers.js, in headless Chromium. Needs chromium and npm."""
    install_for_tests(session, *PACKAGES)
    pip(session, "playwright")
    folder = session.cache_dir.resolve() / "web"
    folder.mkdir(exist_ok=True)
    shutil.copy(ROOT / "examples/chat/package.json", folder)
    stdout(session, "npm", "install", "--ignore-scripts", "--prefix", str(folder))
    session.env["NODE_MODULES"] = str(folder / "node_modules")
    pytest(session, "tests/browser")


@nox.session(name="test-ray")
def test_ray(session: nox.Session) -> None:
    """`generate --ray` and `serve --ray`, on a local cluster that keeps to loopback."""
    install_for_tests(session, "contract", "engine")
    pip(session, *requirements("engine", "ray"), "psutil")
    session.run("pytest", "tests/ray", *session.posargs, env={"OMP_NUM_THREADS": "1"})


@nox.session(name="test-openvino")
def test_openvino(session: nox.Session) -> None:
    """OpenVINO's execution provider on the CPU, and what TensorRT's and CUDA's are given."""
    install(session, PACKAGES, "pytest>=8", "safetensors>=0.5")
    # Each of these builds takes the place of onnxruntime, so it gets a folder of its own.
    for build, variable in (("openvino", "PYTHONPATH"), ("gpu", "ONNXRUNTIME_GPU")):
        name = f"onnxruntime-{build}"
        folder = session.cache_dir.resolve() / f"{name}-{python_tag(session)}"
        if not any(folder.glob("*.dist-info")):
            pip(session, "--target", str(folder), "--no-deps", "--upgrade", name)
        session.env[variable] = str(folder)
    session.run("pytest", "tests/providers", *session.posargs, env={"OMP_NUM_THREADS": "1"})


@nox.session(name="test-toolchains")
def test_toolchains(session: nox.Session) -> None:
    """The example kernels, by the real nvcc, HIP compiler and icpx. Needs hipcc and micromamba."""
    install_for_tests(session, "contract", "nativebuild")
    pip(session, "invoke")
    provide_toolkit(session, "oneapi")
    provide_toolkit(session, "cuda")
    session.run("pytest", "tests/toolchains", *session.posargs)


def _add_gpu_session(backend: str, needs: str) -> None:
    def gpu(session: nox.Session) -> None:
        install_for_tests(session, *PACKAGES)
        pip(session, *TEST_TOOLS)
        provide_toolkit(session, backend)
        with tempfile.TemporaryDirectory() as folder:
            outcome = test_gpu_runner(session, backend, Path(folder))
        session.warn(f"{backend}: {outcome}")

    gpu.__doc__ = f"Build and install the {backend} runner, and test it. {needs}"
    nox.session(name=f"test-{backend}")(gpu)


_add_gpu_session("cuda", "It is run only if there is a GPU.")
_add_gpu_session("rocm", "Needs hipcc. It is run only if there is a GPU.")
_add_gpu_session("oneapi", "It is run on a GPU, or else on the CPU.")


@nox.session(reuse_venv=True)
def bench(session: nox.Session) -> None:
    """modelkiln beside its peers. Arguments after -- go to `python -m benchmarks`."""
    needs_own_environment(session)
    # A cached wheel of llama.cpp may have been compiled with other flags or for another CPU.
    peers = ("--no-cache-dir", "-r", "benchmarks/requirements.txt")
    session.install(TORCH, *peers, env={"CMAKE_ARGS": "-DGGML_NATIVE=ON"})
    install(session, PACKAGES)
    session.run("python", "-m", "benchmarks", *session.posargs)
