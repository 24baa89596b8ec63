"""Building a project into its `build/` folder.

The CMake project is generated afresh under `build/.modelkiln/`, so a build never changes the
project's own files. What lands in `build/` is the result of CMake's install step, as in a wheel.
"""

import re
import shlex
import shutil
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from modelkiln.contract import progress
from modelkiln.contract.errors import ModelkilnError, ToolError
from modelkiln.contract.manifest import hash_file
from modelkiln.contract.output import writing
from modelkiln.nativebuild import generated, rendering
from modelkiln.nativebuild.controls import Controls
from modelkiln.nativebuild.freshness import Stamp, tool_variables
from modelkiln.nativebuild.jobs import run_together
from modelkiln.nativebuild.layout import BUILD_FOLDER, BUILD_TOML, WORK, project_lock
from modelkiln.nativebuild.patching import patched_copy
from modelkiln.nativebuild.planning import Plan, Target, make_plan
from modelkiln.nativebuild.processes import Processes
from modelkiln.nativebuild.project import Project
from modelkiln.nativebuild.publishing import publish, stale_variants
from modelkiln.nativebuild.toolkits.cpu import host_machine
from modelkiln.nativebuild.toolkits.toolkit import first_program
from modelkiln.nativebuild.tools import COMMON, Tree

# How a cross compiler says that a project uses another machine's flags, headers or libraries.
_FOREIGN = re.compile(
    r"(unrecognized command.line option|unsupported (option|argument)|unknown value) .*-m.*"
    r"|(\w*intrin|cpuid)\.h(: No such file|' file not found).*"
    r"|cannot find -l[^\s:]+|[^\s/]+: error adding symbols: file in wrong format"
)


@dataclass
class Build:
    project: Project
    plan: Plan
    root: Path
    notes: list[str] = field(default_factory=list)
    errors: dict[str, ModelkilnError] = field(default_factory=dict)  # by target
    built: list[str] = field(default_factory=list)
    read: set[Path] = field(default_factory=set)
    written: list[Path] = field(default_factory=list)
    processes: Processes = field(default_factory=Processes)
    _publishing: threading.Lock = field(default_factory=threading.Lock)

    @property
    def work(self) -> Path:
        return self.root / WORK

    @property
    def sources(self) -> Path:
        return self.work / "patched" if self.project.patches else self.root

    def say(self, message: str) -> None:
        """A missing variant is a slower program, so every build says so, even a quiet one."""
        self.notes.append(message)
        progress.warn_each_time(message)

    def tree(self, target: Target) -> Tree:
        return Tree(self.work / "trees" / target.name, target.environment, self.processes)

    def settings(self, target: Target) -> dict[str, str]:
        return {"MODELKILN_SOURCE_DIR": str(self.sources), **target.settings}

    def output(self, target: Target) -> Path:
        """A Python package has its machine in its name. A plain library has not."""
        apart = self.project.binding == "c" and target.machine != host_machine()
        return self.root / BUILD_FOLDER / (f"linux-{target.machine}" if apart else "")

    def make(self, target: Target, advance: Callable[[int], None], make_flags: str) -> None:
        try:
            tree = self._configured(target)
            failure, variants = tree.compile(make_flags, advance), tree.variants()
            usable = not failure or tree.is_built(COMMON)
            good = [name for name in variants if usable and (not failure or tree.is_built(name))]
            failed = [name for name in variants if name not in good]
            if good:
                self._publish(target, tree, good, failed)
            if target.unasked_cross and not good and (clash := _FOREIGN.search(failure or "")):
                self.read |= tree.inputs()
                self.say(f"Skipping {target.name}: the project is not written for it ({clash[0]}).")
            elif failure:
                names = self._label(target, failed)
                raise ToolError(f"Building {names} failed. {failure}")
        except ModelkilnError as error:
            self.errors[target.name] = error

    def _configured(self, target: Target) -> Tree:
        tree, toolkit = self.tree(target), target.toolkit
        compilers = [value for name, value in target.settings.items() if name.endswith("COMPILER")]
        fixed = [target.environment["CXX"], compilers, toolkit.version, tool_variables()]
        fixed += [dict(toolkit.settings), target.custom, target.settings["Python_EXECUTABLE"]]
        try:
            lines, unused = tree.configure(self.work / "source", self.settings(target), fixed)
        except ToolError as error:
            raise ToolError(f"Configuring {target.name} failed. {error}") from error
        if ignored := sorted(unused & set(target.custom)):
            tree.remove()  # CMake says so only the first time
            raise ToolError(
                f"Nothing in the {target.name} build reads {', '.join(ignored)}. "
                f"Correct it in --{target.backend}-defs, or leave it out."
            )
        for line in lines:
            (self.say if line.startswith(("Skipping ", "Note: ")) else progress.note)(line)
        return tree

    def _publish(self, target: Target, tree: Tree, good: list[str], failed: list[str]) -> None:
        staged, output = tree.folder / "staged", self.output(target)
        shutil.rmtree(staged, ignore_errors=True)
        tree.install(staged, [COMMON, *good] if failed else [])
        read = tree.inputs()
        hashes = self._hashes(read)
        alone = target.name == "cpu" or output.name != BUILD_FOLDER
        record = "published.json" if alone else f"published-{target.name}.json"
        compilers = (target.toolkit.compiler, *target.environment["CXX"].split())
        with self._publishing:
            self.written += publish(staged, output / ".modelkiln" / record, hashes, failed)
            self.read |= read | {Path(x) for name in compilers if (x := first_program([name]))}
            self.read |= {self.root / name for name in hashes}  # patched ones were read as copies
            self.built.append(self._label(target, good))
        shutil.rmtree(staged)

    def _hashes(self, read: set[Path]) -> dict[str, str]:
        """Of the project's files in a tree: what it `read`, and what all back ends share."""
        kernels = {name for unit in self.project.kernels.values() for name in unit.files}
        names = {BUILD_TOML, *self.project.input_files()} - kernels
        names |= {str(x.relative_to(self.sources)) for x in read if self.sources in x.parents}
        own = (x for x in sorted(names) if not x.startswith(WORK) and (self.root / x).is_file())
        return {name: hash_file(self.root / name) for name in own}

    @staticmethod
    def _label(target: Target, variants: list[str]) -> str:
        crossed = f" for {target.machine}" if target.machine != host_machine() else ""
        return (", ".join(variants) or target.name) + crossed


