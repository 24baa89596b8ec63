"""`native list`: each variant that a project has or could have, and its state."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from modelkiln.contract.errors import ModelkilnError
from modelkiln.nativebuild.inventory import FINDERS, built_variants
from modelkiln.nativebuild.planning import check_cuda_version
from modelkiln.nativebuild.project import Project
from modelkiln.nativebuild.publishing import stale_variants
from modelkiln.nativebuild.selection import offered_parts, tiers_of
from modelkiln.nativebuild.toolkits.cpu import CROSS_MACHINE, Compiler, host_machine


@dataclass(frozen=True)
class Row:
    name: str
    backend: str
    machine: str
    state: str  # built, stale, not built or unavailable
    detail: str  # in the order of the states: its folder, its folder, its compiler, the reason
    architectures: list[str] = field(default_factory=list)


def rows(project: Project) -> list[Row]:
    stale, found = set(stale_variants(project.root)), []
    for one in built_variants(project.root):
        state = "stale" if one.folder in stale else "built"
        targets = one.fields.get("architectures", [])
        found.append(Row(one.name, one.backend, one.machine, state, str(one.folder), targets))
    built = {(row.name, row.machine) for row in found}
    for part in offered_parts(project, host_machine()):
        found += [row for row in _possible(project, part) if (row.name, row.machine) not in built]
    return found


def table(found: list[Row]) -> str:
    cells = [("VARIANT", "MACHINE", "STATE", "")]
    for row in found:
        targets = f" ({', '.join(row.architectures)})" if row.architectures else ""
        cells.append((row.name, row.machine, row.state, row.detail + targets))
    widths = [max(len(line[column]) for line in cells) for column in range(3)]
    return "\n".join("  ".join(map(str.ljust, line, [*widths, 0])).rstrip() for line in cells)


def _possible(project: Project, part: str) -> Iterator[Row]:
    backend, machine = ("cpu", part) if part == CROSS_MACHINE else (part, host_machine())
    try:
        toolkit = FINDERS[part]()
        if part == "cuda":
            check_cuda_version(project, toolkit)
        machine = toolkit.machine if isinstance(toolkit, Compiler) else machine
        name, state, detail = toolkit.variant, "not built", toolkit.compiler
    except ModelkilnError as error:
        name, state, detail = part, "unavailable", str(error)
    for one in tiers_of(project, machine) if backend == "cpu" else [name]:
        yield Row(one, backend, machine, state, detail)
