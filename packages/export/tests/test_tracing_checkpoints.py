"""`--trace` on transformers checkpoints, against transformers on inputs from its own processors."""

import json
import shlex
from importlib import util
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from export_reference import TOLERANCE, edit_config, edit_tensors, write_tiny
from typer.testing import CliRunner

from modelkiln.contract import Bundle, DamagedFileError, ToolError, UnsupportedError
from modelkiln.contract.command import make_app
from modelkiln.export import export
from modelkiln.export.commands import COMMANDS
from modelkiln.export.tracing.modalities import examples_for

pytestmark = pytest.mark.torch
APP = make_app("", {"export": COMMANDS["export"]})


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def assert_matches(bundle, model, inputs):
    with torch.no_grad():
        expected = {k: v for k, v in model.eval()(**inputs).items() if torch.is_tensor(v)}
    session = onnxruntime.InferenceSession(bundle.graph())
    assert [output.name for output in session.get_outputs()] == list(expected)
    found = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    for array, wanted in zip(found, expected.values(), strict=True):
        np.testing.assert_allclose(array, wanted, atol=TOLERANCE * float(wanted.abs().max()))
    return found[0]


def traced_by_the_command(name, output):
    done = CliRunner().invoke(APP, [name, "-o", str(output), "--trace"])
    assert done.exit_code == 0, done.stderr
    return Bundle(output)


def layers(bundle):
    nodes = onnx.load(bundle.graph(), load_external_data=False).graph.node
    return [e.value for node in nodes for e in node.metadata_props if e.key == "modelkiln.layer"]


def test_images_are_traced_at_the_size_that_transformers_prepares(tmp_path):
    """With settings in both files, it takes those inside the processor's."""
    checkpoint = tmp_path / "resnet"
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    transformers.ResNetModel(config).save_pretrained(checkpoint)
    transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(checkpoint)
    nested = {"image_processor": {"size": {"height": 24, "width": 32}}}
    (checkpoint / "processor_config.json").write_text(json.dumps(nested))
    bundle = export(checkpoint, tmp_path / "bundle", trace=True)
    processor = transformers.ViTImageProcessorPil.from_pretrained(checkpoint)
    inputs = processor([np.full((40, 40, 3), 200, np.uint8)], return_tensors="pt")
    assert inputs["pixel_values"].shape == (1, 3, 24, 32)
    assert_matches(bundle, transformers.AutoModel.from_pretrained(checkpoint), inputs)


def test_a_causal_model_of_an_unknown_family_scores_text_and_says_what_it_cannot_do(tmp_path):
    checkpoint = write_tiny(tmp_path / "neox", "gpt_neox", dtype="bfloat16")
    (checkpoint / "config.json").write_text("\ufeff" + (checkpoint / "config.json").read_text())
    arguments = [str(checkpoint), "-o", str(tmp_path / "bundle")]
    refused = CliRunner().invoke(APP, arguments)
    assert refused.exit_code == 2 and "--trace" in refused.stderr
    done = CliRunner().invoke(APP, [*arguments, "--trace"])
    assert done.exit_code == 0, done.stderr
    assert "keeps no KV cache" in done.stderr
    bundle = Bundle(Path(done.stdout.strip()))

    config = transformers.GPTNeoXConfig(**json.loads((bundle.path / "config.json").read_text()))
    model = transformers.GPTNeoXForCausalLM.from_pretrained(
        checkpoint, config=config, dtype=torch.float32
    )
    mask = torch.ones(3, 50, dtype=torch.long)
    mask[1, 20:] = 0
    assert_matches(
        bundle, model, {"input_ids": torch.randint(512, (3, 50)), "attention_mask": mask}
    )
    assert layers(bundle) == ["gpt_neox.layers.0", "gpt_neox.layers.1"]
    stored = (bundle.path / "onnx/model.onnx_data").stat().st_size
    assert stored <= (checkpoint / "model.safetensors").stat().st_size  # still 16 bits
    assert bundle.manifest.source["folder"] == str(checkpoint)


def test_an_encoder_decoder_for_speech_takes_the_inputs_made_for_it():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
        d_model=16,
        vocab_size=50,
        num_mel_bins=8,
        max_source_positions=10,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
    )
    model = transformers.WhisperForConditionalGeneration(config)
    arguments, axes = examples_for(model, None, {})
    assert model(**arguments).logits.shape == (*arguments["decoder_input_ids"].shape, 50)
    assert axes == {
        "input_features": {0: "batch_size"},
        "decoder_input_ids": {0: "batch_size", 1: "decoder_sequence_length"},
    }


