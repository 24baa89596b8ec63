"""Each family's pixels against transformers' Pillow processors, and its config's keys."""

import json

import numpy as np
import pytest
from engine_vision import IMAGE_TOKEN, noise, tokenizer
from PIL import Image

from modelkiln.contract import InputError, LimitError, ModelkilnError
from modelkiln.contract.images import load_image
from modelkiln.engine.text.tokenizer import Tokenizer
from modelkiln.engine.vision.processor import Processor

SMOL, QWEN = "idefics3", "qwen2_vl"
TOWERS = {SMOL: {"image_size": 32, "patch_size": 8}, QWEN: {}}
USUAL = {
    SMOL: {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 32}},
    QWEN: {"min_pixels": 4 * 784, "max_pixels": 40 * 784},
}
SIZES = [
    (1, 1),
    (32, 32),
    (33, 32),
    (70, 98),
    (42, 126),
    (300, 451),
    (451, 300),
    (3, 590),
    (199, 1),
]


@pytest.fixture
def write(tmp_path):
    def processor(family, max_image_tokens=None, outer=None, **settings):
        files = {
            "config": {"model_type": family, "vision_config": TOWERS[family]},
            "preprocessor_config": USUAL[family] | settings,
            "processor_config": outer or {},
            "tokenizer": tokenizer("<image>" if family == SMOL else "<|image_pad|>"),
        }
        files["config"]["image_token_id"] = IMAGE_TOKEN
        for name, content in files.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(content))
        return Processor(tmp_path, Tokenizer.load(tmp_path), max_image_tokens)

    return processor


def theirs(folder, family):
    import transformers

    name = "Idefics3ImageProcessorPil" if family == SMOL else "Qwen2VLImageProcessorPil"
    return getattr(transformers, name).from_pretrained(folder)


def assert_same(tiling, reference, source, given):
    image, expected = load_image(source), reference(given)
    layout, feeds = tiling.layout(image.height, image.width), list(tiling.feeds(image))
    assert layout.passes == len(feeds)
    assert layout.text.count(tiling.token) == layout.features <= tiling.most_tokens
    if "image_grid_thw" in expected:
        assert np.array_equal(feeds[0]["grid_thw"], expected["image_grid_thw"])
        assert layout.features * 4 == len(expected["pixel_values"])
    found = np.concatenate([each["pixel_values"] for each in feeds], axis=1)
    assert found.dtype == np.float32
    assert np.array_equal(found, expected["pixel_values"]), image.size


@pytest.mark.torch
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (SMOL, {}),
        (SMOL, {"size": {"longest_edge": 75}, "resample": 2, "do_rescale": False}),
        (SMOL, {"size": {"longest_edge": 20}, "do_normalize": False, "do_pad": False}),
        (SMOL, {"do_image_splitting": False, "image_mean": 0.3, "image_std": [0.2, 0.4, 1]}),
        (SMOL, {"outer": {"image_processor": USUAL[SMOL] | {"rescale_factor": 0.01}}}),
        (SMOL, {"max_image_size": {"longest_edge": 48}}),
        (QWEN, {}),
        (QWEN, {"min_pixels": None, "max_pixels": None, "resample": 0}),
        (QWEN, {"min_pixels": None, "size": {"shortest_edge": 20000, "longest_edge": 9}}),
        (QWEN, {"size": {"min_pixels": 1, "max_pixels": 9}, "do_center_crop": None}),
    ],
)
def test_pixels_are_those_of_transformers(write, tmp_path, family, settings):
    tiling, reference = write(family, **settings).tiling, theirs(tmp_path, family)
    for size in SIZES:
        image = Image.fromarray(noise(*size))
        assert_same(tiling, reference, image, image)


@pytest.mark.torch
def test_no_edge_is_stretched_past_4096(write, tmp_path):
    tiling, image = write(SMOL, size={"longest_edge": 5000}).tiling, Image.fromarray(noise(2, 199))
    assert_same(tiling, theirs(tmp_path, SMOL), image, image)


