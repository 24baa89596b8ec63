"""Native engines against transformers on the checkpoint, and against onnxruntime on the bundle."""

import functools
import os
import shutil

import numpy as np
import pytest
from end_to_end import SMOLLM2, transformers_answer, user
from export_reference import (
    CACHED_STEPS,
    CASES,
    DIALECTS,
    TOLERANCE,
    load_transformers,
    longrope,
    transformers_logits,
    write_tiny,
)
from parity_checks import PRECISE, distance, operations, stock, with_float_activations
from tokenizers import Tokenizer

from modelkiln.engine import Engine, build, runners
from modelkiln.export import export
from modelkiln.export.checkpoint import locate
from modelkiln.export.families import FAMILIES
from modelkiln.quantize import quantize

pytestmark = pytest.mark.torch

# `nox -s test-oneapi` and its like name their runner.
RUNNERS = [named] if (named := os.getenv("MODELKILN_RUNNER")) else runners.available()
LIMITS = {"backend": "native", "max_input_len": 200}
GPT2 = "openai-community/gpt2"
MODES = ("q4", "q8w", "fp16", "q4f16")
SHORT = {"original_max_position_embeddings": 64}
BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}

# Beside the cases of each family, those that matter to packing, to pages and to stored tables.
MORE = [
    ("llama", {"tie_word_embeddings": True, "dtype": "bfloat16"}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "dtype": "float16"}),
    ("llama", {"hidden_size": 96, "intermediate_size": 100, "vocab_size": 509}),
    ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8.0} | BANDS | SHORT}),
    ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0} | SHORT}),
    ("mistral", {"sliding_window": 70, "head_dim": 24}),
    ("qwen2", {"dtype": "bfloat16", "shard_size": "100KB"}),
]
SMALL = [(family, settings) for family, cases in CASES.items() for settings in cases] + MORE


def named(cases):
    return [pytest.param(*case, id=f"{case[0]}-{i}") for i, case in enumerate(cases)]


def test_every_family_has_a_case():
    assert CASES.keys() == FAMILIES.keys()


@pytest.mark.parametrize(("family", "settings"), named(SMALL))
def test_a_small_model_in_each_dialect_on_every_runner(tmp_path, family, settings):
    checkpoint = write_tiny(tmp_path / "checkpoint", family, **settings)
    prompt = np.random.default_rng(0).integers(500, size=120).tolist()
    reference = functools.cache(lambda *ids: transformers_logits(checkpoint, np.array([ids]))[0])
    for dialect in DIALECTS:
        bundle = export(checkpoint, tmp_path / dialect, dialect=dialect)
        folder = build(bundle, tmp_path / "engine", **LIMITS)
        for runner in RUNNERS:
            with Engine.load(folder, runner=runner) as engine:
                answer = engine.generate(prompt, max_tokens=CACHED_STEPS, ignore_eos=True).token_ids
                expected = reference(*prompt, *answer)
                assert distance(engine.logits(prompt + answer), expected) < TOLERANCE, runner
            assert answer == expected[-CACHED_STEPS - 1 : -1].argmax(-1).tolist(), runner

        # Both dialects of every family get Llama's four linears a layer, and its one-row head.
        kinds = [op["kind"] for op in operations(folder)]
        assert (kinds.count("linear"), kinds.count("attention")) == (4 * 2 + 1, 2), dialect
        assert {"map", "multiply", "sigmoid"}.isdisjoint(kinds), dialect
        assert kinds.count("add") == (family == "gpt2"), dialect
        assert kinds[kinds.index("select") - 1] == "attention"
        layers = [op["layer"] for op in operations(folder) if "layer" in op]
        assert [name[-2:] for name in layers] == [".0", ".1"], dialect


@pytest.mark.parametrize("dialect", DIALECTS)
def test_long_rope_around_its_trained_length(tmp_path, dialect):
    """Past 32 tokens, transformers rotates them all anew: a prompt at once, an answer midway."""
    import torch

    checkpoint = write_tiny(tmp_path / "checkpoint", "phi3", **longrope(8, trained=32))
    bundle = export(checkpoint, tmp_path / "bundle", dialect=dialect)
    ids = np.random.default_rng(0).integers(3, 500, size=(1, 33))
    settings = {
        "min_new_tokens": 16,
        "max_new_tokens": 16,
        "do_sample": False,
        "eos_token_id": None,
    }
    expected = load_transformers(checkpoint).generate(torch.from_numpy(ids[:, :24]), **settings)
    with Engine.load(build(bundle, tmp_path / "engine", **LIMITS)) as engine:
        answer = engine.generate(ids[0, :24].tolist(), max_tokens=16, ignore_eos=True)
        assert answer.token_ids == expected[0, 24:].tolist()
        for prompt in (ids[:, :32], ids):
            logits = transformers_logits(checkpoint, prompt)[0]
            assert distance(engine.logits(prompt[0].tolist()), logits) < TOLERANCE


