"""Sources, destinations, refusals and the command."""

import json
import shutil
from itertools import product

import numpy as np
import pytest
from quantize_graphs import command, contents, decode, decoder, linear, normal

import modelkiln.quantize
from modelkiln.contract import DamagedFileError, InputError, OutputError, UnsupportedError
from modelkiln.contract.manifest import Manifest
from modelkiln.quantize import quantize


def make_bundle(folder, graph):
    graph.save(folder / "onnx/model.onnx")
    (folder / "config.json").write_text('{"model_type": "llama"}')
    (folder / "tokenizer.json").write_text("{}")
    Manifest.write(folder, "bundle", source={"model": "tiny"}, options={"dialect": "onnxruntime"})
    return folder


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[100] ^= 1
    path.write_bytes(data)


@pytest.fixture
def bundle(tmp_path):
    return make_bundle(tmp_path / "bundle", decoder())


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_public_names():
    assert modelkiln.quantize.__all__ == ["quantize"]


def test_the_output_stands_alone(bundle, out, tmp_path):
    before = contents(bundle)
    logits = decode(quantize(str(bundle), str(out)).graph())
    assert contents(bundle) == before
    shutil.rmtree(bundle)
    moved = out.rename(tmp_path / "moved")
    manifest = Manifest.read(moved, "bundle")
    graph = "onnx/model_q4.onnx"
    assert list(manifest.files) == ["config.json", graph, graph + "_data", "tokenizer.json"]
    for name in manifest.files:
        manifest.check_content(moved, name)
    assert manifest.source["origin"] == {"model": "tiny"}
    assert json.loads((moved / "config.json").read_text()) == {
        "model_type": "llama",
        "transformers.js_config": {"use_external_data_format": {"model_q4.onnx": 1}},
    }
    np.testing.assert_array_equal(decode(moved / graph), logits)


def test_threads_and_repeats_change_no_byte(tmp_path, monkeypatch, bundle):
    monkeypatch.setattr("modelkiln.quantize.blocks._CHUNK_VALUES", 512)
    first = contents(quantize(bundle, tmp_path / "a", threads=1).path)
    assert contents(quantize(bundle, tmp_path / "b", threads=5).path) == first
    assert contents(quantize(bundle, tmp_path / "a", threads=2).path) == first


def test_modes_gather_in_one_bundle(bundle, out):
    original = contents(bundle / "onnx")
    (bundle / "notes.txt").write_text("mine")
    for output, kept in ((out, set()), (bundle, {"fp32"})):
        quantize(bundle, output, "q8w")
        quantize(bundle, output)
        result = quantize(bundle, output, head_bits=4)
        assert result.graphs.keys() == {"q4", "q8w"} | kept
        made = result.manifest.options["quantized"]
        assert (made["q4"]["head_bits"], made["q8w"]["head_bits"]) == (4, 8)
    assert contents(bundle / "onnx") == original | contents(out / "onnx")
    assert (bundle / "notes.txt").read_text() == "mine"


def test_graphs_of_another_model_are_not_mixed_in(bundle, out, tmp_path):
    other = make_bundle(tmp_path / "other", decoder(seed=1))
    quantize(other, out, "q8w")
    assert quantize(bundle, out).graphs.keys() == {"q4"}
    before = contents(other)
    with pytest.raises(OutputError, match="another unquantized model"):
        quantize(bundle, other)
    assert contents(other) == before


def test_a_folder_of_links_without_a_manifest(bundle, out, tmp_path):
    snapshot = tmp_path / "snapshot"
    (snapshot / "onnx").mkdir(parents=True)
    for name in Manifest.read(bundle).files:
        (snapshot / name).symlink_to(bundle / name)
    quantize(snapshot, out)
    assert not any(path.is_symlink() for path in out.rglob("*"))
    assert contents(out / "onnx") == contents(quantize(bundle, tmp_path / "direct").path / "onnx")
    with pytest.raises(OutputError, match="modelkiln did not write it"):
        quantize(snapshot, snapshot)


