"""What TensorRT's and CUDA's providers are given. Neither runs here: see tensorrt_stand_in.py."""

import json
import mmap
import os
import shutil
import signal

import numpy as np
import onnx
import onnxruntime
import pytest
from engine_graphs import error
from provider_models import CONFIG, ids, write_cnn, write_graph
from tensorrt_stand_in import CPU, CUDA, TENSORRT, StandIn
from usual_graphs import command

from modelkiln.contract import DamagedFileError, InputError, RunnerError, UnsupportedError, sessions
from modelkiln.contract.manifest import MANIFEST, Manifest, list_files, stamp
from modelkiln.contract.onnx_files import load_model
from modelkiln.engine import Engine, build
from modelkiln.engine.fallback.shapes import decoder_shapes, most_rows
from modelkiln.engine.limits import Limits
from modelkiln.export import export
from modelkiln.quantize import quantize

LIMITS = {"max_input_len": 300, "max_kv_cache_capacity": 310}


@pytest.fixture(autouse=True)
def tensorrt(monkeypatch):
    return StandIn(monkeypatch)


@pytest.fixture
def folder(tensorrt, standard, tmp_path):
    built = build(standard, tmp_path / "built", provider="tensorrt", **LIMITS)
    return built.rename(tmp_path / "moved")


def stamps(folder):
    return {name: stamp(folder / name) for name in list_files(folder)}


def test_the_shapes_cover_every_step_within_the_limits(tensorrt, folder, model):
    with Engine.load(folder, threads=1) as engine:
        assert error(engine.logits(ids(300)), model.logits(ids(300))) < 1e-4
        answer = engine.generate(ids(300))
    assert len(answer.token_ids) == 10 and model.chooses(ids(300), answer.token_ids)
    session = tensorrt.sessions[-1]
    assert list(session.providers) == [TENSORRT, CUDA, CPU]
    found = {name: [shapes[name] for shapes in session.shapes] for name in session.shapes[0]}
    assert found["input_ids"] == found["position_ids"] == [[1, 1], [1, 1], [1, 256]]
    assert found["past_key_values.1.key"] == [[1, 2, past, 16] for past in (0, 155, 309)]
    assert found["attention_mask"] == [[1, 1], [1, 156], [1, 565]]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_and_its_parent_goes_on(folder, model):
    with Engine.load(folder, threads=1) as engine:
        if (child := os.fork()) == 0:
            status = 1
            try:
                signal.alarm(60)
                for call in (engine.generate, engine.logits):
                    with pytest.raises(RunnerError, match=f"{TENSORRT} does not survive a fork"):
                        call(ids(4))
                engine.close()
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        assert model.chooses(ids(4), engine.generate(ids(4), max_tokens=2).token_ids)


def test_a_graph_that_takes_no_chunks_stays_within_the_shapes(folder, model):
    text = (folder / MANIFEST).read_text()
    (folder / MANIFEST).write_text(text.replace('"takes_chunks": true', '"takes_chunks": false'))
    assert not Manifest.read(folder).options["takes_chunks"]
    with Engine.load(folder, threads=1) as engine:
        assert model.chooses(ids(260), engine.generate(ids(260), max_tokens=2).token_ids)


def test_the_shapes_of_a_merged_decoder_that_takes_embeddings(tmp_path):
    text = """(float[N, T, 64] inputs_embeds, int64[3, N, T] position_ids, bool[1] use_cache_branch,
        int64[N, A] attention_mask, float[N, heads, past, 16] past_key) => (float[] logits,
        float[] present_key) { logits, present_key = Any(inputs_embeds, position_ids,
        use_cache_branch, past_key) }"""
    graph = load_model(write_graph(tmp_path / "g.onnx", text)).graph
    shapes = decoder_shapes(graph, CONFIG, "g", Limits(1000, 2000, 4), 0)
    assert {name: most for name, (_, _, most) in shapes.items()} == {
        "inputs_embeds": [1, 1000, 64],
        "position_ids": [3, 1, 1000],
        "past_key": [1, 2, 1999, 16],
    }
    assert most_rows(shapes) == 1000


