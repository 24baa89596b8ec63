"""Decoders from onnxruntime-genai's real builder, and quantized ones that do not lower."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from end_to_end import write_chat_model
from engine_graphs import error, tokens
from vision_checkpoints import write_tiny_vlm
from vision_reference import greedy_reference, load_reference, picture, processor_inputs, question

from modelkiln.cli.engines import open_engine
from modelkiln.engine import Engine, build
from modelkiln.engine.inspection import inspect_engine
from modelkiln.engine.prompting import Flags, user_message
from modelkiln.export import export
from modelkiln.quantize import quantize

pytestmark = [pytest.mark.torch, pytest.mark.slow]

IDS = tokens(40, 500)
_SIZES = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "vocab_size": 512}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
_LONG = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
FAMILIES = {
    "llama": ("LlamaConfig", {"tie_word_embeddings": True}),
    "qwen2": ("Qwen2Config", {}),
    "qwen3": ("Qwen3Config", {"head_dim": 32}),
    "gemma2": ("Gemma2Config", {"head_dim": 16, "sliding_window": 8}),
    "phi3": ("Phi3Config", {"original_max_position_embeddings": 16, "rope_scaling": _LONG}),
    "lfm2": ("Lfm2Config", {"layer_types": ["conv", "full_attention"]}),
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    import torch
    import transformers

    root = tmp_path_factory.mktemp("foreign")

    def write(family):
        if not (root / family).exists():
            write_chat_model(root / family)  # for its tokenizer
            name, settings = FAMILIES[family]
            torch.manual_seed(0)
            config = getattr(transformers, name)(
                **_SIZES, **settings, initializer_range=0.2, pad_token_id=0, eos_token_id=[2, 9]
            )
            model = transformers.AutoModelForCausalLM.from_config(config)
            for vector in (each.data for each in model.parameters() if each.ndim == 1):
                vector += 0.2 * torch.randn_like(vector)
            model.save_pretrained(root / family)
        return root / family

    return write


@pytest.fixture
def genai(checkpoint, tmp_path):
    builder = pytest.importorskip(
        "onnxruntime_genai.models.builder", reason="onnxruntime-genai is not installed"
    )

    def make(family, precision, *extra):
        folder = tmp_path / "genai"
        given = (None, str(checkpoint(family)), str(folder), precision, "cpu", str(tmp_path / "c"))
        options = builder.parse_extra_options(*given, ["hf_token=false", *extra])
        builder.create_model(*given, **options)
        return folder

    return make


def transformers_answer(folder, prompt, count):
    import torch
    import transformers

    model, ids = transformers.AutoModelForCausalLM.from_pretrained(folder), list(prompt)
    for _ in range(count):
        ids.append(int(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
    return ids[len(prompt) :]


def stock_logits(graph, head_size=16, exact=False):
    """With `exact`, no activation is rounded to int8."""
    model = onnx.load(graph)
    for attribute in (each for node in model.graph.node for each in node.attribute):
        if attribute.name == "sliding_window_cache" or (
            exact and attribute.name == "accuracy_level"
        ):
            attribute.i = 0
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if exact:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feed = {"input_ids": np.array([IDS]), "attention_mask": np.ones((1, len(IDS)), np.int64)}
    feed["position_ids"] = np.arange(len(IDS))[None]
    sizes = {"batch_size": 1, "kv_cache_dim": head_size}
    for port in session.get_inputs():
        shape = [size if isinstance(size, int) else sizes.get(size, 0) for size in port.shape]
        feed.setdefault(port.name, np.zeros(shape, np.float32))
    return session.run(["logits"], {port.name: feed[port.name] for port in session.get_inputs()})[
        0
    ][0]


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gemma2", "phi3"])
def test_fp32_matches_onnxruntime_and_transformers_on_both_back_ends(
    genai, checkpoint, tmp_path, family
):
    folder = genai(family, "fp32")
    expected = stock_logits(folder / "model.onnx", FAMILIES[family][1].get("head_dim", 16))
    # Phi-3's answer crosses into the long factors.
    answer = transformers_answer(checkpoint(family), IDS[:12], 10)
    for backend in ("native", "onnxruntime"):
        with Engine.load(build(folder, tmp_path / backend, backend=backend), 1) as engine:
            assert engine.mode == "fp32"
            assert error(engine.logits(IDS), expected) < 1e-4
            done = engine.generate(IDS[:12], max_tokens=10, ignore_eos=True)
            assert done.token_ids == answer


@pytest.mark.parametrize(
    ("family", "extra"),
    [
        ("llama", ""),
        ("llama", "algo_config=k_quant_mixed"),
        ("qwen2", "is_symmetric=false block_size=64 op_types_to_quantize=MatMul/Gather"),
        ("qwen2", "fuse_mlp_gate_up=true prune_lm_head=true"),
        ("qwen2", "use_qdq=true"),
    ],
)
def test_int4_lowers_and_matches_onnxruntime(genai, tmp_path, family, extra):
    folder = genai(family, "int4", *extra.split())
    expected = stock_logits(folder / "model.onnx", exact=True)
    exact = build(folder, tmp_path / "exact", kv_dtype="fp32", activations="float")
    with Engine.load(exact, 1) as engine:
        assert error(engine.logits(IDS)[-len(expected) :], expected) < 1e-4
    with Engine.load(build(folder, tmp_path / "usual", backend="native"), 1) as engine:
        assert engine.mode == "q4"
        # Both round activations to int8, each in its own way.
        rounded = max(error(stock_logits(folder / "model.onnx"), expected), 0.01)
        assert error(engine.logits(IDS)[-len(expected) :], expected) < 2 * rounded


def test_run_takes_the_builders_folder_as_it_is(genai, tmp_path, monkeypatch):
    monkeypatch.setenv("MODELKILN_CACHE", str(tmp_path / "cache"))
    model = str(genai("llama", "int4"))
    with open_engine(model, None, Flags(threads=1)) as engine:
        assert engine.generate([{"role": "user", "content": "w1"}], max_tokens=1).prompt_tokens == 3
    (folder,) = (tmp_path / "cache/engines").iterdir()
    assert json.loads((folder / "config.json").read_text())["eos_token_id"] == [2, 9]
    report = inspect_engine(folder)
    assert report["limits"]["max_input_len"] == 256
    assert report["plan"][1]["modules"] == [f"model.layers.0.self_attn.{x}_proj" for x in "qkv"]
    assert [op["ends_layer"] for op in report["plan"] if op["ends_layer"]] == [
        "model.layers.0",
        "model.layers.1",
    ]
    head = report["plan"][-1]["weight_bytes"]
    weights = sum(op["weight_bytes"] for op in report["plan"])
    assert report["files"]["weights.bin"] < weights - head + 256 * 16 * 4 + 4096  # tied, once
    with open_engine(model, None, Flags(threads=1, provider="cpu")) as engine:
        assert (engine.mode, engine.runner) == ("q4", "onnxruntime (CPUExecutionProvider)")


def test_a_model_with_other_states_runs_in_onnxruntime(genai, checkpoint, tmp_path):
    answer = transformers_answer(checkpoint("lfm2"), IDS[:3], 10)
    with Engine.load(build(genai("lfm2", "fp32"), tmp_path / "engine"), 1) as engine:
        assert engine.runner.startswith("onnxruntime")
        assert engine.generate(IDS[:3], max_tokens=10, ignore_eos=True).token_ids == answer


@pytest.mark.parametrize("family", ["idefics3", "qwen2_vl"])
def test_a_vision_language_model_in_onnxruntime_is_that_of_transformers(tmp_path, family):
    checkpoint, image = write_tiny_vlm(tmp_path / "checkpoint", family), picture(90, 200, 1)
    inputs = processor_inputs(checkpoint, question("What?", 1), [image])
    expected, _ = greedy_reference(load_reference(checkpoint), inputs, 12)
    folder = build(export(checkpoint, tmp_path / "bundle"), tmp_path / "e", backend="onnxruntime")
    with Engine.load(folder, 1) as engine:
        done = engine.generate([user_message("What?", [image])], max_tokens=12, ignore_eos=True)
    assert done.token_ids == expected


@pytest.mark.parametrize("mode", ["q8", "bnb4"])
def test_onnxruntimes_own_modes_run_there(chat_bundle, tmp_path, mode):
    bundle = quantize(chat_bundle, tmp_path / mode, mode, threads=1)
    with Engine.load(build(bundle, tmp_path / "engine", mode=mode), 1) as engine:
        assert (engine.mode, engine.runner) == (mode, "onnxruntime (CPUExecutionProvider)")
        assert error(engine.logits(IDS), stock_logits(bundle.graph(mode))) < 1e-5
        assert len(engine.generate("w1 w2", max_tokens=5).token_ids) == 5
