"""transformers.js describes an image from our bundles as onnxruntime in Python does."""

import pytest
from browser_runs import (
    BLANK,
    Run,
    assert_agree,
    in_browser,
    in_python,
    open_session,
    with_float_activations,
)
from vision_checkpoints import write_tiny_vlm
from vision_reference import greedy_reference, load_reference, picture, question

from modelkiln.contract.bundle import DECODER, EMBEDDING, VISION
from modelkiln.export import export
from modelkiln.quantize import quantize


def same_in_python(bundle, mode, run):
    """On the browser's pixels: its canvas resizes an image otherwise than Pillow does."""
    import transformers

    graphs = {part: with_float_activations(modes[mode]) for part, modes in bundle.parts.items()}
    vision, table = open_session(graphs[VISION]), open_session(graphs[EMBEDDING])
    (features,) = vision.run(None, {one.name: run.inputs[one.name] for one in vision.get_inputs()})
    image_token = transformers.AutoConfig.from_pretrained(bundle.path).image_token_id

    def embed(ids):
        (rows,) = table.run(None, {"input_ids": ids})
        if ids.shape[1] > 1:
            rows[ids == image_token] = features.reshape(-1, rows.shape[-1])
        return rows

    return in_python(graphs[DECODER], run.inputs["input_ids"], len(run.answer), embed)


@pytest.mark.parametrize("family", ["idefics3", "qwen2_vl", "qwen2_5_vl"])
def test_each_family_gives_the_logits_of_transformers(open_page, tmp_path, family):
    checkpoint = write_tiny_vlm(tmp_path / "checkpoint", family)
    page = open_page(export(checkpoint, tmp_path / "bundle"), BLANK)
    ours = in_browser(page, "fp32", "wasm", 6, [picture(84, 112)], messages=question("What?", 1))
    model, inputs = load_reference(checkpoint), {k: v.copy() for k, v in ours.inputs.items()}
    if family != "idefics3":
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == model.config.image_token_id) * 1
    assert_agree(ours, Run({}, *greedy_reference(model, inputs, len(ours.answer))), "fp32")


@pytest.mark.hub
def test_smolvlm_describes_a_photograph_on_wasm(open_page, tmp_path):
    import transformers
    from PIL import Image
    from skimage import data

    bundle = quantize(export("HuggingFaceTB/SmolVLM-256M-Instruct", tmp_path / "b"), tmp_path / "q")
    asked = {"messages": question("What animal is this?", 1)}
    asked["processing"] = {"do_image_splitting": False}  # one tile of the 13
    ours = in_browser(
        open_page(bundle, BLANK), "q4", "wasm", 12, [Image.fromarray(data.cat())], **asked
    )
    assert (
        "cat" in transformers.AutoTokenizer.from_pretrained(bundle.path).decode(ours.answer).lower()
    )
    assert_agree(ours, same_in_python(bundle, "q4", ours), "q4")
