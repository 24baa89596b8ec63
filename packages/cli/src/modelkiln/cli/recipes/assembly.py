"""The bundle, from the graphs that came through every stage."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from modelkiln.cli.recipes.graphs import Graph, companions
from modelkiln.cli.recipes.store import Step
from modelkiln.contract import Bundle, DamagedFileError
from modelkiln.contract.bundle import UNQUANTIZED
from modelkiln.contract.manifest import Manifest, hash_json
from modelkiln.contract.textfiles import read_json, write_json

_CONFIG, _SECTION = "config.json", "transformers.js_config"
_NOT_FOR_BROWSERS = ("q8w", "qdq")  # transformers.js has no name for these modes


class UpToDate(Exception):
    """The output already is what would be written."""


def assemble(exported: Step, graphs: list[Graph], staged: Path, earlier: Bundle) -> None:
    made_from = exported.findings.record
    contents = [[graph.files, graph.quantized] for graph in graphs]
    key = hash_json([made_from, exported.hashes, contents])
    if _holds(earlier, key, graphs):
        raise UpToDate

    from modelkiln.contract.onnx_bundles import declare_external_data
    from modelkiln.quantize.destination import mode_record

    for name in companions(exported):
        exported.link([name], staged)
        # A copy, as people edit these.
        content = (staged / name).read_bytes()
        (staged / name).unlink()
        (staged / name).write_bytes(content)
    records: dict[str, dict[str, Any]] = defaultdict(dict)
    for graph in graphs:
        graph.link(staged)
        if graph.mode != UNQUANTIZED:
            records[graph.mode][graph.part] = graph.quantized
    declare_external_data(staged)
    _declare_modes(staged / _CONFIG, graphs)
    options = made_from["options"] | {"recipe": key}
    if records:
        options["quantized"] = {mode: mode_record(parts) for mode, parts in records.items()}
    Manifest.write(staged, "bundle", source=made_from["source"], options=options)


def _holds(bundle: Bundle, key: str, graphs: list[Graph]) -> bool:
    manifest = bundle.manifest
    if manifest is not None and manifest.options.get("recipe") == key:
        # Another command may have changed a graph, and the manifest with it.
        listed = {name: record.hash for name, record in manifest.files.items()}
        if not all(graph.files.items() <= listed.items() for graph in graphs):
            return False
        with suppress(DamagedFileError):
            for name in manifest.files:
                manifest.check_content(bundle.path, name)
            # An export into the folder keeps the quantized graphs, but writes the config anew.
            declared = read_json(bundle.path / _CONFIG).get(_SECTION, {})
            return bool(declared.get("dtype") == _first_modes(graphs))
    return False


def _first_modes(graphs: list[Graph]) -> dict[str, str]:
    """Each part's first mode is what transformers.js loads when the page names none."""
    modes: dict[str, str] = {}
    for graph in graphs:
        if graph.mode not in _NOT_FOR_BROWSERS:
            modes.setdefault(graph.part, graph.mode)
    return modes


def _declare_modes(path: Path, graphs: list[Graph]) -> None:
    config = read_json(path)
    write_json(path, config | {_SECTION: config[_SECTION] | {"dtype": _first_modes(graphs)}})
