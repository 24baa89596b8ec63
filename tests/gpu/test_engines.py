"""Whole engines on the device. A machine with none fails these tests."""

import re

import pytest
from benchmarks import gpu as benchmark
from eagle_reference import write_draft
from end_to_end import SMOLLM2
from engine_drafters import Oracle
from engine_graphs import decoder, error, tokens
from export_reference import TOLERANCE, write_tiny
from usual_graphs import greedy

from modelkiln.contract import LimitError
from modelkiln.engine import Engine, build, footprint
from modelkiln.export import export

TOKENS = 12
GREEDY = {"max_tokens": TOKENS, "ignore_eos": True}


@pytest.fixture(scope="module")
def graph():
    return decoder()


@pytest.fixture(scope="module")
def folder(graph, tmp_path_factory):
    root = tmp_path_factory.mktemp("engine")
    return build(graph.save(root / "bundle"), root / "engine", max_input_len=400)


def test_a_batch_with_a_shared_prefix(graph, folder, installed):
    prompts = [tokens(1), tokens(7), tokens(300), tokens(300)[:100] + tokens(5)]
    with Engine.load(folder) as engine:
        assert engine.runner == installed.name
        streams = [engine.stream(prompt, **GREEDY) for prompt in prompts]
        answers = [stream.completion(list(stream)).token_ids for stream in streams]
    assert answers == [greedy(graph, prompt, TOKENS) for prompt in prompts]


@pytest.mark.parametrize("drafter", ["trees", "a model"])
def test_speculation(graph, folder, drafter):
    prompt = tokens(28)
    expected = greedy(graph, prompt, TOKENS)
    speculation = Oracle([prompt + expected]) if drafter == "trees" else folder
    with Engine.load(folder, speculation=speculation, tree_size=8) as engine:
        assert engine.generate(prompt, **GREEDY).token_ids == expected


@pytest.mark.torch
def test_an_eagle_draft(tmp_path):
    write_tiny(tmp_path / "model", vocab_size=24, num_hidden_layers=8, eos_token_id=None)
    base, head = export(tmp_path / "model", tmp_path / "base"), write_draft(tmp_path / "head")
    build(base, tmp_path / "engine", eagle_base=True, max_kv_cache_capacity=128)
    draft = export(head, tmp_path / "draft")
    folder = build(draft, tmp_path / "engine", eagle_draft=True, max_kv_cache_capacity=128)
    answers = []
    for runner in ("cpu", None):
        with Engine.load(folder, runner=runner, tree_size=10) as engine:
            assert engine.speculation == "eagle"
            answers.append(engine.generate(tokens(12, 24), **GREEDY))
    assert answers[0] == answers[1]  # with the guesses that were accepted


@pytest.mark.torch
def test_an_adapter_against_peft(tmp_path):
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    checkpoint, ids = write_tiny(tmp_path / "model"), tokens(24)
    settings = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, use_dora=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    model = peft.get_peft_model(model, settings).requires_grad_(False)
    model.save_pretrained(tmp_path / "adapter")
    expected = model(torch.tensor([ids])).logits[0].numpy()
    folder = build(export(checkpoint, tmp_path / "bundle"), tmp_path / "engine", max_lora_rank=8)
    with Engine.load(folder) as engine:
        engine.load_adapter("tuned", tmp_path / "adapter")
        assert error(engine.logits(ids, adapter="tuned"), expected) < TOLERANCE
        assert error(engine.logits(ids), expected) > 100 * TOLERANCE


def test_an_engine_over_the_devices_memory(device, tmp_path, monkeypatch):
    monkeypatch.setattr(footprint, "memory_budget", lambda: 1 << 50)
    graph = decoder(layers=16, head_size=256, positions=1 << 13)
    limits = {"max_batch_size": 1024, "max_kv_cache_capacity": 1 << 13}  # a cache of 550 GB
    folder = build(graph.save(tmp_path / "bundle"), tmp_path / "engine", **limits)
    sizes = rf"needs [\d.]+ GB .* {re.escape(device.name)} has .* free .* --max-kv-cache-capacity"
    with pytest.raises(LimitError, match=sizes):
        Engine.load(folder)


def test_auto_and_doctor_take_a_gpu_and_no_stand_in(modelkiln, installed, device):
    runners = {one["name"]: one for one in modelkiln.json("doctor")["runners"]}
    finding = runners[installed.name]
    assert finding["usable"] == device.is_gpu == (runners["default"]["detail"] == installed.name)
    assert device.name.strip() in finding["detail"]


def test_bench(modelkiln, folder, backend, device):
    sizes = ("--prefill=40", "--decode=4", "--rounds=1")
    report = modelkiln.json("bench", folder, f"--runner={backend}", *sizes)
    assert report["device"] == device.name
    linears = [line for line in report["decode"]["operations"] if "linear" in line["operation"]]
    assert linears and all(line["microseconds_per_token"] > 0 for line in linears)


@pytest.mark.torch
def test_the_comparison_with_pytorch_runs(backend, device, tmp_path, capsys):
    """On PyTorch's CPU build, which is the one that the tests install."""
    sizes = ("--prefill=40", "--tokens=16", "--rounds=1", "--batches", "2", "--modes", "q4")
    peer = ("--torch-device=cpu", "--eager")
    benchmark.main([str(write_tiny(tmp_path / "model")), f"--runner={backend}", *peer, *sizes])
    printed = capsys.readouterr().out
    assert device.name in printed
    assert "| modelkiln q4 | " in printed
    assert re.search(r"\| PyTorch fp16, eager( \| \S+ \(1\.00\)){2}", printed)


@pytest.mark.hub
def test_smollm2_answers_through_the_installed_runner(modelkiln, backend, installed):
    question = ("What is the capital of France?", "--temperature=0", "--max-tokens=8")
    done = modelkiln.json("run", SMOLLM2, *question, f"--runner={backend}")
    assert done["runner"] == installed.name
    assert "Paris" in done["text"]
