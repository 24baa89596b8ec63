"""What a run of the benchmark does, and in which order. No peer and no engine is needed."""

import math
import os
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from benchmark_results import (
    everything,
    holding,
)
from benchmarks import schedule, tasks
from benchmarks.__main__ import main
from benchmarks.files import Files
from benchmarks.method import (
    LLAMA,
    LLAMA_IQ4,
    OURS,
    OURS_GPTQ,
    OURS_SIZED,
    PEERS,
)
from benchmarks.processes import BenchmarkError
from benchmarks.report import markdown
from benchmarks.run import Run, turns
from benchmarks.sections import speed
from benchmarks.targets import judge


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--rounds", "0"], "at least 1"),
        (["--rounds", "64"], "63 rounds"),
        (["--only", "quality"], "--text FILE"),
        (["--text", "absent.txt"], "not a file"),
        (["--only", "short", "--text", "notes.txt"], "--only leaves out"),
        (["--only", "long", "--runners"], "--only leaves out"),
        (["--output", "notes.txt"], "not a results file"),
        (["report", "absent.json"], "Cannot read"),
        (["report", "good.json", "--plot", "a.png"], "a.svg"),
        (["merge", "good.json", "--output", "notes.txt"], "not a results file"),
    ],
)
def test_mistakes_are_refused_before_any_work(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(schedule, "prepare", lambda run: pytest.fail("the run began"))
    Path("notes.txt").write_text("mine")
    everything().save(Path("good.json"))
    assert main(arguments) == 2
    assert message in capsys.readouterr().err
    assert Path("notes.txt").read_text() == "mine"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["good.json", "notes.txt"]


def test_plan():
    assert schedule.plan(None, ["360M"], None) == {s: ["360M"] for s in ("short", "long", "memory")}
    assert schedule.plan(["long", "batch"], None, None) == {
        "batch": ["1.7B"],
        "long": ["135M", "360M"],
    }
    assert schedule.plan(["convert"], ["135M"], None) == {"convert": ["135M"]}


def test_everyone_gets_to_go_first():
    orders = ["".join(name for name, _ in turns(dict.fromkeys("abc"), n)) for n in range(4)]
    assert orders == ["abc", "bca", "cab", "abc"]


class Recorder:
    """Stands in for a worker, and notes what it is asked."""

    description = "recorder"

    def __init__(self, capacity):
        self.capacity, self.prompts, self.room = capacity, [], 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def call(self, name, *arguments):
        if name == "time_prefill":
            prompt, self.room = arguments
            self.prompts.append(tuple(prompt))
            assert len(prompt) + self.room + 2 <= self.capacity
        elif name == "rewind":
            self.room += 64
        elif name == "time_decode":
            self.room -= arguments[0]
            assert self.room >= 0
        return {"workload": {}, "limits": {}, "runner": "cpu_avx2"}.get(name, 1.0)


@pytest.mark.parametrize(
    ("step", "model", "lengths"),
    [
        (speed.short_and_batch, "1.7B", [64, 512, 16, 512, 16]),
        (speed.long, "135M", [64, 4096, 4096]),
        (speed.long, "360M", [64, 4096]),
    ],
)
def test_engines_get_the_same_prompts_and_never_one_twice(step, model, lengths, monkeypatch):
    workers = {}
    monkeypatch.setattr(
        Run, "worker", lambda _, name, __, capacity: workers.setdefault(name, Recorder(capacity))
    )
    blocks = list(step(Run(None, schedule.plan(None, None, None), PEERS, rounds=2), model))
    prompts = workers[OURS].prompts
    assert [len(prompt) for prompt in prompts] == lengths
    assert len({prompt[:4] for prompt in prompts}) == len(prompts)
    assert all(workers[peer].prompts == prompts for peer in PEERS)
    assert all(len(each.rounds(name, "decode")) == 2 for each in blocks for name in each.engines)


def test_a_tier_is_not_timed_under_another_name(monkeypatch):
    monkeypatch.setattr(Run, "worker", lambda _, name, __, capacity: Recorder(capacity))
    run = Run(None, {"short": ["135M"]}, peers=[], rounds=1, runners=["cpu"])
    with pytest.raises(BenchmarkError, match="cpu was asked for, but cpu_avx2"):
        list(speed.short_and_batch(run, "135M"))


def test_rates_count_only_their_own_phase(monkeypatch):
    class Clocked:
        now = 0.0

        def reset(self, length):
            self.now += 1000

        def prefill(self, prompt):
            self.now += 2

        def step(self):
            self.now += 0.25

    driver = Clocked()
    monkeypatch.setattr(tasks, "perf_counter", lambda: driver.now)
    assert tasks.prefill(driver, [1] * 512, 64) == 256
    assert tasks.decode(driver, 64) == 4


def test_quality_is_the_mean_divergence_from_the_reference(tmp_path):
    rows = {1: [[0.6, 0.4], [0.9, 0.1]], 2: [[0.6, 0.4], [0.2, 0.8]]}

    class Scorer:
        def scored_logits(self, window):
            return np.log(np.float32(rows[window[0]])) + 100

    np.save(tmp_path / "windows.npy", [[1], [2]])
    np.save(tmp_path / "log_probs.npy", np.log(np.full((2, 2, 2), [0.6, 0.4], np.float32)))
    two = sum(0.6 * math.log(0.6 / q) + 0.4 * math.log(0.4 / (1 - q)) for q in (0.9, 0.2))
    expected = {"kl": pytest.approx(two / 4, rel=1e-4), "top1": 0.75}
    assert tasks.quality(Scorer(), tmp_path) == expected
    with pytest.raises(ValueError, match="finite"):
        tasks.kl_divergence(np.zeros((1, 2)), np.array([[0, np.nan]]))


def test_the_quality_section_reports_each_engine_with_its_own_file(tmp_path, monkeypatch):
    def file(name, megabytes):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        os.truncate(path, megabytes * 10**6)
        return path

    def gptq(model, sized):
        return file(f"gptq-{sized}/onnx/data", 2 + sized).parents[1]

    files = Files(tmp_path)
    files.q4, files.gptq = lambda _: file("q4/onnx/data", 1).parents[1], gptq
    files.gguf, files.best_gguf = lambda _: file("a/q4_0", 5), lambda _: file("b/iq4_nl", 4)
    files.reference = lambda *_: tmp_path
    divergences = {OURS: 0.19, OURS_GPTQ: 0.06, OURS_SIZED: 0.04, LLAMA: 0.2, LLAMA_IQ4: 0.08}

    def worker(run, engine, *_):
        replies = {"quality": {"kl": divergences.get(engine, 1), "top1": 0.8}, "weight_bytes": 1e6}
        return nullcontext(SimpleNamespace(description=engine, call=lambda task, *_: replies[task]))

    monkeypatch.setattr(Run, "worker", worker)
    run, found = Run(files, {"quality": ["360M"]}, [LLAMA], 1, text=file("text", 0)), holding()
    schedule.measure(run, found, tmp_path / "results.json")
    report = markdown(found)
    for megabytes, engine in enumerate((OURS, OURS_GPTQ, OURS_SIZED, LLAMA_IQ4, LLAMA), 1):
        assert f"| {engine} | {divergences[engine]:.4f} | 80.0 | 1.0 | {megabytes}.0 |" in report
    assert [row.verdict for row in judge(found)] == ["missed", *["met"] * 5]

    del found.blocks[0].samples[LLAMA]["file_bytes"]  # as in an older results file
    assert f"| {LLAMA} | 0.2000 | 80.0 | 1.0 | - |" in markdown(found)


def test_model_files_appear_whole_and_are_remade_when_their_inputs_change(tmp_path):
    def broken(target):
        target.mkdir()
        raise BenchmarkError("half made")

    files = Files(tmp_path)
    first = files.entry("model", 1, os.mkdir)
    assert files.entry("model", 1, broken) == first
    with pytest.raises(BenchmarkError, match="half made"):
        files.entry("model", 2, broken)
    assert list(tmp_path.iterdir()) == [first]
    second = files.entry("model", 2, os.mkdir)
    assert list(tmp_path.iterdir()) == [second] != [first]
