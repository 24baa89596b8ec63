"""Which parts of the matrix the controls ask for. No compiler is run here.

A part is a back end, or `aarch64`: the CPU back end, cross-compiled.
"""

from dataclasses import dataclass

from modelkiln.contract.errors import InputError, UnsupportedError
from modelkiln.contract.toml_document import suggestion
from modelkiln.nativebuild.controls import BACKENDS, Choice, Controls
from modelkiln.nativebuild.project import Project
from modelkiln.nativebuild.tiers import BASELINE, TIER_NAMES, TIERS
from modelkiln.nativebuild.toolkits.cpu import CROSS_MACHINE

PARTS = (*BACKENDS, CROSS_MACHINE)
_GPU_BACKENDS = BACKENDS[1:]


@dataclass(frozen=True)
class Request:
    part: str
    names: tuple[str, ...] = ()  # the variants that must come out of it; none: all that can
    required_by: str = ""  # the setting that makes a missing toolkit an error


def tiers_of(project: Project, machine: str) -> list[str]:
    offered = project.config.modelkiln.cpu_tiers
    return [tier.name for tier in TIERS if tier.machine == machine and tier.name in offered]


def select(project: Project, controls: Controls, machine: str) -> tuple[list[Request], list[str]]:
    """What to build with a CXX that compiles for `machine`, and the variables that go unused."""
    skipped = {_skipped_part(name, controls.skip) for name in controls.skip.values}
    if "cpu" in skipped:
        skipped.add(CROSS_MACHINE)
    named: dict[str, list[str]] = {}
    for name in controls.variants.values:
        part = _part_of(project, name, machine)
        if part in skipped:
            raise InputError(
                f"{controls.variants.setting} asks for {name}, but {controls.skip.setting} "
                "leaves it out. Remove one."
            )
        exact = name in TIER_NAMES or name not in (*PARTS, "xpu")
        named.setdefault(part, []).extend([name] if exact else [])
    parts = list(named) or [part for part in offered_parts(project, machine) if part not in skipped]
    requests = {
        part: Request(part, tuple(named.get(part, ())), _required_by(part, controls))
        for part in sorted(parts, key=PARTS.index)
    }
    if {"cpu", CROSS_MACHINE} & set(requests) and (controls.cpu_target or controls.defs["cpu"]):
        requests = _with_one_tier(requests, project, controls, machine)
    if not requests:
        raise InputError(
            f"Nothing is left to build. The project has {', '.join(project.backends)}."
        )
    return list(requests.values()), _unused(controls, set(requests))


def offered_parts(project: Project, machine: str) -> list[str]:
    """A project that lists no Arm tier but the baseline may well be written for x86 alone."""
    for_arm = set(tiers_of(project, CROSS_MACHINE)) - {BASELINE}
    crosses = "cpu" in project.backends and machine != CROSS_MACHINE and for_arm
    return [*project.backends, *([CROSS_MACHINE] if crosses else [])]


def _skipped_part(name: str, skip: Choice) -> str:
    if name not in (*PARTS, "xpu"):
        raise InputError(f"{skip.setting} has {name!r}, not a back end. {suggestion(name, PARTS)}")
    return name.replace("xpu", "oneapi")


def _part_of(project: Project, name: str, machine: str) -> str:
    backend = name.replace("xpu", "oneapi").partition("_v")[0]
    if name == "metal":
        raise UnsupportedError("The variant metal is not supported.")
    if name in (*TIER_NAMES, CROSS_MACHINE):
        backend = "cpu"
    elif backend not in _GPU_BACKENDS:
        known = dict.fromkeys((*TIER_NAMES, *PARTS))
        raise InputError(f"There is no variant {name!r}. {suggestion(name, known)}")
    if backend not in project.backends:
        raise UnsupportedError(
            f"{name} cannot be built, since the project's back ends are "
            f"{', '.join(project.backends)}. Add it to backends in build.toml, with a kernel."
        )
    if backend != "cpu":
        return backend
    if name == CROSS_MACHINE:
        return "cpu" if machine == CROSS_MACHINE else CROSS_MACHINE
    if name not in project.config.modelkiln.cpu_tiers:
        raise InputError(f"{name} is not among the project's cpu-tiers. Add it in build.toml.")
    if name in tiers_of(project, machine):
        return "cpu"
    if name in tiers_of(project, CROSS_MACHINE):
        return CROSS_MACHINE
    raise InputError(
        f"{name} is a tier of x86_64, but the compiler is for {machine}. "
        "Set CXX to a cross compiler, such as x86_64-linux-gnu-g++."
    )


def _required_by(part: str, controls: Controls) -> str:
    if controls.variants:
        return controls.variants.setting
    return next((choice.setting for choice in _settings_of(part, controls)), "")


def _settings_of(part: str, controls: Controls) -> list[Choice]:
    choices = [controls.defs.get(part), controls.architectures.get(part)]
    choices += [controls.cpu_target] if part == "cpu" else []
    return [choice for choice in choices if choice and choice.is_ours]


def _with_one_tier(
    requests: dict[str, Request], project: Project, controls: Controls, machine: str
) -> dict[str, Request]:
    """Custom definitions may suit one tier only, so like a CPU target they build just that one."""
    setting = (controls.cpu_target or controls.defs["cpu"]).setting
    parts = [part for part in ("cpu", CROSS_MACHINE) if part in requests]
    named = [name for part in parts for name in requests[part].names]
    tier, *others = dict.fromkeys([*controls.cpu_target.values, *named] or [BASELINE])
    if others:
        raise InputError(
            f"{setting} builds one CPU tier, but {tier} and {others[0]} are named. Remove one."
        )
    if tier not in TIER_NAMES:
        raise InputError(f"{setting} is {tier!r}, not a CPU tier. {suggestion(tier, TIER_NAMES)}")
    home = _part_of(project, tier, machine)
    wanted = parts if controls.variants and tier == BASELINE else [home]
    if not set(wanted) <= set(parts):
        raise InputError(f"{setting} is {tier}, but that machine's tiers are left out.")
    gpus = {part: request for part, request in requests.items() if part not in parts}
    return {part: Request(part, (tier,), setting) for part in wanted} | gpus


def _unused(controls: Controls, parts: set[str]) -> list[str]:
    """A flag with nothing to act on is a mistake. A variable may serve a series of builds."""
    built, notes = {"cpu" if part == CROSS_MACHINE else part for part in parts}, []
    for backend in (backend for backend in BACKENDS if backend not in built):
        for choice in _settings_of(backend, controls):
            reason = f"{choice.setting} has no effect, since {backend} is not being built."
            if choice.setting.startswith("--"):
                raise InputError(f"{reason} Remove it.")
            notes.append(reason)
    return notes
