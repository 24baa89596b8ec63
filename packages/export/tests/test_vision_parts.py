"""Qwen2-VL's five parts, driven in stock onnxruntime as existing apps drive them."""

import json
import shutil

import numpy as np
import onnx
import pytest
from export_reference import DIALECTS, relative_error
from vision_checkpoints import write_tiny_vlm
from vision_reference import (
    FiveParts,
    as_torch,
    five_part_prompt,
    greedy_reference,
    load_processor,
    load_reference,
    picture,
    prompt_positions,
)

from modelkiln.export import export

pytestmark = pytest.mark.torch

HALF_STEP = 2**-10  # twice the most by which rounding to fp16 moves the largest value


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With more layers than one Concat may stack on WebGPU."""
    text = {"num_hidden_layers": 9}
    return write_tiny_vlm(tmp_path_factory.mktemp("parts") / "checkpoint", "qwen2_vl", text=text)


@pytest.fixture(scope="module")
def model(folder):
    return load_reference(folder)


@pytest.fixture(scope="module")
def bundles(folder):
    return {
        name: export(folder, folder.with_name(name), dialect=name, layout="parts")
        for name in DIALECTS
    }


@pytest.fixture(scope="module")
def parts(bundles):
    return {name: FiveParts(bundle) for name, bundle in bundles.items()}


def transformers_features(model, inputs):
    wanted = as_torch({name: inputs[name] for name in ("pixel_values", "image_grid_thw")})
    return model.get_image_features(**wanted).pooler_output[0].detach().numpy()


@pytest.mark.parametrize("image", [picture(280, 280), None], ids=["image", "text"])
def test_the_five_parts_give_transformers_greedy_tokens(folder, model, parts, image):
    inputs, ids = five_part_prompt(folder, image)
    expected, _ = greedy_reference(model, inputs, 16)
    assert len(set(expected)) > 8
    for five in parts.values():
        assert five.generate(ids, 16, image) == expected
        used = inputs["input_ids"].shape[1] + 15
        for cache in (five.keys, five.values):
            assert cache[:, :, :used].any(axis=-1).all()
            assert not cache[:, :, used:].any()


@pytest.mark.parametrize("size", [(56, 140), (112, 28)])
def test_the_sizes_are_options_that_the_bundle_records(folder, model, tmp_path, size):
    options = {"max_length": 48, "image_size": size, "image_position": 2, "input_size": size}
    bundle = export(folder, tmp_path / "bundle", layout="parts", **options)
    recorded = {"dialect": "onnxruntime", "layout": "parts"} | json.loads(json.dumps(options))
    assert bundle.manifest.options == recorded

    five, image = FiveParts(bundle), picture(*size)
    assert five.a.get_inputs()[0].shape == [1, 3, *size]
    inputs, ids = five_part_prompt(folder, image, before="A")
    _, positions, count = five.prompt(ids, image, position=2)
    assert (positions[..., :count] == prompt_positions(model, inputs)).all()
    room = 48 - count + 1  # the last token is never fed back
    assert five.generate(ids, room, image, position=2) == greedy_reference(model, inputs, room)[0]
    with pytest.raises(Exception, match="out of data bounds"):
        five.generate(ids, room + 1, image, position=2)


def test_names_order_and_types_are_those_that_apps_feed(parts):
    def signature(values):
        return [f"{value.name} {value.type[7:-1]} {value.shape}" for value in values]

    hidden, positions = "float16 [1024, 64]", "position_ids float16 [3, 1, 1024]"
    cache, image = "float16 [9, 2, 1024, 16]", "image_embed float16 [100, 64]"
    five, count = parts["onnxruntime"], "ids_len int64 [1]"
    expected = {
        five.a: (["pixel_values float [1, 3, 'height', 'width']"], [image]),
        five.b: (["input_ids int32 [1024]", count], [f"hidden_states {hidden}"]),
        five.c: (["dummy int32 []"], [positions]),
        five.d: (
            [
                *(f"hidden_states.1 {hidden}", image, count),
                *("ids_len_minus int32 []", "split_factor int32 []"),
            ],
            [f"hidden_states {hidden}", positions],
        ),
        five.e: (
            [
                *(f"hidden_states {hidden}", "attention_mask float16 [1]"),
                *(f"past_key_states.1 {cache}", f"past_value_states.1 {cache}"),
                *("history_len int64 [1]", count, positions, "pos_factor float16 []"),
            ],
            ["max_logit_ids int32 []", f"past_key_states {cache}", f"past_value_states {cache}"],
        ),
    }
    for session, (inputs, outputs) in expected.items():
        assert signature(session.get_inputs()) == inputs
        assert signature(session.get_outputs()) == outputs


@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize("after", [(115, 804), (15, 904)])
def test_the_splice_takes_each_apps_lengths(parts, shape, after):
    """Python passes scalars and browsers arrays of one; some count the image in ids_len_minus."""
    five = parts["onnxruntime"]
    text, image = five.embed(range(20)), np.full((100, 64), 7, np.float16)
    feed = {"hidden_states.1": text, "image_embed": image, "ids_len": np.array([120])}
    for name, value in zip(("ids_len_minus", "split_factor"), after, strict=True):
        feed[name] = np.full(shape, value, np.int32)
    assert text[:20].all()
    assert not text[20:].any()
    assert (five.d.run(None, feed)[0] == np.concatenate([text[:5], image, text[5:924]])).all()


def test_an_image_of_another_size_is_resized_as_apps_expect(folder, model, parts):
    import torch

    pixels = torch.rand(1, 3, 333, 450, generator=torch.Generator().manual_seed(0))
    resized = torch.nn.functional.interpolate(pixels, 280, mode="bilinear", align_corners=True)
    inputs = load_processor(folder).image_processor(
        [resized[0].numpy()], do_resize=False, do_rescale=False, return_tensors="np"
    )
    (found,) = parts["onnxruntime"].a.run(None, {"pixel_values": pixels.numpy()})
    assert relative_error(found, transformers_features(model, inputs)) < HALF_STEP


@pytest.mark.parametrize(
    "settings",
    [
        {"image_mean": [0.1, 0.2, 0.9], "image_std": 2, "rescale_factor": 0.01},
        {"do_normalize": False},
    ],
)
def test_the_checkpoints_normalisation_is_built_in(folder, model, tmp_path, settings):
    folder = shutil.copytree(folder, tmp_path / "checkpoint")
    path = folder / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    five = FiveParts(export(folder, tmp_path / "bundle", layout="parts", image_size=(56, 56)))
    inputs, ids = five_part_prompt(folder, picture(56, 56))
    found = five.prompt(ids, picture(56, 56))[0][5:9]
    assert relative_error(found, transformers_features(model, inputs)) < HALF_STEP


def test_the_standard_parts_are_valid_and_no_concat_is_too_wide_for_webgpu(bundles):
    for modes in bundles["standard"].parts.values():
        onnx.checker.check_model(modes["fp32"], full_check=True)
        nodes = onnx.load(modes["fp32"]).graph.node
        assert {node.domain for node in nodes} == {""}
        assert all(len(node.input) + len(node.output) <= 8 for node in nodes)
