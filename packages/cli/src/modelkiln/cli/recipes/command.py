"""The `make` command."""

import json
from pathlib import Path
from typing import Annotated

import typer

from modelkiln.cli.recipes.targets import ALL, TARGETS
from modelkiln.contract.command import Command
from modelkiln.contract.progress import printable


def make_command(
    recipe: Annotated[Path, typer.Argument(metavar="RECIPE.toml", help="What to make, and how.")],
    target: Annotated[
        str, typer.Argument(metavar="[TARGET]", help=f"Where to stop: {', '.join(TARGETS)}.")
    ] = ALL,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="BUNDLE", help="In place of the recipe's output."),
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="A Hub id or checkpoint folder, in place of the recipe's.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Make a bundle from a recipe, redoing only what has changed.

    Example: modelkiln make examples/recipes/smolvlm.toml
    """
    from modelkiln.cli.recipes.making import make
    from modelkiln.cli.recipes.plan import read_plan

    report = make(read_plan(recipe, model=model, output=output), target)
    print(json.dumps(report.as_json(), indent=2) if as_json else printable(str(report)))


COMMANDS: dict[str, Command] = {"make": make_command}
