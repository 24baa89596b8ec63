"""Measuring how large each value gets, by running the graph a node at a time in onnxruntime.

Only the weights of one node are in memory, and no result outlives its last reader.
"""

import itertools
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from modelkiln.contract import UnsupportedError, progress
from modelkiln.contract.onnx_weights import find_stored, find_weight
from modelkiln.contract.operator_library import OperatorLibrary
from modelkiln.contract.sessions import Session
from modelkiln.quantize.blocks import Matrix
from modelkiln.quantize.half.inputs import Array, Samples, attempts
from modelkiln.quantize.half.types import subgraphs
from modelkiln.quantize.sites import seen_type
from modelkiln.quantize.tensors import peak

_PIECE_VALUES = 1 << 22
_LOOP_ROUNDS = 64
_NEWEST_IR = 10  # that onnxruntime 1.24 is sure to read
_SILENT = 4
_TOTAL_LENGTH = 6  # among GroupQueryAttention's inputs


@dataclass
class Measurement:
    peaks: dict[str, float] = field(default_factory=dict)  # by the value's name
    gap: str | None = None  # why some values have no peak


def measure(
    model: ir.Model, samples: Samples, threads: int, library: OperatorLibrary | None = None
) -> Measurement:
    try:
        import onnxruntime
    except ImportError:
        if samples.given:
            raise UnsupportedError(
                "--inputs needs onnxruntime. Install it, or leave the option out."
            ) from None
        return Measurement(gap="onnxruntime is not installed")
    probe = _Probe(onnxruntime, model, threads, library)
    for inputs in attempts(model.graph, samples):
        probe.found.gap = None
        with (
            progress.stage("Measuring activations", len(model.graph)) as advance,
            np.errstate(all="ignore"),
        ):
            probe.run(model.graph, inputs, advance)
        if probe.found.gap is None:
            break
    return probe.found


class _Probe:
    def __init__(
        self, runtime: Any, model: ir.Model, threads: int, library: OperatorLibrary | None
    ) -> None:
        self.found = Measurement()
        self._runtime, self._model, self._library = runtime, model, library
        self._sessions: dict[bytes, Any] = {}  # layers repeat, so a few dozen serve a whole model
        self._options, self._quiet = runtime.SessionOptions(), runtime.RunOptions()
        self._options.intra_op_num_threads = threads
        self._options.enable_cpu_mem_arena = False
        self._options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._options.log_severity_level = self._quiet.log_severity_level = _SILENT

    def run(
        self, graph: ir.Graph, known: dict[ir.Value, Any], advance: progress.Advance
    ) -> list[Any]:
        """The graph's outputs. A node that cannot run gives None, and so do those after it."""
        for value in graph.inputs:
            if value in known:
                self._note(value, known[value])
            elif value.const_value is None:
                self._missed(f"input {value.name!r} cannot be made up")
        unread = {value: len(value.uses()) for node in graph for value in node.outputs}
        for node in graph:
            advance(1)
            if find_stored(node.outputs[0]) is not None:
                continue
            try:
                outputs = self._outputs(node, known)
            except Exception as error:  # onnxruntime's errors share no narrower base
                cause = str(error).strip().partition("\n")[0].rpartition("Status Message: ")[2]
                self._missed(f"{node.op_type} {node.name or node.outputs[0].name!r}: {cause}")
                outputs = {}
            for value, result in outputs.items():
                known[value] = result
                self._note(value, result)
            for read in node.inputs:
                if read in unread and read is not None:
                    unread[read] -= 1
                    if not unread[read] and not read.is_graph_output():
                        known.pop(read, None)
        return [_value(value, known) for value in graph.outputs]

    def _outputs(self, node: ir.Node, known: dict[ir.Value, Any]) -> dict[ir.Value, Any]:
        if any(v is not None and v not in known and not find_stored(v) for v in node.inputs):
            return {}
        if node.op_type == "If":
            chosen = "then_branch" if _value(node.inputs[0], known).all() else "else_branch"
            branches = {
                name: self.run(node.attributes[name].as_graph(), dict(known), lambda _nodes: None)
                for name in ("then_branch", "else_branch")
            }
            pairs = zip(node.outputs, branches[chosen], strict=True)
            return {value: result for value, result in pairs if result is not None}
        if node.op_type == "Loop":
            return self._loop(node, known)
        if any(True for _ in subgraphs(node)):
            self._missed(f"the body of a {node.op_type} is not run")
            return {}
        if (result := _in_pieces(node, known)) is not None:
            return {node.outputs[0]: result}
        inputs = [_value(value, known) for value in node.inputs]
        if node.op_type == "GroupQueryAttention" and inputs[_TOTAL_LENGTH] < inputs[0].shape[1]:
            # A made-up length may be so. onnxruntime 1.24 does not check it, and never returns.
            raise ValueError("its total length is less than the number of new tokens")
        return self._in_runtime(node, inputs)

    def _loop(self, node: ir.Node, known: dict[ir.Value, Any]) -> dict[ir.Value, Any]:
        body, scanned = node.attributes["body"].as_graph(), []
        count, going, *carried = (_value(value, known) for value in node.inputs)
        for index in itertools.count() if count is None else range(count.item()):
            if going is not None and not going.all():
                break
            if index == _LOOP_ROUNDS:
                self._missed(f"only {index} rounds of a Loop are run")
                break
            inputs = zip(body.inputs, (np.array(index), np.array(True), *carried), strict=True)
            again, *results = self.run(body, known | dict(inputs), lambda _nodes: None)
            if any(result is None for result in (again, *results)):
                return {}
            going = None if going is None else again
            scanned.append(results[len(carried) :])
            carried = results[: len(carried)]
        stacks = map(np.stack, zip(*scanned, strict=True))
        return dict(zip(node.outputs, (*carried, *stacks), strict=False))

    def _in_runtime(self, node: ir.Node, inputs: list[Any]) -> dict[ir.Value, Any]:
        feeds = {f"i{at}": data for at, data in enumerate(inputs) if data is not None}
        wanted = {f"o{at}": value for at, value in enumerate(node.outputs) if value.name}
        alone = onnx.helper.make_node(
            node.op_type,
            ["" if data is None else f"i{at}" for at, data in enumerate(inputs)],
            [f"o{at}" if value.name else "" for at, value in enumerate(node.outputs)],
            domain=node.domain,
        )
        alone.attribute.extend(ir.serde.serialize_attribute(a) for a in node.attributes.values())
        graph = onnx.helper.make_graph(
            [alone],
            "node",
            [_declared(name, data) for name, data in feeds.items()],
            [onnx.helper.make_empty_tensor_value_info(name) for name in wanted],
        )
        opsets = [onnx.helper.make_opsetid(*entry) for entry in self._model.opset_imports.items()]
        model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=_NEWEST_IR)
        key = model.SerializeToString()
        if key not in self._sessions:
            self._sessions[key] = self._open(key)
        outputs = self._sessions[key].run(None, feeds, self._quiet)
        return dict(zip(wanted.values(), outputs, strict=True))

    def _open(self, model: bytes) -> Any:
        if self._library is not None:
            return Session(model, self._library, self._options.intra_op_num_threads, quiet=True)
        providers = ["CPUExecutionProvider"]
        return self._runtime.InferenceSession(model, self._options, providers=providers)

    def _note(self, value: ir.Value, result: Any) -> None:
        if isinstance(result, np.ndarray) and result.dtype == np.float32 and value.name:
            peaks = self.found.peaks
            peaks[value.name] = max(peaks.get(value.name, 0.0), peak(result))

    def _missed(self, reason: str) -> None:
        self.found.gap = self.found.gap or reason


