"""The default q4 engine against llama.cpp's Q4_0 rounding, as KL divergence from fp32."""

from pathlib import Path

import pytest
from end_to_end import SMOLLM2

from modelkiln.engine import Engine, build
from modelkiln.export import export
from modelkiln.export.checkpoint import locate
from modelkiln.quantize import quantize

pytestmark = [pytest.mark.torch, pytest.mark.hub]

WINDOWS, WINDOW = 2, 512


def rounded(weight, bits):
    """Q4_0 gives a block's largest value the code -8, and Q8_0 its size the code 127."""
    blocks = weight.reshape(-1, 32)
    largest = blocks.gather(1, blocks.abs().argmax(1, keepdim=True))
    scale = largest / -8 if bits == 4 else largest.abs() / 127
    codes = (blocks / scale).nan_to_num().round().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    return (codes * scale.half()).reshape(weight.shape)


@pytest.mark.slow
def test_q4_is_closer_to_fp32_than_q4_0(tmp_path):
    import torch
    import transformers

    checkpoint = locate(SMOLLM2, prefer_cached=True).folder
    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    ids = transformers.AutoTokenizer.from_pretrained(checkpoint)(text).input_ids
    windows = torch.tensor(ids[: WINDOWS * WINDOW]).reshape(WINDOWS, WINDOW)

    def scored(logits):
        return logits[:, WINDOW // 2 :].log_softmax(-1)

    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    with torch.no_grad():
        exact = scored(model(windows).logits)
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Linear):
                module.weight.copy_(rounded(module.weight, 8 if name == "lm_head" else 4))
        theirs = scored(model(windows).logits)

    bundle = quantize(export(checkpoint, tmp_path / "bundle"), tmp_path / "q4")
    with Engine.load(build(bundle, tmp_path / "engine")) as engine:
        ours = scored(torch.stack([torch.tensor(engine.logits(w.tolist())) for w in windows]))

    def divergence(other):
        return (exact.exp() * (exact - other)).sum(-1).mean().item()

    assert 0 < divergence(ours) <= divergence(theirs) < 1