@pytest.mark.hub
def test_gpt2_in_each_dialect(tmp_path):
    checkpoint = locate(GPT2, prefer_cached=True).folder
    text = "A kiln is an oven that turns clay into pottery. To fire one, you"
    prompt = Tokenizer.from_file(str(checkpoint / "tokenizer.json")).encode(text).ids
    reference = functools.cache(lambda *ids: transformers_logits(checkpoint, np.array([ids]))[0])
    for dialect in DIALECTS:
        bundle = export(checkpoint, tmp_path / "bundle", dialect=dialect)
        with Engine.load(build(bundle, tmp_path / "engine", **LIMITS)) as engine:
            answer = engine.generate(text, max_tokens=CACHED_STEPS, ignore_eos=True).token_ids
            expected = reference(*prompt, *answer)
            assert distance(engine.logits(prompt + answer), expected) < TOLERANCE, dialect
        assert answer == expected[len(prompt) - 1 : -1].argmax(-1).tolist(), dialect
    shutil.rmtree(tmp_path)


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    """The bundle, its fp32 engine, a prompt, and transformers' 64 tokens and logits."""
    folder = tmp_path_factory.mktemp("smollm2")
    checkpoint = locate(SMOLLM2, prefer_cached=True).folder
    bundle = export(checkpoint, folder / "bundle")
    prompt, answer, _ = transformers_answer(checkpoint, [user("How does a kiln work?")], 64)
    logits = transformers_logits(checkpoint, np.array([prompt + answer]))[0]
    yield bundle, build(bundle, folder / "engine", **LIMITS), prompt, answer, logits
    shutil.rmtree(folder)


@pytest.mark.hub
@pytest.mark.parametrize("runner", RUNNERS)
def test_smollm2_at_fp32(smollm2, runner):
    _, folder, prompt, answer, logits = smollm2
    with Engine.load(folder, runner=runner) as engine:
        assert runner in (engine.runner, engine.runner.partition("_v")[0])  # cuda is cuda_v13
        assert distance(engine.logits(prompt + answer), logits) < 1e-3
        done = engine.generate([user("How does a kiln work?")], max_tokens=64, ignore_eos=True)
    assert (done.prompt_tokens, list(done.token_ids)) == (len(prompt), answer)


def assert_agrees_with_onnxruntime(source, mode, ids, unquantized, folder, tolerance):
    bundle = quantize(source, folder / "quantized", mode)
    exact = stock(with_float_activations(bundle, folder / "float"), ids)
    precise = build(bundle, folder / "precise", **PRECISE)
    for runner in RUNNERS:
        with Engine.load(precise, runner=runner) as engine:
            assert distance(engine.logits(ids), exact) < tolerance, runner
    if mode == "fp16":
        return
    # Each rounds activations in its own way. That must cost far less than quantizing did.
    as_written, default = stock(bundle, ids), build(bundle, folder / "default", **LIMITS)
    for runner in RUNNERS:
        with Engine.load(default, runner=runner) as engine:
            apart = np.linalg.norm(engine.logits(ids) - as_written)
        assert apart < 0.5 * np.linalg.norm(as_written - unquantized), runner


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("family", "dialect", "settings"),
    [
        ("llama", "onnxruntime", {"tie_word_embeddings": True, "dtype": "bfloat16"}),
        ("qwen2", "onnxruntime", {"hidden_size": 96, "intermediate_size": 100, "vocab_size": 509}),
        ("qwen3", "onnxruntime", {"head_dim": 24}),
        ("gpt2", "standard", {}),
    ],
    ids=str,
)
def test_a_small_quantized_model(tmp_path, family, dialect, settings, mode):
    checkpoint = write_tiny(tmp_path / "checkpoint", family, **settings)
    ids = np.random.default_rng(0).integers(500, size=40)
    logits = transformers_logits(checkpoint, ids[None])[0]
    bundle = export(checkpoint, tmp_path / "bundle", dialect=dialect)
    assert_agrees_with_onnxruntime(bundle, mode, ids.tolist(), logits, tmp_path, TOLERANCE)


@pytest.mark.hub
@pytest.mark.parametrize("mode", ["q4", "q8w"])
def test_smollm2_quantized(smollm2, mode):
    bundle, folder, prompt, _, logits = smollm2
    work = folder.with_name(mode)
    assert_agrees_with_onnxruntime(bundle, mode, prompt, logits[: len(prompt)], work, 1e-3)
    shutil.rmtree(work)
