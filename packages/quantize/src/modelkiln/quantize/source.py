"""The graph to quantize, and what travels with it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from modelkiln.contract import Bundle, InputError
from modelkiln.contract.bundle import COMPANION_FILES, UNQUANTIZED
from modelkiln.contract.manifest import hash_file, hash_json
from modelkiln.contract.onnx_files import external_tensors, load_model, read_tensor


@dataclass(frozen=True)
class Source:
    graph: Path
    model: ir.Model
    size: int  # bytes of the graph and its external data
    digest: str  # identifies those files by content
    origin: dict[str, Any]  # what the source's own manifest says that it was made from
    companions: list[Path]


def open_source(path: Path) -> Source:
    graph, bundle = _locate(path)
    manifest = bundle.manifest
    model = load_model(graph)
    data = {graph.parent / tensor.location for tensor in external_tensors(model)}
    hashes = {file: hash_file(file) for file in (graph, *sorted(data))}
    for file, digest in hashes.items():
        name = file.relative_to(bundle.path).as_posix()
        if manifest is not None and name in manifest.files:
            manifest.check_content(bundle.path, name, digest)
    _normalise(model)
    return Source(
        graph,
        model,
        size=sum(file.stat().st_size for file in hashes),
        digest=hash_json(list(hashes.values())),
        origin={} if manifest is None else manifest.source,
        companions=[file for name in COMPANION_FILES if (file := bundle.path / name).is_file()],
    )


def _locate(path: Path) -> tuple[Path, Bundle]:
    if path.is_file():
        folder = path.absolute().parent
        return path.absolute(), Bundle(folder.parent if folder.name == "onnx" else folder)
    if not path.is_dir():
        raise InputError(
            f"{path} does not exist. Name a bundle, a folder of ONNX graphs or an .onnx file."
        )
    bundle = Bundle(path)
    if graph := bundle.graphs.get(UNQUANTIZED):
        return graph, bundle
    others = sorted([*path.glob("onnx/*.onnx"), *path.glob("*.onnx")])
    if not others:
        raise InputError(f"{path} holds no ONNX graph. `modelkiln export` makes a bundle.")
    names = ", ".join(file.relative_to(path).as_posix() for file in others)
    raise InputError(
        f"{path} has no unquantized model.onnx, only {names}. "
        "Name the .onnx file to quantize, or the bundle that this one was made from."
    )


def _normalise(model: ir.Model) -> None:
    graph = model.graph
    if model.ir_version < 4:
        # Until then every initializer had to be listed as an input, constant or not.
        model.ir_version = 4
        for value in [value for value in graph.inputs if value.is_initializer()]:
            graph.inputs.remove(value)
    # Only initializers are saved as external data, and the old file will not be there.
    for node in graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if isinstance(tensor := attribute.value, ir.ExternalTensor):
                node.attributes[name] = ir.AttrTensor(
                    name, ir.Tensor(read_tensor(tensor), tensor.dtype)
                )
