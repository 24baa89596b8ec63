"""Stock onnxruntime on a bundle gives transformers' logits on its checkpoint."""

import json
import re

import numpy as np
import onnx
import onnxruntime
import pytest
from export_reference import (
    CASES,
    DIALECTS,
    TOLERANCE,
    distance,
    edit_config,
    edit_tensors,
    load_transformers,
    longrope,
    onnxruntime_logits,
    relative_error,
    write_tiny,
)

from modelkiln.export import export
from modelkiln.export.checkpoint import locate
from modelkiln.export.families import FAMILIES

pytestmark = pytest.mark.torch

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"
WEIGHT = re.compile(r"\.(weight|bias)")
REQUIRED = re.compile(r"model_type|_size$|_heads$|^n_|num_hidden_layers|_token_id")

SHORT = {"original_max_position_embeddings": 64}
ROPES = [
    {"type": "linear", "factor": 4.0},
    {"type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | SHORT,
    {"type": "yarn", "factor": 4.0} | SHORT,
    {"type": "yarn", "factor": 4.0, "beta_fast": 4, "beta_slow": 2, "truncate": False} | SHORT,
    {"type": "yarn", "factor": 4.0, "attention_factor": 0.8} | SHORT,
    {"type": "yarn", "factor": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5} | SHORT,
    {"type": "longrope", "factor": 2.0, "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
    | {"original_max_position_embeddings": 32},
]


def assert_parity(checkpoint, dialects=("onnxruntime",), **how):
    bundles = [export(checkpoint, checkpoint.parent / name, dialect=name) for name in dialects]
    assert distance(checkpoint, *bundles, **how) < TOLERANCE
    return bundles[0]


def initializers(bundle):
    return onnx.load(bundle.graph(), load_external_data=False).graph.initializer


def count_tables(bundle):
    return sum(list(tensor.dims) == [512, 64] for tensor in initializers(bundle))


def marked_values(bundle, ids):
    model = onnx.load(bundle.graph())
    names = {
        entry.value: node.output[-1]
        for node in model.graph.node
        for entry in node.metadata_props
        if entry.key == "modelkiln.layer"
    }
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names.values()))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    given = {"input_ids": ids, "position_ids": ids, "attention_mask": np.ones_like(ids)}
    feed = {
        value.name: given[value.name]
        if value.name in given
        else np.zeros((1, value.shape[1], 0, value.shape[3]), np.float32)
        for value in session.get_inputs()
    }
    return dict(zip(names, session.run(list(names.values()), feed), strict=True))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "checkpoint"


def test_every_family_has_cases():
    assert CASES.keys() == FAMILIES.keys()


@pytest.mark.parametrize(
    ("family", "case"), [(name, case) for name in CASES for case in range(len(CASES[name]))]
)
def test_family(folder, family, case):
    assert_parity(write_tiny(folder, family, **CASES[family][case]), DIALECTS)


@pytest.mark.parametrize("family", CASES)
def test_absent_keys_take_the_familys_defaults(folder, family):
    sizes = {"num_hidden_layers": 6} if family in ("smollm3", "gemma3_text") else {}  # a period
    write_tiny(folder, family, **sizes, **({"head_dim": 256} if "gemma" in family else {}))
    config = json.loads((folder / "config.json").read_text())
    edit_config(folder, *(key for key in config if not REQUIRED.search(key)))
    assert_parity(folder)


@pytest.mark.parametrize("switched_on", [False, True])
def test_qwen_window_without_layer_types(folder, switched_on):
    write_tiny(folder, "qwen2")
    edit_config(
        folder, "layer_types", use_sliding_window=switched_on, sliding_window=8, max_window_layers=1
    )
    assert_parity(folder)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"partial_rotary_factor": 0.5, "residual_multiplier": 0.2}),
        ("llama", {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
        ("qwen2", {"rope_parameters": {"partial_rotary_factor": 0.5, "factor": 4.0}}),
        ("gemma3_text", {"attn_logit_softcapping": 0.5}),
        ("gemma", {"hidden_activation": "gelu"}),
        ("olmo2", {"clip_qkv": 0.5}),
    ],
    ids=str,
)
def test_a_key_that_transformers_passes_over_is_named_once(folder, caplog, family, settings):
    edit_config(write_tiny(folder, family), **settings)
    bundle = export(folder, folder.with_name("bundle"))
    for key, value in settings.get("rope_parameters", settings).items():
        assert caplog.text.count(f"{key} = {json.dumps(value)}, which has no effect") == 1
    assert distance(folder, bundle) < TOLERANCE


def test_a_window_that_no_layer_uses(folder):
    edit_config(write_tiny(folder), sliding_window=8, layer_types=["full_attention"] * 2)
    assert_parity(folder)


