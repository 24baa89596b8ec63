"""FOLDER: print the peak resident memory of each graph tool on models of 1.9 and 3.0 GB.

The models are written in FOLDER, one file for each tensor, and removed afterwards. That takes
9 GB of disk. The smaller one fits in a protobuf, so `merge` inlines it.

Example: python benchmarks/scripts/graph_memory.py /var/tmp
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

WIDTH, ROWS = 4096, 75_000  # the table alone has 1.2 GB
LAYERS = (10, 27)  # of 67 MB each
# In this order and in place, so that each reads what the one before it wrote.
COMMANDS = ("merge", "fix-gpu-buffers --check", "fix-gpu-buffers", "slim")


def weight(folder: Path, name: str, rows: int) -> TensorProto:
    block = np.random.default_rng(rows).standard_normal((1024, WIDTH), np.float32) / WIDTH**0.5
    with (folder / name).open("wb") as file:
        for start in range(0, rows, len(block)):
            file.write(np.roll(block, start + len(name))[: rows - start].tobytes())
    tensor = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=[rows, WIDTH])
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=name)
    return tensor


def write_model(folder: Path, layers: int) -> Path:
    """An embedding, a chain of linears, and one Concat of all their results."""
    weights = [weight(folder, "table", ROWS)]
    nodes = [helper.make_node("Gather", ["table", "input_ids"], ["h0"])]
    for layer in range(layers):
        weights.append(weight(folder, f"w{layer}", WIDTH))
        nodes.append(helper.make_node("MatMul", [f"h{layer}", f"w{layer}"], [f"h{layer + 1}"]))
    nodes.append(helper.make_node("Concat", [node.output[0] for node in nodes], ["y"], axis=-1))
    ids = helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch_size", "tokens"])
    result = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "large", [ids], [result], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    onnx.save(model, path := folder / "model.onnx")
    return path


def peak_megabytes(command: str, graph: Path) -> float:
    cost = Path(__file__).with_name("cost.py")
    tool = [sys.executable, "-m", "modelkiln.cli", "graph", *command.split(), str(graph), "--quiet"]
    done = subprocess.run([sys.executable, str(cost), *tool], capture_output=True, text=True)
    if done.returncode != int("--check" in command):  # which finds the table and the Concat
        sys.exit(f"{command} ended with status {done.returncode}:\n{done.stderr}")
    return int(done.stdout.split()[1]) / 1e6


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for layers in LAYERS:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            graph = write_model(Path(scratch), layers)
            print(f"{sum(file.stat().st_size for file in graph.parent.iterdir()):,} bytes")
            for command in COMMANDS:
                peak = peak_megabytes(command, graph)
                files = len(list(graph.parent.iterdir()))
                print(f"  {command}: {peak:,.0f} MB of memory; files: {files}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
