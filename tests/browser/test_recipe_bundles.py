"""transformers.js finds the modes and the chunks of a recipe's bundle from its config alone."""

from browser_runs import BLANK, assert_agree, in_browser
from vision_checkpoints import write_tiny_vlm
from vision_reference import picture, question

from modelkiln.cli.recipes.making import make
from modelkiln.cli.recipes.plan import read_plan
from modelkiln.export import export
from modelkiln.quantize import quantize

RECIPE = """
model = "checkpoint"
fix-gpu-buffers.max-binding-size = "16kB"
merge.chunk-size = "40kB"

[parts.vision_encoder]
skip = ["quantize", "fix-gpu-buffers"]
merge.chunk-size = "1GB"
"""


def test_a_mode_for_each_part_with_weights_in_pieces_and_chunks(open_page, tmp_path, monkeypatch):
    monkeypatch.setenv("MODELKILN_CACHE", str(tmp_path / "cache"))
    text = {"max_position_embeddings": 256}  # as rotary tables cannot be split
    checkpoint = write_tiny_vlm(tmp_path / "checkpoint", "idefics3", text=text)
    (tmp_path / "web.toml").write_text(RECIPE)
    report = make(read_plan(tmp_path / "web.toml"))
    assert "Split tensor" in str(report)
    assert (report.bundle / "onnx/decoder_model_merged_q4.onnx_data_1").exists()

    plain = export(checkpoint, tmp_path / "plain")
    quantize(plain, plain)
    modes = {"embed_tokens": "q4", "decoder_model_merged": "q4", "vision_encoder": "fp32"}
    made, expected = (
        in_browser(
            open_page(bundle, BLANK), dtype, "wasm", 6, [picture(40, 40)], messages=question("?", 1)
        )
        for bundle, dtype in ((report.bundle, None), (plain, modes))
    )
    assert_agree(made, expected, "q4")
