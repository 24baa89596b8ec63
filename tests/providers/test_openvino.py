"""OpenVINO's execution provider, really run on the CPU."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from engine_graphs import error
from provider_models import cnn, ids, write_cnn, write_graph
from usual_graphs import command

from modelkiln.contract import InputError, UnsupportedError
from modelkiln.contract.manifest import Manifest
from modelkiln.engine import Engine, build
from modelkiln.engine.fallback import building
from modelkiln.quantize import quantize

OPENVINO, CPU = "OpenVINOExecutionProvider", "CPUExecutionProvider"


def options(folder):
    return Manifest.read(folder).options


@pytest.fixture(scope="module")
def folder(standard, tmp_path_factory):
    """An engine that has been moved since it was built."""
    built = tmp_path_factory.mktemp("openvino") / "built"
    asked = ("--backend", "onnxruntime", "--provider", "openvino", "--profiling-detailed")
    command("build", "--onnx-dir", standard, "--engine-dir", built, *asked)
    return built.rename(built.with_name("moved"))


def test_a_decoder_matches_numpy(folder, model):
    with Engine.load(folder, threads=1) as engine:
        assert engine.runner == f"onnxruntime ({OPENVINO})"
        assert error(engine.logits(ids(300)), model.logits(ids(300))) < 1e-4  # in two steps
        prompts = ids(9), ids(20)
        streams = [engine.stream(prompt, max_tokens=17) for prompt in prompts]
        turns = list(zip(*streams, strict=True))  # each must keep its own cache meanwhile
    for prompt, pieces in zip(prompts, zip(*turns, strict=True), strict=True):
        assert model.chooses(prompt, [piece.token_ids[0] for piece in pieces])


def test_the_profiler_sees_only_openvino(folder, tmp_path):
    trace = tmp_path / "trace.json"
    command("generate", folder, "w1 w2", "--raw", "--max-tokens", 3, "--profile", trace)
    events = json.loads(trace.read_text())["traceEvents"]
    kernels = [event["name"] for event in events if event["cat"] == "node"]
    assert len(kernels) == 3 and all(name.startswith("OpenVINO-EP-subgraph") for name in kernels)
    assert list(options(folder)["provider_nodes"]) == [OPENVINO]


@pytest.mark.parametrize(("mode", "tolerance"), [("q4", 1e-4), ("q8w", 1e-4), ("fp16", 1e-2)])
def test_a_quantized_decoder_matches_the_cpu_provider(
    standard, tmp_path, monkeypatch, caplog, mode, tolerance
):
    monkeypatch.setattr(building, "_MOST_DIFFERENCE", tolerance)  # `build`'s reference is exact
    bundle = quantize(standard, tmp_path / "bundle", mode, threads=1)
    folder = build(bundle.path, tmp_path / "engine", mode=mode, provider="openvino")
    assert "unchecked" not in caplog.text
    assert list(options(folder)["provider_nodes"]) == [OPENVINO]
    with Engine.load(folder, threads=1) as engine:
        found = engine.logits(ids(260))
    graph = onnx.load(bundle.graph(mode))
    for attribute in (each for node in graph.graph.node for each in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0  # or the reference would round its activations to 8 bits
    session = onnxruntime.InferenceSession(graph.SerializeToString(), providers=[CPU])
    feed = {port.name: np.zeros((1, 2, 0, 16), np.float32) for port in session.get_inputs()}
    feed |= {"input_ids": [ids(260)], "attention_mask": [[1] * 260]}
    feed |= {"position_ids": [list(range(260))]}
    assert error(found, session.run(["logits"], feed)[0][0]) < tolerance


def test_attention_that_is_left_to_the_cpu_is_said_with_the_remedy(fused, model, tmp_path):
    folder = tmp_path / "engine"
    done = command("build", "--onnx-dir", fused, "--engine-dir", folder, "--provider", "openvino")
    assert "leaves 2 GroupQueryAttention to the CPU" in done.stderr
    assert "--dialect standard" in done.stderr
    with Engine.load(folder, threads=1) as engine:
        assert model.chooses(ids(9), engine.generate(ids(9), max_tokens=5).token_ids)


def test_run_chooses_the_dialect(run, checkpoint, model, tmp_path):
    asked = ("w5 w6 w7", "--raw", "--mode", "fp32", "--max-tokens", 5, "--temperature", 0)
    words = run(checkpoint, *asked, "--provider", "openvino").stdout.split()
    assert len(words) == 5 and model.chooses([5, 6, 7], [int(word[1:]) for word in words])
    (entry,) = (tmp_path / "cache/engines").iterdir()
    assert list(options(entry)["provider_nodes"]) == [OPENVINO]


def test_a_graph_that_is_no_decoder(tmp_path):
    folder = build(write_cnn(tmp_path / "cnn.onnx"), tmp_path / "engine", provider="openvino")
    x = np.random.default_rng(1).normal(size=(3, 3, 8, 8)).astype(np.float32)
    np.savez(tmp_path / "in.npz", x=x)
    asked = ("exec", folder, "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz")
    report = json.loads(command(*asked, "--json").stdout)
    assert report["providers"] == {OPENVINO: {"Conv": 1, "Relu": 1, "GlobalAveragePool": 1}}
    assert error(np.load(tmp_path / "out.npz")["y"], cnn(x)) < 1e-5
    assert f"{OPENVINO}: 1 " in command(*asked).stdout


def test_a_graph_of_which_it_takes_nothing_is_refused(tmp_path):
    text = "(float[4] x) => (float[4] y) { y = ai.onnx.ml.Binarizer(x) }"
    with pytest.raises(UnsupportedError, match=r"takes no node of .*Binarizer"):
        build(write_graph(tmp_path / "ml.onnx", text), tmp_path / "engine", provider="openvino")
    assert not (tmp_path / "engine").exists()


def test_a_missing_provider_names_its_package(standard, tmp_path):
    remedy = "pip uninstall -y onnxruntime-openvino && pip install 'onnxruntime-gpu"
    for name in ("cuda", "tensorrt"):
        with pytest.raises(UnsupportedError, match=remedy):
            build(standard, tmp_path / "engine", provider=name)
    for name in ("openvino:npu", "openvino:", "cpu:0"):
        with pytest.raises(InputError, match="has no device"):
            build(standard, tmp_path / "engine", provider=name)


def test_an_absent_device_is_named(folder):
    done = command("exec", folder, "--provider", "openvino:gpu.9", status=2)
    assert "Device GPU.9 is not available" in done.stderr


def test_a_library_that_does_not_load_is_named(standard, tmp_path):
    def link(source, target):
        (shutil.copyfile if "providers_" in source else os.symlink)(source, target)

    lacking = shutil.ignore_patterns("libopenvino.*", "transformers", "tools", "quantization")
    source = Path(onnxruntime.__file__).parent
    shutil.copytree(source, tmp_path / "onnxruntime", ignore=lacking, copy_function=link)
    said = refusal(tmp_path, standard, tmp_path / "engine", "openvino")
    assert "could not start OpenVINO" in said and "libopenvino.so" in said


@pytest.mark.parametrize("provider", ["cuda", "tensorrt"])
def test_the_gpu_build_without_its_libraries(standard, tmp_path, gpu_build, provider):
    if Path("/proc/driver/nvidia").exists():
        pytest.skip("this machine has NVIDIA's driver, so the provider may start")
    said = refusal(gpu_build, standard, tmp_path / "engine", provider)
    assert "cannot open shared object file" in said and "onnxruntime-gpu[cuda,cudnn]" in said


def refusal(path, bundle, engine, provider):
    """Of `build`, with the onnxruntime that is in `path`."""
    asked = ["build", "--onnx-dir", bundle, "--engine-dir", engine, "--provider", provider]
    done = subprocess.run(
        [Path(sys.executable).with_name("modelkiln"), *asked],
        env=os.environ | {"PYTHONPATH": str(path)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 2 and done.stderr.count("\n") == 1, done.stderr
    assert not engine.exists()
    return done.stderr
