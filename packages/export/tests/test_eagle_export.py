"""Draft checkpoints as bundles, in stock onnxruntime."""

import json

import numpy as np
import onnxruntime
import pytest
from eagle_reference import DRAFT, Reference, write_draft
from export_reference import TOLERANCE, edit_config
from safetensors.numpy import load_file, save_file

from modelkiln.contract import DamagedFileError, InputError, UnsupportedError
from modelkiln.export import export
from modelkiln.export.checkpoint import locate

KEY = "eagle_aux_hidden_state_layer_ids"
PROMPT, OWN = 9, 3


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: value.copy() for name, value in load_file(path).items()}), path)


def assert_parity(bundle, reference):
    import torch

    session = onnxruntime.InferenceSession(bundle.graph())
    shapes = {each.name: each.shape for each in session.get_inputs()}
    size, tapped = shapes["inputs_embeds"][2], shapes["hidden_states_input"][2]
    random = np.random.default_rng(1)
    embeddings = random.normal(size=(1, PROMPT + OWN, size)).astype(np.float32)
    taps = random.normal(0, 4, (1, PROMPT, tapped)).astype(np.float32)
    _, heads, _, head = shapes["past_key_values.0.key"]
    key = value = np.zeros((1, heads, 0, head), np.float32)
    base, own, found = taps, np.zeros((1, PROMPT, size), np.float32), []
    for end in range(PROMPT, PROMPT + OWN + 1):
        start = key.shape[2]
        feed = {
            "inputs_embeds": embeddings[:, start:end],
            "hidden_states_input": base,
            "hidden_states_from_draft": own,
            "attention_mask": np.ones((1, end), np.int64),
            "position_ids": np.arange(start, end)[None],
            "past_key_values.0.key": key,
            "past_key_values.0.value": value,
        }
        logits, states, d2t, key, value = session.run(None, {name: feed[name] for name in shapes})
        base, own = np.zeros((1, 1, tapped), np.float32), states[:, -1:]
        found.append(logits[0])
    expected = reference.along(torch.tensor(taps[0]), torch.tensor(embeddings[0])).numpy()
    assert np.abs(np.concatenate(found) - expected).max() < TOLERANCE * np.abs(expected).max()
    assert (d2t + np.arange(len(d2t))).tolist() == reference.token_ids


@pytest.mark.torch
@pytest.mark.parametrize(
    ("dialect", "settings"),
    [
        ("onnxruntime", {}),
        ("standard", {"sliding_window": 4}),
        ("onnxruntime", {"sliding_window": 4, "head_dim": 24, "target_hidden_size": 40}),
    ],
)
def test_logits_match_a_plain_reading_of_the_format(tmp_path, dialect, settings):
    draft = write_draft(tmp_path / "draft", **settings)
    assert_parity(export(draft, tmp_path / "bundle", dialect=dialect), Reference(draft))


@pytest.mark.torch
def test_the_speculators_spelling_in_a_pickle(tmp_path):
    import torch

    draft = write_draft(tmp_path / "draft", norm_before_residual=True)
    reference = Reference(draft)
    tensors = load_file(draft / "model.safetensors") | {"embed_tokens.weight": np.ones((24, 64))}
    renamed = {k.replace("midlayer", "layers.0"): torch.tensor(v) for k, v in tensors.items()}
    torch.save(renamed, draft / "pytorch_model.bin")
    (draft / "model.safetensors").unlink()
    config = {"speculators_model_type": "eagle3", "norm_before_residual": True}
    config |= {"draft_vocab_size": 18, "transformer_layer_config": DRAFT}
    (draft / "config.json").write_text(json.dumps(config))
    assert_parity(export(draft, tmp_path / "bundle"), reference)


@pytest.mark.torch
def test_a_whole_vocabulary_needs_no_d2t(tmp_path):
    draft = write_draft(tmp_path / "draft", draft_vocab_size=24)
    reference = Reference(draft)
    edit_config(draft, "draft_vocab_size", architectures=["LlamaForCausalLMEagle3"])
    edit_tensors(draft, lambda found: {k: v for k, v in found.items() if k.endswith("weight")})
    assert_parity(export(draft, tmp_path / "bundle"), reference)


@pytest.mark.parametrize(
    ("settings", "option", "expected"),
    [
        ({}, None, None),
        ({KEY: [2, 9, 20]}, None, [2, 9, 20]),
        ({"eagle_config": {KEY: [1, 8, 19]}}, None, [2, 9, 20]),
        ({"eagle_config": {KEY: [1, 8, 19]}}, (0, 3, 4), [0, 3, 4]),
    ],
)
def test_the_bundle_names_the_layers_whose_inputs_are_read(tmp_path, settings, option, expected):
    draft = write_draft(tmp_path / "draft", **settings)
    bundle = export(draft, tmp_path / "bundle", eagle_layers=option)
    assert json.loads((bundle.path / "config.json").read_text()).get(KEY) == expected


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"num_hidden_layers": 2}, UnsupportedError, "one layer"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, UnsupportedError, "use_aux_hidden"),
        ({KEY: [1, 2]}, DamagedFileError, "a list of 3"),
        ({"draft_vocab_size": 25}, DamagedFileError, r"at most vocab_size \(24\)"),
        ({"target_hidden_size": 32}, DamagedFileError, r"fc.weight.*\[64, 192\].*\[64, 96\]"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(tmp_path, settings, error, words):
    draft = write_draft(tmp_path / "draft")
    edit_config(draft, **settings)
    with pytest.raises(error, match=words):
        export(draft, tmp_path / "bundle")
    assert not (tmp_path / "bundle").exists()


def test_ids_in_place_of_offsets_are_refused(tmp_path):
    draft = write_draft(tmp_path / "draft")
    edit_tensors(draft, lambda found: found | {"d2t": found["d2t"] + np.arange(18)})
    with pytest.raises(DamagedFileError, match="d2t must hold offsets"):
        export(draft, tmp_path / "bundle")


def test_a_draft_is_no_model_and_a_model_no_draft(tmp_path):
    draft = write_draft(tmp_path / "draft")
    with pytest.raises(UnsupportedError, match="is an EAGLE draft"):
        locate(draft)
    edit_config(draft, "draft_vocab_size")
    with pytest.raises(InputError, match="eagle_layers is for an EAGLE draft"):
        export(draft, tmp_path / "bundle", eagle_layers=(1, 2, 3))
