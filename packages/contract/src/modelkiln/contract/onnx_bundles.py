"""Telling transformers.js how many data files each graph of a bundle has (the `onnx` extra)."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from modelkiln.contract.bundle import Bundle
from modelkiln.contract.errors import DamagedFileError
from modelkiln.contract.onnx_files import data_files
from modelkiln.contract.textfiles import read_json, write_json

CONFIG = "config.json"
_SECTION, _KEY = "transformers.js_config", "use_external_data_format"


def declare_external_data(folder: Path) -> None:
    """Put the count for every graph in the folder's config.json, if it has one.

    A stage calls this on its staged bundle, after the last graph and before the manifest.
    """
    if (path := folder / CONFIG).exists():
        counts = {graph.name: len(data_files(graph)) for graph in _graphs(folder)}
        write_json(path, declaring(read_json(path), path, counts))


def config_declaring(folder: Path, graph: str, count: int) -> dict[str, Any] | None:
    """The folder's config with one graph's count changed. None if it has no config to change."""
    if not (path := folder / CONFIG).exists():
        return None
    config = read_json(path)
    declared = _section(config, path).get(_KEY)
    if isinstance(declared, dict):
        # A graph may be named with or without its extension, and the longer name wins.
        now, counts = declared.get(graph, declared.get(Path(graph).stem, 0)), declared
    else:
        now = int(declared) if isinstance(declared, int) else 0
        counts = {other.name: now for other in _graphs(folder)}
    return None if now == count else declaring(config, path, counts | {graph: count})


def declaring(
    config: Mapping[str, Any], path: Path, counts: Mapping[str, Any] | bool
) -> dict[str, Any]:
    """`config`, which is from `path`, with these counts. True is one file for every graph."""
    return {**config, _SECTION: _section(config, path) | {_KEY: counts}}


def _graphs(folder: Path) -> list[Path]:
    return sorted(graph for modes in Bundle(folder).parts.values() for graph in modes.values())


def _section(config: Mapping[str, Any], path: Path) -> dict[str, Any]:
    section = config.get(_SECTION) or {}
    if not isinstance(section, dict):
        raise DamagedFileError(f"{_SECTION} in {path} must be an object, not {section!r}.")
    return section
