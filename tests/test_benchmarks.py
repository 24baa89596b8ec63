"""The benchmark's arithmetic, bookkeeping and report. No peer and no engine is needed."""

import math
import os
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
from benchmarks import processes, results, schedule, tasks
from benchmarks.__main__ import main
from benchmarks.files import Files
from benchmarks.method import (
    GENAI,
    LLAMA,
    LLAMA_IQ4,
    LLAMA_NO_FLASH,
    OPENVINO,
    OURS,
    OURS_GPTQ,
    OURS_SIZED,
    PEERS,
)
from benchmarks.processes import BenchmarkError
from benchmarks.report import markdown
from benchmarks.results import Block, Machine, Results
from benchmarks.run import Run, turns
from benchmarks.sections import costs, speed
from benchmarks.targets import judge
from benchmarks.workers import Worker

MACHINE = Machine(
    cpu="Test CPU",
    cpus=2,
    memory_bytes=8 << 30,
    features=["avx2"],
    huge_pages="madvise",
    system="Linux x86_64",
    python="3.11.0",
)


def block(section, model, samples, **facts):
    return Block(section=section, model=model, started="then", samples=samples, facts=facts)


def holding(*blocks, machine=MACHINE):
    found = Results(machine=machine)
    for each in blocks:
        found.put(each)
    return found


def short(decode=200.0, prefill=420.0, peers=PEERS, model="135M"):
    """The limits allow 250 tokens/s of decode and 1,000 of prefill."""
    theirs = {
        LLAMA: {"decode": [80, 100, 500], "prefill": [200, 200, 200]},
        GENAI: {"decode": [110, 110, 1], "prefill": [150, 150, 150]},
        OPENVINO: {"decode": [40, 40, 40], "prefill": [300, 300, 300]},
    }
    ours = {
        "decode": [1, decode, 9999],
        "prefill": [prefill] * 3,
        "read_bytes_per_s": [25e9] * 3,
        "int8_macs_per_s": [100e9] * 3,
    }
    samples = {OURS: ours} | {peer: theirs[peer] for peer in peers}
    return block("short", model, samples, decode_bytes=100e6, prefill_macs=100e6)


def target(one, measure):
    (found,) = [each for each in judge(holding(one)) if each.measure.startswith(measure)]
    return found


def test_ratios_are_of_medians_to_the_fastest_peer_of_each_measure():
    peer, limit = target(short(decode=165), "decode, short").checks
    assert (peer.against, peer.value, limit.value) == (GENAI, 1.5, pytest.approx(0.66))
    peer, limit = target(short(prefill=450), "prefill, 512").checks
    assert (peer.against, peer.value, limit.value) == (OPENVINO, 1.5, pytest.approx(0.45))
    assert target(short(decode=165), "decode beside").checks[0].value == 1.65


def test_our_other_tiers_are_not_peers():
    one = short()
    one.add(f"{OURS}, cpu_avx", decode=5000, prefill=5000)
    assert target(one, "decode, short").checks[0].against == GENAI
    assert f"| {OURS}, cpu_avx | 5000.0" in markdown(holding(one))


def long(decode, prefill):
    theirs = {peer: {"decode": [10 * n], "prefill": [100 / n]} for n, peer in enumerate(PEERS, 1)}
    return block("long", "135M", {OURS: {"decode": [decode], "prefill": [prefill]}} | theirs)


def batch(together, prefill, decode):
    samples = {"together": [together], "prefill": [prefill], "decode": [decode]}
    return block("batch", "1.7B", {OURS: samples})


def overhead(outside):
    return block("overhead", "135M", {OURS: {"step_s": [1.0], "outside_s": [outside]}})


def memory(resident):
    facts = {"weight_bytes": 90e6, "cached_tokens": 500, "cache_bytes_per_token": 20_000}
    return block("memory", "135M", {OURS: {"peak_rss_bytes": [resident]}}, **facts)


def startup(seconds):
    return block("startup", "135M", {OURS: {"seconds": [seconds]}, LLAMA: {"seconds": [0.5]}})


def convert(seconds=10, resident=1e9, disk=5e9):
    ours = {
        "seconds": [seconds] * 3,
        "peak_rss_bytes": [1, 1, resident],  # the worst round counts, not the median
        "peak_disk_bytes": [1, 1, disk],
    }
    theirs = {"seconds": [60], "peak_rss_bytes": [4e9], "peak_disk_bytes": [4e9]}
    return block("convert", "1.7B", {OURS: ours, LLAMA: theirs}, fp32_bytes=6.8e9)


