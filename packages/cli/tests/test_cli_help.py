"""What the `modelkiln` command mounts. The tests of its work are end to end."""

import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

COMMANDS = [
    *("run", "export", "quantize", "build", "generate", "serve", "exec", "inspect", "bench"),
    *("train-draft", "make", "verify", "doctor", "cache"),
]
GROUPS = {
    "graph": ["slim", "merge", "fix-gpu-buffers"],
    "native": ["init", "generate", "build", "pack", "list"],
}
SCRIPTS = [
    *("llm_build", "modelkiln-engine", "modelkiln-engine build", "modelkiln-export"),
    *("modelkiln-engine serve", "modelkiln-export graph", "modelkiln-export train-draft"),
    *("modelkiln-nativebuild", "modelkiln-quantize"),
]
HEAVY = {"fastapi", "huggingface_hub", "numpy", "onnx", "onnxruntime", "pydantic", "ray", "torch"}


def modelkiln(*arguments, status=0):
    return python("-m", "modelkiln.cli", *arguments, status=status)


def python(*arguments, status=0):
    command = [sys.executable, "-X", "importtime", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


def heavy_imports(done):
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    return imported & HEAVY


def test_every_stages_commands_are_listed_without_heavy_imports():
    done = modelkiln("--help")
    listed = re.findall(r"^  ([\w-]+) ", done.stdout.partition("Commands:")[2], re.MULTILINE)
    assert listed == [*COMMANDS, *GROUPS]
    for stage in ("export", "quantize", "engine"):
        assert import_module(f"modelkiln.{stage}.commands").COMMANDS.keys() <= {*listed}
    assert re.search(r'\n  Example: modelkiln run \S+ "[^"\n]+"\n\n', done.stdout)
    assert "...\n" not in done.stdout.partition("Commands:")[2]
    assert not heavy_imports(done)


@pytest.mark.parametrize(
    "command",
    [*COMMANDS, *(f"{group} {name}" for group, names in GROUPS.items() for name in names)],
)
def test_help_shows_an_example(command):
    text = modelkiln(*command.split(), "--help").stdout
    assert text.startswith(f"Usage: modelkiln {command} ")
    assert re.search(rf"\n  Example: modelkiln {command} .+\n\n", text)
    assert "--debug" in text


@pytest.mark.parametrize("line", [*SCRIPTS, *(f"modelkiln {group}" for group in GROUPS)])
def test_each_script_and_group_shows_an_example_without_heavy_imports(line):
    script, *words = line.split()
    done = python(Path(sys.executable).with_name(script), *words, "--help")
    example = re.search(rf"\n  Example: {line} (.+)\n\n", done.stdout)
    assert example[1].split()[0] not in ("export", "quantize", "native")  # `modelkiln`'s words
    assert not heavy_imports(done)


def test_run_has_the_flags_of_generate():
    run, generate = (
        set(re.findall(r"^  (--[\w-]+)", modelkiln(name, "-h").stdout, re.MULTILINE))
        for name in ("run", "generate")
    )
    assert "--top-p" in generate
    assert run == generate - {"--input-file", "--output-file", "--ray"} | {"--mode"}


def test_the_version_and_an_unknown_command():
    assert re.fullmatch(r"modelkiln \d+\.\d+\.\d+\S*\n", modelkiln("--version").stdout)
    assert "No such command 'bake'" in modelkiln("bake", status=2).stderr
