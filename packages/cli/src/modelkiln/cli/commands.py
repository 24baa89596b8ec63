"""The `modelkiln` command: the stages' own commands, and `run`."""

import sys
from importlib import import_module
from typing import Annotated

import typer

from modelkiln.contract.command import Command, make_app, summary

_DESCRIPTION = """From a Hugging Face checkpoint to text, on native CPU or GPU kernels.

Example: modelkiln run HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?"
"""

# Each command, and the module whose COMMANDS has it. Only the one in use is imported.
_COMMANDS = {
    "run": "modelkiln.cli.run",
    "export": "modelkiln.export.commands",
    "quantize": "modelkiln.quantize.commands",
    "build": "modelkiln.engine.commands",
    "generate": "modelkiln.engine.commands",
    "serve": "modelkiln.cli.serve",
    "exec": "modelkiln.engine.commands",
    "inspect": "modelkiln.engine.commands",
    "bench": "modelkiln.engine.commands",
    "train-draft": "modelkiln.export.commands",
    "make": "modelkiln.cli.recipes.command",
    "verify": "modelkiln.cli.verify.command",
    "doctor": "modelkiln.cli.doctor.command",
    "cache": "modelkiln.cli.cache.command",
}
# Each group, and the module whose DESCRIPTION and COMMANDS make it.
_GROUPS = {"graph": "modelkiln.export.passes.commands", "native": "modelkiln.nativebuild.commands"}


def main() -> None:
    match sys.argv[1:]:
        case [name, *arguments] if name in _COMMANDS:
            app = make_app(_DESCRIPTION, {name: _command(name)})
            app(arguments, prog_name=f"modelkiln {name}")
        case [name, *arguments] if name in _GROUPS:
            _group(name)(arguments, prog_name=f"modelkiln {name}")
        case _:
            _whole_app()(prog_name="modelkiln")


def _command(name: str) -> Command:
    command: Command = import_module(_COMMANDS[name]).COMMANDS[name]
    return command


def _group(name: str) -> typer.Typer:
    module = import_module(_GROUPS[name])
    return make_app(module.DESCRIPTION, module.COMMANDS)


def _whole_app() -> typer.Typer:
    app = make_app(_DESCRIPTION, {name: _command(name) for name in _COMMANDS})
    app.callback()(_root)
    for name in _GROUPS:
        group = _group(name)
        app.add_typer(group, name=name, short_help=summary(group.info.help or ""))
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"modelkiln {version('modelkiln')}")
        raise typer.Exit


def _root(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Holds the options that come before a command."""
