"""A graph in onnxruntime, with inner values that can be read and replaced."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime

from modelkiln.cli.verify.recording import Feeds, Recording
from modelkiln.contract import DamagedFileError, InputError
from modelkiln.contract.onnx_files import load_model
from modelkiln.contract.onnx_weights import LAYER_KEY, find_weight, input_at
from modelkiln.contract.textfiles import utf8_path

_FLOAT = ir.DataType.FLOAT
# Operators that add a layer's last update and normalise the sum, and their input that is a bias.
_SKIP_NORMS = {"SkipSimplifiedLayerNormalization": 3, "SkipLayerNormalization": 4}
_LINEARS = ("MatMul", "Gemm", "Conv")
_SLICE_OPSET = 10  # from which a Slice's bounds can be computed


class Graph:
    def __init__(self, path: Path, threads: int, forcing: bool) -> None:
        self.path, self._threads = path, threads
        graph = load_model(path, skim=True).graph
        self._forcing = forcing and graph.opset_imports.get("", 0) >= _SLICE_OPSET
        self.inputs = inputs_of(graph)
        self.values = [value.name for node in graph for value in node.outputs if value.name]
        self.layers = {
            node.metadata_props[LAYER_KEY]: node.outputs[0].name or ""
            for node in graph
            if LAYER_KEY in node.metadata_props
        }
        self.linears = [node.outputs[0].name or "" for node in graph if _is_linear(node)]
        self.scores = next((n.inputs[0] for n in graph if n.op_type == "ArgMax"), None)
        self._taps: dict[str, str] | None = None
        self._session: onnxruntime.InferenceSession = None

    def tap(self, taps: Mapping[str, str]) -> None:
        """From now on, record those of `taps`, layer to value, that this graph computes."""
        values = set(self.values)
        own = {layer: value for layer, value in taps.items() if value in values}
        if own == self._taps:
            return
        model = load_model(self.path)
        found = {value.name: value for node in model.graph for value in node.outputs}
        self._taps = dict(sorted(own.items(), key=lambda tap: self.values.index(tap[1])))
        for layer, name in self._taps.items():
            _add_tap(model.graph, layer, found[name], self._forcing)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self._threads, 4
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path",
            utf8_path(self.path.parent.absolute()),
        )
        try:
            self._session = onnxruntime.InferenceSession(
                ir.to_proto(model).SerializeToString(), options, providers=["CPUExecutionProvider"]
            )
        except Exception as error:  # its errors share no narrower class
            raise DamagedFileError(f"onnxruntime cannot load {self.path}: {error}") from error

    def run(self, feeds: Feeds, recording: Recording) -> Feeds:
        """The graph's own outputs. Of `feeds` it takes what it needs, in the types it needs."""
        if absent := [name for name in self.inputs if name not in feeds]:
            raise InputError(
                f"{self.path} takes {', '.join(absent)}, which verify cannot supply. "
                "Check that --source is the same kind of model."
            )
        feeds = {
            name: np.asarray(feeds[name], value.dtype.numpy() if value.dtype else None)
            for name, value in self.inputs.items()
        }
        layers = self._taps or {}
        if self._forcing:
            feeds |= {_forced(layer): recording.upcoming(layer) for layer in layers}
        try:
            results = self._session.run(None, feeds)
        except Exception as error:
            raise InputError(f"{self.path} fails on these inputs: {error}") from error
        names = (output.name for output in self._session.get_outputs())
        outputs = dict(zip(names, results, strict=True))
        for layer in layers:
            recording.see(layer, outputs.pop(_tapped(layer)))
        return outputs


def inputs_of(graph: ir.Graph) -> dict[str, ir.Value]:
    return {value.name or "": value for value in graph.inputs if not value.is_initializer()}


def _is_linear(node: ir.Node) -> bool:
    weight = find_weight(input_at(node, 1)) if node.op_type in _LINEARS else None
    return weight is not None and weight.tensor.dtype.is_floating_point()


def _tapped(layer: str) -> str:
    return f"verify/tapped/{layer}"


def _forced(layer: str) -> str:
    return f"verify/forced/{layer}"


def _add_tap(graph: ir.Graph, layer: str, value: ir.Value, forcing: bool) -> None:
    maker, readers = value.producer(), list(value.uses())
    assert maker is not None
    added: list[ir.Node] = []

    def op(op_type: str, *inputs: ir.Value, **attributes: object) -> ir.Value:
        name = f"verify/{layer}/{len(added)}"
        added.append(ir.node(op_type, inputs, attributes, outputs=[ir.Value(name=name)], name=name))  # type: ignore[arg-type]
        return added[-1].outputs[0]

    bias = _SKIP_NORMS.get(maker.op_type)
    terms = [value] if bias is None else [*maker.inputs[:2], input_at(maker, bias)]
    own, *others = (op("Cast", term, to=int(_FLOAT)) for term in terms if term is not None)
    for term in others:
        own = op("Add", own, term)
    own.name, own.dtype = _tapped(layer), _FLOAT
    graph.outputs.append(own)
    if forcing:
        # The forced values come first, so an empty input leaves the graph its own.
        given = ir.val(_forced(layer), _FLOAT, [None])
        graph.inputs.append(given)
        zero, flat = (op("Constant", value=ir.tensor(np.array([n], np.int64))) for n in (0, -1))
        line = op("Reshape", own, flat)
        taken = op("Slice", op("Concat", given, line, axis=0), zero, op("Shape", line))
        result = op("Cast", op("Reshape", taken, op("Shape", own)), to=int(value.dtype or _FLOAT))
        if bias is None:
            for reader, index in readers:
                reader.replace_input_with(index, result)
        else:
            maker.replace_input_with(0, result)
            maker.replace_input_with(1, op("Sub", result, result))
            maker.resize_inputs(min(bias, len(maker.inputs)))
    (graph.insert_after if bias is None else graph.insert_before)(maker, added)