def build(project: Project, controls: Controls, stamp: Stamp) -> Path:
    files = rendering.render(project, cmake_only=True, ops_id=controls.ops_id)
    run = Build(project, make_plan(project, controls), project.root.resolve())
    targets, budget = run.plan.targets, run.plan.budget
    for note in run.plan.notes:
        run.say(note)
    with writing(run.root / BUILD_FOLDER), project_lock(run.root) as run.processes.lock:
        stamp.begin()
        generated.write(run.work / "source", files)
        if project.patches:
            patched_copy(run.root, project.patches, run.sources)
        title = f"Building {', '.join(target.name for target in targets)}"
        with progress.stage(title, total=100 * len(targets)) as advance:
            # Device compilers take longest, so they start first.
            ordered = sorted(targets, key=lambda target: target.backend == "cpu")
            tasks = [partial(run.make, target, advance) for target in ordered]
            run_together(tasks, budget.jobs, run.processes.stop)
            _raise_failures(run)
        for folder in stale_variants(run.root):
            run.say(f"{folder} was built from older sources. Build it again, or delete it.")
            run.read.add(folder)
        result = run.output(targets[0])
        result /= project.config.modelkiln.library.folder if project.binding == "c" else ""
        stamp.write(run.read, run.written, result, run.notes)
    return result


def _raise_failures(run: Build) -> None:
    errors = [run.errors[x.name] for x in run.plan.targets if x.name in run.errors]
    if not errors:
        return
    parts = list(dict.fromkeys(map(str, errors)))
    if run.built:
        parts.append(
            f"These are built and usable: {'; '.join(sorted(run.built))}. "
            "--skip leaves out a back end, or aarch64."
        )
    raise type(errors[0])("\n\n".join(parts)) from errors[0]


def describe_plan(project: Project, controls: Controls) -> str:
    """What `build` would do. Nothing is written."""
    rendering.render(project, cmake_only=True, ops_id=controls.ops_id)
    run = Build(project, make_plan(project, controls), project.root.resolve())
    budget = run.plan.budget
    threads = f", nvcc threads: {budget.nvcc_threads}" if budget.nvcc_threads > 1 else ""
    lines = [f"jobs: {budget.jobs}{threads}", f"compiler cache: {run.plan.cache or 'none'}"]
    lines += [f"patch: {name}" for name in project.patches]
    for target in run.plan.targets:
        command = run.tree(target).configure_command(run.work / "source", run.settings(target))
        rows = {
            "variants": ", ".join(target.variants),
            "compiler": f"{target.toolkit.compiler} ({target.toolkit.version})",
            "architectures": ", ".join(target.architectures),
            "output": str(run.output(target)),
            "configure": shlex.join(["env", f"CXX={target.environment['CXX']}", *command]),
        }
        lines += ["", target.name, *(f"  {key}: {value}" for key, value in rows.items() if value)]
    return "\n".join([*lines, *([""] if run.plan.notes else []), *run.plan.notes])
