"""Models in several graphs, and one that is too large for a protobuf."""

import shutil

import numpy as np
import onnx
import pytest
from quantize_graphs import INT64, Graph, Result, contents, error, linear, normal, run, run_strictly

from modelkiln.contract import InputError
from modelkiln.contract.manifest import Manifest
from modelkiln.quantize import pipeline, quantize
from modelkiln.quantize.settings import Settings

EMBEDDING, VISION, DECODER = "embed_tokens", "vision_encoder", "decoder_model_merged"


def in_parts(folder, tied=True):
    table, embedding, decoder, weightless = normal(100, 64), Graph(), Graph(), Graph()
    ids = embedding.input("input_ids", [1, "tokens"], INT64)
    embedding.output(embedding.op("Gather", embedding.store("table", table), ids))
    x = decoder.input("inputs_embeds", [1, "tokens", 64])
    x = decoder.op("MatMul", x, decoder.store("w", normal(64, 64)))
    x = decoder.op("LayerNormalization", x, decoder.store("gain", np.exp(normal(64))))
    head = decoder.op("Transpose", decoder.store("head", table if tied else -table))
    decoder.output(decoder.op("ArgMax", decoder.op("MatMul", x, head)), INT64)
    weightless.output(weightless.op("Neg", weightless.input("n", [], INT64)), INT64)
    parts = {EMBEDDING: embedding, VISION: linear(normal(64, 32)), DECODER: decoder}
    for name, graph in (parts | {"QwenVL_C": weightless}).items():
        graph.save(folder / f"onnx/{name}.onnx")
    (folder / "config.json").write_text("{}")
    Manifest.write(folder, "bundle", source={}, options={})
    return folder


@pytest.mark.parametrize("mode", ["q4", "fp16", "q4f16"])
def test_every_part_is_written_under_the_modes_suffix(tmp_path, mode):
    source = in_parts(tmp_path / "source")
    bundle = quantize(source, tmp_path / "out", mode)
    names = {f"{part}_{mode}.onnx" for part in (EMBEDDING, VISION, DECODER, "QwenVL_C")}
    assert {path.name for path in bundle.path.glob("onnx/*.onnx")} == names
    assert run(bundle.parts["QwenVL_C"][mode], n=np.array(3)) == -3
    for part, inputs in {EMBEDDING: {"input_ids": [[4, 99]]}, VISION: {"x": normal(9, 32)}}.items():
        ours, theirs = bundle.parts[part][mode], source / f"onnx/{part}.onnx"
        assert 0 < error(run(ours, **inputs), run(theirs, **inputs)) < 0.1


@pytest.mark.parametrize("head_bits", [4, 8])
@pytest.mark.parametrize("tied", [True, False])
def test_a_table_tied_across_parts_gets_the_same_codes(tmp_path, tied, head_bits):
    source = in_parts(tmp_path / "source", tied)
    for part in (EMBEDDING, DECODER):
        bundle = quantize(source, tmp_path / "out", head_bits=head_bits, parts=[part])
    codes, _ = Result(bundle, "q4", EMBEDDING).table()
    decoder = Result(bundle, "q4", DECODER)
    head = decoder.stored(decoder.nodes("MatMulNBits")[-1].input[1])
    assert (codes.shape[2], head.shape[2]) == (4 * head_bits if tied else 16, 4 * head_bits)
    assert np.array_equal(codes, head) == tied


def test_a_decoder_is_measured_on_the_rows_of_the_embedding(tmp_path):
    table, embedding, decoder = normal(100, 64) * 1000, Graph(), Graph()
    ids = embedding.input("input_ids", [1, "tokens"], INT64)
    embedding.output(embedding.op("Gather", embedding.store("table", table), ids))
    x = decoder.input("inputs_embeds", [1, "tokens", 64])
    decoder.output(decoder.op("MatMul", x, decoder.store("w", normal(64, 64) * 10)))
    embedding.save(tmp_path / f"source/{EMBEDDING}.onnx")
    source = decoder.save(tmp_path / f"source/{DECODER}.onnx")
    path = quantize(source.parent, tmp_path / "out", "fp16").parts[DECODER]["fp16"]
    inputs = {"inputs_embeds": table[None, 90:]}
    assert error(run_strictly(path, **inputs), run(source, **inputs)) < 1e-3


