"""Each fusion where it applies and where it must not. Either way the logits are onnxruntime's."""

import pytest
from engine_graphs import Graph, decoder, error, logits_of, plan_of, tokens
from onnx import TensorProto

from modelkiln.engine import Engine

WIDTH = 40


class Sketch(Graph):
    """A graph in which every value has the same width."""

    def __init__(self):
        super().__init__()
        self.x = self.embed(200, WIDTH)

    def lin(self, name, x=None, storage="fp32", **options):
        return self.linear(name, x or self.x, WIDTH, WIDTH, storage, **options)

    def rms(self, x=None):
        return self.norm(f"norm{len(self.nodes)}", x or self.x, WIDTH, epsilon=0.01)

    def add(self, a, b):
        return self.op("Add", a, b)

    def mul(self, a, b):
        return self.op("Mul", a, b)

    def gelu(self, x, form="none"):
        return self.op("Gelu", x, approximate=form)

    def centred(self, x=None, bias=True):
        return self.layer_norm(f"norm{len(self.nodes)}", x or self.x, WIDTH, bias)

    def sigmoid(self, x):
        return self.op("Sigmoid", x)


def outline(folder):
    """The plan's operations. A linear is its modules, joined by `|` if gated, else by `,`."""

    def name(op):
        if op["kind"] not in ("linear", "map", "norm"):
            return op["kind"]
        name = ("|" if op.get("gated") else ",").join(op.get("modules", [op["kind"]]))
        before = "norm>" * (op["kind"] == "linear" and "norm" in op)
        after = [op.get("activation"), "scale" * ("scale" in op), "cap" * ("cap" in op)]
        return before + ">".join([name, *filter(None, after)]) + "+" * ("b" in op)

    return " ".join(map(name, plan_of(folder)["ops"]))


