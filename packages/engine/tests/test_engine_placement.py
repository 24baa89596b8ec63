"""When an engine goes on a GPU, with a real library that stands in for a GPU runner.

tests/gpu has the real runners.
"""

import json
import re
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
from engine_graphs import decoder, error, tokens
from usual_graphs import greedy, odd

from modelkiln.contract import LimitError, RunnerError
from modelkiln.engine import Engine, build
from modelkiln.engine import engine as engine_module
from modelkiln.engine.backends import build_engine
from modelkiln.engine.bench import report
from modelkiln.engine.probing import Probe
from modelkiln.engine.request import Request
from modelkiln.engine.runners import available, choice, trial
from modelkiln.engine.runners.choice import load_runner, own_folder

HERE = Path(__file__).parent
GPU = "oneapi"  # the back end that needs no driver
MB = 10**6


@pytest.fixture(scope="module")
def runners(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runners")
    (folder / GPU).mkdir()
    flags = ("-std=c++17", "-shared", "-fPIC", f"-I{HERE.parent / 'csrc'}")
    source, library = HERE / "stand_in_runner.cpp", folder / GPU / "stand_in.so"
    subprocess.run(["c++", *flags, source, "-ldl", "-o", library], check=True)
    fields = {"format_version": 1, "name": GPU, "backend": GPU, "requires": [], "priority": 1000}
    fields |= {"library": library.name, "device_probe": library.name}
    (folder / GPU / "variant.json").write_text(json.dumps(fields))
    return folder


@pytest.fixture(autouse=True)
def device(runners, monkeypatch, tmp_path):
    """Puts the stand-in on the path, and gives the function that changes its settings."""
    monkeypatch.setenv("MODELKILN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("MODELKILN_RUNNER_PATH", str(runners))
    monkeypatch.setenv("STAND_IN_RUNNER", str(own_folder() / "cpu/libmodelkiln_runner.so"))
    monkeypatch.delenv("MODELKILN_RUNNER", raising=False)
    return lambda name, value: monkeypatch.setenv(f"STAND_IN_{name}", str(value))


@pytest.fixture
def cpu():
    return load_runner("auto").name


@pytest.fixture(scope="module")
def graph():
    """The stand-in takes 200 kB for each token that this caches."""
    return decoder(positions=16384)


@pytest.fixture(scope="module")
def bundle(graph, tmp_path_factory):
    return graph.save(tmp_path_factory.mktemp("placement") / "bundle")


@pytest.fixture(scope="module")
def folder(bundle):
    """It takes 410 MB there."""
    return build(bundle, bundle.with_name("engine"), max_kv_cache_capacity=1024, max_batch_size=2)


def chosen(folder, **options):
    with Engine.load(folder, 1, **options) as engine:
        return engine.runner


def test_auto_takes_the_gpu_and_frees_the_hosts_weights(graph, folder, monkeypatch, caplog):
    arenas, read = [], engine_module.read_weights

    def watched(*arguments):
        weights = read(*arguments)
        arenas.append(weakref.ref(weights.obj))
        return weights

    monkeypatch.setattr(engine_module, "read_weights", watched)
    with Engine.load(folder, 1) as on_gpu, Engine.load(folder, 1, "cpu"):
        assert on_gpu.runner == available()[0] == Probe(folder, 1).runner == GPU
        assert [arena() is None for arena in arenas] == [True, False]
        assert error(on_gpu.logits(tokens(40)), graph.reference(tokens(40))) < 1e-4
    assert GPU not in caplog.text


@pytest.mark.parametrize("fault", ["only a CPU", "no GPU"])
def test_a_device_that_is_no_gpu_is_taken_only_by_name(folder, device, cpu, caplog, fault):
    device("FAULT", fault)
    assert chosen(folder) == cpu
    assert re.search(f"no GPU.* by name. Using {cpu}", caplog.text)
    assert chosen(folder, runner=GPU) == GPU


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("one value", r"Stand-in with driver 1.0, as the fp32 linear .* is off by \d+% \(rows: 1,"),
        ("NaN", "is not finite"),
        ("token", "argmax gives token"),
        ("launch", "fails on a small input: no kernel image"),
    ],
)
def test_a_runner_that_answers_wrongly(folder, device, cpu, caplog, fault, reason):
    device("FAULT", fault)
    assert chosen(folder) == available()[0] == cpu
    assert re.search(f"{GPU} cannot be used: .*{reason}.* Using {cpu}", caplog.text)
    with pytest.raises(RunnerError, match=f"The runner {GPU} cannot be used: .*{reason}"):
        Engine.load(folder, runner=GPU)
    device("FAULT", "")
    assert chosen(folder) == GPU


def test_a_refusal_checks_no_runner(folder, monkeypatch, tmp_path):
    """The check takes seconds, and needs a CPU tier, whose absence may be what is refused."""
    with pytest.raises(RunnerError, match=f"no runner called 'gpu'.* can run: {GPU}, cpu"):
        Engine.load(folder, runner="gpu")
    assert not (tmp_path / "cache/checked").exists()
    monkeypatch.setattr(choice, "own_folder", lambda: tmp_path)
    with pytest.raises(RunnerError, match=r"cannot be used: No CPU runner is installed"):
        Engine.load(folder, runner=GPU)


