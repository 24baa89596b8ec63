"""What must hold in a parsed ONNX file before anything relies on it (the `onnx` extra).

onnx's own checker refuses graphs that onnxruntime runs: nodes out of order, and operators of its
own in the standard domain. onnx_ir takes nearly anything, and leaves the failure to a later pass.
"""

import graphlib
import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple, cast

import onnx
import onnx_ir as ir

_MAX_ELEMENTS, _MAX_AXES = 2**56, 32  # NumPy can describe such an array, even an empty one
_EXTERNAL_KEYS = ("location", "offset", "length", "checksum", "basepath")
_TYPES = frozenset(ir.DataType) - {ir.DataType.UNDEFINED}
_VALUE_FIELDS = ("float_data", "int32_data", "int64_data", "double_data", "uint64_data")


class MalformedError(ValueError):
    """The message says what is wrong, but not in which file."""


class _Schema(NamedTuple):
    inputs: int  # at least
    attributes: dict[str, int]  # each one's type
    # What may not be left out. Both are empty unless onnx knows the operator in that very opset.
    needed_inputs: tuple[int, ...] = ()
    needed_attributes: frozenset[str] = frozenset()


_UNKNOWN = _Schema(0, {})


def check_model(model: onnx.ModelProto) -> None:
    _check_text([model.producer_name, *_texts(model.metadata_props)])
    _check_graph(model.graph, [], _standard_opset(model.opset_import))
    if not model.graph.output:
        raise MalformedError("the graph has no output")
    for value in model.graph.input:
        dtype = value.type.tensor_type.elem_type
        if value.type.HasField("tensor_type") and dtype not in _TYPES:
            raise MalformedError(f"the input {value.name!r} cannot have the type {dtype}")
    for function in model.functions:
        _check_text([function.name, function.domain, *function.input])
        opset = _standard_opset(function.opset_import)
        _check_nodes(function.node, [set(function.input)], function.output, opset)
        for attribute in function.attribute_proto:
            _check_attribute(attribute, [], opset)


def _standard_opset(imports: Iterable[onnx.OperatorSetIdProto]) -> int:
    """0 if there is none. Of two the last counts, as in onnxruntime."""
    standard = 0
    for one in imports:
        _check_text([one.domain])
        if not 0 <= one.version < 2**31:
            raise MalformedError(f"the domain {one.domain!r} cannot have the opset {one.version}")
        if one.domain in ("", "ai.onnx"):
            standard = one.version
    return standard


def _check_graph(graph: onnx.GraphProto, outer: list[set[str]], opset: int) -> None:
    given = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    _check_text(given)
    for tensor in graph.initializer:
        _check_tensor(tensor)
    _check_nodes(graph.node, [given, *outer], [value.name for value in graph.output], opset)


def _check_nodes(
    nodes: Iterable[onnx.NodeProto], scopes: list[set[str]], outputs: Iterable[str], opset: int
) -> None:
    sources = {name: node.input for node in nodes for name in node.output if name}
    _check_text(sources)
    scopes, made, in_order = [set(sources), *scopes], set[str](), True

    def require(name: str, reader: str) -> None:
        if not any(name in scope for scope in scopes):
            raise MalformedError(f"{reader} needs {name!r}, which nothing provides")

    for node in nodes:
        label = f"node {node.name!r} ({node.op_type})"
        _check_text([node.name, node.op_type, node.domain, *_texts(node.metadata_props)])
        for name in node.input:
            if name and name not in made:
                require(name, label)
                in_order &= name not in sources
        made.update(node.output)
        for attribute in node.attribute:
            _check_attribute(attribute, scopes, opset)
        _check_operator(node, label, opset)
    for name in outputs:
        require(name, "the graph's output")
    if not in_order:
        _refuse_cycle(sources)


def _check_operator(node: onnx.NodeProto, label: str, opset: int) -> None:
    if is_constant := (node.domain, node.op_type) == ("", "Constant"):
        opset = onnx.defs.onnx_opset_version()  # onnxruntime takes every form in any opset
    schema = _UNKNOWN if node.domain else _schema(node.op_type, opset)
    if not node.output or len(node.input) < schema.inputs:
        raise MalformedError(f"{label} has too few inputs or outputs")
    for index in schema.needed_inputs:
        if not node.input[index]:
            raise MalformedError(f"{label} lacks its input {index}")
    if absent := schema.needed_attributes - {one.name for one in node.attribute}:
        raise MalformedError(f"{label} lacks its attribute {min(absent)!r}")
    if is_constant:
        known = [one.name in schema.attributes for one in node.attribute]
        if known != [True] or len(node.output) > 1:
            raise MalformedError(f"{label} does not hold exactly one value")
    for one in node.attribute:
        if schema.attributes.get(one.name, one.type) != one.type:
            raise MalformedError(f"the {one.name} of {label} has the wrong type")
        is_type = one.name == "to" and schema.attributes.get("to") == one.INT
        if is_type and not one.ref_attr_name and one.i not in _TYPES:
            raise MalformedError(f"{label} cannot give the type {one.i}")
        # onnxruntime cuts these to 32 bits after it has checked them, and then divides by them.
        if one.name.endswith("num_heads") and abs(one.i) >= 2**31:
            raise MalformedError(f"the {one.name} of {label} cannot be {one.i:,}")


