"""The graphs to quantize, and what travels with them."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from modelkiln.contract import Bundle, DamagedFileError, InputError, progress
from modelkiln.contract.bundle import COMPANION_FILES, UNQUANTIZED, WHOLE, graph_name, has_suffix
from modelkiln.contract.manifest import hash_file, hash_json
from modelkiln.contract.onnx_files import external_tensors, load_model
from modelkiln.contract.onnx_functions import inline_functions
from modelkiln.quantize.options import EVERY_PART, Names, split_names


@dataclass(frozen=True)
class Part:
    graph: Path
    model: ir.Model
    files: list[Path]  # the graph and its external data

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)


@dataclass(frozen=True)
class Source:
    folder: Path
    parts: dict[str, Part]
    chosen: list[str]
    others: list[str]  # the graphs beside a model.onnx that were not asked for
    digest: str  # identifies the model's own parts by the content of their files
    origin: dict[str, Any]  # what the source's own manifest says that it was made from
    options: dict[str, Any]  # and with which options
    companions: list[Path]


def open_source(path: Path, wanted: Names = None) -> Source:
    names = None if wanted is None else split_names(wanted)
    bundle, graphs, named = _locate(path, every=names == [EVERY_PART])
    chosen = own_parts(named) if names is None else _choose(path, named, names)
    manifest, own = bundle.manifest, own_parts(graphs)
    parts = {name: open_part(graph) for name, graph in graphs.items() if name in (*own, *chosen)}
    hashes = {file: hash_file(file) for part in parts.values() for file in part.files}
    for file, digest in hashes.items():
        name = file.relative_to(bundle.path).as_posix()
        if manifest is not None and name in manifest.files:
            manifest.check_content(bundle.path, name, digest)
    options = {} if manifest is None else manifest.options
    return Source(
        bundle.path,
        parts,
        chosen,
        others=[name for name in named if name not in chosen] if wanted is None else [],
        digest=hash_json([hashes[file] for name in own for file in parts[name].files]),
        origin={} if manifest is None else manifest.source,
        options={key: value for key, value in options.items() if key != "quantized"},
        companions=[file for name in COMPANION_FILES if (file := bundle.path / name).is_file()],
    )


def own_parts(names: Collection[str]) -> list[str]:
    """A model.onnx is a whole model. What lies beside it may be anything, and is not part of it."""
    return [WHOLE] if WHOLE in names else list(names)


def open_part(graph: Path) -> Part:
    model = load_model(graph, skim=True)
    data = {graph.parent / tensor.location for tensor in external_tensors(model)} - {graph}
    if model.ir_version < 4:
        # Until then every initializer had to be listed as an input, constant or not.
        model.ir_version = 4
        for value in [value for value in model.graph.inputs if value.is_initializer()]:
            model.graph.inputs.remove(value)
    inline_functions(model)  # each call may need types of its own
    try:
        model.graph.sort()  # onnxruntime takes nodes in any order, but measuring walks them in turn
    except ValueError as error:
        raise DamagedFileError(f"{graph} is damaged: a value is computed from itself.") from error
    return Part(graph, model, [graph, *sorted(data)])


def _locate(path: Path, every: bool) -> tuple[Bundle, dict[str, Path], list[str]]:
    """The source's bundle, its unquantized graphs by part, and those that `path` names."""
    if path.is_file():
        file = path.absolute()
        bundle = Bundle(file.parent.parent if file.parent.name == "onnx" else file.parent)
        # One part of a bundle keeps its name. Any other file is a whole model.
        graphs, listed = (
            _unquantized(bundle),
            manifest.files if (manifest := bundle.manifest) else {},
        )
        own = (part for part in own_parts(graphs) if graph_name(UNQUANTIZED, part) in listed)
        named = [part for part in own if graphs[part] == file]
        return (bundle, graphs, named) if named else (bundle, {WHOLE: file}, [WHOLE])
    if not path.is_dir():
        raise InputError(
            f"{path} does not exist. Name a bundle, a folder of ONNX graphs or an .onnx file."
        )
    folder = path.absolute()
    is_inner = folder.name == "onnx" and not any(folder.glob("*.json"))  # a bundle's graphs
    bundle = Bundle(folder.parent if is_inner and any(folder.glob("*.onnx")) else path)
    others = sorted([*path.glob("onnx/*.onnx"), *path.glob("*.onnx")])
    graphs = _unquantized(bundle)
    if every:
        files = [file for modes in bundle.parts.values() for file in modes.values()]
        graphs = {file.stem: file for file in files if not has_suffix(file)} | graphs
        if graphs and (left := [file.name for file in files if has_suffix(file)]):
            progress.note(f"Quantized already, so left as they are: {', '.join(left)}")
    if graphs:
        return bundle, graphs, list(graphs)
    if not others:
        raise InputError(f"{path} holds no ONNX graph. `modelkiln export` makes a bundle.")
    names = ", ".join(file.relative_to(path).as_posix() for file in others)
    raise InputError(
        f"{path} has no unquantized model.onnx, only {names}. "
        "Name the .onnx file to quantize, or the bundle that this one was made from."
    )


def _unquantized(bundle: Bundle) -> dict[str, Path]:
    parts = bundle.parts.items()
    graphs = {part: modes[UNQUANTIZED] for part, modes in parts if UNQUANTIZED in modes}
    # It may be at the top of a folder whose other graphs are in onnx/.
    whole = bundle.graphs.get(UNQUANTIZED)
    return graphs if whole is None or whole in graphs.values() else graphs | {WHOLE: whole}


def _choose(path: Path, parts: list[str], names: list[str]) -> list[str]:
    if names == [EVERY_PART]:
        return parts
    if not names or not set(names) <= set(parts):
        missing = next((f"part {name!r}" for name in names if name not in parts), "unnamed part")
        raise InputError(f"{path} has no {missing}. Choose among: {', '.join(parts)}.")
    return [part for part in parts if part in names]