@pytest.mark.parametrize(("longest", "capacity", "rows"), [(1, 2, 2), (8, 40, 8), (300, 310, 256)])
def test_longrope_is_read_again_within_the_shapes(
    tensorrt, checkpoint, tmp_path, longest, capacity, rows
):
    threshold, source = capacity - 8 if capacity > 8 else 16, tmp_path / "checkpoint"
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
    config = {"rope_parameters": rope, "original_max_position_embeddings": threshold}
    shutil.copytree(checkpoint, source)
    (source / "config.json").write_text(json.dumps(CONFIG | config))
    bundle = export(source, tmp_path / "bundle", dialect="standard").path
    limits, answers = {"max_input_len": longest, "max_kv_cache_capacity": capacity}, []
    for name, settings in (("native", {}), ("tensorrt", {"provider": "tensorrt"})):
        with Engine.load(build(bundle, tmp_path / name, **limits, **settings), 1) as engine:
            answers.append(engine.generate(ids(longest)).token_ids)
    assert answers[0] == answers[1] and len(answers[0]) == capacity - longest
    most = tensorrt.sessions[-1].shapes[2]["input_ids"][1]
    assert most == (threshold + 1 if threshold < capacity else rows)


def test_the_cache_is_listed_and_loads_from_a_moved_folder(tensorrt, folder, caplog):
    assert "provider/model_sm90.engine" in Manifest.read(folder).files
    before = stamps(folder)
    Engine.load(folder).close()
    assert tensorrt.compiled == 1 and "again" not in caplog.text
    tensorrt.device = "sm120"
    Engine.load(folder).close()
    assert tensorrt.compiled == 2 and "compiled the graph again" in caplog.text
    assert stamps(folder) == before
    (folder / "provider/model_sm90.engine").write_text("cut")
    with pytest.raises(DamagedFileError, match=r"model_sm90\.engine"):
        Engine.load(folder)


def test_a_new_build_keeps_nothing_of_the_old_cache(tensorrt, folder, standard):
    tensorrt.device = "sm120"
    build(standard, folder, provider="tensorrt", **LIMITS)
    assert list_files(folder / "provider") == ["model_sm120.engine"]


def test_wrong_logits_fail_the_build_and_leave_the_old_engine(tensorrt, folder, standard):
    before = stamps(folder)
    for tensorrt.spoil, fault in ((np.negative, "200% away"), (lambda x: x * np.nan, "not finite")):
        with pytest.raises(RunnerError, match=f"gets this graph wrong.* {fault}"):
            build(standard, folder, provider="tensorrt")
    assert stamps(folder) == before


def test_an_offset_of_the_logits_hides_no_fault(tensorrt, standard, tmp_path):
    """SmolLM2's logits are mostly offset, and a graph may rule tokens out."""
    bundle = shutil.copytree(standard, tmp_path / "bundle", ignore=shutil.ignore_patterns(MANIFEST))
    graph = onnx.load(path := bundle / "onnx/model.onnx", load_external_data=False)
    next(node for node in graph.graph.node if "logits" in node.output).output[0] = "plain"
    offset = np.full(CONFIG["vocab_size"], 20, np.float32)
    offset[:2] = -np.inf, -65504
    graph.graph.initializer.append(onnx.numpy_helper.from_array(offset, "offset"))
    graph.graph.node.append(onnx.helper.make_node("Add", ["plain", "offset"], ["logits"]))
    path.write_bytes(graph.SerializeToString())
    build(bundle, tmp_path / "engine", provider="cuda")
    tensorrt.spoil = lambda logits: np.zeros_like(logits) + offset
    with pytest.raises(RunnerError, match="100% away"):
        build(bundle, tmp_path / "engine", provider="cuda")


def test_a_graph_that_rounds_its_activations_is_not_refused(tensorrt, standard, tmp_path, caplog):
    bundle, tensorrt.spoil = quantize(standard, tmp_path / "q8", "q8", threads=1).path, np.negative
    build(bundle, tmp_path / "engine", mode="q8", provider="cuda")
    assert "may get this graph wrong" in caplog.text


def test_the_weights_of_a_large_graph_stay_in_their_file(standard, tmp_path, monkeypatch):
    def shown(options):  # the graph as onnxruntime offers it to a provider
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(tmp_path / "offered.onnx")

    def matrices(path):
        tensors = onnx.load(path, load_external_data=False).graph.initializer
        return {one.name for one in tensors if one.name.endswith("proj.weight")}

    fp16 = quantize(standard, tmp_path / "fp16", "fp16", threads=1)
    for graph in (standard / "onnx/model.onnx", fp16.graph("fp16")):
        assert len(matrices(graph)) == 14
        for most, kept in ((10**9, set()), (10**4, matrices(graph))):
            monkeypatch.setattr(sessions, "_MOST_FOLDED", most)
            sessions.Session(graph, None, 1, "tensorrt", shown)
            assert matrices(tmp_path / "offered.onnx") == kept


def test_an_old_build_is_refused_by_its_version(standard, tmp_path, monkeypatch):
    monkeypatch.setattr(onnxruntime, "__version__", "1.23.2")
    with pytest.raises(UnsupportedError, match=r"1\.23\.2 cannot tell.* 1\.24 or later"):
        build(standard, tmp_path / "engine", provider="cuda")


