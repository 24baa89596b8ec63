"""Each form of block that quantize writes makes an engine that agrees with stock onnxruntime."""

import numpy as np
import pytest
from export_reference import TOLERANCE, write_tiny
from parity_checks import PRECISE, distance, stock, with_float_activations

from modelkiln.engine import Engine, build
from modelkiln.engine.plan import PLAN, Plan
from modelkiln.export import export, passes
from modelkiln.quantize import quantize

pytestmark = pytest.mark.torch

UNEVEN = {"is_symmetric": False}
CASES = {
    "q4/16+zp": {"block_size": 16, "head_bits": 4} | UNEVEN,
    "q4+zp": {"head_bits": 4, "mode": "q4f16"} | UNEVEN,  # an odd number of blocks
    "q8/64+zp": {"block_size": 64} | UNEVEN,
    "q4/128": {"block_size": 128, "head_bits": 4},
    "q8/256": {"block_size": 256, "overrides": ["*.k_proj=q8w", "*.up_proj=q8w"]},
}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blocks")
    shape = {"hidden_size": 96, "intermediate_size": 300, "num_hidden_layers": 1}
    checkpoint = write_tiny(folder / "checkpoint", tie_word_embeddings=True, **shape)
    return export(checkpoint, folder / "bundle").path


@pytest.mark.parametrize(("table", "settings"), CASES.items(), ids=CASES)
def test_whole_and_cut_to_fit_a_gpu(bundle, tmp_path, table, settings):
    quantized = quantize(bundle, tmp_path / "quantized", **settings)
    ids = np.random.default_rng(0).integers(500, size=20).tolist()
    expected = stock(with_float_activations(quantized.path, tmp_path / "float"), ids)

    def check(name):
        folder = build(quantized.path, tmp_path / name, max_lora_rank=1, **PRECISE)
        with Engine.load(folder, threads=1) as engine:
            assert distance(engine.logits(ids), expected) < TOLERANCE
        ops = Plan.read(folder / PLAN).ops
        assert ops[0].weight.label == table
        assert ops[0].weight == ops[-1].weight

    check("whole")
    assert passes.check_gpu_buffers(quantized.graph(), max_binding_size=20_000)
    passes.fix_gpu_buffers(quantized.graph(), max_binding_size=20_000)
    check("cut")
