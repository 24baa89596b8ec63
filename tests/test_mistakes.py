"""A mistake gets one clear line and status 2, and leaves nothing behind."""

import os
import re
import shutil

import pytest
from export_reference import edit_config

pytestmark = pytest.mark.torch


def both_refuse(modelkiln, model, reason):
    assert re.search(reason, modelkiln.refuses("run", model, "w1"))
    assert re.search(reason, modelkiln.refuses("export", model, "-o", "new/bundle"))
    assert not (modelkiln.folder / "new").exists()


def test_a_wrong_name(modelkiln, empty_hub, tmp_path_factory):
    modelkiln.environment |= empty_hub.variables | {"HF_HOME": str(tmp_path_factory.mktemp("hub"))}
    both_refuse(modelkiln, "kiln/no-such-model", "kiln/no-such-model is neither.*spelling")
    assert empty_hub.requests
    both_refuse(modelkiln, "./no/such/folder", "no folder './no/such/folder'")


def test_an_unsupported_architecture(modelkiln, own_model):
    edit_config(own_model, model_type="mamba", architectures=["MambaForCausalLM"])
    both_refuse(modelkiln, own_model, "mamba.*known families are llama, .*gpt2.*--trace")


def test_truncated_weights(modelkiln, own_model):
    weights = own_model / "model.safetensors"
    os.truncate(weights, weights.stat().st_size // 2)
    both_refuse(modelkiln, own_model, r"model\.safetensors.*truncated")


def test_a_failed_rebuild_keeps_the_earlier_engine(modelkiln, own_model):
    modelkiln("run", own_model, "w1", "--max-tokens", 1)
    os.truncate(own_model / "model.safetensors", 5000)
    modelkiln.refuses("run", own_model, "w1")
    assert len(modelkiln.engines()) == 1


def test_an_over_long_prompt(modelkiln, chat_model, chat_engine):
    prompt = " ".join(["w1"] * 300)
    assert re.search("300.*64", modelkiln.refuses("generate", chat_engine, prompt, "--raw"))
    modelkiln("run", chat_model, "w1", "--max-tokens", 1)
    assert re.search("300.*25[56]", modelkiln.refuses("run", chat_model, prompt, "--raw"))


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["w1", "--mode", "q3"], "no mode 'q3'.*q4, q8w, fp16, .*uint8, fp32"),
        (["w1", "--threads", "0"], "threads"),
        (["w1", "--runner", "abacus"], "abacus.*cpu"),
        (["w1", "--top-p", "7"], "top.p"),
        (["--raw"], "--raw needs a PROMPT"),
    ],
)
def test_a_wrong_flag_is_refused_before_any_work(modelkiln, chat_model, flags, reason):
    assert re.search(reason, modelkiln.refuses("run", chat_model, *flags))


def test_an_engine_keeps_its_mode(modelkiln, chat_engine):
    assert "of mode fp32, not q4" in modelkiln.refuses("run", chat_engine, "w1", "--mode", "q4")


def test_generate_needs_an_engine(modelkiln, chat_bundle):
    for model, cause in [(chat_bundle, "is a modelkiln bundle"), ("owner/name", "no such folder")]:
        said = modelkiln.refuses("generate", model, "w1")
        assert cause in said and "`modelkiln run` takes" in said


@pytest.mark.parametrize("flag", ["--mode", "--backend", "--kv-dtype", "--activations"])
def test_build_refuses_an_unknown_setting(modelkiln, chat_bundle, flag):
    command = ("build", "--onnx-dir", chat_bundle, "--engine-dir", "engine")
    assert "abacus" in modelkiln.refuses(*command, flag, "abacus")


def test_a_cache_that_cannot_be_written(modelkiln, chat_model):
    modelkiln.cache.write_text("a file")
    assert "MODELKILN_CACHE" in modelkiln.refuses("run", chat_model, "w1")


def test_an_empty_prompt_or_stop_string(modelkiln, chat_model, chat_engine):
    assert "prompt is empty" in modelkiln.refuses("run", chat_model, "")
    assert "prompt is empty" in modelkiln.refuses("generate", chat_engine, "")
    assert "--stop is empty" in modelkiln.refuses("run", chat_model, "w1", "--stop", "")


def test_a_bad_end_token_is_found_in_the_checkpoint_before_any_stage(modelkiln, own_model):
    path = own_model / "generation_config.json"
    path.write_text('{"eos_token_id": "x"}')
    assert f"eos_token_id in {path}" in modelkiln.refuses("run", own_model, "w1")


@pytest.mark.parametrize("listed", [True, False], ids=["ours", "without a manifest"])
def test_a_bundle_with_a_truncated_tokenizer(modelkiln, chat_bundle, listed):
    bundle = shutil.copytree(chat_bundle, modelkiln.folder / "bundle")
    os.truncate(bundle / "tokenizer.json", 100)
    if not listed:
        (bundle / "modelkiln.json").unlink()
    error = modelkiln.refuses("build", "--onnx-dir", bundle, "--engine-dir", "engine")
    assert str(bundle / "tokenizer.json") in error


def test_sampling_flags_at_temperature_zero_get_a_note(modelkiln, chat_engine):
    common = ("generate", chat_engine, "w1", "--max-tokens", 1, "--top-k", 5)
    assert "--temperature is 0" in modelkiln(*common).stderr
    assert "--temperature is 0" not in modelkiln(*common, "--temperature", 1).stderr