@pytest.mark.parametrize(("provider", "device"), [("cuda", 0), ("tensorrt:1", 1)])
def test_the_kv_cache_stays_on_the_device(tensorrt, standard, tmp_path, provider, device):
    with Engine.load(build(standard, tmp_path / "engine", provider=provider)) as engine:
        engine.generate(ids(5), max_tokens=2)
    session = tensorrt.sessions[-1]
    assert session.providers[CUDA] == {"device_id": str(device)}
    assert session.places["logits"] == ("cpu", 0)
    for name in ("0.key", "0.value", "1.key", "1.value"):
        assert session.places[f"present.{name}"] == ("cuda", device)
        assert session.places[f"past_key_values.{name}"] == "bound"


def test_operators_that_tensorrt_lacks_are_refused_with_the_remedy(standard, fused, tmp_path):
    with pytest.raises(UnsupportedError, match=r"GroupQueryAttention.*--dialect standard`, or"):
        build(fused, tmp_path / "engine", provider="tensorrt")
    with pytest.raises(UnsupportedError, match="--dialect standard"):
        Engine.load(build(fused, tmp_path / "engine", provider="cpu"), provider="tensorrt")
    bundle = quantize(standard, tmp_path / "q4", "q4", threads=1).path
    with pytest.raises(UnsupportedError, match=r"has MatMulNBits\. Build it in mode fp16"):
        build(bundle, tmp_path / "engine", mode="q4", provider="tensorrt")


def test_engines_that_were_not_compiled(tensorrt, standard, fused, model, tmp_path):
    other = build(standard, tmp_path / "other", provider="cpu")
    early = build(fused, tmp_path / "early", provider="cpu")  # as the first ones were written
    (early / MANIFEST).write_text((early / MANIFEST).read_text().replace(CPU, TENSORRT))
    for folder, provider in ((other, "tensorrt"), (early, None)):
        with Engine.load(folder, provider=provider) as engine:
            assert model.chooses(ids(9), engine.generate(ids(9), max_tokens=3).token_ids)
        assert bool(tensorrt.sessions[-1].shapes) == (folder == other)


def test_run_chooses_the_dialect_the_mode_and_the_context(run, tensorrt, checkpoint, tmp_path):
    for _ in range(2):
        run(checkpoint, "w5", "--raw", "--max-tokens", 2, "--provider", "tensorrt")
    (entry,) = (tmp_path / "cache/engines").iterdir()
    options = Manifest.read(entry).options
    assert (options["mode"], options["max_kv_cache_capacity"]) == ("fp16", 8192)
    assert tensorrt.compiled == 1


def test_the_limits_bound_a_graph_that_is_no_decoder(tensorrt, tmp_path):
    text = "(float[N, seq, 4] x, float[4] b) => (float[N, seq, 4] y) { y = Add(x, b) }"
    graph, limits = write_graph(tmp_path / "g.onnx", text), {"max_input_len": 5000}
    folder = build(graph, tmp_path / "engine", provider="tensorrt", max_batch_size=8, **limits)
    assert tensorrt.sessions[-1].shapes == [
        {"x": s} for s in ([1, 1, 4], [1, 2500, 4], [8, 5000, 4])
    ]
    command("exec", folder, "--shape", "x=8,70,4")
    assert tensorrt.compiled == 1
    assert "[8, 5000, 4]" in command("exec", folder, "--shape", "x=9,1,4", status=2).stderr


def test_axes_that_no_limit_bounds(tensorrt, tmp_path):
    graph = write_cnn(tmp_path / "cnn.onnx", "side")
    with pytest.raises(InputError, match="max_batch_size does not apply"):
        build(graph, tmp_path / "engine", provider="tensorrt", max_batch_size=8)
    before = stamps(folder := build(graph, tmp_path / "engine", provider="tensorrt"))
    assert "again" not in command("exec", folder).stderr
    assert "compiled the graph again" in command("exec", folder, "--shape", "side=9").stderr
    assert tensorrt.compiled == 2 and stamps(folder) == before


def test_the_real_gpu_build_has_every_option(tensorrt, folder, gpu_build):
    options, libraries = tensorrt.sessions[-1].providers, gpu_build / "onnxruntime/capi"
    assert len(options[TENSORRT]) == 6
    for provider, pattern in ((TENSORRT, "*providers_tensorrt.so"), (CUDA, "*providers_cuda.so")):
        (library,) = libraries.glob(pattern)
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            assert [name for name in options[provider] if data.find(f"{name}\0".encode()) < 0] == []
