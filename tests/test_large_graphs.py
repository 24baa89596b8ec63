"""A graph over 2 GiB, which no protobuf holds, through the graph tools and quantize."""

import shutil

import numpy as np
import onnx
import pytest
from passes_graphs import graph, node, normal, run, save

from modelkiln.export.passes import check_gpu_buffers, merge, slim
from modelkiln.quantize import quantize

ROWS, WIDTH = 2**17 + 64, 4096  # of an fp32 table, whose last 64 rows lie past 2 GiB


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # pytest would keep the gigabytes


def sparse_model(folder, last_row):
    """Zeros that take no room on disk, but for the table's last row."""
    with (folder / "table").open("wb") as file:
        file.seek((ROWS - 1) * WIDTH * 4)
        file.write(last_row.tobytes())
    nodes = [node("Gather", "table input_ids", "h"), node("Identity", "h", "i")]
    inputs = {"input_ids": (onnx.TensorProto.INT64, ["n"])}
    main = graph([*nodes, node("Neg", "i", "y")], inputs, {"y": ["n", WIDTH]})
    table = main.initializer.add(name="table", data_type=1, dims=[ROWS, WIDTH], data_location=1)
    table.external_data.add(key="location", value="table")
    return save(folder / "model.onnx", main)


@pytest.mark.slow
def test_slim_check_merge_and_quantize_all_finish(folder):
    row, feed = normal(WIDTH), {"input_ids": np.array([ROWS - 1, 0])}
    expected = -np.stack([row, 0 * row])
    path = sparse_model(folder, row)
    (over,) = check_gpu_buffers(path)
    assert f"'table' takes {ROWS * WIDTH * 4:,} bytes" in over

    report = slim(path, inputs=feed)
    assert report.size > 2**31 and report.changes == ["Nodes: 3 before, 2 after."]
    assert [file.name for file in merge(path).data] == ["model.onnx_data"]
    np.testing.assert_array_equal(run(path, feed)[0][1], expected)

    quantized = quantize(path, folder / "small", "q8w").graph()
    step = np.abs(row).max() / 127
    np.testing.assert_allclose(run(quantized, feed)[0][1], expected, atol=step)
