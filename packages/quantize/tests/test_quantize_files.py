"""Several modes in one call, loose output files, and command lines of transformers.js's script."""

import json
import shlex
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from quantize_graphs import attributes, contents, decoder, error, linear, normal, run
from typer.testing import CliRunner

from modelkiln.contract import Bundle, InputError, OutputError, UnsupportedError, onnx_wire
from modelkiln.contract.command import make_app
from modelkiln.quantize import files, pipeline, quantize
from modelkiln.quantize.commands import COMMANDS

X = normal(3, 64)
SUFFIXES = {"q8": "quantized"} | {m: m for m in ("fp16", "int8", "uint8", "q4", "q4f16", "bnb4")}


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return linear(normal(32, 64)).save(Path("in/model.onnx"), external=False)


@pytest.fixture(scope="module")
def typed():
    app = make_app("", COMMANDS)
    return lambda line: CliRunner().invoke(app, shlex.split(line))


def test_the_scripts_own_command_line(typed, source):
    for name in ("encoder_model", "model_head"):
        linear(normal(32, 64)).save(Path(f"in/{name}.onnx"), external=False)
    before = contents(Path("in"))
    line = (
        f"--input_folder in --output_folder in --modes {' '.join(SUFFIXES)} --per_channel "
        "--reduce_range true --block_size 16 --is_symmetric False --accuracy_level 1 "
        "--quant_type 0 --op_block_list Conv Resize --json"
    )
    done = typed(line)
    assert done.exit_code == 0, done.output
    assert [report["mode"] for report in json.loads(done.stdout)] == list(SUFFIXES)
    made = {f"{Path(name).stem}_{suffix}.onnx" for name in before for suffix in SUFFIXES.values()}
    assert contents(Path("in")).keys() == before.keys() | made
    assert contents(Path("in")).items() >= before.items()
    for suffix in SUFFIXES.values():
        assert error(run(f"in/model_{suffix}.onnx", x=X), run(source, x=X)) < 0.15
    node = onnx.load("in/model_q4.onnx").graph.node[-1]
    assert (len(node.input), attributes(node)["accuracy_level"]) == (4, 1)
    assert attributes(onnx.load("in/model_bnb4.onnx").graph.node[-1])["quant_type"] == 0

    again = typed("--input-folder in --output-folder in --mode q4")
    assert "Quantized already, so left as they are: encoder_model_bnb4.onnx" in again.stderr
    assert contents(Path("in")).keys() == before.keys() | made
    assert len(onnx.load("in/model_q4.onnx").graph.node[-1].input) == 3


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("in -o out --mode q8 --mode q4", {"mode": ["q8", "q4"]}),
        ("--modes=q8 q4,fp16 in -oout", {"mode": ["q8", "q4", "fp16"]}),
        ("in --op_block_list Conv -o out Add", {"op_block_list": [("Add", "Conv")]}),
        (
            "-o out --op_block_list Conv Add in --modes q8 q4",
            {"op_block_list": [("Add", "Conv")] * 2},
        ),
        ("-o out --modes q8 q4 --per_channel in", {"per_channel": [True, None]}),
        ("in -o out --mode q8 --per_channel=false", {"per_channel": [False]}),
        ("in -o out --no_is_symmetric", {"is_symmetric": [False]}),
        ("in -o out --is-symmetric 1", {"is_symmetric": [True]}),
        ("in --eval -o out", {"evaluate": [True], "eval_file": [None]}),
        ("--eval in -o out", {"evaluate": [True], "eval_file": [None]}),
        ("--eval text in -o out", {"eval_file": [Path("text")]}),
        ("-o out --eval text --modes q8 q4 in", {"eval_file": [Path("text")] * 2}),
        ("-o out --modes q4 fp16 -- in", {"mode": ["q4", "fp16"], "evaluate": [False] * 2}),
        ("in -o out --min-sqnr -3 --override a=b=q4", {"overrides": [(("a=b", "q4"),)]}),
    ],
)
def test_words_reach_their_options(typed, monkeypatch, line, expected):
    Path("text").touch()
    calls = []
    monkeypatch.setattr(pipeline, "run_modes", lambda *given, flat: calls.append(given) or [])
    done = typed(line)
    assert done.exit_code == 0, done.output
    ((source, output, modes, _),) = calls
    assert (source, output) == (Path("in"), Path("out"))
    assert {key: [getattr(settings, key) for settings in modes] for key in expected} == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("in", "needs -o or --output_folder"),
        ("-o out --modes q4 fp16", "needs SOURCE or --input_folder"),
        ("in --input_folder in -o out", "Give only one"),
        ("in -o out --modes q4 q5", "no mode 'q5'"),
        ("in -o out --mode q8 --per_channel=maybe", "--per_channel"),
        ("in -o out --modes", "--modes"),
        ("in -o out --eval absent.txt", "absent.txt, which does not exist"),
        ("in extra -o out", "extra"),
        ("in -o out --blocksize=16", "--blocksize"),
        ("--input_folder in/model.onnx -o out", "is a file"),
    ],
)
def test_a_wrong_line_ends_with_status_2(typed, line, message):
    done = typed(line)
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr
    assert not Path("out").exists()