def test_mistral_with_layer_types(folder):
    write_tiny(folder, "mistral", sliding_window=8)
    edit_config(folder, layer_types=["full_attention", "sliding_attention"])
    assert_parity(folder)


@pytest.mark.parametrize(
    ("family", "case", "change"),
    [
        ("mistral", 0, {"sliding_window": 7}),
        ("mistral", 0, {"sliding_window": 9}),
        ("gemma2", 0, {"attn_logit_softcapping": None}),
        ("gemma2", 0, {"final_logit_softcapping": None}),
        ("smollm3", 0, {"no_rope_layers": [1, 1]}),
        ("phi3", 2, {"original_max_position_embeddings": 33}),
    ],
    ids=str,
)
def test_parity_would_show_a_wrong_setting(folder, tmp_path, family, case, change):
    bundle = export(write_tiny(folder, family, **CASES[family][case]), tmp_path / "bundle")
    edit_config(folder, **change)
    assert distance(folder, bundle) > 100 * TOLERANCE


@pytest.mark.parametrize("head_dim", [16, 24])
@pytest.mark.parametrize("how", [{"batch": 3}, {"chunks": (5, 1, 20, 14)}], ids=str)
def test_batches_and_chunks(folder, head_dim, how):
    assert_parity(
        write_tiny(folder, "mistral", sliding_window=8, head_dim=head_dim), DIALECTS, **how
    )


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


@pytest.mark.parametrize(
    "settings",
    [{}, {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}, longrope(8)],
    ids=["default", "linear", "longrope"],
)
def test_the_last_rows_of_tables_that_are_a_formula(folder, tmp_path, settings):
    import torch

    write_tiny(folder, max_position_embeddings=131_072, **settings)
    bundle = export(folder, tmp_path / "bundle", dialect="standard")
    assert bundle.manifest.files["onnx/model.onnx_data"].size < 1_000_000
    ids, first = np.arange(8)[None], 131_072 - 8
    with torch.no_grad():
        result = load_transformers(folder)(
            torch.tensor(ids), position_ids=torch.tensor(ids + first)
        )
    found = onnxruntime_logits(bundle, ids, [8], first_position=first)
    assert relative_error(found, result.logits.numpy()) < TOLERANCE


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_tensors_saved_without_their_prefix(folder, family):
    def strip(tensors):
        tensors.update({name.partition(".")[2]: tensors.pop(name) for name in list(tensors)})
        if family == "gpt2":  # as published, with its causal mask
            tensors["h.0.attn.bias"] = np.tri(256, dtype=np.float32)[None, None]

    edit_tensors(write_tiny(folder, family, tie_word_embeddings=True), strip)
    assert_parity(folder)


@pytest.mark.parametrize("family", ["llama", "gemma2", "olmo2", "gpt2"])
def test_marked_nodes_give_each_layers_result(folder, tmp_path, family):
    import torch

    reference, ids, expected = load_transformers(write_tiny(folder, family)), np.arange(8)[None], {}
    for name, module in reference.named_modules():
        if re.search(r"\.\d+$", name):
            module.register_forward_hook(lambda _m, _x, y, name=name: expected.update({name: y}))
    with torch.no_grad():
        reference(torch.tensor(ids))
    for dialect in DIALECTS:
        bundle = export(folder, tmp_path / dialect, dialect=dialect)
        found = marked_values(bundle, ids)
        assert list(found) == list(expected)
        assert all(
            relative_error(found[name], expected[name].numpy()) < TOLERANCE for name in found
        )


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
    ("family", "dtype"),
    [
        ("qwen2", "bfloat16"),
        ("qwen2", "float16"),
        ("qwen2", "float32"),
        ("phi3", "bfloat16"),
        ("gemma3_text", "bfloat16"),
        ("gpt2", "bfloat16"),
    ],
)
def test_shards_keep_their_type_and_no_weight_is_repeated(folder, family, dtype):
    write_tiny(folder, family, dtype=dtype, shard_size="100KB")
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 1
    weights = [t for t in initializers(assert_parity(folder)) if WEIGHT.search(t.name)]
    assert sum(np.prod(t.dims) for t in weights) == index["metadata"]["total_parameters"]
    kept = {t.data_type for t in weights if not t.name.endswith("+1")}  # Gemma's gains are fp32
    assert [onnx.helper.tensor_dtype_to_np_dtype(each).name for each in kept] == [dtype]


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_model(tmp_path, name):
    bundles = [export(name, tmp_path / dialect, dialect=dialect) for dialect in DIALECTS]
    checkpoint = locate(name, prefer_cached=True)
    assert distance(checkpoint.folder, *bundles) < TOLERANCE
    for bundle in bundles:
        assert bundle.manifest.source == checkpoint.identity
        written = bundle.manifest.files["onnx/model.onnx_data"].size
        assert written < 1.01 * (checkpoint.folder / "model.safetensors").stat().st_size
