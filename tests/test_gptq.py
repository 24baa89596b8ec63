"""gptq on the graphs of real exporters, and its mixed formats in the engine."""

import numpy as np
import pytest
from export_reference import TOLERANCE, write_tiny
from parity_checks import PRECISE, distance, stock, with_float_activations
from vision_checkpoints import write_tiny_vlm

from modelkiln.contract import InputError
from modelkiln.engine import Engine, build
from modelkiln.engine.plan import PLAN, Plan
from modelkiln.export import export
from modelkiln.quantize import quantize
from modelkiln.quantize.gptq import data
from modelkiln.quantize.running.decoder import Decoder

pytestmark = [pytest.mark.torch, pytest.mark.slow]

IDS = np.random.default_rng(0).integers(250, size=(8, 32))


@pytest.fixture(autouse=True)
def short_texts(tmp_path, monkeypatch):
    monkeypatch.setenv("MODELKILN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(data, "SAMPLED_LENGTH", 32)


def gain(exact, source, folder, graph=lambda bundle: (bundle.graph("q4"), None)):
    """gptq's error in the logits, as a share of rtn's."""
    errors = []
    for method in ("gptq", "rtn"):
        decoder, table = graph(quantize(source, folder / method, method=method, threads=1))
        errors.append(np.linalg.norm(Decoder(decoder, 1, table).logits(IDS) - exact))
    return errors[0] / errors[1]


def test_a_budgets_formats_run_in_the_engine_as_in_onnxruntime(tmp_path):
    checkpoint = write_tiny(tmp_path / "checkpoint", tie_word_embeddings=True, hidden_size=128)
    source = export(checkpoint, tmp_path / "bundle").path
    plain = quantize(source, tmp_path / "rtn")
    target = int(1.25 * sum(file.stat().st_size for file in (plain.path / "onnx").iterdir()))
    sized = quantize(source, tmp_path / "sized", method="gptq", target_size=target, threads=1)
    assert 0.8 * target < sum(f.stat().st_size for f in (sized.path / "onnx").iterdir()) <= target

    ids = IDS[0].tolist()
    folder = build(sized.path, tmp_path / "engine", **PRECISE)
    assert len({op.weight.label for op in Plan.read(folder / PLAN).ops if op.kind == "linear"}) > 1
    with Engine.load(folder, threads=1) as engine:
        logits = engine.logits(ids)
    exact = with_float_activations(sized.path, tmp_path / "float")
    assert distance(logits, stock(exact, ids)) < TOLERANCE


def test_a_graph_traced_by_torch(tmp_path):
    import torch
    import transformers

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = transformers.GPT2LMHeadModel(config)

        def forward(self, input_ids):
            count = input_ids.shape[1]
            return self.inner(
                input_ids, attention_mask=mask[..., :count, :count], use_cache=False
            ).logits

    torch.manual_seed(0)
    mask = torch.full((1, 1, 32, 32), -1e9).triu(1)
    sizes = {"n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": 32, "vocab_size": 256}
    sizes |= {"bos_token_id": 1, "eos_token_id": 2, "attn_implementation": "eager"}
    config = transformers.GPT2Config(**sizes, architectures=["GPT2LMHeadModel"])
    config.save_pretrained(source := tmp_path / "source")
    model, ids, names = Logits().eval(), torch.tensor(IDS), ["input_ids", "logits"]
    torch.onnx.export(
        model,
        (ids,),
        source / "model.onnx",
        input_names=names[:1],
        output_names=names[1:],
        dynamic_axes={name: {0: "batch", 1: "tokens"} for name in names},
        dynamo=False,
    )
    assert gain(model(ids).detach().numpy(), source, tmp_path) < 0.9


def test_a_vision_language_models_decoder_samples_through_its_table(tmp_path, caplog):
    source = export(write_tiny_vlm(tmp_path / "checkpoint", "qwen2_vl"), tmp_path / "bundle")

    def graphs(bundle, mode="q4"):
        return bundle.parts["decoder_model_merged"][mode], bundle.parts["embed_tokens"][mode]

    decoder, table = graphs(source, "fp32")
    assert gain(Decoder(decoder, 1, table).logits(IDS), source.path, tmp_path, graphs) < 1
    assert "no calibration data for vision_encoder" in caplog.text
    with pytest.raises(InputError, match="is for one graph"):
        quantize(source.path, tmp_path / "sized", target_size="1MB")