def _value(value: ir.Value | None, known: dict[ir.Value, Any]) -> Any:
    if value is None or value in known:
        return None if value is None else known[value]
    weight = find_stored(value)
    if weight is None:
        return None
    return np.asarray(weight.read(), seen_type(value, weight).numpy(), order="C")


def _in_pieces(node: ir.Node, known: dict[ir.Value, Any]) -> Array | None:
    """A lookup in a stored table or a product with one, which whole may be gigabytes as float32."""
    place = {"Gather": 0, "MatMul": 1}.get(node.op_type)
    if node.domain or place is None or node.attributes.get_int("axis"):
        return None
    stored = node.inputs[place]
    weight = None if stored in known else find_weight(stored)
    if stored is None or weight is None or len(weight.shape) != 2:
        return None
    dtype, x = seen_type(stored, weight).numpy(), _value(node.inputs[1 - place], known)
    if node.op_type == "Gather":
        table = Matrix(weight)
        ids, places = np.unique(x % table.rows, return_inverse=True)  # made up, so may pass its end
        rows = map(table.reader(), (slice(row, row + 1) for row in ids.tolist()))
        found: Array = np.concatenate(list(rows)).astype(dtype)[places.reshape(x.shape)]
        return found
    matrix = Matrix(replace(weight, transposed=not weight.transposed))
    pieces = map(matrix.reader(), matrix.pieces(_PIECE_VALUES))
    return np.concatenate([x @ piece.astype(dtype).T for piece in pieces], axis=-1)


def _declared(name: str, data: Any) -> onnx.ValueInfoProto:
    if isinstance(data, list):
        kind = onnx.helper.np_dtype_to_tensor_dtype(data[0].dtype)
        return onnx.helper.make_tensor_sequence_value_info(name, kind, None)
    kind = onnx.helper.np_dtype_to_tensor_dtype(data.dtype)
    return onnx.helper.make_tensor_value_info(name, kind, None)
