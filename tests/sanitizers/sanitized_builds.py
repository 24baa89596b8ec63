"""The runner, its driver and smaller programs, compiled with a sanitizer."""

import hashlib
import shutil
import tomllib
from functools import cache
from pathlib import Path

from tier_targets import ENGINE, HOST, TARGETS, compiler, run, simde_base, simde_flags

HERE = Path(__file__).resolve().parent
CSRC, QUANTIZER = ENGINE / "csrc", ENGINE.parent / "quantize" / "native"
DRIVER = HERE.parent / "tiers" / "driver.cpp"

SANITIZERS = {
    "address": "-fsanitize=address,undefined,float-cast-overflow -D_GLIBCXX_ASSERTIONS",
    "thread": "-fsanitize=thread",
}

# Sanitizers do not run under qemu.
RUNNABLE = [target for target in TARGETS if target.way != "qemu"]
BEST = [target for target in RUNNABLE if target.way == "native"][-1]


class Builds:
    """Compiles into `parent`, where a later run finds it all unless a source has changed."""

    def __init__(self, parent, sanitizer):
        self._command = [compiler(HOST), "-std=c++17", "-g1", "-fPIC", "-pthread", f"-I{CSRC}"]
        self._command += [*SANITIZERS[sanitizer].split(), "-fno-sanitize-recover=all"]
        digest = hashlib.sha256(run(compiler(HOST), "--version").encode())
        for path in sorted(_sources()):
            digest.update(path.read_bytes())
        self._folder = parent / digest.hexdigest()[:16]
        if not self._folder.exists():
            shutil.rmtree(parent)
            self._folder.mkdir(parents=True)
        self.compile = cache(self.compile)

    def compile(self, name, *arguments):
        output, unfinished = self._folder / name, self._folder / f"unfinished-{name}"
        if not output.exists():
            run(*self._command, *arguments, "-o", unfinished)
            unfinished.rename(output)
        return output

    def together(self, name, sources):
        """One file that includes `sources`, so that their headers are parsed once."""
        path = self._folder / name
        path.write_text("".join(f'#include "{source}"\n' for source in sources))
        return path

    def driver(self, target, *, checks=True):
        """The command of a `Driver`. Without `checks`, its runner takes any step as it comes."""
        step_checks = CSRC / "plan" / "step_checks.cpp"
        others = sorted({*CSRC.glob("cpu/*.cpp"), *CSRC.glob("plan/*.cpp")} - {step_checks})
        whole = self.together("runner.cpp", others)
        objects = (
            self.compile(f"{target.id}.o", "-c", "-O0", *_runner_flags(target), whole),
            self.compile("step_checks.o", "-c", "-O0", step_checks),
        )
        if not checks:
            objects = ("-Wl,--allow-multiple-definition", HERE / "no_checks.cpp", *objects)
        library = self.compile(f"{target.id}-{checks}.so", "-shared", *objects)
        return [self.compile("driver", DRIVER, "-ldl"), library]


def _sources():
    yield from (ENGINE / "build.toml", DRIVER, Path(__file__), *HERE.glob("*.cpp"))
    for folder in (CSRC, CSRC / "cpu", CSRC / "plan", QUANTIZER):
        yield from (*folder.glob("*.h"), *folder.glob("*.cpp"))


def _runner_flags(target):
    own = tomllib.loads((ENGINE / "build.toml").read_text())["kernel"]["runner"]["cxx-flags"]
    own.append(f'-DMODELKILN_VARIANT="{target.tier.name}"')
    if target.way == "native":
        return [*own, *target.tier.flags]
    base = next(one.tier for one in RUNNABLE if one.tier.name == simde_base())
    return [*own, *base.flags, *simde_flags(target.tier).split()]
