"""From a project and the controls to one CMake tree for each part of the matrix.

Whatever can be refused is refused here, before anything is compiled or written.
"""

import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from modelkiln.contract.errors import InputError, ToolError, UnsupportedError
from modelkiln.nativebuild import architectures, jobs, selection
from modelkiln.nativebuild.architectures import Say
from modelkiln.nativebuild.controls import Choice, Controls
from modelkiln.nativebuild.inventory import FINDERS
from modelkiln.nativebuild.paths import check_root
from modelkiln.nativebuild.project import Project
from modelkiln.nativebuild.selection import Request
from modelkiln.nativebuild.toolkits import cpu, cuda
from modelkiln.nativebuild.toolkits.toolkit import MissingToolkit, Toolkit, first_program, numbers

_LANGUAGES = {"cuda": ("CXX", "CUDA"), "rocm": ("CXX", "HIP")}


@dataclass(frozen=True)
class Target:
    """One CMake tree."""

    name: str  # cpu, aarch64, or a GPU variant's
    backend: str
    machine: str
    toolkit: Toolkit
    variants: tuple[str, ...]  # of which a tier that was not named may yet fail its probe
    settings: dict[str, str]
    environment: dict[str, str]
    custom: dict[str, str]  # the user's definitions, which are among the settings
    architectures: tuple[str, ...] = ()
    unasked_cross: bool = False  # then a project that is for x86 alone is no failure


@dataclass(frozen=True)
class Plan:
    targets: list[Target]
    budget: jobs.Budget
    cache: str | None
    notes: list[str]  # what was skipped, cut or taken as a default


def make_plan(project: Project, controls: Controls) -> Plan:
    check_root(project.root)
    compiler, cache = cpu.find(), _compiler_cache(controls.compiler_cache)
    requests, notes = selection.select(project, controls, compiler.machine)
    targets = []
    for request in requests:
        try:
            target = _target(project, controls, request, compiler, notes.append)
            targets.append(_with_cache(target, cache, controls.compiler_cache))
        except MissingToolkit as reason:
            if request.required_by:
                wanted = ", ".join(request.names) or request.part
                raise ToolError(f"{request.required_by} needs {wanted}. {reason}") from reason
            notes.append(f"Skipping {request.part}: {reason}")
    if not targets:
        raise ToolError("\n".join(["No variant can be built.", *notes]))
    slots = controls.jobs or jobs.default_jobs(gpu=any(x.backend != "cpu" for x in targets))
    budget = jobs.share(slots)
    if nvcc := next((target for target in targets if target.backend == "cuda"), None):
        files = [name for unit in project.kernels_of("cuda").values() for name in unit.files]
        sources = sum(name.endswith(".cu") for name in files)
        budget = jobs.share(slots, sources, len(nvcc.architectures), _nvcc_flags(project, controls))
        # The last --threads wins, and there it is no part of the command that ninja compares.
        appended = f"{os.getenv('NVCC_APPEND_FLAGS', '')} --threads={budget.nvcc_threads}"
        nvcc.environment["NVCC_APPEND_FLAGS"] = appended.strip()
    return Plan(targets, budget, cache, notes)


def _target(
    project: Project,
    controls: Controls,
    request: Request,
    compiler: cpu.Compiler,
    say: Say,
) -> Target:
    backend = "cpu" if request.part == cpu.CROSS_MACHINE else request.part
    if request.part == cpu.CROSS_MACHINE:
        compiler = cpu.find_cross()
    if compiler.machine != cpu.host_machine() and (
        backend != "cpu" or project.binding == "pybind11"
    ):
        raise MissingToolkit(
            f"{compiler.compiler} compiles for {compiler.machine}, and "
            f"{'a pybind11 binding' if backend == 'cpu' else backend} cannot be cross-compiled."
        )
    settings = {"MODELKILN_BACKENDS": backend, "Python_EXECUTABLE": sys.executable}
    if backend == "cpu":
        toolkit: Toolkit = compiler
        name = "cpu" if compiler.machine == cpu.host_machine() else compiler.machine
        variants = request.names or tuple(selection.tiers_of(project, compiler.machine))
        settings["MODELKILN_VARIANTS"] = ";".join(request.names)
    else:
        toolkit = FINDERS[backend]()
        name, variants = toolkit.variant, (toolkit.variant,)
        if others := [other for other in request.names if other != name]:
            raise UnsupportedError(
                f"{others[0]} was asked for, but {toolkit.compiler} is version {toolkit.version} "
                f"and builds {name}. Name that, or point the toolkit's variable at another."
            )
        settings["MODELKILN_VARIANT_NAME"] = name
        settings["MODELKILN_TOOLKIT_VERSION"] = toolkit.version
        settings["MODELKILN_RUNTIME_DIRS"] = ";".join(map(str, toolkit.runtime_dirs))
    target = Target(
        name,
        backend,
        compiler.machine,
        toolkit,
        variants,
        settings,
        {**compiler.environment, **toolkit.environment},
        controls.definitions(backend),
        unasked_cross=request.part == cpu.CROSS_MACHINE and not request.required_by,
    )
    if backend in _WITH_ARCHITECTURES:
        target = _WITH_ARCHITECTURES[backend](target, project, controls, say)
    return replace(target, settings={**target.settings, **target.toolkit.settings, **target.custom})


