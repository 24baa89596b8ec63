"""What one stage leaves for the next."""

import json

import pytest
from export_reference import contents, edit_config

from modelkiln.engine import Engine, build
from modelkiln.export import export
from modelkiln.quantize import quantize

pytestmark = pytest.mark.torch


def test_exporting_again_keeps_quantized_graphs_of_the_same_model(modelkiln, own_model):
    folder = modelkiln.folder / "bundle"
    bundle = quantize(export(own_model, folder), folder)
    graphs, options = contents(folder / "onnx"), bundle.manifest.options

    export(own_model, folder)
    assert (contents(folder / "onnx"), bundle.manifest.options) == (graphs, options)
    assert "onnx/model_q4.onnx_data" in bundle.manifest.files

    edit_config(own_model, rms_norm_eps=0.5)
    assert "Dropping onnx/model_q4.onnx" in modelkiln("export", own_model, "-o", folder).stderr
    assert list(bundle.graphs) == ["fp32"]
    assert "quantized" not in bundle.manifest.options


def test_the_onnx_folder_stands_for_its_bundle(chat_bundle, chat_engine, tmp_path):
    with Engine.load(build(chat_bundle / "onnx", tmp_path / "engine")) as inner:
        found = inner.generate("w1 w2", max_tokens=4)
    with Engine.load(chat_engine) as whole:
        assert found == whole.generate("w1 w2", max_tokens=4)


def test_a_bundle_states_the_context_that_its_checkpoint_left_to_the_default(own_model, tmp_path):
    import transformers

    edit_config(own_model, "max_position_embeddings")
    config = json.loads((export(own_model, tmp_path / "bundle").path / "config.json").read_text())
    assert config["max_position_embeddings"] == transformers.LlamaConfig().max_position_embeddings
