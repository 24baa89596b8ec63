"""Dividing graphs. The library here is NumPy; tests/flow has the compiled ones."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from modelkiln.contract.errors import (
    DamagedFileError,
    InputError,
    RunnerError,
    UnsupportedError,
)
from modelkiln.contract.onnx_files import load_model
from modelkiln.contract.operator_library import Operator, OperatorLibrary
from modelkiln.contract.sessions import Session

X = np.linspace(-2, 2, 64, dtype=np.float32).reshape(2, 32)
W = np.random.default_rng(0).standard_normal((32, 32), np.float32)


class Direct(Operator):
    def __call__(self, inputs, outputs):
        return [self.function(*inputs)]


class Library(OperatorLibrary):
    def __init__(self, declines=None, **functions):
        self.path, self.declines, self.functions, self.offers = (
            Path("x.so"),
            declines,
            functions,
            [],
        )

    def has(self, name):
        return name in self.functions

    def bind(self, name, inputs, attributes):
        self.offers.append((inputs, attributes))
        return self.declines or Direct(name, self.functions[name], None)


def parsed(body, outputs="float[n, 32] y", functions="", **stored):
    header = '<ir_version: 10, opset_import: ["": 21, "my.ops": 1]>'
    text = f"{header} graph (float[n, 32] x) => ({outputs}) {{ {body} }} {functions}"
    model = onnx.parser.parse_model(text)
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in stored.items())
    return model


def divided(model, **functions):
    """The session, once it has given what onnxruntime alone gives."""
    data = model.SerializeToString()
    session = Session(data, Library(**functions), threads=1)
    expected = onnxruntime.InferenceSession(data).run(None, {"x": X})
    for _ in range(2):
        for got, wanted in zip(session.run(None, {"x": X}), expected, strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-5)
    return session


def in_library(session):
    return [one.node for one in session.placement if one.function]


@pytest.mark.parametrize(
    ("body", "segments"),
    [
        ("y = Neg(x)", 0),
        ("a = Neg(x) b = Sin(a) c = Cos(b) y = Neg(c)", 1),
        # In the file's order these would be three.
        ("a = Sin(x) b = Neg(a) c = Cos(x) d = Neg(c) y = Add(b, d)", 2),
        ("a = Sin(x) b = Neg(x) c = Cos(b) y = Add(a, c)", 1),
        ("y = Add(b, a) b = Neg(a) a = Sin(x)", 2),
    ],
)
def test_the_fewest_segments(body, segments):
    session = divided(parsed(body), onnx_Neg=np.negative)
    assert session.segments == segments
    assert len(in_library(session)) == body.count("Neg")


def test_outputs_that_are_inputs_constants_or_read_again():
    outputs = "float[n, 32] a, float[n, 32] y, float[n, 32] x, float[32, 32] w, float[32, 32] v"
    model = parsed("a = Neg(x) y = Sin(a) v = Transpose(w)", outputs, w=W)
    session = divided(model, onnx_Neg=np.negative)
    assert [(port.name, port.type, port.shape) for port in session.get_inputs()] == [
        ("x", "tensor(float)", ["n", 32])
    ]
    np.testing.assert_array_equal(session.run(["a"], {"x": X}), [-X])


def test_a_node_of_constants_runs_once():
    calls = []
    body = "wide = Cast<to = 1>(w) v = Neg(wide) y = MatMul(x, v)"
    session = divided(parsed(body, w=W.astype("f2")), onnx_Neg=lambda w: calls.append(w) or -w)
    assert (len(calls), session.segments) == (1, 1)


def test_a_result_must_have_the_graphs_type():
    session = Session(parsed("y = Neg(x)").SerializeToString(), Library(onnx_Neg=np.signbit))
    with pytest.raises(RunnerError, match="returned bool, but the graph has y as float32"):
        session.run(None, {"x": X})


def test_a_random_node_is_no_constant():
    model = parsed("r = RandomNormalLike(w) y = Neg(r)", "float[32, 32] y", w=W)
    session = Session(model.SerializeToString(), Library(onnx_Neg=np.negative))
    assert not np.array_equal(session.run(None, {"x": X}), session.run(None, {"x": X}))


def test_subgraphs_read_outer_values_and_stay_in_onnxruntime():
    body = """a = Neg(x) y = If(c) <
        then_branch = yes () => (float[n, 32] t) { u = MatMul(a, w) t = Neg(u) },
        else_branch = no () => (float[n, 32] e) { e = Sin(x) }>"""
    session = divided(parsed(body, c=np.array(True), w=W), onnx_Neg=np.negative)
    assert in_library(session) == ["a"]
    assert [one.node for one in session.placement if one.reason == "it is in a subgraph"] == ["t"]


def test_outputs_that_are_left_out():
    body = """a = Neg(x) s = Unsqueeze(a, first)
        "", h = RNN<hidden_size = 32>(s, w, w) "", y = RNN<hidden_size = 32>(h, w, w)"""
    model = parsed(body, "float[1, n, 32] y", w=W[None] / 8, first=np.array([0]))
    assert divided(model, onnx_Neg=np.negative).segments == 1


def test_a_sequence_passes_between_segments():
    body = "a = Sin(x) s = SequenceConstruct(a) b = Neg(a) t = SequenceInsert(s, b) "
    model = parsed(body + "y = ConcatFromSequence<axis = 0>(t)", "float[m, 32] y")
    assert divided(model, onnx_Neg=np.negative).segments == 2


@pytest.mark.parametrize(
    ("extra", "function"),
    [({}, "onnx_Neg"), ({"my_ops_Flip": lambda x: -np.sin(x)}, "my_ops_Flip")],
)
def test_local_functions(extra, function):
    flip = '<domain: "my.ops", opset_import: ["": 21]> Flip (p) => (q) { s = Sin(p) q = Neg(s) }'
    session = divided(parsed("y = my.ops.Flip(x)", functions=flip), onnx_Neg=np.negative, **extra)
    assert [one.function for one in session.placement if one.function] == [function]


def test_external_weights_behind_links_and_in_an_ir_model(tmp_path):
    model = parsed("a = MatMul(x, w) b = Max(a, v) y = MatMul(b, w)", w=W, v=W[0])
    (tmp_path / "blobs").mkdir()
    onnx.save(
        model, tmp_path / "m.onnx", save_as_external_data=True, location="d", size_threshold=0
    )
    (tmp_path / "d").symlink_to((tmp_path / "d").rename(tmp_path / "blobs/0a1b"))
    library = Library(onnx_Max=np.maximum)
    graph = load_model(tmp_path / "m.onnx")
    for session in (Session(tmp_path / "m.onnx", library), Session(graph, library), Session(graph)):
        [y] = session.run(None, {"x": X})
        np.testing.assert_allclose(y, np.maximum(X @ W, W[0]) @ W, atol=1e-3)


def test_an_unknown_operator_with_no_declared_type():
    library = Library(my_ops_Sign=lambda x, _: np.sign(x).astype(np.int32))
    model = parsed('a = my.ops.Sign<gain = 2.0, how = "so">(x, "") y = Cast<to = 1>(a)')
    [y] = Session(model.SerializeToString(), library).run(None, {"x": X})
    np.testing.assert_array_equal(y, np.sign(X))
    facts = {"dtype": "float32", "shape": [-1, 32], "constant": False}
    assert library.offers == [([facts, None], {"gain": 2, "how": "so", "_opset": 1, "_outputs": 1})]


@pytest.mark.parametrize(
    ("library", "remedy"),
    [
        (None, "Give --so-library a library that has the function my_ops_Sign"),
        (Library(), "Add the function my_ops_Sign to x.so"),
        (Library("x is odd", my_ops_Sign=None), "my_ops_Sign does not take it either: x is odd"),
    ],
)
def test_an_operator_that_nobody_runs(library, remedy):
    with pytest.raises(UnsupportedError, match=f"The node y .* is a my.ops::Sign.*{remedy}"):
        Session(parsed("y = my.ops.Sign(x)").SerializeToString(), library)


def test_a_library_that_runs_nothing_is_said_aloud(caplog):
    divided(parsed("y = Neg(x)"), onnx_Sin=np.sin)
    divided(parsed("y = Neg(x)"), declines="x is odd", onnx_Neg=None)
    first, second = caplog.messages
    assert "No node of the graph runs in x.so" in first and "Neg: x is odd" in second


def test_mistakes(tmp_path):
    session = divided(parsed("y = Neg(x)"), onnx_Neg=np.negative)
    for feed in ({}, {"x": X, "z": X}, {"x": X.astype("f8")}, {"x": X[:, :3]}):
        with pytest.raises(InputError, match="x"):
            session.run(None, feed)
    with pytest.raises(InputError, match="no output 'z'"):
        session.run(["z"], {"x": X})
    with pytest.raises(RunnerError, match="onnxruntime failed"):
        divided(parsed("y = Neg(x)")).run(None, {"x": X[0]})
    with pytest.raises(UnsupportedError, match=r"no 'abacus' execution provider. It has: .*cpu"):
        Session(b"", provider="abacus")
    (tmp_path / "cut.onnx").write_bytes(parsed("y = Neg(x)", w=W).SerializeToString()[:999])
    with pytest.raises(DamagedFileError, match="truncated"):
        Session(tmp_path / "cut.onnx")
    with pytest.raises(InputError, match="does not exist"):
        OperatorLibrary.load(tmp_path / "absent.so")
    (tmp_path / "build.toml").touch()
    with pytest.raises(InputError, match="Run `modelkiln native build"):
        OperatorLibrary.load(tmp_path)
