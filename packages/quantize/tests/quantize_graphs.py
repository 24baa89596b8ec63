"""Hand-built graphs, and reading quantized ones back with onnx and NumPy alone."""

import base64
import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from modelkiln.quantize import quantize

FLOAT, HALF, INT64 = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.INT64
MICROSOFT = "com.microsoft"
MODULE = "modelkiln.module"

VOCABULARY, HIDDEN, INNER, HEADS, KV_HEADS, HEAD = 200, 64, 96, 4, 2, 16


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


class Graph:
    def __init__(self, opset=21):
        self.opset = opset
        self.nodes, self.inputs, self.outputs, self.tensors = [], [], [], {}

    def input(self, name, shape, kind=FLOAT):
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def output(self, name, kind=FLOAT):
        self.outputs.append(helper.make_tensor_value_info(name, kind, None))
        return self

    def store(self, name, array):
        self.tensors[name] = np.asarray(array)
        return name

    def op(self, op_type, *inputs, out=None, module=None, **attributes):
        out = out or f"{op_type}_{len(self.nodes)}"
        outputs = [out] if isinstance(out, str) else out
        self.nodes.append(helper.make_node(op_type, inputs, outputs, **attributes))
        if module:
            helper.set_metadata_props(self.nodes[-1], {MODULE: module})
        return out

    def proto(self):
        stored = [numpy_helper.from_array(array, name) for name, array in self.tensors.items()]
        return helper.make_graph(self.nodes, "graph", self.inputs, self.outputs, stored)

    def save(self, path, external=True, ir_version=10):
        opsets = [helper.make_opsetid("", self.opset)]
        if any(node.domain for node in self.nodes):
            opsets.append(helper.make_opsetid(MICROSOFT, 1))
        model = helper.make_model(self.proto(), opset_imports=opsets, ir_version=ir_version)
        path.parent.mkdir(parents=True, exist_ok=True)
        onnx.save(model, path, save_as_external_data=external, location=path.name + "_data")
        return path


def linear(weight):
    """y = x @ weight.T, with the weight stored as MatMul takes it."""
    graph = Graph()
    kind = helper.np_dtype_to_tensor_dtype(weight.dtype)
    x = graph.input("x", ["rows", weight.shape[1]], kind)
    return graph.output(graph.op("MatMul", x, graph.store("w", weight.T), out="y"), kind)


def decoder(tied=True, bias=False, dtype=np.float32, seed=0):
    """One Llama layer in onnxruntime's fused operators, with channels of very uneven sizes."""
    graph, random = Graph(), np.random.default_rng(seed)

    def weight(name, values):
        stored = graph.store(name, values.astype(dtype))
        return stored if dtype == np.float32 else graph.op("Cast", stored, to=FLOAT)

    def matrix(name, rows, columns):
        spread = np.exp(random.normal(0, 0.7, columns))
        return weight(name, random.normal(0, 0.5 / np.sqrt(columns), (rows, columns)) * spread)

    def gain(name):
        return weight(name, np.exp(random.normal(0, 0.3, HIDDEN)))

    def project(name, x, rows, columns):
        stored = graph.op("Transpose", matrix(f"{name}.weight", rows, columns), perm=[1, 0])
        y = graph.op("MatMul", x, stored, module=name, out=f"{name}.out")
        return graph.op("Add", y, weight(f"{name}.bias", random.normal(0, 1, rows))) if bias else y

    def add_and_norm(name, residual, update):
        out = [f"{name}.out", "", "", f"{name}.sum"]
        inputs = (residual, update, gain(name))
        graph.op("SkipSimplifiedLayerNormalization", *inputs, out=out, domain=MICROSOFT)
        return out[0], out[3]

    table = matrix("table", VOCABULARY, HIDDEN)
    ids = graph.input("input_ids", [1, "tokens"], INT64)
    residual = graph.op("Gather", table, ids, out="embedded")
    x = graph.op("SimplifiedLayerNormalization", residual, gain("norm1"), out="norm1.out")
    x, *_ = graph.op(
        "GroupQueryAttention",
        project("q", x, HEADS * HEAD, HIDDEN),
        project("k", x, KV_HEADS * HEAD, HIDDEN),
        project("v", x, KV_HEADS * HEAD, HIDDEN),
        graph.input("past.key", [1, KV_HEADS, "past", HEAD]),
        graph.input("past.value", [1, KV_HEADS, "past", HEAD]),
        graph.input("last", [1], TensorProto.INT32),
        graph.input("total", [], TensorProto.INT32),
        out=["attended", "present.key", "present.value"],
        domain=MICROSOFT,
        num_heads=HEADS,
        kv_num_heads=KV_HEADS,
    )
    x, residual = add_and_norm("norm2", residual, project("o", x, HIDDEN, HEADS * HEAD))
    gate, up = project("gate", x, INNER, HIDDEN), project("up", x, INNER, HIDDEN)
    x = graph.op("Mul", graph.op("Mul", gate, graph.op("Sigmoid", gate)), up, out="gated")
    x, _ = add_and_norm("norm3", residual, project("down", x, HIDDEN, INNER))
    head = table if tied else matrix("head.weight", VOCABULARY, HIDDEN)
    graph.op("MatMul", x, graph.op("Transpose", head, perm=[1, 0]), out="logits", module="head")
    return graph.output("logits").output("present.key").output("present.value")


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def run(model, **inputs):
    return session(model).run(None, inputs)[0]