def quality(kl, ours=OURS, size=90e6, model="135M"):
    def figures(kl, size=90e6):
        return {"kl": [kl], "top1": [0.8], "weight_bytes": [size], "file_bytes": [size]}

    others = {OURS: figures(0.1), LLAMA: figures(0.25), LLAMA_IQ4: figures(0.07, 91e6)}
    return block("quality", model, others | {ours: figures(kl, size)})


@pytest.mark.parametrize(
    ("measure", "meets", "misses"),
    [
        ("decode, short", short(decode=220), short(decode=219)),
        ("prefill, 512", short(prefill=420), short(prefill=419)),  # by the ratio alone
        ("decode beside", short(decode=130), short(decode=129)),
        ("prefill beside", short(prefill=200), short(prefill=199)),
        ("decode after", long(45, 1), long(44.9, 999)),
        ("prefill, 4,096", long(1, 120), long(999, 119)),
        ("4 sequences", batch(85, 100, 50), batch(84, 100, 50)),
        ("4 sequences", batch(30, 100, 10), batch(29, 100, 10)),
        ("Python", overhead(0.049), overhead(0.05)),
        ("peak resident", memory(250e6), memory(251e6)),
        ("time to first", startup(0.5), startup(0.51)),
        ("conversion time", convert(seconds=60), convert(seconds=61)),
        ("conversion memory", convert(resident=1.49e9), convert(resident=1.5e9)),
        ("conversion disk", convert(disk=6.7e9), convert(disk=6.8e9)),
        ("KL", quality(0.225), quality(0.226)),
        ("KL", quality(0.25, model="1.7B"), quality(0.251, model="1.7B")),
        ("weight bytes", quality(0.1), quality(0.1, size=90.1e6)),
        ("KL divergence from fp32, gptq", quality(0.125, OURS_GPTQ), quality(0.126, OURS_GPTQ)),
        ("KL divergence from fp32, gptq w", quality(0.069, OURS_SIZED), quality(0.07, OURS_SIZED)),
        ("file bytes", quality(0, OURS_SIZED, 91e6), quality(0, OURS_SIZED, 92e6)),
    ],
)
def test_each_target_turns_at_its_bound(measure, meets, misses):
    assert target(meets, measure).verdict == "met"
    assert target(misses, measure).verdict == "missed"


def test_long_decode_is_judged_against_the_better_of_llama_cpps_settings():
    one = long(45, 120)
    one.add(LLAMA_NO_FLASH, decode=36)
    (check,) = target(one, "decode after").checks
    assert (check.against, check.value) == (LLAMA_NO_FLASH, 1.25)


def test_a_missing_peer_is_never_a_plain_success():
    assert "not every peer" in target(short(peers=[LLAMA]), "prefill, 512").verdict
    assert "not judged" in target(short(peers=[]), "prefill, 512").verdict
    assert "not judged" in target(short(peers=[GENAI]), "decode beside").verdict
    assert "not judged" in target(short(prefill=700, peers=[]), "prefill, 512").verdict


@pytest.mark.parametrize(
    ("ours", "peer", "verdict"), [(200, 126, "met"), (199, 126, "missed"), (200, 124, "missed")]
)
def test_the_limit_counts_only_where_the_ratio_is_out_of_reach(ours, peer, verdict):
    one = short(decode=ours)
    one.samples[GENAI]["decode"] = [peer] * 3
    assert target(one, "decode, short").verdict == verdict


def everything():
    rest = [batch(85, 100, 50), overhead(0.02), memory(2e8), startup(0.4), convert(), quality(0.1)]
    return holding(short(model="360M"), short(decode=165), long(45, 120), *rest)


def test_report_rows():
    lines = markdown(everything()).splitlines()
    for row in [
        "| decode, short context | 135M | 1.50x onnxruntime-genai; 66.0% of the read limit, "
        "which is 2.27x that peer | ≥ 2.0x or ≥ 80% | **missed** |",
        "| time to first token | 135M | 0.80x llama.cpp | ≤ 1.0x | met |",
        "| tokens/s: median (range) | 135M | 360M |",
        "| llama.cpp | 100.0 (80.0 to 500.0) | 100.0 (80.0 to 500.0) |",
        "| 135M | modelkiln | 200 | 90 | 10 |",
        "| 1.7B | modelkiln | 10.0 | 1,000 | 5,000 |",
        "| 135M | llama.cpp | 0.2500 | 80.0 | 90.0 | 90.0 |",
    ]:
        assert row in lines


