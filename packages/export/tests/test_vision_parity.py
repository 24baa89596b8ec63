"""Vision-language bundles in stock onnxruntime give transformers' features, logits and tokens."""

import functools
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from export_reference import CACHED_STEPS, DIALECTS, TOLERANCE, edit_tensors, relative_error
from vision_checkpoints import FAMILIES, write_tiny_vlm
from vision_reference import (
    as_torch,
    greedy_reference,
    image_features,
    load_reference,
    open_session,
    picture,
    processor_inputs,
    prompt_positions,
    question,
    run_bundle,
)

from modelkiln.export import export

pytestmark = pytest.mark.torch

QWENS = ("qwen2_vl", "qwen2_5_vl")
PICTURES = [picture(100, 150), picture(60, 30, seed=1)]
# Frames, rows and columns: smaller than a window, cut at both edges, exact, and a video.
GRIDS = np.array([[1, 2, 2], [1, 10, 6], [1, 4, 8], [2, 2, 6]])


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """For a family: its checkpoint, transformers' model, and a bundle in each dialect."""

    @functools.cache
    def make(family):
        folder = write_tiny_vlm(tmp_path_factory.mktemp(family) / "checkpoint", family)
        bundles = [export(folder, folder.with_name(name), dialect=name) for name in DIALECTS]
        return folder, load_reference(folder), bundles

    return make


def assert_parity(model, bundles, inputs, steps=1 + CACHED_STEPS):
    tokens, logits = greedy_reference(model, inputs, steps)
    for bundle in bundles:
        found = run_bundle(bundle, inputs, prompt_positions(model, inputs), steps)
        assert relative_error(found[1], logits) < TOLERANCE, bundle.path
        assert found[0] == tokens


def assert_same_features(model, bundles, inputs):
    import torch

    with torch.no_grad():
        expected = torch.cat(list(model.get_image_features(**as_torch(inputs)).pooler_output))
    for bundle in bundles:
        found = image_features(bundle, inputs)
        assert found.shape == expected.shape
        assert relative_error(found, expected.numpy()) < TOLERANCE, bundle.path


def patches(grids, values=1176):
    pixels = np.random.default_rng(0).standard_normal((grids.prod(1).sum(), values), np.float32)
    return {"pixel_values": pixels, "image_grid_thw": grids}


@pytest.mark.parametrize("images", [0, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompt_has_parity(tiny, family, images):
    folder, model, bundles = tiny(family)
    inputs = processor_inputs(folder, question("What is it?", images), PICTURES[:images])
    assert_parity(model, bundles, inputs)


@pytest.mark.parametrize("family", QWENS)
def test_images_of_any_sizes_attend_each_to_itself(tiny, family):
    _, model, bundles = tiny(family)
    together = patches(GRIDS)
    assert_same_features(model, bundles, together)
    alone = {"pixel_values": together["pixel_values"][:4], "image_grid_thw": GRIDS[:1]}
    for bundle in bundles:
        first = image_features(bundle, together)[:1]
        assert relative_error(image_features(bundle, alone), first) < TOLERANCE


@pytest.mark.parametrize("grid", [[1, 2, 2], [1, 4, 4]])
@pytest.mark.parametrize("family", QWENS)
def test_sizes_that_do_not_add_up_to_the_patches_are_an_error(tiny, family, grid):
    inputs = patches(np.array([[1, 2, 4]])) | {"image_grid_thw": np.array([grid])}
    for bundle in tiny(family)[2]:
        with pytest.raises(Exception, match="out of data bounds"):
            image_features(bundle, inputs)


@pytest.mark.parametrize("side", [32, 48, 16, 35])
def test_padding_in_and_among_tiles_is_ignored(tiny, side):
    _, model, bundles = tiny("idefics3")
    mask = np.zeros((2, 3, side, side), np.int64)
    mask[0, 0], mask[0, 1, :17, :9], mask[0, 2, :1, :], mask[1, 0, :, :20] = 1, 1, 1, 1
    pixels = np.random.default_rng(0).standard_normal((2, 3, 3, side, side), np.float32)
    inputs = {"pixel_values": pixels * mask[:, :, None].astype("f"), "pixel_attention_mask": mask}
    assert_same_features(model, bundles, inputs)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("idefics3", {"dtype": "bfloat16", "tie_word_embeddings": True}),
        (
            "smolvlm",
            {"vision": {"hidden_act": "gelu", "layer_norm_eps": 0.1, "num_attention_heads": 8}},
        ),
        ("qwen2_vl", {"dtype": "float16", "tie_word_embeddings": True}),
        (
            "qwen2_vl",
            {
                "vision": {"hidden_act": "silu", "rope_parameters": {"rope_theta": 50.0}},
                "text": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
            },
        ),
        ("qwen2_5_vl", {"vision": {"window_size": 100, "fullatt_block_indexes": []}}),
        ("qwen2_5_vl", {"dtype": "bfloat16", "vision": {"fullatt_block_indexes": [0, 1, 2]}}),
    ],
)
def test_settings_have_parity(tmp_path, family, settings):
    folder = write_tiny_vlm(tmp_path / "checkpoint", family, **settings)
    bundles = [export(folder, tmp_path / name, dialect=name) for name in DIALECTS]
    inputs = processor_inputs(folder, question("Well?", 1), PICTURES[:1])
    assert_parity(load_reference(folder), bundles, inputs, steps=3)


