"""Getting a model ready for a session (the `onnx` extra)."""

import os

import onnx
import onnx_ir as ir

from modelkiln.contract.onnx_files import external_tensors
from modelkiln.contract.onnx_functions import inline_functions
from modelkiln.contract.onnx_tensors import file_of, in_memory, tensors_replaced
from modelkiln.contract.operator_library import OperatorLibrary, function_name


def expose_functions(model: ir.Model, library: OperatorLibrary) -> None:
    """Inline the local functions if the library has a node of theirs, but not those it replaces."""
    functions = dict(model.functions)
    inner = (node for function in functions.values() for node in function.graph.all_nodes())
    if any(library.has(function_name(node.domain, node.op_type)) for node in inner):
        replaced = [key for key in functions if library.has(function_name(*key[:2]))]
        for key in replaced:
            del model.functions[key]
        inline_functions(model)
        if replaced:  # the library may yet decline a call
            model.functions.update(functions)


def serialized(model: ir.Model) -> tuple[onnx.ModelProto, str]:
    """The model, and the folder from which it names the files that its tensors stay in."""
    files = {file: file.resolve() for file in set(map(file_of, external_tensors(model)))}
    folder = os.path.commonpath([file.parent for file in files.values()]) if files else ""

    def locate(tensor: ir.TensorProtocol, movable: bool) -> ir.TensorProtocol:
        if not movable or not isinstance(tensor, ir.ExternalTensor):
            return in_memory(tensor)
        where = files[file_of(tensor)].relative_to(folder), tensor.offset, tensor.nbytes
        return ir.ExternalTensor(*where, tensor.dtype, shape=tensor.shape, name=tensor.name)

    with tensors_replaced(model, locate):
        return ir.serde.serialize_model(model), folder
