"""What cannot be exported is refused with its cause, and nothing is left behind."""

import json

import numpy as np
import pytest
from export_reference import contents, edit_config, edit_tensors

from modelkiln.contract import DamagedFileError, InputError, OutputError, UnsupportedError
from modelkiln.export import export

UP = "model.layers.1.mlp.up_proj.weight"
LINEAR = {"type": "linear", "factor": 2.0}
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 560488\n"


def assert_refused(checkpoint, error, message, **options):
    before = sorted(checkpoint.parent.rglob("*"))
    with pytest.raises(error, match=message):
        export(checkpoint, checkpoint.parent / "new" / "bundle", **options)
    assert sorted(checkpoint.parent.rglob("*")) == before


def list_shards(checkpoint, *names):
    (checkpoint / "model.safetensors").rename(checkpoint / "one.safetensors")
    index = {"weight_map": {f"tensor{number}": name for number, name in enumerate(names)}}
    (checkpoint / "model.safetensors.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "falcon"}, "falcon.*llama, mistral, qwen2, qwen3, .*gpt2.*--trace"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config.*awq"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config.*gptq"),
        ({"hidden_act": "relu2"}, "hidden_act.*relu2"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_scaling.type.*dynamic"),
        ({"rope_parameters": {"rope_type": "su"}}, "rope_parameters.rope_type.*su"),
        ({"model_type": "phi3", "auto_map": {"AutoModelForCausalLM": "own.Phi3"}}, "auto_map"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "add_cross_attention"),
        ({"rope_scaling": {"mrope_section": [2, 3, 3]}}, "mrope_section"),
        ({"partial_rotary_factor": 0.5, "rope_scaling": LINEAR}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"sliding_window": 8}, "sliding_window.*llama"),
        ({"model_type": "qwen2", "layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ({"head_dim": 13}, "head_dim.*even"),
        ({"max_position_embeddings": 10**12}, "max_position_embeddings"),
    ],
    ids=str,
)
def test_unsupported_setting(checkpoint, settings, message):
    edit_config(checkpoint, **settings)
    assert_refused(checkpoint, UnsupportedError, message)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden_size": "64"}, "hidden_size.*whole number"),
        ({"vocab_size": None}, "vocab_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "num_key_value_heads.*divisor"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings.*true or false"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
        ({"rope_scaling": {"type": "linear"}}, "no rope_scaling.factor"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1.0]}}, "short_factor.*list of 8"),
        ({"model_type": "phi3", "partial_rotary_factor": 0.2}, "partial_rotary_factor.*even"),
        ({"model_type": "phi3", "partial_rotary_factor": 2}, "partial_rotary_factor"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers.*list of 2"),
        ({"model_type": "gemma2", "final_logit_softcapping": 0}, "final_logit_softcapping"),
        ({"model_type": "gemma3_text", "rope_parameters": {"rope_theta": 5}}, "full_attention"),
        ({"model_type": "granite", "logits_scaling": 1e300}, "logits_scaling"),
        ({"model_type": "gpt2", "num_attention_heads": 5}, "num_attention_heads.*divisor"),
        ({"intermediate_size": 96}, r"gate_proj.*\[128, 64\].*\[96, 64\]"),
    ],
    ids=str,
)
def test_wrong_setting(checkpoint, settings, message):
    edit_config(checkpoint, **settings)
    assert_refused(checkpoint, DamagedFileError, message)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda t: t.pop(UP), DamagedFileError, f"no tensor '{UP}'"),
        (lambda t: t.pop("lm_head.weight"), DamagedFileError, "no tensor 'lm_head.weight'"),
        (lambda t: t.update({"lm_head.bias": t[UP][0].copy()}), UnsupportedError, "lm_head.bias"),
        (lambda t: t.update({UP: t[UP].astype(np.int8)}), UnsupportedError, f"{UP}.*I8"),
    ],
    ids=["missing", "untied without a head", "surplus", "integer"],
)
def test_wrong_tensors(checkpoint, change, error, message):
    edit_tensors(checkpoint, change)
    assert_refused(checkpoint, error, message)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:100], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data + b"\n", "too long"),
        (lambda data: data[:8] + b"?" + data[9:], "damaged header"),
        (lambda data: data.replace(b"[512,64]", b"[512,65]", 1), "damaged header entry"),
        (lambda data: b"<!doctype html><title>Sign in</title>", "not a safetensors file"),
        (lambda data: POINTER.encode(), "git lfs pull"),
    ],
)
def test_damaged_weights(checkpoint, damage, message):
    path = checkpoint / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    assert_refused(checkpoint, DamagedFileError, f"model.safetensors.*{message}")


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
@pytest.mark.parametrize(("text", "message"), [(POINTER, "LFS pointer"), ("{", "not valid JSON")])
def test_damaged_json(checkpoint, name, text, message):
    (checkpoint / name).write_text(text)
    assert_refused(checkpoint, DamagedFileError, f"{name}.*{message}")


@pytest.mark.parametrize(
    ("shard", "message"),
    [("two.safetensors", "lacks two.safetensors"), ("../x", "tensor1.*not a file of its folder")],
)
def test_wrong_shard(checkpoint, shard, message):
    list_shards(checkpoint, "one.safetensors", shard)
    assert_refused(checkpoint, DamagedFileError, message)


def test_tensor_in_two_shards(checkpoint):
    list_shards(checkpoint, "one.safetensors", "two.safetensors")
    (checkpoint / "two.safetensors").symlink_to("one.safetensors")
    assert_refused(checkpoint, DamagedFileError, "is in both")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_missing_file(checkpoint, name):
    (checkpoint / name).unlink()
    assert_refused(checkpoint, InputError, name)


def test_broken_link(checkpoint):
    (checkpoint / "tokenizer.json").symlink_to("gone")
    assert_refused(checkpoint, DamagedFileError, "tokenizer.json is a broken link")


def test_wrong_arguments(checkpoint, tmp_path):
    assert_refused(tmp_path / "absent", InputError, "no folder")
    assert_refused(checkpoint / "config.json", InputError, "is a file")
    assert_refused(checkpoint, InputError, "no revision", revision="main")
    assert_refused(export(checkpoint, tmp_path / "bundle").path, InputError, "own output")


def test_the_checkpoint_is_not_overwritten(checkpoint):
    before = contents(checkpoint)
    with pytest.raises(OutputError, match="did not write"):
        export(checkpoint, checkpoint)
    assert contents(checkpoint) == before


def test_a_failure_keeps_the_earlier_bundle(checkpoint, tmp_path):
    bundle = export(checkpoint, tmp_path / "bundle")
    before = contents(bundle.path)
    (checkpoint / "tokenizer.json").write_text("{")
    with pytest.raises(DamagedFileError):
        export(checkpoint, bundle)
    assert contents(bundle.path) == before
