"""The settings of a build. Each is an argument, else a MODELKILN_ variable, else a toolkit's."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from modelkiln.contract.errors import InputError

BACKENDS = ("cpu", "cuda", "rocm", "oneapi")
Words = str | Sequence[str]

# The flag for a back end's architectures, and the names that CMake and its toolkit read them by.
ARCHITECTURE_SETTINGS = {
    "cuda": ("--cuda-architectures", ("CMAKE_CUDA_ARCHITECTURES", "CUDAARCHS")),
    "rocm": ("--amdgpu-targets", ("AMDGPU_TARGETS", "GPU_TARGETS", "CMAKE_HIP_ARCHITECTURES")),
}
# Definitions that would undo what the build has found out and checked, and what to set instead.
_RESERVED = {
    "CMAKE_CXX_COMPILER": "CXX, or for oneAPI ONEAPI_ROOT",
    "CMAKE_CUDA_COMPILER": "CUDACXX",
    "CMAKE_HIP_COMPILER": "HIPCXX",
    "CMAKE_INSTALL_PREFIX": "the output of `native pack`",
    "MODELKILN_.*": "the flag for it",
}
_DEFINITION = re.compile(r"(?:-D)?([A-Za-z_][\w.+-]*)(?::[A-Z]+)?=(.*)", re.DOTALL)


@dataclass(frozen=True)
class Choice:
    """A list, and the flag or variable that it came from. False if nothing was chosen."""

    values: tuple[str, ...] = ()
    setting: str = ""

    def __bool__(self) -> bool:
        return bool(self.values)

    @property
    def is_ours(self) -> bool:
        """A toolkit's own variable may have been set for some other build."""
        return self.setting.startswith(("--", "MODELKILN_"))


@dataclass(frozen=True)
class Controls:
    variants: Choice
    skip: Choice
    cpu_target: Choice
    defs: dict[str, Choice]  # by back end, each value NAME=VALUE
    architectures: dict[str, Choice]  # by back end
    jobs: int | None
    compiler_cache: Choice
    ops_id: str | None

    def definitions(self, backend: str) -> dict[str, str]:
        return dict(value.partition("=")[::2] for value in self.defs[backend].values)


def read_controls(
    *,
    variants: Words,
    skip: Words,
    cpu_target: str | None,
    defs: Mapping[str, Words],
    cuda_architectures: Words,
    amdgpu_targets: Words,
    jobs: int | None,
    compiler_cache: str | None,
    ops_id: str | None,
) -> Controls:
    if unknown := sorted(defs.keys() - set(BACKENDS)):
        raise InputError(f"defs has {unknown[0]!r}. Its keys are {', '.join(BACKENDS)}.")
    definitions = {name: _definitions(defs.get(name, ()), f"--{name}-defs") for name in BACKENDS}
    architectures = {}
    for backend, given in (("cuda", cuda_architectures), ("rocm", amdgpu_targets)):
        architectures[backend], definitions[backend] = _architectures(
            backend, given, definitions[backend]
        )
    target = _listed(_chosen(cpu_target or (), "--cpu-target"))
    if len(target.values) > 1:
        raise InputError(f"{target.setting} takes one tier. For several, use --variant.")
    return Controls(
        _listed(_chosen(variants, "--variant", "MODELKILN_VARIANTS")),
        _listed(_chosen(skip, "--skip")),
        target,
        definitions,
        architectures,
        _jobs(jobs),
        _chosen(compiler_cache or (), "--compiler-cache"),
        os.getenv("MODELKILN_OPS_ID") or None if ops_id is None else ops_id,
    )


def _chosen(given: Words, flag: str, variable: str = "") -> Choice:
    """The argument, or else the variable that is named after its flag."""
    values = [given] if isinstance(given, str) else list(map(str, given))
    if any(value.strip() for value in values):
        return Choice(tuple(values), flag)
    return _from_environment(variable or "MODELKILN_" + flag[2:].upper().replace("-", "_"))


def _from_environment(*names: str) -> Choice:
    found = (Choice((text,), name) for name in names if (text := os.getenv(name, "").strip()))
    return next(found, Choice())


def _listed(choice: Choice) -> Choice:
    words = (word for value in choice.values for word in re.split(r"[\s,;]+", value) if word)
    return Choice(tuple(dict.fromkeys(words)), choice.setting)


def _definitions(given: Words, flag: str) -> Choice:
    choice, values = _chosen(given, flag), []
    try:
        words = [word for value in choice.values for word in shlex.split(value) if word != "-D"]
    except ValueError as error:
        raise InputError(f"{choice.setting} is not quoted as a shell would: {error}.") from error
    for word in words:
        found = _DEFINITION.fullmatch(word)
        if not found:
            raise InputError(f"{choice.setting} has {word!r}, where -DNAME=VALUE is expected.")
        for pattern, instead in _RESERVED.items():
            if re.fullmatch(pattern, found[1]):
                raise InputError(f"{choice.setting} cannot define {found[1]}. Set {instead}.")
        values.append(f"{found[1]}={found[2]}")
    return Choice(tuple(values), choice.setting)


def _architectures(backend: str, given: Words, defs: Choice) -> tuple[Choice, Choice]:
    """The architectures, and `defs` without them: they are checked wherever they were named."""
    flag, own_names = ARCHITECTURE_SETTINGS[backend]
    defined = [value for value in defs.values if value.partition("=")[0] in own_names]
    chosen = _chosen(given, flag)
    if defined:
        name, _, text = defined[-1].partition("=")
        if chosen:
            raise InputError(f"{chosen.setting} and {name} in {defs.setting} clash. Remove one.")
        chosen = Choice((text,), f"{defs.setting}'s {name}")
    others = tuple(value for value in defs.values if value not in defined)
    return _listed(chosen or _from_environment(*own_names)), Choice(others, defs.setting)


def _jobs(given: int | None) -> int | None:
    if given is not None:
        if type(given) is not int or given < 1:
            raise InputError(f"jobs must be 1 or more, not {given!r}.")
        return given
    choice = _from_environment("MODELKILN_JOBS", "CMAKE_BUILD_PARALLEL_LEVEL")
    if choice and not (choice.values[0].isdecimal() and int(choice.values[0])):
        raise InputError(f"{choice.setting} must be 1 or more, not {choice.values[0]!r}.")
    return int(choice.values[0]) if choice else None
