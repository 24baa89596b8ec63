"""fix-gpu-buffers on wide nodes: onnxruntime must give the same bits before and after."""

import json

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, helper
from passes_graphs import (
    BOOL,
    INT64,
    all_nodes,
    bits,
    command,
    files,
    function,
    graph,
    node,
    normal,
    save,
)

from modelkiln.contract import LimitError
from modelkiln.export.passes import check_gpu_buffers, fix_gpu_buffers


def names(prefix, count):
    return [f"{prefix}{index}" for index in range(count)]


def widest(path):
    kinds = ("Concat", "Split", "Sum", "Mean", "Max", "Min")
    widths = [len(n.input) + len(n.output) for n in all_nodes(path) if n.op_type in kinds]
    return max(widths, default=0)


def assert_fixed(path, *feeds, limit=8):
    before = [bits(path, feed) for feed in feeds]
    assert widest(path) > limit and check_gpu_buffers(path, max_buffers=limit)
    assert fix_gpu_buffers(path, max_buffers=limit).changes
    assert widest(path) <= limit
    assert [bits(path, feed) for feed in feeds] == before
    fixed = files(path.parent)
    assert not fix_gpu_buffers(path, max_buffers=limit).changes
    assert files(path.parent) == fixed


@pytest.mark.parametrize(("count", "limit"), [(8, 8), (28, 8), (50, 8), (400, 8), (30, 4)])
def test_concat(tmp_path, count, limit):
    feed = {name: normal(2, index % 3) for index, name in enumerate(names("x", count))}
    inputs = {name: [2, f"{name}_width"] for name in feed}
    main = graph([node("Concat", list(feed), "y", axis=-1)], inputs, {"y": [2, None]})
    assert_fixed(save(tmp_path / "g.onnx", main), feed, limit=limit)
    onnx.checker.check_model(tmp_path / "g.onnx", full_check=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("operator", ["Sum", "Mean", "Max", "Min"])
def test_reductions_keep_their_order(tmp_path, operator, dtype):
    # Magnitudes differ, so that any other order of addition shows. Some inputs broadcast.
    shapes = [(1, 64) if index % 5 == 3 else (4, 64) for index in range(107)]
    feed = {f"x{i}": normal(*shape, dtype=dtype) * 10 ** (i % 3) for i, shape in enumerate(shapes)}
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    inputs = {name: (kind, array.shape) for name, array in feed.items()}
    main = graph([node(operator, list(feed), "y")], inputs, {"y": (kind, [4, 64])})
    assert_fixed(save(tmp_path / "g.onnx", main), feed)


UNEVEN = [index % 4 for index in range(150)]


@pytest.mark.parametrize("opset", [9, 11, 13, 21])
def test_split_into_given_sizes(tmp_path, opset):
    parts = names("y", len(UNEVEN))
    if opset < 13:
        split, weights = node("Split", "x", parts, axis=1, split=UNEVEN), {"unused": normal(300)}
    else:
        split, weights = node("Split", "x sizes", parts, axis=1), {"sizes": UNEVEN}
    main = graph([split], {"x": ["n", "m"]}, {part: ["n", None] for part in parts}, weights)
    path = save(tmp_path / "g.onnx", main, opset=opset)
    assert_fixed(path, {"x": normal(2, sum(UNEVEN))})
    onnx.checker.check_model(path, full_check=True)


@pytest.mark.parametrize("has_default", [False, True])
def test_split_into_sizes_known_at_run_time(tmp_path, has_default):
    parts = names("y", len(UNEVEN))
    inputs = {"x": ["n"], "sizes": (INT64, [len(UNEVEN)])}
    weights = {"sizes": UNEVEN} if has_default else {}
    main = graph([node("Split", "x sizes", parts)], inputs, dict.fromkeys(parts), weights)
    feeds = [{"x": normal(sum(s)), "sizes": np.array(s)} for s in (UNEVEN, [2] * len(UNEVEN))]
    assert_fixed(save(tmp_path / "g.onnx", main), *feeds)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(
    ("opset", "axis", "length"),
    [
        (7, 1, 106),
        (9, 2, 53),
        (9, -2, 106),
        (11, -1, 106),
        (13, -1, 159),
        (18, 1, 157),
        (21, 0, 53),
    ],
)
def test_split_into_equal_parts(tmp_path, opset, axis, length, static):
    parts, shape = names("y", 53), [2, 3, 4]
    shape[axis] = length
    count = {"num_outputs": 53} if opset >= 18 else {}
    inputs = {"x": shape if static else ["a", "b", "c"]}
    main = graph([node("Split", "x", parts, axis=axis, **count)], inputs, dict.fromkeys(parts))
    assert_fixed(save(tmp_path / "g.onnx", main, opset=opset), {"x": normal(*shape)})


def test_nested_subgraphs_and_functions(tmp_path):
    def branch(nodes, result):
        return graph(nodes, {}, {result: [None]})

    halves = node("Split", "x", names("p", 20), num_outputs=20)
    inner = node(
        "If",
        "flag",
        "picked",
        then_branch=branch([halves, node("Concat", names("p", 20)[::-1], "a", axis=0)], "a"),
        else_branch=branch([node("Sum", ["x"] * 30, "b")], "b"),
    )
    outer = node(
        "If",
        "flag",
        "h",
        then_branch=branch([inner], "picked"),
        else_branch=branch([node("Mean", ["x"] * 11, "a")], "a"),
    )
    repeat = node("Concat", ["v"] * 60, "w")
    repeat.attribute.append(helper.make_attribute_ref("axis", AttributeProto.INT))
    body = function("Repeat", [repeat], ["v"], ["w"], ["axis"])
    call = node("Repeat", "h", "y", domain="local", axis=0)
    main = graph([outer, call], {"x": [40], "flag": (BOOL, [])}, {"y": [None]})
    path = save(tmp_path / "g.onnx", main, functions=[body])
    assert_fixed(path, *({"x": normal(40), "flag": np.array(flag)} for flag in (True, False)))
    assert [each.name for each in onnx.load(path).functions] == ["Repeat"]


def test_a_function_that_hides_what_is_needed_is_inlined(tmp_path):
    body = function("Average", [node("Mean", ["a", "b"] * 6, "c")], ["a", "b"], ["c"])
    main = graph([node("Average", "x z", "y", domain="local")], {"x": [9], "z": [9]}, {"y": [9]})
    path = save(tmp_path / "g.onnx", main, functions=[body])
    assert_fixed(path, {"x": normal(9), "z": normal(9)})


def test_what_cannot_be_fixed_fails_and_writes_nothing(tmp_path):
    product = node("Einsum", ["x"] * 8, "y", name="product", equation=",".join("i" * 8) + "->i")
    nodes = [product, node("Sum", ["x"] * 9, "z")]
    path = save(tmp_path / "g.onnx", graph(nodes, {"x": [3]}, {"y": [3], "z": [3]}))
    before = files(tmp_path)
    with pytest.raises(LimitError, match="Einsum 'product' binds 9 buffers, more than 8: another"):
        fix_gpu_buffers(path)
    assert files(tmp_path) == before


def test_check_only_reports(tmp_path):
    main = graph([node("Concat", ["x"] * 8, "y", axis=0, name="stack")], {"x": [3]}, {"y": [24]})
    path = save(tmp_path / "g.onnx", main)
    before = files(tmp_path)
    over = command("fix-gpu-buffers", path, "--check", "--json")
    assert over.exit_code == 1
    assert json.loads(over.stdout)["over"] == ["Concat 'stack' binds 9 buffers, more than 8."]
    assert command("fix-gpu-buffers", path, "--check", "--max-buffers", 9).exit_code == 0
    for mistake in (["--check", "-o", "x"], ["--max-buffers", 3], ["--max-binding-size", "1 lb"]):
        refused = command("fix-gpu-buffers", path, *mistake)
        assert refused.exit_code == 2 and mistake[0] in refused.stderr
    assert files(tmp_path) == before
    assert command("fix-gpu-buffers", path, "-o", tmp_path / "fixed.onnx").exit_code == 0
    assert command("fix-gpu-buffers", tmp_path / "fixed.onnx", "--check").exit_code == 0