def test_timings_from_a_busy_machine_are_flagged():
    found = everything()
    assert "Measure again" not in markdown(found)
    found.section("long")[0].disturbance = found.section("quality")[0].disturbance = 0.3
    assert "took part of the CPUs during long on 135M (30%).\n" in markdown(found)


def test_a_near_miss_is_not_rounded_up_to_the_target():
    assert "| 1.499x openvino-genai | ≥ 1.5x | **missed** |" in markdown(holding(long(44.97, 1)))


def test_merge_and_report_commands(tmp_path, capsys):
    first, second, both = (tmp_path / f"{name}.json" for name in ("first", "second", "both"))
    holding(startup(0.4), short(decode=50)).save(first)
    holding(short(decode=70, peers=[LLAMA])).save(second)
    assert main(["merge", str(first), str(second), "--output", str(both)]) == 0
    # The later block replaces the earlier whole: no ratio spans two runs.
    assert results.load(both).blocks == [short(decode=70, peers=[LLAMA]), startup(0.4)]
    assert main(["report", str(first), str(second)]) == 0
    assert capsys.readouterr().out == markdown(results.load(both))


def test_results_of_two_machines_are_not_merged():
    other = MACHINE.model_copy(update={"cpu": "Other CPU"})
    with pytest.raises(BenchmarkError, match=r"Test CPU.*Other CPU"):
        results.merge([holding(), holding(machine=other)])


def test_plot_shows_every_engine_and_speed(tmp_path):
    pytest.importorskip("matplotlib", reason="the plot needs matplotlib")
    everything().save(tmp_path / "results.json")
    assert main(["report", str(tmp_path / "results.json"), "--plot", str(tmp_path / "a.svg")]) == 0
    texts = {node.text for node in ElementTree.parse(tmp_path / "a.svg").findall(".//{*}text")}
    assert {OURS, *PEERS, "135M", "360M", "165", "420", "45.0", "120"} <= texts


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


SPINNER = """
import threading

class Spinner:
    def __init__(self, name):
        print("noise on stdout", flush=True)
        self.description = name
        threading.Thread(target=self.spin, daemon=True).start()

    def spin(self):
        while True:
            pass

    def divide(self, a, b):
        return a / b
"""


def test_a_worker_is_stopped_between_calls_and_its_failure_is_shown(tmp_path, monkeypatch):
    (tmp_path / "spinner.py").write_text(SPINNER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with Worker("spinner:Spinner", "busy") as worker:
        assert worker.description == "busy"
        for number in (2, 4):
            assert worker.call("divide", 8, number) == 8 / number
            threads = Path(f"/proc/{worker.pid}/task").glob("*/stat")
            assert {stat.read_text().rpartition(") ")[2][0] for stat in threads} == {"T"}
        with pytest.raises(BenchmarkError, match="ZeroDivisionError"):
            worker.call("divide", 1, 0)
    assert not Path(f"/proc/{worker.pid}").exists()


def python(code):
    return [sys.executable, "-c", code]


def test_conversion_costs_count_temporary_files_and_links_once(tmp_path):
    write = "import os; p = os.environ['TMPDIR'] + '/a'; "
    commands = [
        python(write + "open(p, 'wb').write(bytes(5000)); os.link(p, p + 'b')"),
        python(write + "os.remove(p); os.remove(p + 'b')"),
    ]
    assert costs.measure_commands(commands, tmp_path)["peak_disk_bytes"] == 5000


def test_peak_memory_is_the_commands_own():
    ballast = b"x" * 300_000_000  # a child must not be charged for its parent
    assert processes.run(python("pass")).peak_rss_bytes < 100e6 < len(ballast)
    assert 150e6 < processes.run(python("b'x' * 150_000_000")).peak_rss_bytes < 250e6


def test_a_command_that_fails_or_prints_no_token_is_not_a_result():
    with pytest.raises(BenchmarkError, match=r"status 1:\nbroken"):
        processes.run(python("raise SystemExit('broken')"))
    with pytest.raises(BenchmarkError, match="no token"):
        processes.first_output(python("print()"))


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
