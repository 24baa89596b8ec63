"""transformers.js generates from our text bundles what onnxruntime in Python does."""

import numpy as np
import pytest
from browser_runs import (
    BLANK,
    TOLERANCES,
    assert_agree,
    distance,
    in_browser,
    in_python,
    with_float_activations,
)
from export_reference import CASES, write_tiny

from modelkiln.export import export
from modelkiln.export.families import FAMILIES
from modelkiln.export.passes import check_gpu_buffers, fix_gpu_buffers, merge
from modelkiln.quantize import quantize

PROMPT = list(range(5, 29))
STEPS = 6


def tiny_bundle(folder, family="llama", dialect="onnxruntime", **settings):
    checkpoint = write_tiny(folder / "checkpoint", family, eos_token_id=None, **settings)
    return export(checkpoint, folder / "bundle", dialect=dialect)


def compare(page, bundle, mode, device):
    ours = in_browser(page, mode, device, STEPS, ids=PROMPT)
    graph = with_float_activations(bundle.graph(mode))
    assert_agree(ours, in_python(graph, ours.inputs["input_ids"], STEPS), mode)


@pytest.mark.hub
@pytest.mark.parametrize("mode", ["q4", "q4f16"])
def test_smollm2_answers_on_wasm(open_page, smollm2, mode):
    import transformers

    messages = [{"role": "user", "content": "What is the capital of France?"}]
    ours = in_browser(open_page(smollm2, BLANK), mode, "wasm", 16, messages=messages)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2.path)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert ours.inputs["input_ids"].tolist() == [ids]
    assert "Paris" in tokenizer.decode(ours.answer)
    assert ours.answer[-1] == tokenizer.eos_token_id

    prompt, count, graph = ours.inputs["input_ids"], len(ours.answer), smollm2.graph(mode)
    assert ours.answer == in_python(graph, prompt, count).answer
    copy = with_float_activations(graph)
    assert_agree(ours, in_python(copy, prompt, count), mode)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_in_bfloat16_runs_on_wasm_once_quantized(open_page, tmp_path, family):
    bundle = quantize(
        tiny_bundle(tmp_path, family, dtype="bfloat16", **CASES[family][0]), tmp_path / "q4"
    )
    compare(open_page(bundle, BLANK), bundle, "q4", "wasm")


@pytest.mark.parametrize("fp16_cache", [False, True])
def test_fp16_runs_on_wasm(open_page, tmp_path, fp16_cache):
    bundle = tiny_bundle(tmp_path, dtype="bfloat16")
    quantize(bundle, bundle, "fp16", fp16_cache=fp16_cache)
    compare(open_page(bundle, BLANK), bundle, "fp16", "wasm")


# The software adapter has no shader-f16, so WebGPU gets the modes that compute in fp32.
@pytest.mark.parametrize("dialect", ["onnxruntime", "standard"])
def test_a_small_model_runs_on_webgpu(open_page, tmp_path, dialect):
    bundle = tiny_bundle(tmp_path, dialect=dialect)
    compare(open_page(bundle, BLANK), bundle, "fp32", "webgpu")


def test_q4_runs_on_webgpu(open_page, tmp_path):
    """WebGPU rounds activations to int8 in other blocks than x86 does. Unrounded, they agree."""
    bundle = quantize(tiny_bundle(tmp_path), tmp_path / "q4")
    graph, prompt = bundle.graph("q4"), np.array([PROMPT])
    unrounded = with_float_activations(graph)
    exact = in_python(unrounded, prompt, 1)
    on_cpu = distance(in_python(graph, prompt, 1), exact)
    as_written = in_browser(open_page(bundle, BLANK), "q4", "webgpu", 1, ids=PROMPT)
    print(f"rounding costs {distance(as_written, exact):.2g}, and in Python {on_cpu:.2g}")
    assert distance(as_written, exact) < max(2 * on_cpu, TOLERANCES["q4"])
    unrounded.replace(graph)
    ours = in_browser(open_page(bundle, BLANK), "q4", "webgpu", STEPS, ids=PROMPT)
    assert_agree(ours, in_python(graph, prompt, STEPS), "q4")


@pytest.mark.parametrize("chunk_size", [100_000, 2**31 - 1], ids=["chunks", "inline"])
def test_split_and_merged_weights_run_on_webgpu(open_page, tmp_path, chunk_size):
    bundle = tiny_bundle(tmp_path, tie_word_embeddings=True)
    before = in_python(bundle.graph(), np.array([PROMPT]), STEPS)
    assert check_gpu_buffers(bundle.graph(), max_binding_size=50_000)
    fix_gpu_buffers(bundle.graph(), max_binding_size=50_000)
    merge(bundle.graph(), chunk_size=chunk_size)
    ours = in_browser(open_page(bundle, BLANK), "fp32", "webgpu", STEPS, ids=PROMPT)
    assert_agree(ours, before, "fp32")
