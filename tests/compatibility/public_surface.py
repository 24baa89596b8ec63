"""What users can rely on, a line for each fact. To write it down after an addition:

python tests/compatibility/public_surface.py
"""

import dataclasses
import inspect
import re
import sys
import tomllib
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import typer

LISTED = Path(__file__).with_suffix(".txt")
PACKAGES = Path(__file__).parents[2] / "packages"
MODULES = ("contract", "engine", "export", "export.passes", "nativebuild", "quantize")
# Users are handed these, and never import them.
RETURNED = {
    "modelkiln.contract.loading": ["Loaded"],
    "modelkiln.engine.options": ["Options"],
    "modelkiln.engine.results": ["Acceptance", "TokenLogprob", "ToolCall"],
    "modelkiln.engine.streaming": ["Stream"],
}
NOT_CONSTRUCTED = ("Engine", "Stream")
FIRST_WORDS = {"modelkiln-export": ["graph", "train-draft"]}  # that `main` itself looks for


def surface(packages=PACKAGES):
    projects = [tomllib.loads(p.read_text())["project"] for p in packages.glob("*/pyproject.toml")]
    parts = [names(), commands(projects), extras(projects), routes(), variables(packages)]
    return sorted({line for part in parts for line in part})


def names():
    modules = [import_module(f"modelkiln.{name}") for name in MODULES]
    for module, listed in ({each.__name__: each.__all__ for each in modules} | RETURNED).items():
        for name in listed:
            if (found := getattr(import_module(module), name, None)) is not None:
                describe = _class if inspect.isclass(found) else _function
                yield from describe(f"python {module}.{name}", found)


def _class(name, kind):
    yield name
    if issubclass(kind, Exception):
        yield from (f"{name} is a {base.__name__}" for base in kind.__mro__[1:-2])
    elif kind.__name__ not in NOT_CONSTRUCTED:
        yield from _function(name, kind, ordered=kind.__name__ != "Options")
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    for member in {*vars(kind), *(field.name for field in fields)}:
        if inspect.isroutine(found := getattr(kind, member, None)):
            if not member.startswith("_") or member in ("__enter__", "__next__"):
                yield from _function(f"{name}.{member}", found)
        elif not member.startswith("_") and kind.__name__ != "Options":
            yield f"{name}.{member}"


def _function(name, function, ordered=True):
    yield name
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, each in enumerate(parameters):
        spelt = str(each.replace(annotation=each.empty))
        is_placed = ordered and each.kind <= each.POSITIONAL_OR_KEYWORD
        yield f"{name}({spelt})" + f" at {place}" * is_placed


def commands(projects):
    scripts = {name: to for project in projects for name, to in project.get("scripts", {}).items()}
    described = {}
    for script, target in sorted(scripts.items(), key=lambda item: (item[0] != "modelkiln", item)):
        module, function = target.split(":")
        for words in ([], *([word] for word in FIRST_WORDS.get(script, ()))):
            with (
                mock.patch.object(typer.Typer, "__call__", autospec=True) as run,
                mock.patch.object(sys, "argv", [script, *words]),
            ):
                getattr(import_module(module), function)()
            command = typer.main.get_command(run.call_args.args[0])
            yield from _command(" ".join([script, *words]), command, described)


def _command(name, command, described):
    flags = tuple(_flags(command))
    same = (getattr(command.callback, "__name__", None), flags)
    if flags and (first := described.setdefault(same, name)) != name:
        yield f"command {name} is as {first}"
    else:
        yield from (f"command {name} {flag}".strip() for flag in ("", *flags))
    for word, inner in getattr(command, "commands", {}).items():
        yield from _command(f"{name} {word}", inner, described)


def _flags(command):
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for place, each in enumerate(arguments):
        yield f"argument {place}" + " required" * each.required
    for each in (each for each in command.params if each not in arguments):
        takes = "" if each.is_flag else " VALUE" + "..." * each.multiple
        default = "" if each.is_flag or each.default is None else f" = {each.default}"
        for flag in (*each.opts, *each.secondary_opts):
            yield flag + takes + (" required" if each.required else default)


def extras(projects):
    for project in projects:
        for extra in project.get("optional-dependencies", {}).keys() - {"test"}:
            yield f"extra {project['name']}[{extra}]"


def routes():
    if find_spec("modelkiln.engine.server"):
        from modelkiln.engine.server.app import create_app
        from modelkiln.engine.server.settings import Settings

        for route in create_app(Settings(Path(), "model")).routes:
            yield from (f"route {method} {route.path}" for method in route.methods)


def variables(packages):
    from modelkiln.nativebuild.controls import read_controls

    # These are named after flags, so they are not spelt in the source.
    unset = dict.fromkeys(inspect.signature(read_controls).parameters, ())
    with mock.patch("os.getenv", return_value="") as getenv:
        read_controls(**unset | {"defs": {}, "jobs": None, "ops_id": None})
    found = {call.args[0] for call in getenv.call_args_list}
    for path in (*packages.glob("*/src/**/*.py"), *packages.glob("*/csrc/**/*.cpp")):
        text = path.read_text()
        found.update(re.findall(r'(?:getenv|environ\.get)\(f?"([\w{}]+)"', text))
        found.update(re.findall(r'^\w*VARIABLE = "(\w+)"', text, re.MULTILINE))
    return (f"variable {name}" for name in found)


if __name__ == "__main__":
    now = surface()
    if gone := [line for line in LISTED.read_text().splitlines() if line not in now]:
        sys.exit("\n".join([f"These are gone. If that is meant, delete them in {LISTED}.", *gone]))
    LISTED.write_text("".join(f"{line}\n" for line in now))
