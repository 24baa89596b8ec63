"""ONNX decoders built by hand, with what stock onnxruntime and NumPy make of them."""

import json

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from modelkiln.engine import Engine

FLOATS = {
    "fp32": np.float32,
    "fp16": np.float16,
    "bf16": helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16),
}
BITS = {"q4": 4, "q8": 8}
MICROSOFT = {
    "FastGelu",
    "GatherBlockQuantized",
    "GroupQueryAttention",
    "MatMulNBits",
    "RotaryEmbedding",
    "SkipLayerNormalization",
    "SkipSimplifiedLayerNormalization",
}


class Graph:
    """Values are names. `dense` has each matrix in float64, [outputs, inputs]."""

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.nodes, self.tensors, self.dense, self.inputs = {}, {}, {}, {}
        self.outputs = ["logits"]
        self.input("input_ids", TensorProto.INT64, [1, "tokens"])

    def input(self, name, dtype, shape):
        self.inputs[name] = helper.make_tensor_value_info(name, dtype, shape)
        return name

    def op(self, kind, *inputs, name=None, outputs=None, **attributes):
        name = name or f"{kind}{len(self.nodes)}"
        domain = "com.microsoft" if kind in MICROSOFT else ""
        self.nodes[name] = helper.make_node(
            kind, inputs, outputs or [name], name, domain=domain, **attributes
        )
        return name

    def set(self, node, **attributes):
        kept = [found for found in self.nodes[node].attribute if found.name not in attributes]
        kept += [helper.make_attribute(*pair) for pair in attributes.items()]
        self.nodes[node].ClearField("attribute")
        self.nodes[node].attribute.extend(kept)

    def connect(self, node, index, value):
        inputs = self.nodes[node].input
        inputs.extend([""] * (index + 1 - len(inputs)))
        inputs[index] = value

    def store(self, array, name=None):
        name = name or f"tensor{len(self.tensors)}"
        self.tensors[name] = np.asarray(array)
        return name

    def widened(self, name):
        if self.tensors[name].dtype == np.float32:
            return name
        return self.op("Cast", name, to=TensorProto.FLOAT)

    def vector(self, name, size, mean=0.0, storage="fp32"):
        values = self.random.normal(mean, 0.3, size).astype(FLOATS.get(storage, np.float32))
        return self.widened(self.store(values, name))

    def matrix(self, name, rows, columns, storage):
        if name in self.dense:
            return name
        spread = 1.5 / columns**0.5
        if storage in FLOATS:
            self.store(self.random.normal(0, spread, (rows, columns)).astype(FLOATS[storage]), name)
            self.dense[name] = self.tensors[name].astype(np.float64)
            return name
        # The codes that pad the last block are random too: nothing may depend on them.
        zero, blocks = 1 << BITS[storage] - 1, -(-columns // 32)
        codes = self.random.integers(0, 2 * zero, (rows, blocks, 32), np.uint8)
        signs = self.random.choice([-1, 1], (rows, blocks))
        scales = (signs * self.random.uniform(1, 2.5, signs.shape) * spread / zero).astype("f2")
        values = (codes.astype(np.float64) - zero) * scales[..., None]
        self.dense[name] = values.reshape(rows, -1)[:, :columns]
        self.store(codes[..., ::2] | codes[..., 1::2] << 4 if storage == "q4" else codes, name)
        self.store(scales, f"{name}.scales")
        return name

    def embed(self, vocabulary, width, storage="fp32", table="table"):
        self.matrix(table, vocabulary, width, storage)
        if storage in FLOATS:
            return self.op("Gather", self.widened(table), "input_ids", name="embed")
        flat = self.op("Reshape", table, self.store([vocabulary, -1]))
        inputs = (flat, "input_ids", self.widened(f"{table}.scales"))
        settings = {"bits": BITS[storage], "block_size": 32, "gather_axis": 0, "quantize_axis": 1}
        rows = self.op("GatherBlockQuantized", *inputs, name="embed", **settings)
        if width % 32 == 0:
            return rows
        bounds = (self.store([bound]) for bound in (0, width, -1))
        return self.op("Slice", rows, *bounds, name="unpad")

    def linear(self, name, x, inputs, outputs, storage="fp32", bias=False, weight=None, **extra):
        weight = self.matrix(weight or f"{name}.weight", outputs, inputs, storage)
        if storage in FLOATS:
            flipped = self.op("Transpose", self.widened(weight), perm=[1, 0])
            y = self.op("MatMul", x, flipped, name=name)
        else:
            settings = {"K": inputs, "N": outputs, "bits": BITS[storage], "block_size": 32}
            scales = self.widened(f"{weight}.scales")
            y = self.op("MatMulNBits", x, weight, scales, name=name, **settings, **extra)
        return self.op("Add", y, self.vector(f"{name}.bias", outputs, 0, storage)) if bias else y

    def norm(self, name, x, size, epsilon=1e-3, storage="fp32"):
        scale = self.vector(f"{name}.weight", size, 1, storage)
        return self.op("SimplifiedLayerNormalization", x, scale, name=name, epsilon=epsilon)

    def add_and_norm(self, name, a, b, size, storage="fp32"):
        scale, outputs = self.vector(f"{name}.weight", size, 1, storage), [name, "", "", name + "+"]
        kind = "SkipSimplifiedLayerNormalization"
        return self.op(kind, a, b, scale, name=name, outputs=outputs, epsilon=1e-3), outputs[3]

    def layer_norm(self, name, x, size, bias=True):
        biases = [self.vector(f"{name}.bias", size)] * bias
        gain = self.vector(f"{name}.weight", size, 1)
        return self.op("LayerNormalization", x, gain, *biases, name=name, epsilon=1e-3)

    def times(self, x, factor):
        return self.op("Mul", x, self.store(np.float32(factor)))

    def capped(self, x, cap):
        return self.times(self.op("Tanh", self.times(x, 1 / cap)), cap)

    def head_norm(self, name, x, heads, size):
        x = self.norm(name, self.op("Reshape", x, self.store([0, -1, size])), size)
        return self.op("Reshape", x, self.store([0, -1, heads * size]), name=f"{name}.join")

    def silu(self, x):
        return self.op("Mul", x, self.op("Sigmoid", x))

    def tables(self, positions, pairs):
        angles = np.outer(np.arange(positions), 100.0 ** -(np.arange(pairs) / pairs))
        return [self.store(f(angles).astype(np.float32), f.__name__) for f in (np.cos, np.sin)]

    def attention(self, name, q, k, v, heads, kv_heads, size, tables=(), **attributes):
        cache = [1, kv_heads, "past", size]
        past = [self.input(f"past.{name}.{part}", TensorProto.FLOAT, cache) for part in "kv"]
        last = self.input("last", TensorProto.INT32, [1])
        total = self.input("total", TensorProto.INT32, [])
        outputs = [name, f"{name}.keys", f"{name}.values"]
        self.outputs += outputs[1:]
        attributes |= {"num_heads": heads, "kv_num_heads": kv_heads, "do_rotary": int(bool(tables))}
        inputs = (q, k, v, *past, last, total, *tables)
        return self.op("GroupQueryAttention", *inputs, name=name, outputs=outputs, **attributes)

    def finish(self, value):
        self.op("Identity", value, name="logits")
        return self

    def model(self):
        outputs = [helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in self.outputs]
        tensors = [numpy_helper.from_array(array, name) for name, array in self.tensors.items()]
        graph = helper.make_graph(self.nodes.values(), "G", self.inputs.values(), outputs, tensors)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets)

    def save(self, folder, name="model", **json_files):
        """Write a bundle, with no manifest."""
        path = folder / "onnx" / f"{name}.onnx"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".onnx_data").unlink(missing_ok=True)
        onnx.save(self.model(), path, save_as_external_data=True, location=f"{path.name}_data")
        for stem, content in json_files.items():
            (folder / f"{stem}.json").write_text(json.dumps(content))
        return folder

    def reference(self, ids, **given):
        """onnxruntime's logits, [tokens, vocabulary], from the graph as it is written."""
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        session = onnxruntime.InferenceSession(self.model().SerializeToString(), options)
        feeds = {
            "input_ids": np.array([ids], np.int64),
            "position_ids": np.arange(len(ids))[None],
            "attention_mask": np.ones([1, len(ids)], np.int64),
            "last": np.array([len(ids) - 1], np.int32),
            "total": np.array(len(ids), np.int32),
        } | given
        for found in session.get_inputs():
            if found.name.startswith("past."):
                feeds[found.name] = np.zeros([1, found.shape[1], 0, found.shape[3]], np.float32)
        return session.run(["logits"], {name: feeds[name] for name in self.inputs})[0][0]