@pytest.mark.torch
@pytest.mark.parametrize("family", [SMOL, QWEN])
def test_a_phone_photo_greyscale_rgba_and_a_palette(write, tmp_path, family):
    tiling, reference = write(family).tiling, theirs(tmp_path, family)
    exif, image, path = Image.Exif(), Image.fromarray(noise(60, 110)), tmp_path / "photo.jpg"
    exif[0x0112] = 6
    image.save(path, exif=exif)
    assert load_image(path).size == (60, 110)
    assert_same(tiling, reference, path, str(path))
    rgba = Image.fromarray(np.dstack([noise(60, 110), noise(60, 110, 1)[..., 0]]))
    for other in (image.convert("L"), rgba, rgba.convert("LA"), rgba.quantize()):
        other.save(tmp_path / "other.png")
        assert_same(tiling, reference, tmp_path / "other.png", Image.open(tmp_path / "other.png"))


@pytest.mark.parametrize("family", [SMOL, QWEN])
@pytest.mark.parametrize("limit", [4, 13, 30])
def test_max_image_tokens_bounds_every_image_and_spares_those_that_fit(write, family, limit):
    free, bound = write(family).tiling, write(family, limit).tiling
    for size in SIZES:
        layout, unbounded = bound.layout(*size), free.layout(*size)
        assert 0 < layout.features <= limit
        assert (layout == unbounded) == (unbounded.features <= limit)
        values = sum(
            each["pixel_values"].size for each in bound.feeds(Image.new("RGB", size[::-1]))
        )
        assert values == layout.features * (3 * 16 * 16 if family == SMOL else 3 * 2 * 28 * 28)


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        (SMOL, {"do_resize": False}, "do_resize to False"),
        (SMOL, {"do_center_crop": True}, "do_center_crop to True"),
        (SMOL, {"size": {"height": 9, "width": 9}}, r"size\.height to 9"),
        (SMOL, {"size": 224}, "size in .* should be an object"),
        (SMOL, {"size": {"longest_edge": "9"}}, r"size\.longest_edge in .* whole number"),
        (SMOL, {"max_image_size": {"longest_edge": 40}}, r"max_image_size\.longest_edge to 40"),
        (SMOL, {"outer": {"image_seq_len": 9}}, "image_seq_len .* is 9.* needs 4"),
        (SMOL, {"do_image_splitting": "no"}, "do_image_splitting .* true or false"),
        (SMOL, {"image_processor_type": "CLIPImageProcessor"}, "image_processor_type"),
        (QWEN, {"do_convert_rgb": False}, "do_convert_rgb"),
        (QWEN, {"max_pixel": 9}, "max_pixel to 9"),
        (QWEN, {"patch_size": 16}, "patch_size .* is 16.* needs 14"),
        (QWEN, {"resample": 9}, "resample"),
        (QWEN, {"image_mean": [0.5]}, "image_mean .* 3 channels"),
        (QWEN, {"image_std": 0}, "image_std .* positive"),
        (QWEN, {"image_mean": 1e300}, r"image_mean .* to 1e\+06"),
        (QWEN, {"min_pixels": 2**29}, "min_pixels .* to 16,777,216"),
        (SMOL, {"max_image_size": {"longest_edge": 2**16}}, "longest_edge .* to 4,096"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(write, family, settings, reason):
    with pytest.raises(ModelkilnError, match=reason) as refusal:
        write(family, **settings)
    assert "processor_config.json" in str(refusal.value)


def test_a_missing_config_is_named(write, tmp_path):
    write(QWEN)
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(InputError, match=r"no preprocessor_config\.json"):
        Processor(tmp_path, Tokenizer.load(tmp_path))


def test_qwen_takes_no_thin_strip(write):
    with pytest.raises(LimitError, match=r"201 x 1.*200 times"):
        write(QWEN).tiling.layout(1, 201)
