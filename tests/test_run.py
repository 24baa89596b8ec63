"""`modelkiln run` on each kind of MODEL, and its cache."""

import json
import os
import shutil

import pytest
from end_to_end import CONTEXT, SMOLLM2, finish, transformers_answer, user
from export_reference import edit_config, edit_tensors

from modelkiln.contract.manifest import Manifest
from modelkiln.engine import runners

pytestmark = pytest.mark.torch

ASK = ("w1 w2 w3", "--max-tokens", 12)


def imported(stderr):
    lines = (line for line in stderr.splitlines() if line.startswith("import time:"))
    return {line.rpartition("|")[2].strip() for line in lines}


@pytest.mark.hub
def test_the_main_job_and_a_second_run_from_the_cache(modelkiln, empty_hub):
    job = ("run", SMOLLM2, "What is the capital of France?")
    modelkiln.environment["PYTHONPROFILEIMPORTTIME"] = "1"
    first = modelkiln(*job)
    assert "Paris" in first.stdout
    for stage in ("Exporting", "Quantizing to q4", f"Running q4 on {runners.available()[0]}"):
        assert stage in first.stderr
    assert "onnx_ir" in imported(first.stderr)
    assert not {"torch", "transformers"} & imported(first.stderr)
    cached = modelkiln.files()
    (engine,) = modelkiln.engines()
    assert all(path.is_relative_to(engine) for path in cached)
    assert sum(path.stat().st_size for path in cached) < 135e6  # a byte for each weight

    modelkiln.environment |= empty_hub.variables
    for offline in ("0", "1"):
        modelkiln.environment["HF_HUB_OFFLINE"] = offline
        again = modelkiln(*job)
        assert again.stdout == first.stdout
        assert not {"onnx", "onnx_ir", "onnxruntime", "pydantic", "rich"} & imported(again.stderr)
    assert (modelkiln.files(), empty_hub.requests) == (cached, [])


def test_each_kind_of_model_answers_as_transformers_does(
    modelkiln, chat_model, chat_bundle, chat_engine, tmp_path
):
    foreign = shutil.copytree(chat_bundle, tmp_path / "foreign")
    (foreign / "modelkiln.json").unlink()
    _, _, text = transformers_answer(chat_model, [user(ASK[0])], 12)
    for model in (chat_model, chat_bundle, foreign, chat_engine):
        done = modelkiln("run", model, *ASK, "--mode", "fp32")
        assert done.stdout == text + "\n"
        assert ("Exporting" in done.stderr) == (model == chat_model)
    assert len(modelkiln.engines()) == 3


def test_run_is_the_stages_one_after_another(modelkiln, chat_model, chat_bundle):
    modelkiln("export", chat_model, "-o", "bundle")
    modelkiln("quantize", "bundle", "-o", "q4", "--mode", "q4")
    modelkiln("build", "--onnx-dir", "q4", "--engine-dir", "engine", "--max-input-len", 64)
    expected = modelkiln.json("generate", "engine", *ASK)
    for model, quantizes in ((chat_model, True), (chat_bundle, True), ("q4", False)):
        done = modelkiln("run", model, *ASK, "--json")
        assert json.loads(done.stdout) == expected
        assert ("Quantizing" in done.stderr) == quantizes


def test_a_quantized_bundle_runs_in_the_mode_that_it_has(modelkiln, chat_bundle):
    modelkiln("quantize", chat_bundle, "-o", "q8w", "--mode", "q8w")
    assert "Running q8w" in modelkiln("run", "q8w", *ASK).stderr
    assert "no q4 graph" in modelkiln.refuses("run", "q8w", *ASK, "--mode", "q4")


def test_a_checkpoints_own_weights_come_before_graphs_beside_them(modelkiln, own_model):
    (own_model / "onnx").mkdir()
    (own_model / "onnx/model.onnx").write_text("another tool's")
    assert "Exporting" in modelkiln("run", own_model, *ASK).stderr


def test_a_changed_model_replaces_its_engine_of_that_mode(modelkiln, own_model):
    modelkiln("run", own_model, *ASK, "--mode", "q8w")
    before = modelkiln("run", own_model, *ASK, "--mode", "fp32").stdout
    edit_tensors(own_model, lambda tensors: tensors["lm_head.weight"].__imul__(-1))
    _, _, text = transformers_answer(own_model, [user(ASK[0])], 12)
    assert before != modelkiln("run", own_model.name, *ASK, "--mode", "fp32").stdout == text + "\n"
    assert len(modelkiln.engines()) == 2


@pytest.mark.parametrize("damaged", ["weights", "manifest"])
def test_a_damaged_cache_entry_is_made_again(modelkiln, chat_model, damaged):
    first = modelkiln("run", chat_model, *ASK)
    (engine,) = modelkiln.engines()
    largest = max(engine.iterdir(), key=lambda path: path.stat().st_size)
    os.truncate(largest if damaged == "weights" else engine / "modelkiln.json", 100)
    again = modelkiln("run", chat_model, *ASK)
    assert "is damaged. Making it again." in again.stderr
    assert again.stdout == first.stdout


def test_parallel_runs_build_once(modelkiln, chat_model):
    started = [modelkiln.start("run", chat_model, *ASK) for _ in range(4)]
    runs = [finish(process) for process in started]
    assert len({done.stdout for done in runs}) == 1
    assert sum("Exporting" in done.stderr for done in runs) == 1
    (engine,) = modelkiln.engines()
    Manifest.read(engine, "engine").check_sizes(engine)


def test_a_killed_run_leaves_nothing_for_long(modelkiln, chat_model):
    modelkiln.killed_at("Exporting", "run", chat_model, *ASK)
    assert modelkiln.engines()
    modelkiln("run", chat_model, *ASK)
    assert len(modelkiln.engines()) == 1


def test_the_limits_are_the_models(modelkiln, own_model):
    done = modelkiln("run", own_model, "w1 w2", "--raw")
    assert len(done.stdout.split()) == CONTEXT - 2
    assert "context is full" in done.stderr
    edit_config(own_model, max_position_embeddings=5000)
    long = modelkiln.json("run", own_model, " ".join(["w1"] * 4990), "--raw")
    assert (long["prompt_tokens"], len(long["token_ids"])) == (4990, 10)
