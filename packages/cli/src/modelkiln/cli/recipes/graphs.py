"""One part in one mode, as far as the stages have taken it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modelkiln.cli.recipes.store import Step
from modelkiln.contract.bundle import graph_name


@dataclass(frozen=True)
class Graph:
    part: str
    mode: str
    step: Step  # that holds its files
    quantized: dict[str, Any] = field(default_factory=dict)  # quantize's record, for the manifest

    @property
    def name(self) -> str:
        return graph_name(self.mode, self.part)

    @property
    def files(self) -> dict[str, str]:
        """The hashes of the graph and of its data, by name. A graph may have an empty data file."""
        own = (name for name in self.step.hashes if name.startswith(self.name))
        return {n: self.step.hashes[n] for n in own if (self.step.folder / n).stat().st_size}

    @property
    def size(self) -> int:
        loaded = (name for name in self.files if not name.endswith(".html"))  # eval's page
        return sum((self.step.folder / name).stat().st_size for name in loaded)

    def link(self, bundle: Path) -> Path:
        self.step.link(self.files, bundle)
        return bundle / self.name


def companions(exported: Step) -> list[str]:
    return [name for name in exported.hashes if not name.startswith("onnx/")]