CASES = {
    "gate": (lambda g: g.mul(g.silu(g.lin("g")), g.lin("u")), "g|u>silu"),
    "gate, operands swapped": (
        lambda g: g.mul(g.lin("u"), g.mul(g.sigmoid(y := g.lin("g")), y)),
        "g|u>silu",
    ),
    "gate with one bias": (lambda g: g.mul(g.silu(g.lin("g")), g.lin("u", bias=True)), "g|u>silu"),
    "gate of one weight twice": (
        lambda g: g.mul(g.silu(g.lin("g", weight="w")), g.lin("u", weight="w")),
        "g|u>silu",
    ),
    "gate with norm and residual": (
        lambda g: g.add(g.x, g.mul(g.silu(g.lin("g", n := g.rms())), g.lin("u", n))),
        "norm>g|u>silu+",
    ),
    "gate of a gate": (
        lambda g: g.mul(g.silu(g.mul(g.silu(g.lin("g")), g.lin("u"))), g.lin("v")),
        "g|u>silu map>silu v multiply",
    ),
    "gate times a gate": (
        lambda g: g.mul(g.silu(g.lin("f")), g.mul(g.silu(g.lin("g")), g.lin("u"))),
        "f>silu g|u>silu multiply",
    ),
    "gate read elsewhere": (
        lambda g: g.mul(g.mul(g.silu(y := g.lin("g")), g.lin("u")), y),
        "g,u map>silu multiply multiply",
    ),
    "up read elsewhere": (
        lambda g: g.mul(g.mul(g.silu(g.lin("g")), y := g.lin("u")), y),
        "g>silu u multiply multiply",
    ),
    "silu read elsewhere": (
        lambda g: g.mul(g.mul(y := g.silu(g.lin("g")), g.lin("u")), y),
        "g>silu u multiply multiply",
    ),
    "sigmoid read elsewhere": (
        lambda g: g.mul(g.mul(g.mul(y := g.lin("g"), s := g.sigmoid(y)), g.lin("u")), s),
        "g,u sigmoid multiply multiply multiply",
    ),
    "sigmoid of something else": (
        lambda g: g.mul(g.mul(g.mul(y := g.lin("g"), g.sigmoid(g.x)), g.lin("u")), y),
        "g,u sigmoid multiply multiply multiply",
    ),
    "sigmoid, not silu": (
        lambda g: g.mul(g.sigmoid(g.lin("g")), g.lin("u")),
        "g,u sigmoid multiply",
    ),
    "gate and up of different inputs": (
        lambda g: g.mul(g.silu(g.lin("g")), g.lin("u", g.sigmoid(g.x))),
        "g>silu sigmoid u multiply",
    ),
    "gate and up in different storage": (
        lambda g: g.mul(g.silu(g.lin("g", storage="q4")), g.lin("u", storage="q8")),
        "g>silu u multiply",
    ),
    "residual": (lambda g: g.add(g.x, g.lin("a", bias=True)), "a+"),
    "residual, operands swapped": (lambda g: g.add(g.lin("a"), g.x), "a+"),
    "residual made after the linear": (lambda g: g.add(g.lin("a"), g.sigmoid(g.x)), "sigmoid a+"),
    "sum of two linears": (lambda g: g.add(g.lin("a"), g.lin("b")), "a b+"),
    "two residuals on one linear": (lambda g: g.add(g.x, g.add(g.x, g.lin("a"))), "a+ add"),
    "update read elsewhere": (lambda g: g.mul(g.add(g.x, y := g.lin("a")), y), "a add multiply"),
    "linear added to itself": (lambda g: g.add(y := g.lin("a"), y), "a add"),
    "siblings, one with a bias": (
        lambda g: g.mul(g.mul(g.lin("a"), g.lin("b", bias=True)), g.lin("c")),
        "a,b,c multiply multiply",
    ),
    "siblings in mixed storage": (
        lambda g: g.mul(g.mul(g.lin("a"), g.lin("b", storage="bf16")), g.lin("c")),
        "a,c b multiply multiply",
    ),
    "siblings of a sibling": (
        lambda g: g.mul(g.mul(g.lin("a"), g.lin("c", y := g.lin("b"))), g.lin("d", y)),
        "a,b c,d multiply multiply",
    ),
    "sibling as input and residual": (
        lambda g: g.add(g.lin("c", g.rms(g.lin("a"))), g.sigmoid(g.lin("b"))),
        "a,b sigmoid norm>c+",
    ),
    "norm": (lambda g: g.lin("a", g.rms()), "norm>a"),
    "norm before linears in mixed storage": (
        lambda g: g.mul(g.lin("a", n := g.rms()), g.lin("b", n, "q4")),
        "norm>a norm>b multiply",
    ),
    "two norms of one value": (
        lambda g: g.mul(g.lin("a", g.rms()), g.lin("b", g.rms())),
        "norm>a norm>b multiply",
    ),
    "norm of a norm": (lambda g: g.lin("a", g.rms(g.rms())), "norm norm>a"),
    "norm read elsewhere": (lambda g: g.mul(g.lin("a", n := g.rms()), n), "norm a multiply"),
    "norm as the residual": (lambda g: g.add(g.lin("a", n := g.rms()), n), "norm a+"),
    "norm over heads": (lambda g: g.lin("a", g.head_norm("n", g.x, 4, 10)), "norm a"),
    "norm as the logits": (lambda g: g.rms(g.lin("a")), "a norm"),
    "only the sum of an add and norm": (
        lambda g: g.add_and_norm("n", g.x, g.lin("a"), WIDTH)[1],
        "a+",
    ),
    "plain arithmetic": (
        lambda g: g.add(g.mul(s := g.sigmoid(g.x), s), g.add(g.x, g.x)),
        "sigmoid multiply add add",
    ),
    "GELU gate": (lambda g: g.mul(g.gelu(g.lin("g")), g.lin("u")), "g|u>gelu_erf"),
    "fast GELU gate": (lambda g: g.mul(g.lin("u"), g.op("FastGelu", g.lin("g"))), "g|u>gelu_tanh"),
    "plain GELU": (lambda g: g.gelu(g.lin("a", bias=True), "tanh"), "a>gelu_tanh"),
    "two activations": (lambda g: g.silu(g.gelu(g.lin("a"))), "a>gelu_erf map>silu"),
    "both sides activated": (
        lambda g: g.mul(g.silu(g.lin("g")), g.gelu(g.lin("u"))),
        "g>silu u>gelu_erf multiply",
    ),
    "scaled gate": (
        lambda g: g.mul(g.times(g.silu(g.lin("g")), 3), g.lin("u")),
        "g>silu>scale u multiply",
    ),
    "scaled update": (lambda g: g.add(g.x, g.times(g.lin("a", bias=True), 0.22)), "a>scale+"),
    "scaled sum": (lambda g: g.times(g.add(g.x, g.lin("a")), -2), "a+ map>scale"),
    "scale before an activation": (
        lambda g: g.gelu(g.times(g.lin("a"), 2)),
        "a>scale map>gelu_erf",
    ),
    "scaled sibling": (lambda g: g.mul(g.times(g.lin("a"), 2), g.lin("b")), "a>scale b multiply"),
    "scaled embedding": (lambda g: g.lin("a", g.times(g.x, 8)), "a"),
    "scaled embedding read elsewhere": (lambda g: g.add(g.times(g.x, 8), g.x), "map>scale add"),
    "soft cap": (lambda g: g.capped(g.lin("a", g.rms()), 1.5), "norm>a>scale>cap"),
    "soft cap alone": (lambda g: g.capped(g.sigmoid(g.x), 0.5), "sigmoid map>scale>cap"),
    "two soft caps": (
        lambda g: g.capped(g.capped(g.lin("a"), 2), 1.5),
        "a>scale>cap map>scale>cap",
    ),
    "tanh of tanh": (lambda g: g.op("Tanh", g.op("Tanh", g.lin("a"))), "a>cap map>cap"),
    "tanh times 0": (
        lambda g: g.add(g.x, g.times(g.op("Tanh", g.lin("a")), 0)),
        "a>cap map>scale add",
    ),
    "LayerNorm": (lambda g: g.lin("a", g.centred()), "norm>a"),
    "LayerNorm alone, without a bias": (lambda g: g.centred(bias=False), "norm"),
    "add and LayerNorm": (
        lambda g: g.op(
            "SkipLayerNormalization", g.x, g.lin("a"), g.vector("w", WIDTH), g.vector("b", WIDTH)
        ),
        "a+ norm",
    ),
    "norm of an update": (
        lambda g: g.lin("b", g.add(g.x, g.rms(g.lin("a")))),
        "a norm+ b",
    ),
    "through a Cast": (
        lambda g: g.add(g.x, g.op("Cast", g.lin("a"), to=TensorProto.FLOAT)),
        "a+",
    ),
    "bias first, through Identity": (
        lambda g: g.add(g.vector("bias", WIDTH), g.op("Identity", g.lin("a"))),
        "a",
    ),
}


