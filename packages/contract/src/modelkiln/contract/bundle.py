"""A model as ONNX graphs with its config and tokenizer, laid out as on the Hugging Face Hub."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelkiln.contract.errors import InputError
from modelkiln.contract.manifest import MANIFEST, Manifest

UNQUANTIZED = "fp32"

# A part is one of a model's graphs, which a bundle may hold in several modes. Most models have one.
WHOLE = "model"
EMBEDDING, VISION, DECODER = "embed_tokens", "vision_encoder", "decoder_model_merged"
FIVE_PARTS = tuple(f"QwenVL_{letter}" for letter in "ABCDE")

PARTS = (WHOLE, EMBEDDING, VISION, DECODER, *FIVE_PARTS)
# What tells the mode from the name in a graph that is none of those parts.
_SUFFIXES = ("fp16", "q4", "q4f16", "q8w", "quantized", "int8", "uint8", "bnb4", "qdq")
# The one mode whose suffix is not its name. Either may be given for it.
_Q8, _Q8_SUFFIX = "q8", "quantized"

# What travels from a checkpoint to its bundles and engines, where it exists.
COMPANION_FILES = (
    "config.json",
    "generation_config.json",
    "genai_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
)


def graph_name(mode: str, part: str = WHOLE) -> str:
    """Where a bundle keeps `part` in `mode`."""
    return f"onnx/{part}.onnx" if mode == UNQUANTIZED else f"onnx/{part}_{suffix_of(mode)}.onnx"


def suffix_of(mode: str) -> str:
    """What ends the names of the mode's files, and is their key in a `Bundle`."""
    return _Q8_SUFFIX if mode == _Q8 else mode


def mode_named(name: str) -> str:
    """The mode that has this name or this suffix."""
    return _Q8 if name == _Q8_SUFFIX else name


def has_suffix(graph: Path) -> bool:
    """Whether the file's name ends as that of a quantized graph does."""
    return graph.stem.endswith(tuple(f"_{suffix}" for suffix in _SUFFIXES))


def part_and_mode(graph: Path) -> tuple[str, str]:
    """The reverse of `graph_name`, with a mode as its suffix."""
    stem = graph.stem
    if known := next((part for part in PARTS if stem.startswith(f"{part}_")), None):
        return known, stem.removeprefix(f"{known}_")
    part, _, suffix = stem.rpartition("_")
    return (part, suffix) if part and suffix in _SUFFIXES else (stem, UNQUANTIZED)


class Graphs(dict[str, Path]):
    """Graphs by suffix, in which a mode's name finds its graph too."""

    def __getitem__(self, mode: str) -> Path:
        return super().__getitem__(self._key(mode))

    def __contains__(self, mode: object) -> bool:
        return isinstance(mode, str) and super().__contains__(self._key(mode))

    def get(self, mode: str, default: Any = None, /) -> Any:
        return super().get(self._key(mode), default)

    def _key(self, mode: str) -> str:
        return mode if super().__contains__(mode) else suffix_of(mode)


@dataclass(frozen=True)
class Bundle(os.PathLike[str]):
    """A bundle's folder. Usable wherever a path is."""

    path: Path

    def __init__(self, path: str | os.PathLike[str]) -> None:
        object.__setattr__(self, "path", Path(path))

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def manifest(self) -> Manifest | None:
        """None for a folder that another tool wrote."""
        return Manifest.read(self.path, "bundle") if (self.path / MANIFEST).exists() else None

    @property
    def parts(self) -> dict[str, dict[str, Path]]:
        """Every graph, by part and then by mode."""
        parts: dict[str, dict[str, Path]] = {}
        for path in sorted(self.path.glob("onnx/*.onnx")) or sorted(self.path.glob("*.onnx")):
            part, mode = part_and_mode(path)
            parts.setdefault(part, Graphs())[mode] = path
        return parts

    @property
    def graphs(self) -> dict[str, Path]:
        """Each mode that the bundle holds, and its graph: the decoder's, where it has parts."""
        found = sorted(self.path.glob("onnx/model*.onnx")) or sorted(self.path.glob("model*.onnx"))
        whole = {path.stem.removeprefix("model").lstrip("_") or UNQUANTIZED: path for path in found}
        return Graphs(whole) or self.parts.get(DECODER, {})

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
