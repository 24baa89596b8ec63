"""`exec`, and engines of graphs that are no decoder. tests/flow has those with a library."""

import json
import shutil

import numpy as np
import onnx
import pytest
from engine_graphs import decoder, logits_of, tokens
from onnx import numpy_helper
from typer.testing import CliRunner
from usual_graphs import Usual

from modelkiln.contract.command import make_app
from modelkiln.contract.errors import InputError, UnsupportedError
from modelkiln.engine import Engine, build
from modelkiln.engine.commands import COMMANDS

random = np.random.default_rng(0)
W, X = random.standard_normal((32, 16), "f"), random.standard_normal((3, 32), "f")


def save(path, signature="(float[n, 32] x, int8[1] k) => (float[n, 16] y)", body=None):
    body = body or "h = MatMul(x, w) s = Cast<to = 1>(k) y = Mul(h, s)"
    text = f'<ir_version: 10, opset_import: ["": 21]> graph {signature} {{ {body} }}'
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(numpy_helper.from_array(W, "w"))
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=True, location=f"{path.stem}.weights")
    return path


@pytest.fixture
def execute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "bundle/onnx/model.onnx")

    def run(*arguments, status=0, **inputs):
        np.savez("in.npz", **inputs)
        words = ["exec", "--threads=1", *map(str, arguments), *["--inputs=in.npz"] * bool(inputs)]
        result = CliRunner().invoke(make_app("", COMMANDS), words, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.stderr if status else result.stdout

    return run


def saved(name):
    with np.load("out.npz") as archive:
        return archive[name]


def test_ones(execute):
    text = execute("--model_path", "bundle/onnx/model.onnx", "--runs=3", "--provider=CPU")
    assert "output y: float32 [1, 16]" in text and "(median of 2)" in text
    assert "onnxruntime: 1 MatMul, 1 Cast, 1 Mul" in text
    report = json.loads(execute("bundle", "--shape", "n=5", "--json"))
    assert report["outputs"]["y"]["shape"] == [5, 16] and report["seconds"]["first_run"] > 0
    np.testing.assert_allclose(report["outputs"]["y"]["first"], W.sum(0)[:8], atol=1e-4)


def test_inputs_take_the_graphs_types_and_the_rest_are_ones(execute):
    execute("bundle", "-oout.npz", x=X.astype("f8"), k=[2])
    np.testing.assert_allclose(saved("y"), X @ W * 2, atol=1e-4)
    execute("bundle", "-oout.npz", x=X)
    np.testing.assert_allclose(saved("y"), X @ W, atol=1e-4)


def test_odd_outputs(execute, tmp_path):
    signature = "(float[2] x, string[1] t) => (float[2] file, string[1] u, seq(float[2]) s)"
    save(tmp_path / "odd.onnx", signature, "file = Log(x) u = Identity(t) s = SequenceConstruct(x)")
    text = execute("odd.onnx", "--json", "-oout.npz", x=[-1.0, 1.0], t=["é"])
    outputs = json.loads(text, parse_constant=pytest.fail)["outputs"]
    assert outputs["file"]["first"] == ["nan", 0] and outputs["file"]["not_finite"] == 1
    assert saved("u").tolist() == ["é"] and saved("s.0").tolist() == [-1, 1]


def test_strings(execute, tmp_path):
    save(tmp_path / "text.onnx", "(string[n] t) => (string[n] u)", "u = Identity(t)")
    execute("text.onnx", "-oout.npz", t=["é".encode(), b"c"])
    assert saved("u").tolist() == ["é", "c"]
    assert "not UTF-8" in execute("text.onnx", status=2, t=[b"\xff"])
    assert "string, cannot take" in execute("text.onnx", status=2, t=[1])


@pytest.mark.parametrize(
    ("signature", "message"),
    [
        ("(bfloat16[2] x) => (bfloat16[2] y)", "x is bfloat16"),
        ("(seq(float[2]) x) => (seq(float[2]) y)", "x is no tensor"),
    ],
)
def test_inputs_that_an_npz_cannot_hold(execute, tmp_path, signature, message):
    save(tmp_path / "odd.onnx", signature, "y = Identity(x)")
    assert message in execute("odd.onnx", status=2)


@pytest.mark.parametrize(
    ("arguments", "inputs", "message"),
    [
        ((), {}, "Name one engine"),
        (("absent",), {}, "absent does not exist"),
        (("bundle",), {"z": X}, "names 'z', but the graph's inputs are"),
        (("bundle",), {"x": X[:, :5]}, "the shape [3, 5]"),
        (("bundle",), {"k": [0.5]}, "int8, cannot take"),
        (("bundle",), {"k": [300]}, "int8, cannot take"),
        (("bundle",), {"x": np.full((1, 32), 1e300)}, "float32, cannot take"),
        (("bundle", "--shape=n=5"), {"x": X}, "--shape makes n 5, but x is given as [3, 32]"),
        (("bundle", "--mode=q4"), {}, "has no q4 graph"),
        (("bundle", "--runner=cpu"), {}, "--runner does not apply"),
        (("bundle", "--provider=abacus"), {}, "no 'abacus' execution provider"),
        (("bundle", "-oin.npz"), {}, "exec did not write it"),
    ],
)
def test_mistakes(execute, arguments, inputs, message):
    assert message in execute(*arguments, status=2, **inputs)


@pytest.mark.parametrize("source", ["net/onnx/model.onnx", "net/encoder.onnx", "net.onnx"])
def test_an_engine_of_a_graph(execute, tmp_path, source):
    save(tmp_path / source)
    build(source.split("/")[0], "engine")
    shutil.rmtree("net", ignore_errors=True)
    (tmp_path / "net.weights").unlink(missing_ok=True)
    (tmp_path / "engine").rename("moved")
    execute("moved", "-oout.npz", x=X)
    np.testing.assert_allclose(saved("y"), X @ W, atol=1e-4)
    with pytest.raises(UnsupportedError, match="modelkiln exec moved"):
        Engine.load("moved")
    next(tmp_path.glob("moved/graph/*.weights")).write_bytes(bytes(W.nbytes))
    assert "has changed" in execute("moved", status=2)


def test_settings_of_decoders_are_refused(execute, tmp_path):
    with pytest.raises(InputError, match="max_input_len does not apply"):
        build("bundle", "engine", max_input_len=64)
    with pytest.raises(UnsupportedError):
        build("bundle", "engine", backend="native")
    assert not (tmp_path / "engine").exists()


def test_a_decoder_as_an_engine_and_as_a_graph(execute, tmp_path):
    bundle, ids = decoder().save(tmp_path / "llama"), tokens(5)
    expected = logits_of(build(bundle, "engine"), ids)
    for model, lengths in (("engine", {}), (bundle, {"last": [4], "total": 5})):
        execute(model, "-oout.npz", input_ids=[ids], **lengths)
        np.testing.assert_allclose(saved("logits"), [expected], atol=1e-3)
    assert "output logits: float32 [1, 1, 200]" in execute("engine")
    padded = execute("engine", status=2, input_ids=[[1, 2]], attention_mask=[[0, 1]])
    assert "without padding" in padded
    assert "to `modelkiln build`" in execute("engine", "--so-library=x.so", status=2)


@pytest.mark.parametrize("kind", ["graph", "decoder"])
def test_a_provider_that_the_manifest_asks_for_in_vain_names_that_file(execute, tmp_path, kind):
    source = "bundle" if kind == "graph" else decoder(graph=Usual, layers=1).save(tmp_path / kind)
    path = build(source, tmp_path / "engine", backend="onnxruntime") / "modelkiln.json"
    path.write_text(path.read_text().replace("CPUExecutionProvider", "abacus"))
    message = execute("engine", status=2)
    assert "engine/modelkiln.json" in message and "no 'abacus' execution provider" in message
    assert "CPUExecutionProvider" in execute("engine", "--provider=cpu")
    assert "modelkiln.json" not in execute("engine", "--provider=abacus", status=2)
