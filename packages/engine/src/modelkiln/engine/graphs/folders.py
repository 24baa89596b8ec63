"""The folder of an engine that holds a graph for onnxruntime, and no decoder."""

import shlex
from pathlib import Path

from modelkiln.contract.errors import DamagedFileError, UnsupportedError
from modelkiln.contract.manifest import MANIFEST, Manifest

# Options in the manifest, whose values are paths in the engine.
GRAPH, LIBRARY = "graph", "so_library"
LIBRARY_FOLDER = "operators"


def holds_graph(manifest: Manifest) -> bool:
    return GRAPH in manifest.options


def refuse_graph_engine(folder: Path, manifest: Manifest) -> None:
    if holds_graph(manifest):
        raise UnsupportedError(
            f"{folder} holds a graph that is no decoder, so it cannot generate text. "
            f"Run it with `modelkiln exec {shlex.quote(str(folder))}`."
        )


def listed_path(folder: Path, manifest: Manifest, option: str) -> Path:
    """The file, or the folder of files, that `option` names among the manifest's own."""
    name = manifest.options.get(option)
    if not any(file == name or file.startswith(f"{name}/") for file in manifest.files):
        raise DamagedFileError(
            f"{folder / MANIFEST} gives {option} as {name!r}, which it does not list. "
            "Build the engine again."
        )
    return folder / str(name)
