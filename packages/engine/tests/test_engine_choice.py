"""Which runner an engine gets, and what it says when it cannot have the one asked for."""

import json
import os
import re
import shutil

import pytest
from engine_graphs import decoder, error, logits_of, tokens

from modelkiln.contract import InputError, RunnerError
from modelkiln.contract.cpu import core_budget
from modelkiln.contract.variants import find_variants
from modelkiln.engine import Engine
from modelkiln.engine.runners import available
from modelkiln.engine.runners.choice import own_folder


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch, tmp_path):
    monkeypatch.setenv("MODELKILN_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("MODELKILN_RUNNER", raising=False)
    monkeypatch.delenv("MODELKILN_RUNNER_PATH", raising=False)


@pytest.fixture
def payload(tmp_path, monkeypatch):
    """Puts a copy of the `cpu` runner on the path under another name, and gives its library."""
    installed, folders = own_folder(), []

    def add(name, **changes):
        folder = tmp_path / f"payload {len(folders)}"
        shutil.copytree(installed / "probe", folder / "probe")
        description = shutil.copytree(installed / "cpu", folder / name) / "variant.json"
        fields = json.loads(description.read_text()) | {"name": name, **changes}
        description.write_text(json.dumps(fields))
        folders.append(str(folder))
        monkeypatch.setenv("MODELKILN_RUNNER_PATH", os.pathsep.join(folders))
        return folder / name / fields["library"]

    return add


def chosen(folder, runner=None):
    with Engine.load(folder, runner=runner) as engine:
        return engine.runner


def test_the_default_is_the_best_that_this_cpu_runs(llama_folder):
    priorities = {variant.name: variant.priority for variant in find_variants(own_folder())}
    best = max(available(), key=priorities.get)
    assert chosen(llama_folder) == chosen(llama_folder, "auto") == available()[0] == best
    assert available()[-1] == "cpu"


def test_the_wheel_holds_only_cpu_tiers_whatever_toolkits_are_here():
    assert {variant.backend for variant in find_variants(own_folder())} == {"cpu"}


def test_one_engine_runs_on_every_runner(built):
    graph = decoder(storage="q4", hidden=72, bias=True)
    folder, expected = built(graph, kv_dtype="fp32"), graph.reference(tokens(40))
    for name in available():
        assert chosen(folder, name) == name
        assert error(logits_of(folder, tokens(40), runner=name), expected) < 1e-4, name


def test_the_variable_chooses_and_the_argument_overrides_it(llama_folder, monkeypatch):
    monkeypatch.setenv("MODELKILN_RUNNER", "cpu")
    assert chosen(llama_folder) == "cpu"
    monkeypatch.setenv("MODELKILN_RUNNER", "cuda")
    assert chosen(llama_folder, "cpu") == "cpu"
    assert chosen(llama_folder, "auto") == available()[0]
    with pytest.raises(RunnerError, match="'cuda'"):
        Engine.load(llama_folder)
    monkeypatch.setenv("MODELKILN_RUNNER", "")
    assert chosen(llama_folder) == available()[0]


@pytest.mark.parametrize("name", ["cuda", "CPU", "", "probe"])
def test_a_runner_that_is_not_there_is_refused_with_the_choices(llama_folder, name):
    with pytest.raises(RunnerError, match=f"no runner called '{name}'.*{', '.join(available())}"):
        Engine.load(llama_folder, runner=name)


def test_the_path_comes_first_and_installed_runners_remain(llama_folder, payload):
    installed = available()
    payload("first")
    payload("second")
    assert available() == ["first", "second", *installed]
    assert chosen(llama_folder) == chosen(llama_folder, "second") == "cpu"  # the library's own name
    assert chosen(llama_folder, installed[0]) == installed[0]


def test_a_path_with_no_runners_is_not_passed_over(llama_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("MODELKILN_RUNNER_PATH", str(tmp_path / "typo"))
    with pytest.raises(RunnerError, match=r"MODELKILN_RUNNER_PATH names .*typo"):
        Engine.load(llama_folder)


def test_a_runner_that_this_cpu_cannot_run(llama_folder, payload):
    installed = available()
    payload("wide", requires=["avx4096"])
    assert available() == installed
    assert chosen(llama_folder) == installed[0]
    with pytest.raises(RunnerError, match="wide needs avx4096"):
        Engine.load(llama_folder, runner="wide")


def copy_of_the_probe(library):
    shutil.copyfile(next(library.parent.parent.glob("probe/*.so")), library)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda library: library.write_text("not a library\n" * 50), "does not load: .*ELF"),
        (copy_of_the_probe, "does not load: .*modelkiln_runner"),
        (lambda library: os.truncate(library, 20_000), "does not load: it is truncated"),
        (lambda library: os.truncate(library, 0), "does not load: it is truncated"),
        (lambda library: library.unlink(), "is missing"),
    ],
    ids=["text", "another library", "truncated", "empty", "missing"],
)
def test_a_library_that_does_not_load(llama_folder, payload, damage, reason, caplog):
    library = payload("broken")
    damage(library)
    with pytest.raises(RunnerError, match=f"broken/{library.name} {reason}"):
        Engine.load(llama_folder, runner="broken")
    best = chosen(llama_folder)
    assert best == available()[0] != "broken"
    assert re.search(f"broken/{library.name} {reason}.* Using {best}", caplog.text)
    assert chosen(llama_folder, "cpu") == "cpu"


def test_threads_default_to_the_cpu_budget(llama_folder):
    with Engine.load(llama_folder) as engine:
        assert engine._threads == core_budget()


@pytest.mark.parametrize("threads", [0, -1, 1025, 2.0, "2", True])
def test_wrong_thread_counts(llama_folder, threads):
    with pytest.raises(InputError, match="threads must be from 1 to"):
        Engine.load(llama_folder, threads)