def test_other_patch_shapes_have_parity(tmp_path):
    shape = {"patch_size": 4, "temporal_patch_size": 1, "spatial_merge_size": 3, "window_size": 24}
    folder = write_tiny_vlm(tmp_path / "qwen", "qwen2_5_vl", vision=shape)
    inputs = patches(np.array([[1, 9, 15], [1, 3, 3]]), values=48)
    assert_same_features(load_reference(folder), [export(folder, tmp_path / "a")], inputs)

    # As in the 2.2B model, 27 patches leave pixels over.
    shape = {"image_size": 55, "patch_size": 2}
    folder = write_tiny_vlm(tmp_path / "smol", "smolvlm", vision=shape, scale_factor=3)
    pixels = np.random.default_rng(0).standard_normal((1, 1, 3, 55, 55), np.float32)
    inputs = {"pixel_values": pixels, "pixel_attention_mask": np.ones((1, 1, 55, 55), bool)}
    assert_same_features(load_reference(folder), [export(folder, tmp_path / "b")], inputs)


@pytest.mark.parametrize("family", QWENS)
def test_tensors_may_have_the_names_that_they_have_in_memory(tmp_path, family):
    def rename(tensors):
        for name in [name for name in tensors if name != "lm_head.weight"]:
            new = name.replace("model.", "model.language_model.").replace("visual", "model.visual")
            tensors[new] = tensors.pop(name)

    folder = write_tiny_vlm(tmp_path / "checkpoint", family)
    edit_tensors(folder, rename)
    inputs = processor_inputs(folder, question("Well?", 1), PICTURES[:1])
    assert_parity(load_reference(folder), [export(folder, tmp_path / "bundle")], inputs, steps=3)


@pytest.mark.parametrize("family", ["idefics3", *QWENS])
def test_each_block_is_marked_and_gives_what_it_does_in_transformers(tiny, family):
    folder, model, bundles = tiny(family)
    inputs = processor_inputs(folder, question("", 2), PICTURES)
    inputs = {name: value for name, value in inputs.items() if name.startswith(("pixel", "image"))}
    tower = (
        model.model.visual.blocks if family in QWENS else model.model.vision_model.encoder.layers
    )
    expected = []
    hooks = [block.register_forward_hook(lambda *call: expected.append(call[2])) for block in tower]
    model.get_image_features(**as_torch(inputs))
    for hook in hooks:
        hook.remove()

    graph = onnx.load(bundles[0].parts["vision_encoder"]["fp32"])
    marked = {}
    for node in graph.graph.node:
        metadata = {entry.key: entry.value for entry in node.metadata_props}
        assert ("modelkiln.module" in metadata) >= (node.op_type in ("MatMul", "Conv"))
        if "modelkiln.layer" in metadata:
            marked[metadata["modelkiln.layer"]] = node.output[0]
    stem = "visual.blocks" if family in QWENS else "model.vision_model.encoder.layers"
    assert list(marked) == [f"{stem}.{index}" for index in range(len(tower))]
    graph.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, marked.values()))
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    pixels, second = inputs.values()
    second = second if family in QWENS else second.astype(bool)
    feed = {"pixel_values": pixels, session.get_inputs()[1].name: second}
    for found, wanted in zip(session.run(list(marked.values()), feed), expected, strict=True):
        assert relative_error(found, wanted.detach().numpy()) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "second", "position_rank"),
    [
        ("idefics3", ("pixel_attention_mask", "tensor(bool)", 4), 2),
        ("qwen2_vl", ("grid_thw", "tensor(int64)", 2), 3),
        ("qwen2_5_vl", ("image_grid_thw", "tensor(int64)", 2), 3),
    ],
)
def test_the_inputs_are_those_that_transformers_js_feeds(tiny, family, second, position_rank):
    def inputs(part):
        values = open_session(bundle.parts[part]["fp32"]).get_inputs()
        return [(value.name, value.type, len(value.shape)) for value in values]

    bundle = tiny(family)[2][DIALECTS.index("standard")]
    assert list(bundle.parts) == ["decoder_model_merged", "embed_tokens", "vision_encoder"]
    assert inputs("embed_tokens") == [("input_ids", "tensor(int64)", 2)]
    pixels = ("pixel_values", "tensor(float)", 2 if family in QWENS else 5)
    assert inputs("vision_encoder") == [pixels, second]
    assert inputs("decoder_model_merged")[:4] == [
        ("inputs_embeds", "tensor(float)", 3),
        ("attention_mask", "tensor(int64)", 2),
        ("position_ids", "tensor(int64)", position_rank),
        ("past_key_values.0.key", "tensor(float)", 4),
    ]
    for path in bundle.path.glob("onnx/*.onnx"):
        onnx.checker.check_model(path, full_check=True)
        assert [(opset.domain, opset.version) for opset in onnx.load(path).opset_import] == [
            ("", 21)
        ]


# VmHWM starts afresh in a new program, where getrusage would count the parent's peak.
LARGE_IMAGES = """
import pathlib, sys, numpy as np, onnxruntime
grids = np.array([[1, 96, 96], [1, 2, 2]])
feed = {"pixel_values": np.ones((grids.prod(1).sum(), 3), "f"), "grid_thw": grids}
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
onnxruntime.InferenceSession(sys.argv[1], options).run(None, feed)
print(pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
"""


def test_attention_over_a_large_image_does_not_hold_its_scores(tmp_path):
    vision = {"depth": 1, "patch_size": 1, "temporal_patch_size": 1}
    folder = write_tiny_vlm(tmp_path / "checkpoint", "qwen2_vl", vision=vision)
    graph = export(folder, tmp_path / "bundle").parts["vision_encoder"]["fp32"]
    peak = 1024 * int(subprocess.check_output([sys.executable, "-c", LARGE_IMAGES, graph]))
    scores_of_one_head = 4 * (96 * 96) ** 2
    assert peak < scores_of_one_head
