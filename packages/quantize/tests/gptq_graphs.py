"""Small models to calibrate, in plain operators."""

import json

import numpy as np
from onnx import TensorProto, helper
from quantize_graphs import FLOAT, INT64, Graph, normal, session

WORDS, WIDTH, INNER, LENGTH = 96, 64, 128, 24


def correlated(count, width, seed):
    """Inputs with a few strong directions, as activations have. Every seed shares them."""
    return normal(count, 8, seed=seed) @ normal(8, width) + 0.2 * normal(count, width, seed=seed)


def network(dtype=np.float32, gains=(1, 1, 1)):
    """Residual blocks of two Gemms, each block's output times its gain."""
    graph, kind = Graph(), helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    x = graph.input("x", ["rows", WIDTH], kind)

    def stored(name, *shape, seed, gain=1):
        return graph.store(name, (normal(*shape, seed=seed) * gain / 8).astype(dtype))

    for n, gain in enumerate(gains):
        up, bias = stored(f"up{n}", INNER, WIDTH, seed=n), stored(f"bias{n}", INNER, seed=n)
        inner = graph.op("Gemm", x, up, bias, transB=1, alpha=0.5, beta=2.0, module=f"up{n}")
        down = stored(f"down{n}", INNER, WIDTH, seed=n + 9, gain=gain)
        x = graph.op("Add", x, graph.op("Gemm", graph.op("Relu", inner), down, module=f"down{n}"))
    return graph.output(x, kind)


def behind_if(graph):
    """As a merged decoder: both branches read the outer weights, and an input chooses."""
    outer = Graph()
    outer.inputs, outer.tensors = list(graph.inputs), graph.tensors
    branch = helper.make_graph(graph.nodes, "branch", [], graph.outputs)
    flag = outer.input("flag", [1], TensorProto.BOOL)
    return outer.output(outer.op("If", flag, out="y", then_branch=branch, else_branch=branch))


def language_model(folder, tied=True, batch="batch"):
    """Two gated layers. A running sum stands in for attention."""
    graph = Graph()
    spread = np.exp(0.7 * normal(WIDTH))
    table = graph.store("table", correlated(WORDS, WIDTH, 5) / 8)
    x = graph.op("Gather", table, graph.input("input_ids", [batch, "tokens"], INT64))

    def project(name, x, columns, rows):
        weight = normal(columns, rows, seed=sum(name.encode())) / np.float32(columns**0.5)
        return graph.op("MatMul", x, graph.store(name, weight), module=name)

    def norm(name, x, gain=spread):
        return graph.op("LayerNormalization", x, graph.store(name, gain))

    for n in range(2):
        mixed = graph.op("CumSum", norm(f"first{n}", x), graph.store("axis", np.int64(1)))
        x = graph.op("Add", x, project(f"o{n}", graph.op("Tanh", mixed), WIDTH, WIDTH))
        normed = norm(f"second{n}", x)
        gate, up = (project(f"{name}{n}", normed, WIDTH, INNER) for name in ("gate", "up"))
        gated = graph.op("Mul", graph.op("Sigmoid", gate), up)
        x = graph.op("Add", x, project(f"down{n}", gated, INNER, WIDTH))
    head = table if tied else graph.store("head", correlated(WORDS, WIDTH, 6) / 8)
    x = norm("last", x, np.ones(WIDTH, np.float32))
    graph.op("MatMul", x, graph.op("Transpose", head), out="logits", module="lm_head")
    graph.output("logits", FLOAT).save(folder / "model.onnx")
    config = {"architectures": ["TinyForCausalLM"], "bos_token_id": 1, "n_positions": LENGTH}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def add_tokenizer(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))


def divergence(exact, rough):
    """Mean KL between two graphs in stock onnxruntime, on ids that neither has seen."""
    feed = {"input_ids": np.random.default_rng(99).integers(WORDS, size=(32, LENGTH))}
    p, q = (session(path).run(["logits"], feed)[0].astype(np.float64) for path in (exact, rough))
    p, q = (x - np.log(np.exp(x).sum(-1, keepdims=True)) for x in (p, q))
    return (np.exp(p) * (p - q)).sum(-1).mean()
