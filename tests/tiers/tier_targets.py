"""How each CPU tier is built and run on this machine, whichever tiers the machine has itself."""

import os
import platform
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest

from modelkiln.contract.variants import cpu_features, find_variants
from modelkiln.engine import _native
from modelkiln.nativebuild.tiers import TIERS, Tier

ENGINE = Path(__file__).resolve().parents[2] / "packages" / "engine"
INSTALLED = Path(_native.__file__).resolve().parent / "runners"
HOST = platform.machine()
UNITY = "-DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0"  # as the wheel is built

# A CPU model that has the tier's features and no wider ones.
QEMU_CPUS = {
    ("x86_64", "cpu"): "qemu64,-pni",
    ("x86_64", "cpu_avx"): "SandyBridge",
    ("x86_64", "cpu_avx2"): "Haswell,-bmi1,-bmi2,-movbe,-abm",
    ("aarch64", "cpu"): "cortex-a53",
    ("aarch64", "cpu_dotprod"): "neoverse-n1",
    ("aarch64", "cpu_i8mm"): "max,sve=off,pauth=off",
}

# qemu has none of these instructions. csrc/cpu/tier.h reads the macros.
SIMDE_FLAGS = {
    "cpu_avxvnni": "-DMK_VECTOR_BITS=256 -DMK_VNNI=1",
    "cpu_avx512": "-DMK_VECTOR_BITS=512",
    "cpu_avx512vnni": "-DMK_VECTOR_BITS=512 -DMK_VNNI=1",
}


class Target(NamedTuple):
    tier: Tier
    way: str  # "native", "qemu" or "simde"

    @property
    def id(self):
        return f"{self.tier.machine}-{self.tier.name}-{self.way}"

    @property
    def qemu_cpu(self):
        return QEMU_CPUS[self.tier.machine, self.tier.name]

    def describe(self):
        if self.way == "qemu":
            return f"qemu-{self.tier.machine} -cpu {self.qemu_cpu}"
        return "natively" if self.way == "native" else f"SIMDe on {simde_base()}"


def _runs_natively(tier):
    return tier.machine == HOST and set(tier.requires) <= cpu_features(INSTALLED)


def simde_base():
    """The tier whose instructions stand in for those that the machine lacks."""
    return "cpu_avx2" if {"avx2", "fma", "f16c"} <= cpu_features(INSTALLED) else "cpu"


def simde_flags(tier):
    """Its vectors are wider than the registers, which GCC would remark on at every function."""
    return f"-DMODELKILN_SIMDE {SIMDE_FLAGS[tier.name]} -Wno-psabi"


def _targets():
    for tier in TIERS:
        if _runs_natively(tier):
            yield Target(tier, "native")
        if (tier.machine, tier.name) in QEMU_CPUS:
            yield Target(tier, "qemu")
        elif not _runs_natively(tier):
            yield Target(tier, "simde")


TARGETS = list(_targets())


def _tool(name, package):
    return shutil.which(name) or pytest.fail(
        f"{name} is missing. Install {package}.", pytrace=False
    )


def compiler(machine):
    if machine == HOST:
        return os.environ.get("CXX", "c++")
    return _tool(f"{machine}-linux-gnu-g++", f"g++-{machine.replace('_', '-')}-linux-gnu")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    if done.returncode:
        pytest.fail(f"{' '.join(map(str, command))}\n{done.stdout}{done.stderr}", pytrace=False)
    return done.stdout


class Builds:
    """Compiles what targets need into `folder`, where a later run finds it still there."""

    def __init__(self, folder):
        self._folder = folder
        self._driver, self._runners = cache(self._driver), cache(self._runners)

    def launcher(self, target):
        """The command that starts the driver on the target's CPU."""
        machine = target.tier.machine
        if target.way != "qemu":
            return [self._driver(HOST)]
        libraries = [] if machine == HOST else ["-L", f"/usr/{machine}-linux-gnu"]
        qemu = _tool(f"qemu-{machine}", "qemu-user")
        return [qemu, *libraries, "-cpu", target.qemu_cpu, self._driver(machine)]

    def library(self, target):
        machine, name = target.tier.machine, target.tier.name
        if target.way == "simde":
            folder = self._runners(target.id, HOST, simde_base(), simde_flags(target.tier))
            name = simde_base()
        elif machine == HOST:
            folder = INSTALLED
        else:
            folder = self._runners(f"{machine}-{name}", machine, name, "")
        built = {variant.name: variant.library for variant in find_variants(folder)}
        return built.get(name) or pytest.fail(f"{folder} has no {name}.", pytrace=False)

    def _driver(self, machine):
        program, source = self._folder / f"driver-{machine}", Path(__file__).with_name("driver.cpp")
        baseline = next(tier for tier in TIERS if tier.machine == machine)
        flags = ("-std=c++17", "-O1", "-Wall", "-Wextra", *baseline.flags)
        run(compiler(machine), *flags, f"-I{ENGINE}/csrc", source, "-ldl", "-o", program)
        return program

    def _runners(self, name, machine, variant, flags):
        """Builds a copy of the engine's project, less its Python module."""
        project = self._folder / name
        shutil.rmtree(project / "csrc", ignore_errors=True)
        shutil.copytree(ENGINE / "csrc", project / "csrc")
        settings = (ENGINE / "build.toml").read_text()
        (project / "build.toml").write_text(
            re.sub(r"\[modelkiln\.pybind11]\n(.+\n)*", "", settings)
        )
        tools = {"CXX": compiler(machine), "CXXFLAGS": flags}
        if (machine, variant) != ("aarch64", "cpu"):  # one is left to show a missing #include
            tools["MODELKILN_CPU_DEFS"] = UNITY
        build = (sys.executable, "-m", "modelkiln.nativebuild", "build", project, "--quiet")
        return Path(run(*build, "--variant", variant, env=os.environ | tools).strip())