def decoder(
    *,
    storage="fp32",
    vocabulary=200,
    hidden=64,
    inner=96,
    layers=2,
    heads=4,
    kv_heads=2,
    head_size=16,
    positions=512,
    rotated=None,
    rotary="fused",
    interleaved=0,
    bias=False,
    head_norms=False,
    tied=False,
    windows=None,
    scale=None,
    accuracy_level=None,
    softcap=None,
    seed=0,
    graph=Graph,
):
    """A Llama, with random weights large enough that errors of position and masking show."""
    g = graph(seed)
    tables = g.tables(positions, (rotated or head_size) // 2) if rotary else ()

    def linear(name, x, inputs, outputs, bias=bias, weight=None):
        return g.linear(
            name, x, inputs, outputs, storage, bias, weight, accuracy_level=accuracy_level
        )

    def positioned(name, x, count):
        y = linear(name, x, hidden, count * head_size)
        if head_norms:
            y = g.head_norm(f"{name}_norm", y, count, head_size)
        if rotary != "node":
            return y
        ids = g.input("position_ids", TensorProto.INT64, [1, "tokens"])
        settings = {"num_heads": count, "rotary_embedding_dim": rotated or head_size}
        settings |= {"interleaved": interleaved, "name": f"{name}_rotary"}
        return g.op("RotaryEmbedding", y, ids, *tables, **settings)

    residual = g.embed(vocabulary, hidden, storage)
    x = g.norm("norm", residual, hidden, storage=storage)
    for i in range(layers):
        q, k = positioned(f"q{i}", x, heads), positioned(f"k{i}", x, kv_heads)
        v = linear(f"v{i}", x, hidden, kv_heads * head_size)
        settings = {"scale": scale, "local_window_size": windows[i] if windows else -1}
        settings |= {"softcap": softcap}
        if rotary == "fused":
            settings |= {"tables": tables, "rotary_interleaved": interleaved}
        x = g.attention(f"attention{i}", q, k, v, heads, kv_heads, head_size, **settings)
        x = linear(f"o{i}", x, heads * head_size, hidden)
        x, residual = g.add_and_norm(f"middle{i}", residual, x, hidden, storage)
        gate, up = linear(f"gate{i}", x, hidden, inner), linear(f"up{i}", x, hidden, inner)
        x = linear(f"down{i}", g.op("Mul", g.silu(gate), up), inner, hidden)
        x, residual = g.add_and_norm(f"end{i}", residual, x, hidden, storage)
    return g.finish(linear("head", x, hidden, vocabulary, False, "table" if tied else None))


def lookup(table):
    """A model whose logits after token t are row t of `table`."""
    g = Graph()
    return g.finish(g.op("Gather", g.store(np.asarray(table, np.float32)), "input_ids"))


def tokens(count, vocabulary=200, seed=0):
    return np.random.default_rng([seed, count]).integers(0, vocabulary, count).tolist()


def error(found, expected):
    """The largest difference, relative to the largest expected value."""
    assert found.shape == expected.shape
    return np.abs(found - expected).max() / np.abs(expected).max()


def logits_of(folder, ids, **options):
    with Engine.load(folder, **{"threads": 2} | options) as engine:
        return engine.logits(ids)


def plan_of(folder):
    return json.loads((folder / "plan.json").read_text())