def _for_cuda(target: Target, project: Project, controls: Controls, say: Say) -> Target:
    toolkit, custom, named = target.toolkit, dict(target.custom), controls.architectures["cuda"]
    check_cuda_version(project, toolkit)
    defined, flags = custom.pop("CMAKE_CUDA_HOST_COMPILER", None), _nvcc_flags(project, controls)
    host = cuda.host_compiler(toolkit, target.environment["CXX"], defined, flags)
    chosen = architectures.for_cuda(toolkit, named, _architecture_lists(project, target), say)
    settings = target.settings | {
        "CMAKE_CUDA_HOST_COMPILER": host,
        "MODELKILN_UNNAMED_ARCHITECTURES": str(not named),
        "MODELKILN_CUDA_ARCHITECTURES": ";".join(chosen),
    }
    return replace(target, settings=settings, custom=custom, architectures=tuple(chosen))


def _for_rocm(target: Target, project: Project, controls: Controls, say: Say) -> Target:
    toolkit, custom, named = target.toolkit, dict(target.custom), controls.architectures["rocm"]
    flags = f"{toolkit.settings['CMAKE_HIP_FLAGS']} {custom.pop('CMAKE_HIP_FLAGS', '')}".strip()
    toolkit = replace(toolkit, settings={**toolkit.settings, "CMAKE_HIP_FLAGS": flags})
    chosen = architectures.for_rocm(toolkit, named, _architecture_lists(project, target), say)
    settings = target.settings | {"MODELKILN_ROCM_ARCHITECTURES": ";".join(chosen)}
    return replace(
        target, toolkit=toolkit, settings=settings, custom=custom, architectures=tuple(chosen)
    )


# The back ends that compile for a list of devices.
_WITH_ARCHITECTURES = {"cuda": _for_cuda, "rocm": _for_rocm}


def _architecture_lists(project: Project, target: Target) -> list[tuple[str, ...]]:
    """A kernel that this nvcc is too old for is skipped, so its list does not count."""
    units, version = project.kernels_of(target.backend).values(), numbers(target.toolkit.version)
    built = [x for x in units if not x.cuda_minver or numbers(x.cuda_minver)[:2] <= version]
    return [unit.architectures for unit in built] or [()]


def check_cuda_version(project: Project, toolkit: Toolkit) -> None:
    bounds, version = project.config.general.cuda, numbers(toolkit.version)
    lowest, highest = (numbers(bound or "")[:2] for bound in (bounds.minver, bounds.maxver))
    if version < lowest:
        clash = f"too old: general.cuda.minver in build.toml is {bounds.minver}"
    elif version[: len(highest)] > highest:
        clash = f"too new: general.cuda.maxver in build.toml is {bounds.maxver}"
    else:
        return
    raise MissingToolkit(f"{cuda.describe(toolkit)} is {clash}. Set CUDACXX to another nvcc.")


def _nvcc_flags(project: Project, controls: Controls) -> str:
    """All that the user gives nvcc, in the order in which it reads them."""
    flags = [os.getenv(name, "") for name in ("NVCC_PREPEND_FLAGS", "CUDACXX", "CUDAFLAGS")]
    flags.append(controls.definitions("cuda").get("CMAKE_CUDA_FLAGS", ""))
    flags += [flag for unit in project.kernels_of("cuda").values() for flag in unit.device_flags]
    return " ".join([*flags, os.getenv("NVCC_APPEND_FLAGS", "")])


def _compiler_cache(choice: Choice) -> str | None:
    if not choice:
        return first_program(("ccache", "sccache"))
    (name,) = choice.values
    if name != "none" and not first_program([name]):
        raise InputError(
            f"{choice.setting} is {name}, which is not a program. Install it, or say none."
        )
    return None if name == "none" else first_program([name])


def _with_cache(target: Target, cache: str | None, choice: Choice) -> Target:
    """A launcher that the user gave CMake stays, unless a cache was chosen by name."""
    if cache and target.backend == "oneapi" and Path(cache).name == "sccache":
        cache = None  # it does not know SYCL's second pass, for the device
    launchers = {}
    for language in _LANGUAGES.get(target.backend, ("CXX",)):
        name = f"CMAKE_{language}_COMPILER_LAUNCHER"
        launchers[name] = (None if choice else os.getenv(name)) or cache or ""
    # ccache would hash what one pass preprocesses, and so miss an edit under #ifndef __CUDA_ARCH__.
    by_sources = {} if target.backend == "cpu" else {"CCACHE_DEPEND": "1"}
    environment = target.environment | by_sources
    return replace(target, settings=launchers | target.settings, environment=environment)
