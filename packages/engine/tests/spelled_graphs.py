"""Decoders in ai.onnx operators alone, and rotary tables that a graph computes or picks from."""

import numpy as np
from engine_graphs import BITS, Graph, decoder
from onnx import TensorProto

AXES = [0, 0, 1, 1, 1, 2, 2, 2]


class Spelled(Graph):
    """Each node has constants of its own, so that a test may change one node at a time."""

    def norm(self, name, x, size, epsilon=1e-3, storage="fp32"):
        squares = self.op("Pow", x, self.store(np.float32(2)))
        mean = self.op("ReduceMean", squares, self.store([-1]), keepdims=1)
        size_of_x = self.op("Sqrt", self.op("Add", mean, self.store(np.float32(epsilon))))
        gain = self.vector(f"{name}.weight", size, 1, storage)
        return self.op("Mul", self.op("Div", x, size_of_x), gain, name=name)

    def embed(self, vocabulary, width, storage="fp32", table="table"):
        if storage not in BITS:
            return super().embed(vocabulary, width, storage, table)
        self.matrix(table, vocabulary, width, storage)
        flat = self.reshaped("input_ids", -1)
        codes = self.op("Cast", self.op("Gather", table, flat, name="embed"), to=TensorProto.FLOAT)
        if storage == "q4":
            pairs = self.reshaped(codes, 0, 0, 16, 1)
            high = self.op("Floor", self.times(pairs, 1 / 16))
            low = self.op("Sub", pairs, self.times(high, 16))
            codes = self.reshaped(self.op("Concat", low, high, axis=3), 0, 0, 32)
        levels = self.op("Sub", codes, self.store(np.float32(2 ** BITS[storage] / 2), "zero"))
        scales = self.reshaped(self.op("Gather", self.widened(f"{table}.scales"), flat), 0, 0, 1)
        sizes = self.op("Shape", "input_ids"), self.store([-(-width // 32) * 32])
        rows = self.op("Reshape", self.op("Mul", levels, scales), self.op("Concat", *sizes, axis=0))
        bounds = (self.store([bound]) for bound in (0, width, -1))
        return self.op("Slice", rows, *bounds) if width % 32 else rows

    def add_and_norm(self, name, a, b, size, storage="fp32"):
        total = self.op("Add", a, b, name=f"{name}+")
        return self.norm(name, total, size, storage=storage), total

    def positions(self):
        return self.input("position_ids", TensorProto.INT64, [1, "tokens"])

    def unsqueezed(self, x, *axes):
        return self.op("Unsqueeze", x, self.store(axes))

    def reshaped(self, x, *shape):
        return self.op("Reshape", x, self.store(shape))

    def angles(self, table):
        return self.op("Gather", table, self.row_numbers())

    def row_numbers(self):
        return self.shared("rows", self.positions)

    def shared(self, name, make):
        if name not in vars(self):
            vars(self)[name] = make()
        return vars(self)[name]

    def rotated(self, x, size, tables):
        pairs = self.pairs
        cos, sin = (self.unsqueezed(self.angles(table), 2) for table in tables)
        sizes = [pairs, pairs, size - 2 * pairs][: 2 + (size > 2 * pairs)]
        a, b, *rest = parts = [f"{x}.{i}" for i in range(len(sizes))]
        self.op("Split", x, self.store(sizes), outputs=parts, axis=-1)
        first = self.op("Sub", self.op("Mul", a, cos), self.op("Mul", b, sin))
        second = self.op("Add", self.op("Mul", b, cos), self.op("Mul", a, sin))
        return self.op("Concat", first, second, *rest, axis=-1)

    def tables(self, positions, pairs):
        self.pairs = pairs
        return super().tables(positions, pairs)

    def visible(self, window):
        mask = self.input("attention_mask", TensorProto.INT64, [1, "total"])
        rank = self.op("CumSum", mask, self.store(1))
        first = self.op("Neg", self.op("Shape", self.positions(), start=-1))
        new = self.op("Slice", rank, first, self.store([2**63 - 1]), self.store([1]))
        distance = self.op("Sub", self.unsqueezed(new, 1, 2, 4), self.unsqueezed(rank, 1, 2, 3))
        unmasked = self.unsqueezed(self.op("Cast", mask, to=TensorProto.BOOL), 1, 2, 3)
        earlier = self.op("GreaterOrEqual", distance, self.store(0), name=f"causal{window}")
        causal = self.op("And", earlier, unmasked)
        if window < 0:
            return causal
        return self.op("And", causal, self.op("Less", distance, self.store(window)))

    def attention(self, name, q, k, v, heads, kv_heads, size, tables=(), **settings):
        def split(x, count, tables=()):
            x = self.reshaped(x, 0, 0, count, size)
            return self.rotated(x, size, tables) if tables else x

        def cached(part, x):
            past = self.input(f"past.{name}.{part}", TensorProto.FLOAT, [1, kv_heads, "past", size])
            x = self.op("Concat", past, self.op("Transpose", x, perm=[0, 2, 1, 3]), axis=2)
            return self.unsqueezed(x, 2)

        q = self.times(split(q, heads, tables), settings["scale"] or size**-0.5)
        q = self.reshaped(q, 0, 0, kv_heads, heads // kv_heads, size)
        q = self.op("Transpose", q, perm=[0, 2, 3, 1, 4])
        k = self.op("Transpose", cached("k", split(k, kv_heads, tables)), perm=[0, 1, 2, 4, 3])
        scores = self.op("MatMul", q, k)
        scores = self.capped(scores, settings["softcap"]) if settings["softcap"] else scores
        visible = self.visible(settings["local_window_size"])
        scores = self.op("Where", visible, scores, self.store(np.float32(-65504), "filler"))
        mixed = self.op("MatMul", self.op("Softmax", scores), cached("v", split(v, kv_heads)))
        mixed = self.op("Transpose", mixed, perm=[0, 3, 1, 2, 4])
        return self.op("Reshape", mixed, self.store([0, 0, heads * size]), name=name)


class LongRope(Spelled):
    """Computed tables: 20 rows with the short factors, then the long ones."""

    def tables(self, positions, pairs):
        def ramp(rows, base):
            steps = self.op("Range", *(self.store(np.float32(n)) for n in (0, rows, 1)))
            frequencies = self.store(base ** -(np.arange(pairs, dtype=np.float32) / pairs))
            return self.op("Mul", self.unsqueezed(steps, 1), frequencies)

        self.pairs, angles = pairs, self.op("Concat", ramp(20, 30), ramp(positions, 900), axis=0)
        return [self.times(self.op(wave, angles), 1.2) for wave in ("Cos", "Sin")]

    def row_numbers(self):
        def shifted():
            last = self.op("ReduceMax", self.positions(), keepdims=0)
            long = self.op("GreaterOrEqual", last, self.store(20))
            offset = self.op("Where", long, self.store(20), self.store(0))
            return self.op("Add", self.positions(), offset)

        return self.shared("rows", shifted)


class ThreeAxes(Spelled):
    def positions(self):
        return self.input("position_ids", TensorProto.INT64, [3, 1, "tokens"])

    def angles(self, table):
        def by_axis():
            last = self.op("Transpose", self.positions(), perm=[1, 2, 0])
            return self.op("Gather", last, self.store(AXES, "axes"), axis=2)

        rows = self.shared("rows", by_axis)
        picked = self.op("GatherElements", table, self.reshaped(rows, -1, self.pairs), axis=0)
        return self.op("Reshape", picked, self.op("Shape", rows))


def spelled(graph=Spelled, **settings):
    return decoder(graph=graph, **settings)
