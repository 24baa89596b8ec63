"""The C++ compiler, and the one that cross-compiles for Arm."""

import os
import platform
import shlex
from dataclasses import dataclass

from modelkiln.contract.errors import ToolError, UnsupportedError
from modelkiln.nativebuild.tiers import MACROS
from modelkiln.nativebuild.toolkits.toolkit import MissingToolkit, Toolkit, ask, first_program

CROSS_MACHINE = "aarch64"
_CROSS_VARIABLE = "MODELKILN_AARCH64_CXX"
_CROSS_COMPILER = "aarch64-linux-gnu-g++"


@dataclass(frozen=True, kw_only=True)
class Compiler(Toolkit):
    """`compiler` is as CXX takes it: a program, perhaps with arguments."""

    machine: str


def host_machine() -> str:
    return platform.machine().replace("arm64", "aarch64")


def find() -> Compiler:
    command = os.environ.get("CXX") or first_program(("c++", "g++", "clang++"))
    if not command:
        raise MissingToolkit("There is no C++ compiler. Install g++ or clang++, or set CXX.")
    compiler = _examine(command, "CXX", {})
    if compiler.machine not in MACROS:
        raise UnsupportedError(
            f"{command} compiles for {compiler.machine}, "
            f"but only {' and '.join(MACROS)} are supported."
        )
    return compiler


def find_cross() -> Compiler:
    command = os.environ.get(_CROSS_VARIABLE) or first_program([_CROSS_COMPILER])
    if not command:
        raise MissingToolkit(
            f"There is no cross compiler. Install {_CROSS_COMPILER}, or set {_CROSS_VARIABLE}."
        )
    # CXXFLAGS and LDFLAGS are meant for CXX, and may name its machine's options and libraries.
    flags = {name: os.getenv(f"MODELKILN_AARCH64_{name}", "") for name in ("CXXFLAGS", "LDFLAGS")}
    compiler = _examine(command, _CROSS_VARIABLE, flags)
    if compiler.machine != CROSS_MACHINE:
        raise ToolError(
            f"{command} compiles for {compiler.machine}. "
            f"Set {_CROSS_VARIABLE} to a compiler for {CROSS_MACHINE}."
        )
    return compiler


def _examine(command: str, variable: str, environment: dict[str, str]) -> Compiler:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise ToolError(f"{variable} is not a command: {error}.") from error
    works, target = ask([*words, "-dumpmachine"])
    if not works:
        raise ToolError(
            f"The C++ compiler {command} does not work. Set {variable} to g++ or clang++.\n{target}"
        )
    version = ask([*words, "--version"])[1].partition("\n")[0]
    machine = target.strip().rpartition("\n")[2].partition("-")[0].replace("arm64", "aarch64")
    return Compiler(command, version, environment={"CXX": command, **environment}, machine=machine)