def test_each_part_takes_its_own_mode_and_block_list(tmp_path):
    source = in_parts(tmp_path / "source")
    before = contents(source / "onnx")
    quantize(source, source, "q4f16", parts=[DECODER])
    quantize(source, source, "fp16", parts=[EMBEDDING])
    bundle = quantize(source / f"onnx/{VISION}.onnx", source, "q4f16", op_block_list=["MatMul"])
    modes = {part: set(graphs) - {"fp32"} for part, graphs in bundle.parts.items()}
    assert modes == {DECODER: {"q4f16"}, EMBEDDING: {"fp16"}, VISION: {"q4f16"}, "QwenVL_C": set()}
    assert before.items() <= contents(source / "onnx").items()
    assert Result(bundle, "q4f16", VISION).record["op_block_list"] == ["MatMul"]
    assert "op_block_list" not in Result(bundle, "q4f16", DECODER).record
    with pytest.raises(InputError, match=r"no part 'vision'.*vision_encoder"):
        quantize(source, source, parts=["vision"])


def test_every_graph_of_another_tools_folder(tmp_path):
    for name in ("model", "encoder_model", "model_q4"):
        linear(normal(8, 32)).save(tmp_path / f"source/{name}.onnx", external=False)
    for part in ("model", "encoder_model"):
        bundle = quantize(tmp_path / "source", tmp_path / "out", "fp16", parts=[part])
    assert list(contents(bundle.path / "onnx")).count("encoder_model_fp16.onnx") == 1
    assert list(bundle.manifest.options["quantized"]["fp16"]["parts"]) == ["encoder_model", "model"]


@pytest.mark.parametrize("model", ["model.onnx", "onnx/model.onnx"])
def test_the_graphs_beside_a_whole_model_are_converted_only_when_named(tmp_path, model):
    source, output = tmp_path / "source", tmp_path / "out"
    for name in (model, "onnx/pooler.onnx"):
        linear(normal(8, 32)).save(source / name, external=False)
    (source / "onnx/notes.onnx").write_text("no graph")
    report = pipeline.run(source, output, Settings.checked("q4", "rtn", 8, 1))
    assert "Not converted: notes, pooler" in str(report)
    assert list(report.bundle.parts) == ["model"]
    assert report.bundle.manifest.options["quantized"]["q4"]["skipped"] == {}

    quantize(source / model, output, "q8w")
    bundle = quantize(source, output, "q4", parts=["pooler"])
    modes = {part: set(graphs) for part, graphs in bundle.parts.items()}
    assert modes == {"model": {"q4", "q8w"}, "pooler": {"q4"}}
    assert list(bundle.manifest.options["quantized"]["q4"]["parts"]) == ["model", "pooler"]


def test_a_graph_that_someone_put_in_a_bundle_is_no_part_of_it(tmp_path):
    source = linear(normal(8, 32)).save(tmp_path / "source/onnx/model.onnx").parent.parent
    Manifest.write(source, "bundle", source={}, options={})
    added = linear(normal(16, 32)).save(source / "onnx/mine.onnx")
    assert set(quantize(source, source).parts["model"]) == {"fp32", "q4"}
    assert run(quantize(added, tmp_path / "out").graph("q4"), x=normal(1, 32)).shape == (1, 16)


def test_a_graph_over_2_gib(tmp_path):
    """Its table is a hole in a sparse file, but for the last row. It is kept, so is saved again."""
    rows, last, weight = (1 << 19) + 1, normal(1024), normal(1024, 8)
    graph = Graph()
    x = graph.op("Gather", graph.store("table", last), graph.input("positions", [1], INT64))
    graph.output(graph.op("MatMul", x, graph.store("w", weight)))
    source = graph.save(tmp_path / "source/model.onnx", external=False)
    model = onnx.load(source)
    table = model.graph.initializer[0]
    onnx.external_data_helper.set_external_data(table, "table.bin", 0, rows * last.nbytes)
    table.ClearField("raw_data")
    table.dims.insert(0, rows)
    source.write_bytes(model.SerializeToString())
    with source.with_name("table.bin").open("wb") as file:
        file.seek((rows - 1) * last.nbytes)
        file.write(last.tobytes())
    try:
        path = quantize(source, tmp_path / "out", "q8w").graph()
        assert path.with_name("model_q8w.onnx_data").stat().st_size > 1 << 31
        assert error(run(path, positions=np.array([rows - 1]))[0], last @ weight) < 0.01
    finally:
        shutil.rmtree(tmp_path)
