"""Published spellings of vision-language configs, what the bundle makes of them, and mistakes."""

import functools
import json
import re
import shutil

import pytest
from export_reference import TOLERANCE, edit_config, edit_tensors, relative_error
from vision_checkpoints import TEXT, write_tiny_vlm
from vision_reference import (
    greedy_reference,
    load_reference,
    picture,
    processor_inputs,
    prompt_positions,
    question,
    run_bundle,
)

from modelkiln.contract import ModelkilnError
from modelkiln.contract.manifest import Manifest
from modelkiln.export import export

pytestmark = pytest.mark.torch

# Each has a release's keys, with the sizes and token ids of the tiny models.
QWEN_TEXT = TEXT | {
    "attention_dropout": 0.0,
    "hidden_act": "silu",
    "max_window_layers": 28,
    "rms_norm_eps": 1e-6,
    "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]},
    "rope_theta": 1e6,
    "sliding_window": 32768,
    "use_sliding_window": False,
    "tie_word_embeddings": False,
    "bos_token_id": 257,
    "eos_token_id": 258,
}
QWEN_TOKENS = {
    "image_token_id": 259,
    "video_token_id": 260,
    "vision_start_token_id": 261,
    "vision_end_token_id": 262,
    "vision_token_id": 263,
}
PATCHES = {"in_chans": 3, "num_heads": 2, "spatial_patch_size": 14}
QWEN2 = QWEN_TOKENS | {
    "architectures": ["Qwen2VLForConditionalGeneration"],
    "model_type": "qwen2_vl",
    "vision_config": PATCHES | {"depth": 2, "embed_dim": 32, "mlp_ratio": 2, "hidden_size": 64},
}
QWEN2_5 = QWEN_TOKENS | {
    "architectures": ["Qwen2_5_VLForConditionalGeneration"],
    "model_type": "qwen2_5_vl",
    "vision_config": PATCHES
    | {"depth": 3, "hidden_size": 32, "intermediate_size": 64, "out_hidden_size": 64}
    | {"fullatt_block_indexes": [2], "window_size": 112, "tokens_per_second": 2},
}
RESAVED = {"rope_scaling": {"type": "default", "rope_type": "default", "mrope_section": [2, 3, 3]}}
YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 256}
PUBLISHED = {
    "Qwen2-VL": QWEN2 | QWEN_TEXT,
    "Qwen2-VL with defaults left out": QWEN2
    | TEXT
    | {"rope_scaling": QWEN_TEXT["rope_scaling"], "bos_token_id": 257, "eos_token_id": 258},
    "Qwen2-VL with YaRN": QWEN2 | QWEN_TEXT | {"rope_scaling": YARN | {"mrope_section": [2, 3, 3]}},
    "Qwen2.5-VL": QWEN2_5 | QWEN_TEXT,
    "Qwen2.5-VL saved by transformers 4.5x": QWEN2_5
    | QWEN_TEXT
    | {"text_config": QWEN_TEXT | RESAVED | {"model_type": "qwen2_5_vl_text", "rope_theta": 99.0}},
    "SmolVLM2": {
        "architectures": ["SmolVLMForConditionalGeneration"],
        "model_type": "smolvlm",
        "image_token_id": 259,
        "vocab_size": 320,
        "text_config": {key: value for key, value in TEXT.items() if "position" not in key}
        | {"architectures": ["VLlama3ForCausalLM"], "model_type": "llama", "rope_theta": 100_000}
        | {"qk_layer_norms": False, "rope_interleaved": False, "use_resampler": False}
        | {"perceiver_config": {"resampler_depth": 6}, "tie_word_embeddings": True},
        "vision_config": {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
        | {"image_size": 32, "patch_size": 8, "model_type": "smolvlm_vision"}
        | {"max_image_size": {"longest_edge": 32}, "use_base_siglip": False},
    },
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return functools.cache(lambda family: write_tiny_vlm(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def own(originals, tmp_path):
    return lambda family: shutil.copytree(originals(family), tmp_path / "checkpoint")


def read(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def refusal(folder, **options):
    with pytest.raises(ModelkilnError) as caught:
        export(folder, folder.with_name("bundle"), **options)
    assert not folder.with_name("bundle").exists()
    return str(caught.value)


@pytest.mark.parametrize("config", PUBLISHED.values(), ids=PUBLISHED)
def test_published_configs_have_parity(own, tmp_path, config):
    folder = own(config["model_type"])
    (folder / "config.json").write_text(json.dumps(config))
    bundle = export(folder, tmp_path / "bundle")
    inputs = processor_inputs(folder, question("Well?", 1), [picture(170, 150)])
    model = load_reference(folder)
    _, logits = run_bundle(bundle, inputs, prompt_positions(model, inputs), 3)
    assert relative_error(logits, greedy_reference(model, inputs, 3)[1]) < TOLERANCE

    # The bundle's config means the same to transformers, and states the length where it looks.
    text = model.config.text_config.to_dict()
    again = type(model.config).from_pretrained(bundle.path).text_config.to_dict()
    for key in (*TEXT, "rope_parameters", "rms_norm_eps"):
        assert again[key] == text[key]
    written = read(bundle.path)
    stated = written["text_config"] if "text_config" in config else written
    assert stated["max_position_embeddings"] == text["max_position_embeddings"]


def test_the_sizes_are_also_where_transformers_js_looks(own, originals, tmp_path):
    assert "num_hidden_layers" not in read(originals("qwen2_vl"))
    assert read(export(originals("qwen2_vl"), tmp_path / "a").path)["num_hidden_layers"] == 2
    folder = own("qwen2_5_vl")
    (folder / "config.json").write_text(json.dumps(PUBLISHED["Qwen2.5-VL"]))
    text = read(export(folder, tmp_path / "b").path)["text_config"]
    assert (text["model_type"], text["num_hidden_layers"]) == ("qwen2_5_vl_text", 2)


def test_the_preprocessors_files_travel_and_get_a_file_of_their_own(own, tmp_path):
    folder, names = own("idefics3"), ("preprocessor_config.json", "processor_config.json")
    settings, processor = (read(folder, name) for name in names)
    bundle = export(folder, tmp_path / "bundle").path
    assert [read(bundle, name) for name in names] == [settings, processor]

    (folder / names[0]).unlink()
    (folder / names[1]).write_text(json.dumps(processor | {"image_processor": settings}))
    assert read(export(folder, bundle).path, names[0]) == settings


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("idefics3", "text_config.model_type", "gemma"),
        ("idefics3", "text_config.sliding_window", 8),
        ("idefics3", "text_config", []),
        ("idefics3", "vision_config.hidden_act", "relu"),
        ("idefics3", "vision_config.num_attention_heads", 5),
        ("idefics3", "vision_config.patch_size", 64),
        ("idefics3", "vision_config.image_size", [32, 64]),
        ("idefics3", "scale_factor", 3),
        ("qwen2_vl", "quantization_config", {"quant_method": "awq"}),
        ("qwen2_vl", "text_config.attention_chunk_size", 30),
        ("qwen2_vl", "text_config.rope_parameters.mrope_section", [2, 3, 4]),
        ("qwen2_vl", "vision_config.rope_parameters.rope_type", "yarn"),
        ("qwen2_vl", "vision_config.rope_parameters.factor", 2),
        ("qwen2_vl", "vision_config.hidden_size", 32),
        ("qwen2_vl", "vision_config.num_heads", 16),
        ("qwen2_vl", "vision_config.head_dim", 8),
        ("qwen2_vl", "vision_config.depth", 10**9),
        ("qwen2_5_vl", "vision_config.window_size", 27),
        ("qwen2_5_vl", "vision_config.fullatt_block_indexes", "7,15"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(own, family, key, value):
    folder = own(family)
    config = read(folder)
    *sections, last = key.split(".")
    functools.reduce(dict.__getitem__, sections, config)[last] = value
    edit_config(folder, **config)
    assert f"{key} = {json.dumps(value)}" in refusal(folder)


def test_missing_and_surplus_tensors_are_named(own):
    folder, name = own("qwen2_vl"), "visual.blocks.1.attn.qkv.bias"
    edit_tensors(folder, lambda tensors: tensors.update({"visual.extra": tensors[name].copy()}))
    assert "visual.extra" in refusal(folder, layout="parts")
    edit_tensors(folder, lambda tensors: tensors.pop(name))
    assert name in refusal(folder)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("qwen2_vl", {"layout": "five"}, "no layout 'five'.*hub, parts"),
        ("qwen2_vl", {"dialect": "trt"}, "no dialect 'trt'.*onnxruntime, standard"),
        ("qwen2_vl", {"layout": "hub", "image_position": 0}, "--image-position .* --layout parts"),
        ("qwen2_5_vl", {}, "for qwen2_vl models, and this is qwen2_5_vl"),
        ("idefics3", {}, "this is idefics3"),
        ("qwen2_vl", {"max_length": 4096}, "--max-length is 4096.*fp16.*2048"),
        ("qwen2_vl", {"max_length": 2048}, "--max-length is 2048.*1024 positions"),
        ("qwen2_vl", {"max_length": 105}, "no room after an image of 100 tokens"),
        ("qwen2_vl", {"max_length": "512"}, "--max-length must be a whole number"),
        ("qwen2_vl", {"image_position": -1}, "--image-position must be a whole number"),
        ("qwen2_vl", {"image_size": (280, 300)}, "280 by 300.*multiples of 28"),
        ("qwen2_vl", {"image_size": 280}, "--image-size must be a height and a width"),
        ("qwen2_vl", {"input_size": (0, 960)}, "--input-size must be a height and a width"),
    ],
)
def test_bad_options_are_refused_before_the_weights_are_needed(own, family, options, message):
    folder = own(family)
    (folder / "model.safetensors").unlink()
    assert re.search(message, refusal(folder, **{"layout": "parts"} | options))


def test_a_text_model_has_no_five_parts(checkpoint):
    assert "this is a text model" in refusal(checkpoint, layout="parts")


@pytest.mark.parametrize("settings", [{"image_std": [1, 0, 1]}, {"image_mean": [0.5, 0.5]}])
def test_a_normalisation_that_cannot_be_built_in_is_refused(own, settings):
    folder = own("qwen2_vl")
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    assert f"preprocessor_config.json has {next(iter(settings))}" in refusal(folder, layout="parts")


def add_mode(bundle):
    """As a later stage would: a graph for each part, with its weights inside."""
    import onnx

    for part, modes in bundle.parts.items():
        onnx.save(onnx.load(modes["fp32"]), modes["fp32"].with_name(f"{part}_q4f16.onnx"))
    old = bundle.manifest
    Manifest.write(bundle.path, "bundle", source=old.source, options=old.options | {"later": 1})
    return bundle


def modes(bundle):
    return {tuple(sorted(found)) for found in bundle.parts.values()}


@pytest.mark.parametrize("layout", ["hub", "parts"])
def test_exporting_again_keeps_derived_graphs_until_any_part_changes(own, tmp_path, layout):
    folder = own("qwen2_vl")
    bundle = add_mode(export(folder, tmp_path / "bundle", layout=layout))
    export(folder, bundle, layout=layout)
    assert modes(bundle) == {("fp32", "q4f16")}
    assert bundle.manifest.options["later"] == 1
    declared = read(bundle.path)["transformers.js_config"]["use_external_data_format"]
    assert {count for name, count in declared.items() if "q4f16" in name} == {0}

    edit_tensors(folder, lambda tensors: tensors["visual.merger.mlp.2.weight"].fill(0))
    export(folder, bundle, layout=layout)
    assert modes(bundle) == {("fp32",)}
    assert "later" not in bundle.manifest.options


def test_another_layout_leaves_no_graph_of_the_earlier_one(originals, tmp_path):
    bundle = add_mode(export(originals("qwen2_vl"), tmp_path / "bundle", layout="parts"))
    export(originals("qwen2_vl"), bundle)
    assert not list(bundle.path.glob("onnx/QwenVL*"))
    assert bundle.manifest.options == {"dialect": "onnxruntime", "layout": "hub"}