@pytest.mark.parametrize(("compute", "expected"), CASES.values(), ids=CASES)
def test_fusion(built, compute, expected):
    graph = Sketch()
    folder = built(graph.finish(compute(graph)))
    assert error(logits_of(folder, tokens(11)), graph.reference(tokens(11))) < 1e-5
    assert outline(folder) == f"select embed {expected}"


def test_linears_that_round_their_inputs_differently_stay_apart(built):
    g = Sketch()
    gate, up = g.lin("g", storage="q4", accuracy_level=4), g.lin("u", storage="q4")
    g.finish(g.mul(g.silu(gate), up))
    assert outline(built(g)) == "select embed u g>silu multiply"
    assert outline(built(g, activations="float")) == "select embed g|u>silu"


def test_a_llama_layer_is_four_linears(built):
    layer = "norm>q{0},k{0},v{0} rotary rotary attention {1}o{0}+ norm>gate{0}|up{0}>silu down{0}+"
    expected = f"embed {layer.format(0, '')} {layer.format(1, 'select ')} norm>head"
    assert outline(built(decoder(storage="q4", bias=True))) == expected


def test_deeper_models_need_no_more_buffers(built):
    shallow, deep = (plan_of(built(decoder(layers=n)))["buffer_widths"] for n in (2, 6))
    assert shallow == deep


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs(built, seed):
    """Values shared at random, so that fusions, buffers and the selection of rows interact."""
    g = Sketch()
    values = [g.x]

    def pick():
        return values[-min(g.random.geometric(0.45), len(values))]

    def linear(x):
        storage = g.random.choice(["fp32", "fp32", "fp32", "q4"])
        return g.lin(f"linear{len(g.nodes)}", x, storage, bias=g.random.random() < 0.3)

    def attention():
        q, k, v = (g.rms(pick()) for _ in range(3))
        return g.attention(f"attention{len(g.nodes)}", linear(q), k, linear(v), 5, 5, 8)

    makers = [
        lambda: linear(pick()),
        lambda: g.rms(pick()),
        lambda: g.add(pick(), pick()),
        lambda: g.add(pick(), linear(pick())),
        lambda: g.mul(pick(), g.sigmoid(pick())),
        lambda: g.mul(g.silu(linear(x := g.rms(pick()))), linear(x)),
        lambda: g.centred(pick()),
        lambda: g.add(pick(), g.rms(pick())),
        lambda: g.gelu(pick()),
        lambda: g.times(pick(), 0.7),
        lambda: g.capped(pick(), 2),
        attention,
    ]
    for _ in range(16):
        values.append(g.random.choice(makers)())
    g.finish(g.add(values[-1], g.add(values[-2], values[-3])))
    expected = g.reference(tokens(11))
    with Engine.load(built(g, kv_dtype="fp32"), threads=2) as engine:
        assert error(engine.logits(tokens(11)), expected) < 1e-4
        assert engine.generate(tokens(11), max_tokens=1).token_ids == [expected[-1].argmax()]
