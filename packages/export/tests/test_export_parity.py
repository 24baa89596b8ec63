"""Stock onnxruntime on a bundle gives transformers' logits on its checkpoint."""

import numpy as np
import onnx
import pytest
from export_reference import TOLERANCE, distance, edit_config, edit_tensors, write_tiny

from modelkiln.export import export
from modelkiln.export.checkpoint import locate
from modelkiln.export.families import FAMILIES

pytestmark = pytest.mark.torch

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 8}

# For each family, the settings that its file reads.
CASES = {
    "llama": [
        {},
        {"attention_bias": True, "mlp_bias": True},
        {"num_key_value_heads": 4},
        {"num_key_value_heads": 1, "rms_norm_eps": 0.1},
        {"head_dim": 32},
        {"head_dim": 8},
        {"head_dim": 24},
    ],
    "mistral": [
        {"sliding_window": None},
        {"sliding_window": 8},
        {"sliding_window": 2},
        {"sliding_window": 8, "head_dim": 24},
    ],
    "qwen2": [
        {},
        QWEN_WINDOW | {"max_window_layers": 1},
        QWEN_WINDOW | {"layer_types": ["sliding_attention", "full_attention"]},
    ],
    "qwen3": [
        {},
        {"head_dim": 24, "attention_bias": True},
        QWEN_WINDOW | {"head_dim": 16, "max_window_layers": 0},
    ],
}

SHORT = {"original_max_position_embeddings": 64}
ROPES = [
    {"type": "linear", "factor": 4.0},
    {"type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | SHORT,
    {"type": "yarn", "factor": 4.0} | SHORT,
    {"type": "yarn", "factor": 4.0, "beta_fast": 4, "beta_slow": 2, "truncate": False} | SHORT,
    {"type": "yarn", "factor": 4.0, "attention_factor": 0.8} | SHORT,
    {"type": "yarn", "factor": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5} | SHORT,
]


def assert_parity(checkpoint, **how):
    bundle = export(checkpoint, checkpoint.parent / "bundle")
    assert distance(checkpoint, bundle, **how) < TOLERANCE
    return bundle


def initializers(bundle):
    return onnx.load(bundle.graph(), load_external_data=False).graph.initializer


def count_tables(bundle):
    return sum(list(tensor.dims) == [512, 64] for tensor in initializers(bundle))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "checkpoint"


def test_every_family_has_cases():
    assert CASES.keys() == FAMILIES.keys()


@pytest.mark.parametrize(
    ("family", "settings"), [(name, case) for name in CASES for case in CASES[name]], ids=str
)
def test_family(folder, family, settings):
    assert_parity(write_tiny(folder, family, **settings))


@pytest.mark.parametrize("family", CASES)
def test_absent_keys_take_the_familys_defaults(folder, family):
    write_tiny(folder, family)
    optional = ["rope_parameters", "rms_norm_eps", "hidden_act", "tie_word_embeddings", "head_dim"]
    edit_config(folder, *optional, "max_position_embeddings", "sliding_window", "layer_types")
    assert_parity(folder)


@pytest.mark.parametrize("switched_on", [False, True])
def test_qwen_window_without_layer_types(folder, switched_on):
    write_tiny(folder, "qwen2")
    edit_config(
        folder, "layer_types", use_sliding_window=switched_on, sliding_window=8, max_window_layers=1
    )
    assert_parity(folder)


def test_mistral_with_layer_types(folder):
    write_tiny(folder, "mistral", sliding_window=8)
    edit_config(folder, layer_types=["full_attention", "sliding_attention"])
    assert_parity(folder)


@pytest.mark.parametrize("window", [7, 9])
def test_parity_would_show_a_window_that_is_off_by_one(folder, tmp_path, window):
    bundle = export(write_tiny(folder, "mistral", sliding_window=window), tmp_path / "bundle")
    edit_config(folder, sliding_window=8)
    assert distance(folder, bundle) > 100 * TOLERANCE


@pytest.mark.parametrize("head_dim", [16, 24])
@pytest.mark.parametrize("how", [{"batch": 3}, {"chunks": (5, 1, 20, 14)}], ids=str)
def test_batches_and_chunks(folder, head_dim, how):
    assert_parity(write_tiny(folder, "mistral", sliding_window=8, head_dim=head_dim), **how)


@pytest.mark.parametrize("spelling", ["type", "rope_type", "rope_parameters"])
@pytest.mark.parametrize("rope", ROPES, ids=str)
def test_scaled_rope(folder, rope, spelling):
    write_tiny(folder)
    renamed = {"rope_type" if key == "type" else key: value for key, value in rope.items()}
    if spelling == "rope_parameters":
        edit_config(folder, rope_parameters=renamed | {"rope_theta": 500.0})
    else:
        scaling = rope if spelling == "type" else renamed
        edit_config(folder, "rope_parameters", rope_theta=500.0, rope_scaling=scaling)
    assert_parity(folder)


def test_null_rope_scaling(folder):
    edit_config(write_tiny(folder), "rope_parameters", rope_theta=500, rope_scaling=None)
    assert_parity(folder)


def test_rope_scaling_added_by_hand_beside_rope_parameters(folder):
    write_tiny(folder, rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    edit_config(folder, rope_scaling={"type": "yarn", "factor": 4.0} | SHORT)
    assert_parity(folder)


def test_far_positions(folder):
    write_tiny(folder, max_position_embeddings=2048)
    assert_parity(folder, chunks=(2046, 1, 1))


@pytest.mark.parametrize(("tied", "copies"), [(True, 1), (False, 2)])
def test_tables_on_disk(folder, tied, copies):
    assert count_tables(assert_parity(write_tiny(folder, tie_word_embeddings=tied))) == copies


@pytest.mark.parametrize(
    ("change", "copies"),
    [
        (lambda tensors: tensors.update({HEAD: tensors[TABLE].copy()}), 1),
        (lambda tensors: tensors.update({HEAD: tensors.pop(TABLE)}), 1),
        (lambda tensors: tensors.update({HEAD: np.flipud(tensors[TABLE]).copy()}), 2),
    ],
    ids=["twice", "only as the head", "with a different head"],
)
def test_tied_table_stored(folder, change, copies):
    edit_tensors(write_tiny(folder, tie_word_embeddings=True), change)
    assert count_tables(assert_parity(folder)) == copies


@pytest.mark.parametrize(
    ("dtype", "stored"), [("bfloat16", "BFLOAT16"), ("float16", "FLOAT16"), ("float32", "FLOAT")]
)
def test_shards_keep_their_type(folder, dtype, stored):
    write_tiny(folder, "qwen2", dtype=dtype, shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    weights = [t for t in initializers(assert_parity(folder)) if t.name.startswith("model.")]
    assert {onnx.TensorProto.DataType.Name(t.data_type) for t in weights} == {stored}


@pytest.mark.hub
def test_smollm2(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    bundle, checkpoint = export(name, tmp_path / "bundle"), locate(name, prefer_cached=True)
    assert bundle.manifest.source == checkpoint.identity
    assert distance(checkpoint.folder, bundle) < TOLERANCE
    written = bundle.manifest.files["onnx/model.onnx_data"].size
    assert written < 1.01 * (checkpoint.folder / "model.safetensors").stat().st_size
