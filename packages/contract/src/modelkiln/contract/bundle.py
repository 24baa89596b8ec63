"""A model as ONNX graphs with its config and tokenizer, laid out as on the Hugging Face Hub."""

import os
from dataclasses import dataclass
from pathlib import Path

from modelkiln.contract.errors import InputError
from modelkiln.contract.manifest import MANIFEST, Manifest

UNQUANTIZED = "fp32"

# What travels from a checkpoint to its bundles and engines, where it exists.
COMPANION_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)


def graph_name(mode: str) -> str:
    """Where a bundle keeps the graph of `mode`."""
    return "onnx/model.onnx" if mode == UNQUANTIZED else f"onnx/model_{mode}.onnx"


@dataclass(frozen=True)
class Bundle(os.PathLike[str]):
    """A bundle's folder. Usable wherever a path is."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def manifest(self) -> Manifest | None:
        """None for a folder that another tool wrote."""
        return Manifest.read(self.path, "bundle") if (self.path / MANIFEST).exists() else None

    @property
    def graphs(self) -> dict[str, Path]:
        """Each mode that the bundle holds, and its graph."""
        found = sorted(self.path.glob("onnx/model*.onnx")) or sorted(self.path.glob("model*.onnx"))
        return {path.stem.removeprefix("model").lstrip("_") or UNQUANTIZED: path for path in found}

    def graph(self, mode: str | None = None) -> Path:
        """The graph of `mode`, which may be left out where there is only one."""
        if not self.path.is_dir():
            raise InputError(f"{self.path} is not a folder. `modelkiln export` makes a bundle.")
        graphs = self.graphs
        if not graphs:
            raise InputError(
                f"{self.path} has no onnx/model*.onnx. `modelkiln export` makes a bundle."
            )
        modes = ", ".join(graphs)
        if mode is None:
            if len(graphs) > 1:
                raise InputError(
                    f"{self.path} has several graphs ({modes}). Choose one with --mode."
                )
            return next(iter(graphs.values()))
        if mode not in graphs:
            raise InputError(f"{self.path} has no {mode} graph. It has: {modes}.")
        return graphs[mode]
