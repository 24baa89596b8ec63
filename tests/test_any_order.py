"""The graph tools and quantize, in other orders than a recipe's."""

import numpy as np
import pytest
from passes_graphs import INT64, graph, node, normal, run, save

from modelkiln.export.passes import check_gpu_buffers, fix_gpu_buffers, slim
from modelkiln.quantize import quantize

LIMIT = 20_000


@pytest.mark.parametrize(("mode", "error"), [("q4", 0.02), ("fp16", 0.002), ("q4f16", 0.02)])
def test_a_tied_table_in_pieces_can_be_slimmed_and_quantized(tmp_path, mode, error):
    table, ids = normal(300, 64), np.array([[0, 299, 150, -1]])
    nodes = [
        node("Gather", "table input_ids", "rows"),
        node("Transpose", "table", "head"),
        node("MatMul", "rows head", "logits"),
    ]
    main = graph(nodes, {"input_ids": (INT64, [1, "n"])}, {"logits": None}, {"table": table})
    path = save(tmp_path / "g.onnx", main)
    assert fix_gpu_buffers(path, max_binding_size=LIMIT).changes
    small = quantize(slim(path).graph, tmp_path / "out", mode).graph()
    report = slim(small)

    assert check_gpu_buffers(small, max_binding_size=LIMIT) == []
    assert report.size < table.nbytes * (0.65 if mode == "fp16" else 0.5)  # still stored once
    ((_, logits),), exact = run(small, {"input_ids": ids}), table[ids] @ table.T
    assert np.abs(logits - exact).max() < error * np.abs(exact).max()
