"""What one stage leaves for the next."""

import json

import numpy as np
import pytest
from export_reference import DIALECTS, contents, edit_config
from vision_checkpoints import write_tiny_vlm
from vision_reference import FiveParts, five_part_prompt, picture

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


@pytest.mark.parametrize("dialect", DIALECTS)
def test_five_parts_in_the_float16_modes(tmp_path, dialect):
    """Each mode against the one that has its weights, but computes in float32."""
    checkpoint = write_tiny_vlm(tmp_path / "checkpoint", "qwen2_vl", dtype="bfloat16")
    bundle = export(checkpoint, tmp_path / "bundle", dialect=dialect, layout="parts")
    for mode in ("fp16", "q4", "q4f16"):
        quantize(bundle, bundle, mode)
    _, ids = five_part_prompt(checkpoint, None)

    def keys(mode):
        parts = FiveParts(bundle, mode)
        parts.generate(ids, 1, picture(56, 84))
        return parts.keys.astype(np.float32)

    # At 4 bits onnxruntime rounds activations to int8, which makes small differences larger.
    for mode, full, limit in (("fp16", "fp32", 0.005), ("q4f16", "q4", 0.05)):
        ours, expected = keys(mode), keys(full)
        assert 0 < np.linalg.norm(ours - expected) < limit * np.linalg.norm(expected)
        for part in "AE":
            record = bundle.manifest.options["quantized"][mode]["parts"][f"QwenVL_{part}"]
            assert record["fp16_nodes"] > 0
            assert record["not_measured"] is None
