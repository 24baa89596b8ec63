"""The bundle's files, the graph's form, and the command."""

import json
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import pytest
from export_reference import contents, edit_config, edit_tensors, onnxruntime_logits
from safetensors.numpy import load_file, save_file

import modelkiln.export
from modelkiln.contract import Bundle
from modelkiln.contract.onnx_weights import MODULE_KEY
from modelkiln.export import export
from modelkiln.export.checkpoint import locate

IDS = np.arange(12).reshape(1, 12)


def python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.fixture
def bundle(checkpoint, tmp_path):
    return export(checkpoint, tmp_path / "bundle")


def test_public_names():
    assert modelkiln.export.__all__ == ["export", "train_draft"]


def test_files(checkpoint, bundle):
    copied = ["chat_template.jinja", "generation_config.json"]
    files = contents(bundle.path)
    assert files.keys() == {*copied, "config.json", "onnx/model.onnx", "onnx/model.onnx_data"}
    assert bundle.manifest.files.keys() == files.keys()
    assert all(files[name] == (checkpoint / name).read_bytes() for name in copied)
    config = json.loads((checkpoint / "config.json").read_text())
    assert json.loads(files["config.json"]).items() > config.items()


def test_graph_has_the_form_that_later_stages_match(checkpoint, bundle):
    model = onnx.load(bundle.graph())
    assert model.ir_version == 10  # the limits of onnxruntime 1.24 are above these
    assert {o.domain: o.version for o in model.opset_import} == {"": 21, "com.microsoft": 1}
    nodes = model.graph.node
    counts = Counter(node.op_type for node in nodes)
    assert counts["SimplifiedLayerNormalization"] == 1
    assert counts["SkipSimplifiedLayerNormalization"] == 4
    assert (counts["GroupQueryAttention"], counts["Sigmoid"], counts["Mul"]) == (2, 2, 4)

    stored = load_file(checkpoint / "model.safetensors")
    values = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}
    transposed = {node.output[0]: node.input[0] for node in nodes if node.op_type == "Transpose"}
    linears = [node for node in nodes if node.op_type == "MatMul"]
    assert len(linears) == 15
    for node in linears:
        module = {entry.key: entry.value for entry in node.metadata_props}[MODULE_KEY]
        assert np.array_equal(values[transposed[node.input[1]]], stored[f"{module}.weight"])


def test_export_twice(checkpoint, bundle):
    before = contents(bundle.path)
    (bundle.path / "notes.txt").write_bytes(b"mine")
    export(checkpoint, bundle)
    assert contents(bundle.path) == before | {"notes.txt": b"mine"}


def test_a_moved_bundle_runs_without_its_checkpoint(checkpoint, bundle, tmp_path):
    expected = onnxruntime_logits(bundle, IDS, [12])
    shutil.rmtree(checkpoint)
    moved = Bundle(bundle.path.rename(tmp_path / "modèle déplacé"))
    moved.manifest.check_sizes(moved.path)
    assert np.array_equal(onnxruntime_logits(moved, IDS, [12]), expected)


def test_links_into_a_cache(checkpoint, bundle, tmp_path):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for path in checkpoint.iterdir():
        (snapshot / path.name).symlink_to(f"../checkpoint/{path.name}")
    linked = export(snapshot, tmp_path / "linked")
    shutil.rmtree(checkpoint)
    assert contents(linked.path) == contents(bundle.path)


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-16", "\r\n")]
)
def test_files_saved_on_windows(checkpoint, bundle, tmp_path, encoding, newline):
    for name in ("config.json", "generation_config.json", "chat_template.jinja"):
        path = checkpoint / name
        path.write_text(path.read_text("utf-8"), encoding, newline=newline)
    assert contents(export(checkpoint, tmp_path / "again").path) == contents(bundle.path)


def test_what_changes_no_result_is_accepted(checkpoint, bundle, tmp_path):
    edit_config(checkpoint, rope_interleaved=False, sliding_window=256, trained_by="someone")
    buffer = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32)}
    edit_tensors(checkpoint, lambda tensors: tensors.update(buffer))
    again = export(checkpoint, tmp_path / "again")
    assert again.graph().read_bytes() == bundle.graph().read_bytes()


def test_identity_follows_the_files(checkpoint):
    first = locate(checkpoint).identity
    assert locate(str(checkpoint)).identity == json.loads(json.dumps(first))
    edit_tensors(checkpoint, lambda tensors: tensors["model.norm.weight"].fill(1))
    assert locate(checkpoint).identity != first


def test_weights_stream_and_torch_is_not_imported(checkpoint, tmp_path):
    code = """
import sys
from modelkiln.export import export
import modelkiln.export.graph.decoder, modelkiln.contract.onnx_files
peak = lambda: 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
before = peak()
export(*sys.argv[1:])
print(peak() - before, {"torch", "transformers"} & sys.modules.keys())
"""
    table = np.zeros((1 << 19, 64), np.float32)
    tensors = load_file(checkpoint / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors | {"model.embed_tokens.weight": table}, checkpoint / "model.safetensors")
    edit_config(checkpoint, vocab_size=len(table), tie_word_embeddings=True)
    peak, imported = python(code, checkpoint, tmp_path / "bundle").stdout.split(maxsplit=1)
    assert int(peak) < table.nbytes / 2
    assert imported.strip() == "set()"


def test_command(checkpoint, bundle, tmp_path):
    main, output = "from modelkiln.export.commands import main; main()", tmp_path / "out"
    done = python(main, checkpoint, "-o", output)
    assert (done.returncode, done.stdout) == (0, f"{output}\n")
    assert "Exporting" in done.stderr and "no tokenizer.json" in done.stderr
    assert contents(output) == contents(bundle.path)

    edit_config(checkpoint, model_type="bert")
    done = python(main, checkpoint, "-o", output)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("error: ") and done.stderr.count("\n") == 1
