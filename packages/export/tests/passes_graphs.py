"""Hand-built graphs for the graph tools, written by the onnx library and run by onnxruntime."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from typer.testing import CliRunner

from modelkiln.contract.command import make_app
from modelkiln.export.passes.commands import COMMANDS

FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL
MS = "com.microsoft"
RANDOM = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return RANDOM.normal(size=shape).astype(dtype)


def node(op_type, inputs, outputs, **attributes):
    """Inputs and outputs are lists of names, or names with spaces between them."""
    inputs, outputs = (x.split() if isinstance(x, str) else x for x in (inputs, outputs))
    return helper.make_node(op_type, inputs, outputs, **attributes)


def constant(name, array):
    return node("Constant", [], name, value=numpy_helper.from_array(np.asarray(array), name))


def graph(nodes, inputs, outputs, weights=None):
    """Inputs and outputs map a name to a float's shape, or to (type, shape)."""

    def declared(values):
        typed = {k: v if isinstance(v, tuple) else (FLOAT, v) for k, v in values.items()}
        return [helper.make_tensor_value_info(name, *kind) for name, kind in typed.items()]

    tensors = [numpy_helper.from_array(np.asarray(a), name) for name, a in (weights or {}).items()]
    return helper.make_graph(nodes, "g", declared(inputs), declared(outputs), tensors)


def function(name, nodes, inputs, outputs, attributes=(), opset=21):
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_function("local", name, inputs, outputs, nodes, opsets, list(attributes))


def save(path, main, *, opset=21, ir_version=10, functions=(), data=None):
    """`data` is None for inline tensors, the name of one file, or "scattered"."""
    opsets = [helper.make_opsetid(*pair) for pair in (("", opset), (MS, 1), ("local", 1))]
    model = helper.make_model(
        main, opset_imports=opsets, ir_version=ir_version, functions=functions
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(
        model,
        path,
        save_as_external_data=data is not None,
        all_tensors_to_one_file=data != "scattered",
        location=data,
        convert_attribute=True,
    )
    return path


def linear(path, seed=0, data=None, layers=3):
    """x [n, 32] through some matrices of 4 KiB, the first of them behind a needless Identity."""
    random = np.random.default_rng(seed)
    weights = {f"w{i}": random.normal(size=(32, 32)).astype(np.float32) for i in range(layers)}
    nodes = [node("Identity", "x", "h0")]
    nodes += [node("MatMul", f"h{i} w{i}", f"h{i + 1}") for i in range(layers)]
    main = graph(nodes, {"x": ["n", 32]}, {f"h{layers}": ["n", 32]}, weights)
    return save(path, main, data=data)


def run(path, feed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(str(path), options)
    names = [output.name for output in session.get_outputs()]
    return list(zip(names, session.run(None, feed), strict=True))


def bits(path, feed=None):
    """Equal only if the outputs' names, order, shapes and every bit are."""
    feed = {"x": np.ones((1, 32), np.float32)} if feed is None else feed
    return [(name, a.dtype, a.shape, a.tobytes()) for name, a in run(path, feed)]


def all_nodes(path):
    model = onnx.load(path)
    pending = [*model.graph.node, *(each for body in model.functions for each in body.node)]
    while pending:
        yield (found := pending.pop())
        pending += [inner for attribute in found.attribute for inner in attribute.g.node]


def weights_of(path):
    """The stored arrays that are not shapes or indices, wherever they are held."""
    tensors = list(onnx.load(path).graph.initializer)
    for attribute in (a for each in all_nodes(path) for a in each.attribute):
        tensors += [*attribute.g.initializer, *[attribute.t] * attribute.HasField("t")]
    return [numpy_helper.to_array(t) for t in tensors if t.data_type != INT64]


def stored_bytes(path):
    return sum(array.nbytes for array in weights_of(path))


def files(folder):
    found = (path for path in sorted(folder.rglob("*")) if not path.is_dir())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def command(*arguments):
    return CliRunner().invoke(make_app("", COMMANDS), [*map(str, arguments), "--quiet"])