def test_a_spectrogram_classifier_is_not_said_to_take_token_ids(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.ASTConfig(num_hidden_layers=1, max_length=48, num_mel_bins=32, **sizes)
    model = transformers.ASTForAudioClassification(config)
    model.save_pretrained(tmp_path / "ast")
    arguments = [str(tmp_path / "ast"), "-o", str(tmp_path / "bundle"), "--trace"]
    done = CliRunner().invoke(APP, arguments)
    assert done.exit_code == 0 and "token" not in done.stderr.replace(str(tmp_path), "")
    assert_matches(Bundle(tmp_path / "bundle"), model, {"input_values": torch.randn(3, 48, 32)})


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "homemade"},
        {"architectures": ["HomemadeModel"]},
        {"architectures": ["logging"]},
    ],
)
def test_a_checkpoints_own_code_never_runs(checkpoint, tmp_path, settings):
    (checkpoint / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(checkpoint, auto_map={"AutoConfig": "own.C", "AutoModel": "own.M"}, **settings)
    with pytest.raises(UnsupportedError, match="never runs a checkpoint's own code"):
        export(checkpoint, tmp_path / "bundle", trace=True)
    assert not (tmp_path / "ran").exists()


def test_weights_that_would_be_random_or_misread_are_refused(checkpoint, tmp_path):
    edit_config(checkpoint, architectures=["LlamaForCausalLM"])
    edit_tensors(checkpoint, lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(DamagedFileError, match=r"lacks model\.norm\.weight"):
        export(checkpoint, tmp_path / "bundle", trace=True)
    edit_config(checkpoint, quantization_config={"quant_method": "awq"})
    with pytest.raises(UnsupportedError, match="quantization_config"):
        export(checkpoint, tmp_path / "bundle", trace=True)


def test_without_torch_the_error_names_the_packages_by_path(tmp_path, monkeypatch):
    find_spec = util.find_spec
    monkeypatch.setattr(
        util, "find_spec", lambda name: None if name == "torch" else find_spec(name)
    )
    with pytest.raises(ToolError, match="lacks torch") as raised:
        export("owner/never-asked-for", tmp_path / "bundle", trace=True)
    *command, contract, own = shlex.split(str(raised.value).partition("with: ")[2])
    assert command == ["pip", "install"]
    assert own.endswith("[torch]")
    assert "contract" in Path(contract).name and "export" in Path(own).name


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "blocks"), [("microsoft/resnet-50", 64), ("google/vit-base-patch16-224", 12)]
)
@pytest.mark.slow
def test_an_image_classifier_sees_a_cat(tmp_path, name, blocks):
    from skimage import data

    bundle = traced_by_the_command(name, tmp_path)
    settings = json.loads((bundle.path / "preprocessor_config.json").read_text())
    family = "ConvNext" if "resnet" in name else "ViT"
    processor = getattr(transformers, f"{family}ImageProcessorPil").from_dict(settings)
    inputs = processor([data.cat(), data.coffee(), data.rocket()], return_tensors="pt")
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    logits = assert_matches(bundle, model, inputs)
    assert "cat" in model.config.id2label[logits[0].argmax()]
    assert len(layers(bundle)) == blocks


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "auto"),
    [
        (
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            "AutoModelForSequenceClassification",
        ),
        ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
    ],
)
@pytest.mark.slow
def test_a_text_encoder_matches_on_a_padded_batch(tmp_path, name, auto):
    from tokenizers import Tokenizer

    bundle = traced_by_the_command(name, tmp_path)
    texts = ["A joy.", "Dull, long and badly acted. " * 9, "I would watch it again."]
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        texts, padding=True, return_tensors="pt"
    )
    taken = {value.name for value in onnxruntime.InferenceSession(bundle.graph()).get_inputs()}
    assert ("token_type_ids" in taken) == ("MiniLM" in name)
    model = getattr(transformers, auto).from_pretrained(name)
    assert_matches(bundle, model, {key: inputs[key] for key in taken})
    ids = Tokenizer.from_file(str(bundle.path / "tokenizer.json")).encode(texts[1]).ids
    assert ids[: len(inputs["input_ids"][1])] == inputs["input_ids"][1].tolist()
    assert len(layers(bundle)) == 6
