"""Every form of MatMulNBits and GatherBlockQuantized that lowers, against stock onnxruntime."""

import itertools

import numpy as np
import onnxruntime
import pytest
from engine_graphs import BITS, FLOATS, Graph, decoder, error, logits_of, tokens

from modelkiln.contract.errors import DamagedFileError, UnsupportedError
from modelkiln.engine.plan import PLAN, WEIGHTS, Blocks, Plan
from modelkiln.engine.unpacking import read_rows

EXACT = {"activations": "float", "kv_dtype": "fp32"}
ODD = {"hidden": 72, "inner": 300, "vocabulary": 203, "heads": 3, "kv_heads": 1, "layers": 1}
FORMS = [
    ("q4", Blocks(16, "fp16", True)),
    ("q8", Blocks(16, "fp32")),
    ("q4", Blocks(32, "fp32")),
    ("q4", Blocks(32, "fp16", True)),
    ("q8", Blocks(64, "fp16", True)),
    ("q4", Blocks(128, "fp32", True)),
    ("q4", Blocks(256)),
    ("q8", Blocks()),
    ("q4", Blocks()),
]


def skip_if_onnxruntime_misreads(form):
    """As a table of `ODD`'s width, which has an odd number of blocks."""
    release = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
    if release < (1, 27) and form[0] == "q4" and form[1].zero_points:
        pytest.skip("before 1.27, GatherBlockQuantized overlooks the padding of 4-bit zero points")


def with_forms(*forms):
    """A kind of graph whose matrices take these forms in turn. A bias is MatMulNBits' own."""
    turns, chosen = itertools.cycle(forms), {}

    class Blocked(Graph):
        def operands(self, name, rows, columns):
            if name not in chosen:
                chosen[name] = next(turns)
                self.blocked(name, rows, columns, *chosen[name])
            storage, blocks = chosen[name]
            zeros = f"{name}.zeros" if blocks.zero_points else ""
            settings = {"bits": BITS[storage], "block_size": blocks.size}
            return (self.widened(f"{name}.scales"), zeros), settings

        def blocked(self, name, rows, columns, storage, blocks):
            middle, shape = 1 << BITS[storage] - 1, (rows, -(-columns // blocks.size))
            codes = self.random.integers(0, 2 * middle, (*shape, blocks.size), np.uint8)
            zeros = self.random.integers(middle // 2, 3 * middle // 2, shape, np.uint8)
            scales = self.random.normal(0, 2 / middle / columns**0.5, shape)
            scales = self.tensors[
                self.store(scales.astype(FLOATS[blocks.scales]), f"{name}.scales")
            ]
            centre = zeros[..., None] if blocks.zero_points else middle
            values = (codes.astype(np.float64) - centre) * scales[..., None]
            self.dense[name] = values.reshape(rows, -1)[:, :columns]
            if storage == "q4":
                zeros = np.pad(zeros, [(0, 0), (0, shape[1] % 2)])
                codes, zeros = (x[..., ::2] | x[..., 1::2] << 4 for x in (codes, zeros))
            self.store(codes, name)
            self.store(zeros, f"{name}.zeros")

        def embed(self, vocabulary, width, storage):
            inputs, settings = self.operands("table", vocabulary, width)
            flat = self.op("Reshape", "table", self.store([vocabulary, -1]))
            settings |= {"gather_axis": 0, "quantize_axis": 1, "name": "embed"}
            rows = self.op("GatherBlockQuantized", flat, "input_ids", *inputs, **settings)
            return self.op("Slice", rows, *(self.store([bound]) for bound in (0, width, -1)))

        def linear(self, name, x, inputs, outputs, storage, bias, weight, **extra):
            weight = weight or f"{name}.weight"
            given, settings = self.operands(weight, outputs, inputs)
            given += ("", self.vector(f"{name}.bias", outputs)) if bias else ()
            settings |= {"K": inputs, "N": outputs, "name": name}
            return self.op("MatMulNBits", x, weight, *given, **settings, **extra)

    return Blocked


@pytest.mark.parametrize(
    "form", FORMS[:-2], ids=lambda form: "-".join(map(str, (form[0], *form[1])))
)
def test_a_decoder_in_one_form_matches_onnxruntime_and_is_fused_as_any_other(built, form):
    skip_if_onnxruntime_misreads(form)
    graph = decoder(graph=with_forms(form), tied=True, bias=True, **ODD)
    folder, ids = built(graph, **EXACT), tokens(20)

    assert error(logits_of(folder, ids), graph.reference(ids)) < 1e-5
    embed, *linears = (op for op in Plan.read(folder / PLAN).ops if op.modules)
    assert [len(op.modules) for op in linears] == [3, 1, 2, 1, 1]
    assert {(op.weight.storage, op.weight.blocks) for op in linears} == {form}
    assert embed.weight == linears[-1].weight


def test_each_matrix_may_have_a_form_of_its_own(built):
    skip_if_onnxruntime_misreads(FORMS[0])
    graph = decoder(graph=with_forms(*FORMS), **ODD | {"layers": 2})
    ids = tokens(20)
    expected = graph.reference(ids)

    assert error(logits_of(built(graph, **EXACT), ids), expected) < 1e-5
    assert 1e-5 < error(logits_of(built(graph, activations="int8"), ids), expected) < 0.05


def test_siblings_that_share_a_form_stay_one_linear(built):
    four, eight = FORMS[-1], FORMS[-2]
    plan = Plan.read(built(decoder(graph=with_forms(four, four, eight), layers=1)) / PLAN)

    linears = [op for op in plan.ops if op.kind == "linear"]
    assert [op.modules for op in linears[:2]] == [("q0", "v0"), ("k0",)]
    assert all(op.kind != "norm" for op in plan.ops)


@pytest.mark.parametrize("storage", [*FLOATS, None])
def test_unpacking_gives_the_graph_s_weights_back(built, storage):
    settings = {"storage": storage} if storage else {"graph": with_forms(*FORMS)}
    graph = decoder(**settings, **ODD)
    folder = built(graph)
    weights = memoryview((folder / WEIGHTS).read_bytes())

    for op in Plan.read(folder / PLAN).ops:
        if op.kind == "linear" and not op.gated:
            expected = np.vstack([graph.dense[f"{name}.weight"] for name in op.modules])
            rows = np.arange(len(expected) // 2, len(expected))
            found = read_rows(op.weight, weights, rows)
            np.testing.assert_array_equal(found, expected[rows].astype(np.float32))


@pytest.mark.parametrize("size", [0, 8, 48, 512])
def test_other_sizes_of_block_are_refused(built, size):
    graph = decoder(storage="q4", layers=1)
    graph.set("q0", block_size=size)
    with pytest.raises(UnsupportedError, match=f"'q0'.* blocks of {size}, not 16, 32, 64, 128 or"):
        built(graph)


def test_float_zero_points_and_scales_that_are_not_finite_are_refused(built):
    graph = decoder(graph=with_forms(FORMS[5]), layers=1)
    graph.tensors["v0.weight.scales"][3, 0] = np.inf
    with pytest.raises(DamagedFileError, match=r"'v0\.weight' hold NaN or infinity"):
        built(graph)
    graph.tensors["k0.weight.zeros"] = graph.tensors["k0.weight.scales"]
    with pytest.raises(UnsupportedError, match=r"'k0'.* zero points are not packed as uint8"):
        built(graph)
