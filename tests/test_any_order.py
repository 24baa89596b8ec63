"""The graph tools and quantize on graphs, and in orders, that no recipe has."""

from contextlib import nullcontext

import numpy as np
import pytest
from passes_graphs import INT64, all_nodes, bits, function, graph, node, normal, run, save

from modelkiln.contract import LimitError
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


@pytest.mark.parametrize(("opset", "inlined"), [(14, True), (11, False)])
def test_a_function_of_an_older_opset(tmp_path, opset, inlined):
    """MatMul last changed in opset 13, so a function of opset 11 cannot join the model's 21."""
    body = function("F", [node("MatMul", "a b", "c")], ["a", "b"], ["c"], opset=opset)
    nodes = [node("MatMul", "x first", "h"), node("F", "h second", "y", domain="local")]
    weights, feed = {"first": normal(32, 32), "second": normal(32, 256)}, {"x": normal(2, 32)}
    main = graph(nodes, {"x": [2, 32]}, {"y": [2, 256]}, weights)
    path = save(tmp_path / "g.onnx", main, functions=[body])
    ((_, exact),), before = run(path, feed), bits(path, feed)

    small = quantize(path, tmp_path / "out", "q4f16").graph()
    assert sum(each.op_type == "MatMulNBits" for each in all_nodes(small)) == 1 + inlined
    assert np.abs(run(small, feed)[0][1] - exact).max() < 0.2 * np.abs(exact).max()
    with nullcontext() if inlined else pytest.raises(LimitError, match="needs it whole"):
        assert fix_gpu_buffers(path, max_binding_size=LIMIT).changes
    assert bits(path, feed) == before
