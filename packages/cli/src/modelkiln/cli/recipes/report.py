"""What a run of a recipe did."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from modelkiln.cli.recipes.graphs import Graph
from modelkiln.contract.bundle import graph_name

Status = Literal["made", "up to date", "skipped"]

_NOTES_SHOWN = 8


@dataclass(frozen=True)
class Entry:
    stage: str
    part: str | None  # None for the export, which writes them all
    mode: str | None
    status: Status
    notes: list[str]

    def lines(self) -> list[str]:
        graph = Path(graph_name(self.mode, self.part)).stem if self.part and self.mode else ""
        notes = self.notes if self.status == "made" else []
        if len(notes) > _NOTES_SHOWN + 1:
            notes = [*notes[:_NOTES_SHOWN], f"and {len(notes) - _NOTES_SHOWN} more (see --json)"]
        return [f"{self.stage:<16}{graph:<28}{self.status}", *(f"    {note}" for note in notes)]


@dataclass(frozen=True)
class LeftOut:
    graph: str
    part: str
    mode: str
    size: int  # with its data
    limit: int

    def __str__(self) -> str:
        return f"{self.graph} has {self.size:,} bytes, over the size limit of {self.limit:,}."


@dataclass
class Report:
    bundle: Path
    target: str
    work_folder: Path
    written: bool = False
    steps: list[Entry] = field(default_factory=list)
    graphs: list[Graph] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)

    @property
    def missing_parts(self) -> list[str]:
        """Those of which the size limit has left no mode."""
        return sorted({out.part for out in self.left_out} - {graph.part for graph in self.graphs})

    def __str__(self) -> str:
        lines = [line for entry in self.steps for line in entry.lines()]
        lines += ["", f"{self.bundle}: {'written' if self.written else 'up to date'}"]
        for graph in self.graphs:
            files = f" in {len(graph.files)} files" if len(graph.files) > 1 else ""
            lines.append(f"  {graph.name}: {graph.size:,} bytes{files}")
        lines += [f"Left out: {graph}" for graph in self.left_out]
        if self.missing_parts:
            lines.append(f"The bundle is incomplete: it has no {', '.join(self.missing_parts)}.")
        return "\n".join(lines)

    def as_json(self) -> dict[str, Any]:
        graphs = [
            {"graph": g.name, "part": g.part, "mode": g.mode, "size": g.size, "files": [*g.files]}
            for g in self.graphs
        ]
        return {
            "bundle": str(self.bundle),
            "target": self.target,
            "written": self.written,
            "work_folder": str(self.work_folder),
            "steps": list(map(asdict, self.steps)),
            "graphs": graphs,
            "left_out": list(map(asdict, self.left_out)),
            "missing_parts": self.missing_parts,
        }