def test_a_pass_holds_for_one_library_and_driver(folder, runners, device, monkeypatch, tmp_path):
    trials, run = [], trial.disagreement
    monkeypatch.setattr(trial, "disagreement", lambda *both: trials.append(1) or run(*both))

    def trials_so_far():
        assert chosen(folder) == GPU
        return len(trials)

    assert [trials_so_far(), trials_so_far()] == [1, 1]
    device("DRIVER", "2.0")
    assert [trials_so_far(), trials_so_far()] == [2, 2]
    monkeypatch.setenv("MODELKILN_RUNNER_PATH", str(shutil.copytree(runners, tmp_path / "other")))
    with (tmp_path / "other" / GPU / "stand_in.so").open("ab") as library:
        library.write(b"rebuilt")
    assert trials_so_far() == 3
    (tmp_path / "file").touch()
    monkeypatch.setenv("MODELKILN_CACHE", str(tmp_path / "file/cache"))
    assert [trials_so_far(), trials_so_far()] == [4, 5]


def test_too_little_memory_and_a_capacity_that_fits(bundle, folder, device, cpu, caplog, tmp_path):
    device("BYTES", 400 * MB)
    sizes = r"needs 544\.\d MB for 2 x 1,024 tokens, and Stand-in has 400.0 MB free of 400.0 MB"
    assert chosen(folder) == cpu
    assert re.search(f"{sizes}.* Using {cpu}", caplog.text)
    with pytest.raises(LimitError, match=f"The runner {GPU} .*{sizes}") as caught:
        Engine.load(folder, runner=GPU)
    most = int(re.search(r"--max-kv-cache-capacity (\d+) or less", str(caught.value))[1])
    for capacity, expected in ((most, GPU), (most + 1, cpu)):
        limits = {"max_kv_cache_capacity": capacity, "max_input_len": 8, "max_batch_size": 2}
        assert chosen(build(bundle, tmp_path / "smaller", **limits)) == expected
    device("BYTES", 100 * MB)
    with pytest.raises(LimitError, match="quantize the model"):
        Engine.load(folder, runner=GPU)


def test_what_another_engine_holds_is_not_free(folder, device, cpu):
    device("BYTES", 700 * MB)
    with Engine.load(folder, 1) as first:
        assert (first.runner, chosen(folder)) == (GPU, cpu)
    assert chosen(folder) == GPU


def test_a_draft_model_must_fit_too(folder, device, cpu, caplog):
    device("BYTES", 700 * MB)
    assert chosen(folder, speculation="lookup") == GPU
    assert chosen(folder, speculation=folder) == cpu
    assert "the engine and its draft need 954." in caplog.text
    device("BYTES", 960 * MB)
    assert chosen(folder, speculation=folder) == GPU


def test_memory_that_goes_after_the_choice(folder, device):
    assert chosen(folder) == GPU
    device("FAULT", "memory taken meanwhile")
    with pytest.raises(LimitError, match=r"not fit the device: .* too little left.* a CPU runner"):
        Engine.load(folder)


def test_a_context_chosen_for_the_host_is_cut_aloud(bundle, device, cpu, caplog, tmp_path):
    build_engine(Request(bundle, tmp_path / "e", max_batch_size=1, whole_context=True))

    def placed(megabytes):
        device("BYTES", megabytes * MB)
        with Engine.load(tmp_path / "e", 1) as engine:
            with pytest.raises(LimitError) as caught:
                engine.generate([1] * 20_000)
            longest = re.findall(r"\d[\d,]+", str(caught.value))[1]
            return engine.runner, int(longest.replace(",", ""))

    assert placed(8000) == (GPU, 16384)
    assert "positions" not in caplog.text
    assert placed(2000) == (GPU, pytest.approx((0.8 * 2000 - 136) / 0.2, abs=32))
    assert re.search(r"Stand-in has memory for 7,\d+ of the engine's 16,384 positions", caplog.text)
    assert placed(1000) == (GPU, 4096)
    assert placed(900) == (cpu, 16384)


@pytest.mark.parametrize("variable", ["", GPU])
def test_onnxruntime_samples_on_the_cpu(built, device, monkeypatch, tmp_path, variable):
    graph = odd()
    expected = greedy(graph, tokens(5), 4)
    device("FAULT", "launch")
    monkeypatch.setenv("MODELKILN_RUNNER", variable)
    with Engine.load(built(graph, backend="onnxruntime"), 1) as engine:
        assert engine.generate(tokens(5), max_tokens=4).token_ids == expected
    assert not (tmp_path / "cache/checked").exists()


def test_bench_measures_against_the_device(folder):
    with Engine.load(folder, 1) as engine:
        found = report.run(engine, 8, 4, 4, 1)
    assert (found.runner, found.device, found.limits.read_bytes_per_s) == (GPU, "Stand-in", 3e12)
    assert "This device reads 3000.0 GB/s" in "\n".join(report.render(found))


@pytest.mark.parametrize("payload", [False, True])
def test_what_a_start_imports(folder, monkeypatch, payload):
    """With no GPU runner, none of this code. With one that has passed, no NumPy."""
    assert chosen(folder) == GPU
    if not payload:
        monkeypatch.delenv("MODELKILN_RUNNER_PATH")
    script = "import sys, modelkiln.engine as e; e.Engine.load(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, folder], text=True).split()
    assert ("modelkiln.engine.runners.placement" in modules) == payload
    assert "numpy" not in modules
