"""The record of each weight that a job changed, from the graph before and after."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from modelkiln.contract.onnx_tensors import read_tensor
from modelkiln.contract.onnx_weights import MODULE_KEY, find_weight
from modelkiln.quantize.blocks import Matrix
from modelkiln.quantize.floats import is_matrix, readers_of, stored_tensors
from modelkiln.quantize.job import Job
from modelkiln.quantize.layers import LayerRecord, squares
from modelkiln.quantize.modes import BLOCKS, DYNAMIC
from modelkiln.quantize.sites import Site
from modelkiln.quantize.source import open_part
from modelkiln.quantize.tensors import read_part

_ROLES = {"Conv": "convolution", "Gather": "embedding", "MatMul": "linear", "Gemm": "linear"}
_INT8_ACTIVATIONS = 4  # MatMulNBits' accuracy level
# The places of each weight, its scales and its zero points among a node's inputs.
_FUSED = {"DynamicQuantizeLSTM": ((1, 8, 9), (2, 10, 11)), "QAttention": ((1, 4, 7),)}
_SPANS, _SPAN_VALUES = 16, 4096  # that stand for a larger float16 tensor


def layer_records(job: Job) -> list[LayerRecord]:
    """Call this once the graph is saved, which is when matrices are rounded."""
    if job.static is not None:
        return list(job.static.layers)
    records = list(_rounded(job))
    if job.fused or job.converted or job.found.halved:
        before, after = open_part(job.part.graph).model, job.editor.model
        records += [*_fused(before, after), *_halved(before, after)]
    return records


def _rounded(job: Job) -> Iterator[LayerRecord]:
    level = job.settings.level
    sites: dict[Matrix, list[Site]] = defaultdict(list)
    for site in job.found.sites:
        sites[site.matrix] = [*sites.pop(site.matrix, ()), site]  # a tied table goes with the head
    for matrix, readers in sites.items():
        roles = {"head" if s in job.found.heads else _ROLES[s.node.op_type] for s in readers}
        last, remedy = readers[-1], None
        if last.is_linear and matrix.scheme == DYNAMIC:
            remedy = f"--override '{last.module}={'fp32' if matrix.kernel else 'q8w'}'"
        elif last.is_linear and matrix.scheme == BLOCKS and level == _INT8_ACTIVATIONS:
            remedy = "--accuracy-level 0"
        assert matrix.error is not None
        yield LayerRecord(
            last.module,
            " and ".join(sorted(roles, reverse=True)),
            matrix.bits,
            matrix.error.squared_error,
            matrix.error.squared_norm,
            last.node.outputs[0].name or "",
            None if (matrix.row_scales == 1).all() else matrix.row_scales,
            1 if matrix.kernel else -1,
            remedy,
        )


def _fused(before: ir.Model, after: ir.Model) -> Iterator[LayerRecord]:
    writers = {v.name: node for node in before.graph.all_nodes() for v in node.outputs if v.name}
    seen = set()
    for node in after.graph.all_nodes():
        result = next((v.name for v in node.outputs if v.name and v.name in writers), None)
        if result is None or writers[result].op_type == node.op_type:
            continue
        for places in _FUSED.get(node.op_type, ()):
            weight = find_weight(writers[result].inputs[places[0]])
            stored = [find_weight(node.inputs[place]) for place in places]
            if weight is None or weight.source in seen:
                continue
            seen.add(weight.source)
            codes, scales, zeros = (one.read().astype(np.float32) for one in filter(None, stored))
            values = weight.read().astype(np.float32)
            if codes.ndim == 3:  # [directions, inputs, gates], and scales for those first or last
                values = values.mT
                scales, zeros = (x.reshape(min(x.size, len(codes)), 1, -1) for x in (scales, zeros))
            signal, noise = squares(values, (codes - zeros) * scales)
            role = writers[result].op_type
            yield LayerRecord(weight.source.name or "", role, 8, noise, signal, result)


def _halved(before: ir.Model, after: ir.Model) -> Iterator[LayerRecord]:
    halves = {value.name for value, t in stored_tensors(after) if t.dtype == ir.DataType.FLOAT16}
    places = {node: place for place, node in enumerate(before.graph.all_nodes())}
    found = []
    for value, tensor in stored_tensors(before):
        wide = tensor.dtype in (ir.DataType.FLOAT, ir.DataType.BFLOAT16)
        if wide and value.name in halves and is_matrix(tensor) and (readers := readers_of(value)):
            node, values = max(readers, key=places.__getitem__), _some_values(tensor)
            with np.errstate(over="ignore"):
                signal, noise = squares(values, values.astype(np.float16))
            share, result = tensor.size / values.size, node.outputs[0].name or ""
            name = node.metadata_props.get(MODULE_KEY) or value.name or ""
            role = _ROLES.get(node.op_type, node.op_type)
            found.append(
                (places[node], LayerRecord(name, role, 16, noise * share, signal * share, result))
            )
    return (record for _, record in sorted(found, key=lambda pair: pair[0]))


def _some_values(tensor: ir.TensorProtocol) -> npt.NDArray[Any]:
    if not isinstance(tensor, ir.ExternalTensor) or tensor.size <= _SPANS * _SPAN_VALUES:
        return read_tensor(tensor).astype(np.float32)
    starts = np.linspace(0, tensor.size - _SPAN_VALUES, _SPANS, dtype=int).tolist()
    return np.concatenate([read_part(tensor, at, [_SPAN_VALUES]) for at in starts]).astype(
        np.float32
    )