@pytest.mark.parametrize("mode", ["q4", "q8w"])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *product(["table", "down.weight", "head.weight", "norm3"], [np.nan, -np.inf]),
        ("up.bias", np.nan),
    ],
)
def test_a_bad_weight_is_named_and_nothing_is_written(tmp_path, mode, value, name):
    graph = decoder(tied=False, bias=True)
    graph.tensors[name].flat[-3] = value
    source = make_bundle(tmp_path / "bad", graph)
    with pytest.raises(DamagedFileError, match=f"'{name}' holds NaN or infinity"):
        quantize(source, tmp_path / "new/out", mode)
    assert list(tmp_path.iterdir()) == [source]


def test_a_failure_leaves_the_earlier_output_whole(bundle, out, tmp_path):
    before = contents(quantize(bundle, out).path)
    source = linear(normal(8, 64) * 1e7).save(tmp_path / "huge/model.onnx")
    with pytest.raises(UnsupportedError, match=r"'w' holds values up to .* too large for 4-bit"):
        quantize(source, out)
    assert contents(out) == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bundle", "huge", "out"]


def test_damaged_sources_are_refused(bundle, out):
    data = bundle / "onnx/model.onnx_data"
    flip_a_bit(data)
    with pytest.raises(DamagedFileError, match="has changed"):
        quantize(bundle, out)
    data.write_bytes(data.read_bytes()[:-10])
    with pytest.raises(DamagedFileError, match="truncated"):
        quantize(bundle, out)
    assert not out.exists()


def test_a_damaged_graph_is_not_kept_under_a_new_hash(bundle, out):
    quantize(bundle, out, "q8w")
    flip_a_bit(out / "onnx/model_q8w.onnx_data")
    with pytest.raises(DamagedFileError, match=r"model_q8w\.onnx_data has changed"):
        quantize(bundle, out)


def test_sources_with_nothing_to_quantize(bundle, out, tmp_path):
    done, empty = quantize(bundle, tmp_path / "done"), tmp_path / "empty"
    empty.mkdir()
    for source, kind, message in [
        (tmp_path / "absent", InputError, "does not exist"),
        (empty, InputError, "holds no ONNX graph"),
        (done, InputError, "only onnx/model_q4.onnx"),
        (done.graph(), UnsupportedError, "quantized already"),
        (bundle / "config.json", DamagedFileError, "not an ONNX model"),
    ]:
        with pytest.raises(kind, match=message):
            quantize(source, out)
    assert not out.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "q5"}, "no mode 'q5'.*q4, q8w"),
        ({"method": "awq"}, "no method 'awq'.*rtn"),
        ({"head_bits": 6}, "4 or 8, not 6"),
        ({"mode": "q8w", "head_bits": 4}, "q8w takes --head-bits 8, not 4"),
        ({"threads": 0}, "threads must be"),
    ],
)
def test_wrong_settings_are_refused_by_name(bundle, out, options, message):
    with pytest.raises(InputError, match=message):
        quantize(bundle, out, **options)
    assert not out.exists()


def test_the_command_reports_what_it_did(tmp_path, out):
    graph = decoder()
    graph.output(graph.op("Neg", graph.store("extra", normal(3, 3))))
    done = command(make_bundle(tmp_path / "bundle", graph), "-o", out, "--threads", 1)
    assert done.returncode == 0, done.stderr
    first, *rest, last = done.stdout.splitlines()
    assert first.startswith(f"{out / 'onnx/model_q4.onnx'}: ")
    assert rest == [
        "  4 bits: 7 linear weights",
        "  8 bits: 1 head and embedding weight",
        "  skipped extra: read by Neg, not as the weight of a linear",
    ]
    assert last.startswith("  weight error: ")
    assert "Quantizing to q4" in done.stderr


def test_the_command_ends_a_mistake_with_status_2(bundle, out):
    done = command(bundle, "-o", out, "--mode", "q5")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == (
        "error: There is no mode 'q5'. "
        "Choose one of: q4, q8w, fp16, q4f16, bnb4, q8, int8, uint8, qdq.\n"
    )
