"""Hand-built decoders with the inputs that exporters give them, and running commands in-process."""

import numpy as np
from engine_graphs import Graph, decoder
from onnx import TensorProto
from typer.testing import CliRunner

from modelkiln.contract.command import make_app
from modelkiln.engine.commands import COMMANDS


class Usual(Graph):
    """Takes `attention_mask` and `past_key_values.N.key`, and gives `present.N.key`."""

    head_axis = None  # a name for the cache's last axis, in place of its size

    def attention(self, name, q, k, v, heads, kv_heads, size, tables=(), **attributes):
        if "attention_mask" not in self.inputs:
            mask = self.input("attention_mask", TensorProto.INT64, ["batch", "total"])
            length = self.op("Gather", self.op("Shape", mask), self.store(np.int64(1)))
            self.op("Cast", length, to=TensorProto.INT32, name="total")
            self.op("Sub", "total", self.store(np.int32([1])), name="last")
        layer, shape = name.removeprefix("attention"), ["batch", kv_heads, "past", size]
        shape[3] = self.head_axis or size
        parts = [f"{layer}.{part}" for part in ("key", "value")]
        past = [self.input(f"past_key_values.{part}", TensorProto.FLOAT, shape) for part in parts]
        outputs = [name, *(f"present.{part}" for part in parts)]
        self.outputs += outputs[1:]
        attributes |= {"num_heads": heads, "kv_num_heads": kv_heads, "do_rotary": int(bool(tables))}
        inputs = (q, k, v, *past, "last", "total", *tables)
        return self.op("GroupQueryAttention", *inputs, name=name, outputs=outputs, **attributes)

    def reference(self, ids, **given):
        caches = {n: v for n, v in self.inputs.items() if n.startswith("past_")}
        for name, value in caches.items():
            heads = value.type.tensor_type.shape.dim[1].dim_value
            given[name] = np.zeros([1, heads, 0, 16], np.float32)
        return super().reference(ids, **given)


class Odd(Usual):
    """Has a node, "odd", that the native back end lacks."""

    def silu(self, x):
        return self.op("Softsign", x, name=None if "odd" in self.nodes else "odd")


def odd(graph=Odd, **options):
    return decoder(graph=graph, **{"layers": 1} | options)


def greedy(graph, prompt, count):
    """onnxruntime's answer with no cache: the whole sequence is read for each token."""
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(graph.reference(ids)[-1].argmax()))
    return ids[len(prompt) :]


def command(*arguments, status=0):
    result = CliRunner().invoke(make_app("", COMMANDS), list(map(str, arguments)))
    assert result.exit_code == status, (result.output, result.exception)
    return result
