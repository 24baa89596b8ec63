"""The results file: every round's figures, with the run that they come from.

Speeds compare only within one run. So the unit that is saved and merged is a block, which holds
all the engines' figures for one section and model.
"""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from benchmarks.method import MODELS, SECTIONS
from benchmarks.processes import BenchmarkError


class Machine(BaseModel):
    cpu: str
    cpus: int
    memory_bytes: int
    features: list[str]
    huge_pages: str
    system: str
    python: str


class Block(BaseModel):
    section: str
    model: str
    started: str  # when its run began, in UTC
    engines: dict[str, str] = Field(default_factory=dict)  # name: version and settings
    samples: dict[str, dict[str, list[float]]] = Field(default_factory=dict)  # engine, measure
    facts: dict[str, float] = Field(default_factory=dict)  # sizes, which no round changes
    note: str = ""
    seconds: float = 0.0  # that it took, loading included
    disturbance: float = 0.0  # the share of its CPUs that other programs took meanwhile

    def add(self, engine: str, **values: float) -> None:
        for measure, value in values.items():
            self.samples.setdefault(engine, {}).setdefault(measure, []).append(value)

    def rounds(self, engine: str, measure: str) -> list[float]:
        return self.samples.get(engine, {}).get(measure, [])

    def median(self, engine: str, measure: str) -> float:
        return statistics.median(self.samples[engine][measure])


class Results(BaseModel):
    format: Literal[1] = 1
    machine: Machine
    blocks: list[Block] = Field(default_factory=list)

    def put(self, block: Block) -> None:
        """Add `block`, in place of any for the same section and model."""
        if block.section not in SECTIONS or block.model not in MODELS:
            raise BenchmarkError(f"There is no section {block.section!r} on {block.model!r}.")
        others = [old for old in self.blocks if _place(old) != _place(block)]
        self.blocks = sorted([*others, block], key=_place)

    def section(self, name: str) -> list[Block]:
        return [block for block in self.blocks if block.section == name]

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        staged = path.with_name(f".{path.name}.new")
        staged.write_text(self.model_dump_json(indent=1) + "\n", encoding="utf-8")
        staged.replace(path)


def load(path: Path) -> Results:
    try:
        return Results.model_validate_json(path.read_bytes())
    except OSError as error:
        raise BenchmarkError(f"Cannot read {path}: {error.strerror}.") from error
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "its content"
        raise BenchmarkError(f"{path} is not a results file ({place}: {first['msg']}).") from error


def merge(parts: Sequence[Results]) -> Results:
    """One machine's results as one. Of two blocks for a section and model, the later part wins."""
    merged = Results(machine=parts[0].machine)
    for part in parts:
        if _hardware(part.machine) != _hardware(merged.machine):
            raise BenchmarkError(
                f"Results from {_hardware(merged.machine)} and from {_hardware(part.machine)} "
                "do not belong in one table. Report each machine's files apart."
            )
        for block in part.blocks:
            merged.put(block)
    return merged


def _place(block: Block) -> tuple[int, int]:
    return list(SECTIONS).index(block.section), list(MODELS).index(block.model)


def _hardware(machine: Machine) -> str:
    return f"{machine.cpus} x {machine.cpu} ({' '.join(machine.features)})"