def decode(model, cache=np.float32):
    """The logits of `decoder` over a prompt and then over cached steps."""
    running, logits = session(model), []
    key = value = np.zeros((1, KV_HEADS, 0, HEAD), cache)
    for ids in (range(3, VOCABULARY, 5), [7], [VOCABULARY - 1], [0]):
        total = np.array(key.shape[2] + len(ids), np.int32)
        inputs = {"input_ids": np.array([ids]), "past.key": key, "past.value": value}
        scores, key, value, *_ = running.run(
            None, {**inputs, "last": total[None] - 1, "total": total}
        )
        logits.append(scores[0])
    return np.concatenate(logits)


def run_strictly(path, **inputs):
    """In NumPy, which computes in the declared types. onnxruntime's CPU kernels widen float16."""
    session(path)  # which checks the types
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(onnx.load(path)).run(None, inputs)[0]


def error(actual, expected):
    """Relative, as a root mean square."""
    assert actual.shape == expected.shape
    expected = expected.astype(np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def unpack(codes, scales, bits=None, zero_points=None):
    """MatMulNBits' weight [N, padded K], by the operator's specification."""
    bits = bits or codes.shape[2] // 4  # in blocks of 32

    def levels(packed):
        if bits == 4:
            packed = np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], -1)
        return packed.astype(np.float32)

    zero = 1 << bits - 1 if zero_points is None else levels(zero_points)[:, : scales.shape[1], None]
    return ((levels(codes) - zero) * scales.astype(np.float32)[..., None]).reshape(len(codes), -1)


def q4_0(weight):
    """llama.cpp's Q4_0: a block's largest value becomes -8."""
    blocks = weight.reshape(-1, 32)
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(1)[:, None], 1) / -8
    codes = np.minimum(np.floor(blocks / scales + 0.5), 7)
    return (codes * scales.astype(np.float16)).reshape(weight.shape)


def attributes(node):
    return {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}


def module(node):
    return {entry.key: entry.value for entry in node.metadata_props}.get(MODULE)


class Result:
    """One graph of a quantized bundle."""

    def __init__(self, bundle, mode="q4", part="model"):
        self.path = bundle.path / f"onnx/{part}_{'quantized' if mode == 'q8' else mode}.onnx"
        record = json.loads((bundle.path / "modelkiln.json").read_text())["options"]["quantized"]
        self.record = record[mode]["parts"][part] if "parts" in record[mode] else record[mode]
        self.skipped = self.record["skipped"]
        self.model = onnx.load(self.path)
        self.tensors = {t.name: numpy_helper.to_array(t) for t in self.model.graph.initializer}

    def nodes(self, op_type):
        return [node for node in self.model.graph.node if node.op_type == op_type]

    def computing_in(self, kind):
        """The types of the nodes, Casts aside, whose first input is of that kind."""
        graph = onnx.shape_inference.infer_shapes(self.model).graph
        values = (*graph.input, *graph.value_info, *graph.output)
        types = {value.name: value.type.tensor_type.elem_type for value in values}
        types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        nodes = (node for node in graph.node if node.input and node.op_type != "Cast")
        return [node.op_type for node in nodes if types.get(node.input[0]) == kind]

    def stored(self, name):
        """The initializer that `name` is, or is a Cast of."""
        if name in self.tensors:
            return self.tensors[name]
        (node,) = [node for node in self.model.graph.node if name in node.output]
        assert node.op_type == "Cast"
        return self.tensors[node.input[0]]

    def table(self):
        """The codes and the scales of the embedding."""
        return [self.stored(node.input[0]) for node in self.nodes("Gather")]

    def weight(self, node):
        codes, scales, *zero_points = map(self.stored, node.input[1:])
        given = attributes(node)
        return unpack(codes, scales, given["bits"], *zero_points)[:, : given["K"]]

    def in_float(self, choose):
        """The model with plain operators on the weights `choose(module, unpacked, scales)`."""
        model = onnx.load(self.path)
        for node in model.graph.node:
            name = f"float.{node.output[0]}"
            if node.op_type == "MatMulNBits":
                weight = choose(module(node), self.weight(node), self.stored(node.input[2])).T
                plain = helper.make_node("MatMul", [node.input[0], name], node.output)
            elif node.op_type == "Reshape" and node.output == ["embedded"]:
                codes, scales = self.table()
                weight = choose("table", unpack(codes, scales), scales)
                plain = helper.make_node("Gather", [name, "input_ids"], node.output)
            else:
                continue
            model.graph.initializer.append(numpy_helper.from_array(weight, name))
            node.CopyFrom(plain)
        return model

    def folds(self, side):
        """The recorded scales of each module's "inputs" or "outputs"."""
        metadata = {entry.key: entry.value for entry in self.model.metadata_props}
        record = json.loads(metadata.get("modelkiln.folds", "{}"))
        return {
            name: np.frombuffer(base64.b64decode(record["scales"][index]), "<f2").astype(np.float32)
            for name, index in record.get(side, {}).items()
        }


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file()
    }


def command(*arguments):
    script = "from modelkiln.quantize.commands import main; main()"
    line = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, check=False)


def converted(graph, folder, mode="q4", save=(), **options):
    """The saved source, and the result."""
    source = graph.save(folder / "source/model.onnx", **dict(save))
    return source, Result(quantize(source, folder / "out", mode, **options), mode)