def test_modes_together_are_the_modes_one_by_one():
    model = decoder().save(Path("decoder/model.onnx"))
    modes = {"q4": {"head_bits": 4}, "q8": {"per_channel": True}, "q8w": {}}
    together = quantize(model, "together", list(modes), head_bits=4, per_channel=True)
    for mode, options in modes.items():
        apart = quantize(model, "apart", mode, **options)
    assert contents(together.path) == contents(apart.path)
    assert list(together.graphs) == ["q4", "q8w", "quantized"]


@pytest.mark.parametrize("flat", [False, True])
def test_q8_is_listed_by_its_suffix_and_found_by_either_name(flat):
    result = quantize("in", "out", "q8", flat=flat)
    (graph,) = Path("out").rglob("model_quantized.onnx")
    assert result.parts == {"model": {"quantized": graph}}
    assert result.graphs == {"quantized": graph}
    for name in ("q8", "quantized"):
        assert result.graph(name) == result.parts["model"][name] == result.graphs.get(name) == graph
    assert "q4" not in result.graphs


@pytest.mark.parametrize("flat", [False, True])
def test_a_mode_that_fails_publishes_none(flat):
    huge = linear(normal(8, 64) * 1e7).save(Path("huge/model.onnx"))
    with pytest.raises(UnsupportedError, match="too large for 4-bit"):
        quantize(huge, "new/out", ["uint8", "q4"], flat=flat)
    assert not Path("new").exists()
    before = contents(quantize("in", "out", ["uint8", "q4"], flat=flat).path)
    with pytest.raises(UnsupportedError):
        quantize(huge, "out", ["uint8", "q4"], flat=flat)
    assert contents(Path("out")) == before


def test_an_onnx_name_is_one_file(typed, source):
    done = typed("in -o small.onnx")
    assert done.stdout.startswith(f"small.onnx: {Path('small.onnx').stat().st_size / 1e3:.1f} kB")
    assert sorted(map(str, Path().iterdir())) == ["in", "small.onnx"]
    np.testing.assert_array_equal(run("small.onnx", x=X), run(quantize("in", "out").graph(), x=X))
    result = quantize(source, "small.onnx", "q8w")
    assert isinstance(result, Bundle)
    assert result.graph() == Path("small.onnx")
    assert error(run("small.onnx", x=X), run(source, x=X)) < 0.01
    with pytest.raises(InputError, match="can hold one graph"):
        quantize(source, "small.onnx", ["q4", "q8w"])


def test_a_file_too_large_for_a_protobuf_gets_its_data_beside_it(monkeypatch, source):
    with monkeypatch.context() as patch:
        patch.setattr(files, "save_inline", partial(files.save_inline, limit=1000))
        Path("big.onnx_data").write_text("mine")
        with pytest.raises(OutputError, match=r"big\.onnx_data would be replaced"):
            quantize(source, "big.onnx", "q8w")
        Path("big.onnx_data").unlink()
        for _ in range(2):
            quantize(source, "big.onnx", "q8w")
    assert Path("big.onnx_data").stat().st_size >= 32 * 64
    assert error(run("big.onnx", x=X), run(source, x=X)) < 0.01
    quantize(source, "big.onnx", "q8w")
    assert not Path("big.onnx_data").exists()


@pytest.mark.parametrize("mode", [*SUFFIXES, "q8w"])
def test_no_mode_puts_a_graph_over_2_gib_in_one_protobuf(monkeypatch, mode):
    limit, serialize = 20_000, ir.serde.serialize_model

    def limited(model):
        proto = serialize(model)
        assert proto.ByteSize() < limit
        return proto

    graph, x = linear(normal(256, 256)), normal(3, 256)
    graph.opset = 9 if mode == "q8" else graph.opset  # which is raised first
    large = graph.save(Path("large/model.onnx"))
    monkeypatch.setattr(onnx_wire, "PROTOBUF_LIMIT", limit)
    monkeypatch.setattr(ir.serde, "serialize_model", limited)
    written = quantize(large, "out", mode, flat=True).graph()
    assert written.stat().st_size < limit < Path(f"{written}_data").stat().st_size
    assert error(run(written, x=x), run(large, x=x)) < 0.15


def test_loose_files_replace_nothing_of_anyone_elses(source):
    Path("in/model_q4.onnx").write_bytes(source.read_bytes())
    Path("notes.onnx").write_text("mine")
    before = contents(Path())
    with pytest.raises(OutputError, match=r"model_q4\.onnx would be replaced"):
        quantize("in", "in", ["fp16", "q4"], flat=True)
    with pytest.raises(OutputError, match=r"notes\.onnx would be replaced"):
        quantize("in", "notes.onnx")
    with pytest.raises(OutputError, match="is the source"):
        quantize("in", source)
    with pytest.raises(OutputError, match="is a file"):
        quantize("in", "notes.onnx", flat=True)
    assert contents(Path()) == before
