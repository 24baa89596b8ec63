"""The report, --eval and its limits, against figures worked out here with stock onnxruntime."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from gptq_graphs import LENGTH, WORDS, add_tokenizer, language_model
from onnx import TensorProto
from quantize_graphs import INT64, Graph, contents, error, linear, normal, run, session
from typer.testing import CliRunner

from modelkiln.contract import DamagedFileError, InputError, LimitError
from modelkiln.contract.command import make_app
from modelkiln.quantize import quantize
from modelkiln.quantize.commands import COMMANDS
from modelkiln.quantize.running.decoder import Decoder

W, X = normal(48, 64), normal(40, 64, seed=1)
IDS = np.random.default_rng(0).integers(WORDS, size=9 * LENGTH)


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("x.npz", x=X)
    return linear(W).save(Path("in/model.onnx"))


@pytest.fixture(scope="module")
def typed():
    app = make_app("", COMMANDS)
    return lambda line: CliRunner().invoke(app, shlex.split(line))


@pytest.fixture
def reported(typed):
    def report(line):
        done = typed(f"{line} --threads 1 --json")
        assert done.exit_code == 0, done.stderr
        return json.loads(done.stdout, parse_constant=pytest.fail)["parts"]["model"]

    return report


@pytest.fixture
def speaker():
    add_tokenizer(folder := language_model(Path("lm")))
    Path("text.txt").write_text(" ".join(f"w{n}" for n in IDS))
    return folder


@pytest.mark.parametrize("mode", ["q4 --accuracy-level 0", "q8w", "bnb4", "uint8", "fp16"])
def test_the_weight_error_is_that_of_the_written_graph(mode, reported, source):
    part = reported(f"in -o out --mode {mode}")
    # One row at a time, so that rounding the activations changes nothing.
    running = session(part["graph"])
    rows = [running.run(None, {"x": row[None]})[0] for row in np.eye(64, dtype=np.float32)]
    assert part["weight_error"] == pytest.approx(error(np.concatenate(rows), W.T), rel=0.01)
    assert part["weight_sqnr_db"] == pytest.approx(-20 * np.log10(part["weight_error"]))
    assert [layer["name"] for layer in part["layers"]] == ["w"]
    for key, graph in (("bytes_before", source), ("bytes_after", Path(part["graph"]))):
        assert part[key] == sum(f.stat().st_size for f in graph.parent.glob(f"{graph.name}*"))
    assert "eval" not in part


@pytest.mark.parametrize("option", ["", "--per_channel"])
def test_what_onnxruntime_quantized_is_reported_too(option, reported):
    graph, weights = Graph(), {"W": normal(2, 32, 16), "R": normal(2, 32, 8)}
    stored = (graph.store(name, values) for name, values in weights.items())
    x = graph.input("x", ["steps", 1, 16])
    graph.output(graph.op("LSTM", x, *stored, hidden_size=8, direction="bidirectional"))
    graph.save(Path("lstm/model.onnx"))
    part = reported(f"lstm -o out --mode int8 {option}")
    assert (part["weights"], part["skipped"]) == ([{"bits": 8, "role": "LSTM", "count": 2}], {})
    for layer, values in zip(part["layers"], weights.values(), strict=True):
        steps = np.abs(values).max(2 if option else None) / 127
        assert layer["weight_error"] == pytest.approx(np.sqrt(np.mean(steps**2) / 12), rel=0.25)


def test_the_sqnr_of_given_inputs(typed, reported, source):
    part = reported("in -o out --eval x.npz")
    sqnr = -20 * np.log10(error(run(part["graph"], x=X), run(source, x=X)))
    assert part["eval"]["sqnr_db"] == pytest.approx(sqnr, abs=0.01)
    assert "kl" not in part["eval"]
    text = typed("in -o out --eval x.npz").stdout
    for line in ("4 bits: 1 linear weight", "weight error: ", f"SQNR {sqnr:.1f} dB", "40 samples"):
        assert line in text


def test_a_language_model_is_scored_on_the_second_half_of_eight_windows(reported, speaker):
    part = reported("lm -o out --eval text.txt")
    ids, half = IDS[: 8 * LENGTH].reshape(8, LENGTH), LENGTH // 2
    p, q = (run(graph, input_ids=ids)[:, half:] for graph in ("lm/model.onnx", part["graph"]))
    p, q = (x - np.log(np.exp(x.astype(float)).sum(-1, keepdims=True)) for x in (p, q))
    chosen = [np.take_along_axis(x[:, :-1], ids[:, half + 1 :, None], 2) for x in (p, q)]
    expected = {
        "kl": (np.exp(p) * (p - q)).sum(-1).mean(),
        "top1_agreement": (p.argmax(-1) == q.argmax(-1)).mean(),
        "source_perplexity": np.exp(-chosen[0].mean()),
        "perplexity": np.exp(-chosen[1].mean()),
    }
    assert expected["kl"] > 1e-4
    assert {key: part["eval"][key] for key in expected} == pytest.approx(expected, rel=1e-3)
    np.savez("ids.npz", input_ids=ids)
    assert reported("lm -o out --eval ids.npz")["eval"]["kl"] == part["eval"]["kl"]
    # Scales are folded into the rows of up0, but not of gate0. They must not count as error.
    layers = {layer["name"]: layer["result_sqnr_db"] for layer in part["layers"]}
    assert layers["up0"] == pytest.approx(layers["gate0"], abs=2.5)


def test_without_a_file(reported, speaker):
    coarse, fine = (reported(f"lm -o out --mode {mode} --eval")["eval"] for mode in ("q4", "q8w"))
    assert "that the source model wrote" in coarse["data"]
    assert 0 < 20 * fine["kl"] < coarse["kl"]
    assert 18 < reported("in -o other --eval")["eval"]["sqnr_db"] < 25


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_start_token_outside_the_vocabulary_gives_way_to_the_end_token(reported, speaker):
    """GPT2Config has 50256 for it, whatever the size of the vocabulary."""
    found = []
    for start in (50256, 1, 2):
        change_config(speaker, bos_token_id=start, eos_token_id=1)
        found.append(reported("lm -o out --eval")["eval"]["kl"])
    assert found[0] == found[1] != found[2]


def test_windows_must_have_the_length_that_the_graph_fixes(reported, speaker):
    model = onnx.load(speaker / "model.onnx")
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 8
    onnx.save(model, speaker / "model.onnx")
    np.savez("exact.npz", input_ids=IDS[:32].reshape(4, 8))
    np.savez("long.npz", input_ids=IDS[:32].reshape(2, 16))
    assert "4 windows of 8 tokens" in reported("lm -o out --eval exact.npz")["eval"]["data"]
    with pytest.raises(InputError, match=r"long\.npz has windows of 16 tokens.* exactly 8"):
        quantize("lm", "out", evaluate="long.npz")


@pytest.mark.parametrize("options", [{"evaluate": "text.txt"}, {"method": "gptq"}])
def test_a_context_that_is_no_number_is_named(speaker, options):
    change_config(speaker, n_positions="long")
    with pytest.raises(DamagedFileError, match=r"n_positions .* not 'long'"):
        quantize("lm", "out", **options)


def test_sampling_through_a_cache_follows_the_models_odds():
    """The next token is the number of tokens in the cache, or by one chance in four 0."""
    graph, odds = Graph(), np.full((8, 8), -50, np.float32)
    odds[range(8), range(8)], odds[:, 0] = np.log(3), 0
    ids = graph.op("Cast", graph.input("input_ids", ["batch", "tokens"], INT64), to=1)
    past = graph.input("past_key_values.0.key", ["batch", 1, "past", 1])
    new = graph.op("Unsqueeze", ids, graph.store("axes", [1, 3]))
    present = graph.op("Concat", past, new, axis=2, out="present.0.key")
    count = graph.op("Shape", present, start=2, end=3)
    places = graph.op("Expand", count, graph.op("Shape", ids))
    graph.op("Gather", graph.store("odds", odds), places, out="logits")
    path = graph.output("logits").output(present).save(Path("counter.onnx"))
    sampled = Decoder(path, 1).sample(np.zeros((200, 2), int), 8, seed=0)[:, 2:]
    assert ((sampled == np.arange(2, 8)) | (sampled == 0)).all()
    assert (sampled == 0).mean() == pytest.approx(0.25, abs=0.04)


def test_the_page_plots_each_layer_and_needs_nothing_else(reported):
    graph = Graph()
    x = graph.op("MatMul", graph.input("x", ["rows", 64]), graph.store("a", W.T), module="<b>&")
    graph.output(graph.op("MatMul", x, graph.store("b", W))).save(Path("two/model.onnx"))
    part = reported("two -o out --eval x.npz")
    page = Path(part["eval"]["page"])
    html = page.read_text()
    assert "<td>&lt;b&gt;&amp;</td>" in html
    assert not re.search(r"<b>&|<script|src=|url\(|//", html)
    heights = [float(y) for y in re.findall(r'cy="([\d.]+)"', html)]
    errors = [one[key] for key in ("weight_sqnr_db", "result_sqnr_db") for one in part["layers"]]
    assert np.corrcoef(heights, errors)[0, 1] > 0.999
    quantize("two", "out", "q8w")
    assert page.exists()
    quantize("two", "out", "q4")
    assert not page.exists()


@pytest.mark.parametrize(
    ("model", "limit", "figure"), [("lm", "max_kl", "kl"), ("in", "min_sqnr", "sqnr_db")]
)
def test_a_limit_that_is_passed_publishes_nothing(model, limit, figure, typed, reported, speaker):
    reached, flag = reported(f"{model} -o out --eval")["eval"][figure], limit.replace("_", "-")
    strict, loose = (reached * f for f in ((0.99, 1.01) if limit == "max_kl" else (1.01, 0.99)))
    before = contents(Path())
    for output in ("out", "new"):
        done = typed(f"{model} -o {output} --modes q8w q4 --{flag} {strict}")
        assert (done.exit_code, done.stdout) == (2, "")
        assert f"--{flag} {strict:g}" in " ".join(done.stderr.split())
    assert contents(Path()) == before
    assert quantize(model, "new", **{limit: loose}).graph().exists()


def test_a_result_that_is_nan_passes_no_limit():
    graph, weight = Graph(), np.ones((32, 2), np.float32)
    weight[:, 1] = 1.001  # which 4 bits cannot tell from the other
    y = graph.op("MatMul", graph.input("x", ["rows", 32]), graph.store("w", weight))
    gap = graph.op("Sub", graph.op("ReduceMax", y), graph.op("ReduceMin", y))
    graph.output(graph.op("Sqrt", graph.op("Sub", gap, graph.store("c", np.float32(0.0315)))))
    np.savez("ones.npz", x=np.ones((1, 32)))
    with pytest.raises(LimitError, match="under --min-sqnr -100"):
        quantize(graph.save(Path("nan.onnx")), "out", evaluate="ones.npz", min_sqnr=-100)


def test_what_cannot_be_measured_is_refused(speaker):
    graph = linear(W)
    graph.outputs = []
    graph.output(graph.op("ArgMax", "y"), TensorProto.INT64).save(Path("classes.onnx"))
    np.savez("zeros.npz", x=0 * X)
    np.savez("wide.npz", x=normal(4, 65))
    np.savez("padded.npz", input_ids=IDS, attention_mask=IDS > 9)
    Path("short.txt").write_text("w1 w2")
    for model, options, message in [
        ("in", {"max_kl": 1}, "--max-kl is for language models"),
        ("classes.onnx", {"min_sqnr": 1}, "has no float output"),
        ("in", {"evaluate": "zeros.npz", "min_sqnr": 1}, "nothing to compare"),
        ("in", {"evaluate": "wide.npz"}, r"as float32 \[4, 65\], but the model takes x"),
        ("in", {"evaluate": "text.txt"}, "would be read as text"),
        ("in", {"evaluate": "lm"}, "holds no image"),
        ("lm", {"evaluate": "x.npz"}, "should hold input_ids"),
        ("lm", {"evaluate": "padded.npz"}, "no padding"),
        ("lm", {"evaluate": "short.txt"}, "holds 2 tokens"),
        ("lm", {"evaluate": "in"}, "measured on text"),
    ]:
        with pytest.raises(InputError, match=message):
            quantize(model, "out", **options)
    assert not Path("out").exists()


@pytest.mark.parametrize("mode", ["q4", "q8"])
def test_one_channel_1000_times_the_rest_is_reported_and_can_stay_float(mode, typed, reported):
    x, weight = X.copy(), W.copy()
    x[:, 5] *= 1000
    weight[:, 5] = 0
    np.savez("loud.npz", x=x)
    source, line = linear(weight).save(Path("in.onnx")), f"in.onnx -o out --mode {mode} --eval"
    rounded = reported(f"{line} loud.npz")
    assert rounded["eval"]["sqnr_db"] < 6
    assert 500 < rounded["layers"][0]["input_outlier"] < 2000
    assert "input_outlier" not in reported(f"{line} x.npz")["layers"][0]
    remedy = re.search("For float activations add (.*)", typed(f"{line} loud.npz").stdout)[1]
    kept = reported(f"{line} loud.npz {remedy}")
    assert error(run(kept["graph"], x=x), run(source, x=x)) < 0.1
    assert "input_outlier" not in kept["layers"][0]