def _refuse_cycle(sources: Mapping[str, Iterable[str]]) -> None:
    try:
        graphlib.TopologicalSorter(sources).prepare()
    except graphlib.CycleError as error:
        raise MalformedError(f"{error.args[1][0]!r} is computed from itself") from None


@lru_cache(maxsize=1024)
def _schema(operator: str, opset: int) -> _Schema:
    if not onnx.defs.has(operator):
        return _UNKNOWN
    try:
        found = onnx.defs.get_schema(operator, opset)
    except onnx.defs.SchemaError:  # onnxruntime has some operators from before the standard did
        found = onnx.defs.get_schema(operator)
    types = {name: int(cast(int, one.type)) for name, one in found.attributes.items()}
    if not found.since_version <= opset <= onnx.defs.onnx_opset_version():
        return _Schema(found.min_input, types)
    inputs = (i for i, one in enumerate(found.inputs) if one.option == one.option.Single)
    attributes = (name for name, one in found.attributes.items() if one.required)
    return _Schema(found.min_input, types, tuple(inputs), frozenset(attributes))


def _check_attribute(attribute: onnx.AttributeProto, scopes: list[set[str]], opset: int) -> None:
    _check_text([attribute.name])
    if attribute.ref_attr_name:
        return
    if attribute.type == attribute.UNDEFINED:
        raise MalformedError(f"the attribute {attribute.name!r} has no type")
    if attribute.type in (attribute.TENSOR, attribute.TENSORS):
        for tensor in [attribute.t] if attribute.type == attribute.TENSOR else attribute.tensors:
            _check_tensor(tensor)
    elif attribute.type in (attribute.GRAPH, attribute.GRAPHS):
        for graph in [attribute.g] if attribute.type == attribute.GRAPH else attribute.graphs:
            _check_graph(graph, scopes, opset)


def _check_tensor(tensor: onnx.TensorProto) -> None:
    """Where external data lies is for the caller to check."""
    _check_text([tensor.name, *_texts(tensor.external_data)])
    dims, label = list(tensor.dims), f"tensor {tensor.name!r}"
    external = tensor.data_location == tensor.EXTERNAL
    if len(dims) > _MAX_AXES or min([0, *dims]) or math.prod(filter(None, dims)) > _MAX_ELEMENTS:
        raise MalformedError(f"{label} has the shape {dims}")
    for key in (entry.key for entry in tensor.external_data if external):
        # Without its offset, a tensor would silently have another's bytes.
        if key not in _EXTERNAL_KEYS and not key.startswith("prepacked"):  # onnxruntime's own
            raise MalformedError(f"{label} has {key!r:.40} among the keys of its external data")
    size = math.prod(dims)
    if tensor.data_type == tensor.STRING and not external and not tensor.HasField("raw_data"):
        _check_count(label, dims, len(tensor.string_data), size, "strings")
        return
    try:
        dtype = ir.DataType(tensor.data_type)
        nbytes = -(-size * dtype.bitwidth // 8)
    except (TypeError, ValueError):
        raise MalformedError(f"{label} cannot have the type {tensor.data_type}") from None
    if external:
        return
    if tensor.HasField("raw_data"):
        _check_count(label, dims, len(tensor.raw_data), nbytes, "bytes")
        return
    own = onnx.helper.tensor_dtype_to_field(tensor.data_type)
    count = nbytes if dtype.bitwidth in (2, 4) else size * (1 + dtype.name.startswith("COMPLEX"))
    for field in _VALUE_FIELDS:
        _check_count(label, dims, len(getattr(tensor, field)), count * (field == own), field)


def _check_count(label: str, dims: list[int], found: int, needed: int, unit: str) -> None:
    if found != needed:
        raise MalformedError(
            f"{label} has {found:,} {unit}, but its type and shape {dims} call for {needed:,}"
        )


def _texts(entries: Iterable[onnx.StringStringEntryProto]) -> list[str]:
    return [text for entry in entries for text in (entry.key, entry.value)]


def _check_text(texts: Iterable[object]) -> None:
    """protobuf gives bytes for a string that is not UTF-8."""
    for text in texts:
        if not isinstance(text, str):
            raise MalformedError(f"{text!r:.80} is not valid text")
