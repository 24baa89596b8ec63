"""A recipe that has been read, and checked as far as it can be before any download."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelkiln.cli.recipes.schema import Export, Part, Quantize, Recipe
from modelkiln.cli.recipes.targets import QUANTIZE, SLIM
from modelkiln.contract import InputError
from modelkiln.contract.bundle import FIVE_PARTS, UNQUANTIZED
from modelkiln.contract.toml_document import Document, Keys
from modelkiln.export.options import ExportOptions
from modelkiln.quantize.modes import MODES
from modelkiln.quantize.options import listed, read_options
from modelkiln.quantize.settings import Settings, takes

_KEYS = [name for name in Quantize.model_fields if name != "modes"]
_PATHS = ("inputs", "calibration", "evaluate", "so_library")


@dataclass(frozen=True)
class Plan:
    document: Document
    recipe: Recipe
    model: str  # a Hub id, or the path of a folder
    output: Path

    def part(self, name: str) -> Part:
        return self.recipe.parts.get(name, Part()).over(self.recipe)

    def path(self, name: str) -> Path:
        return _beside(self.document.path, name)

    def check_parts(self, exported: Collection[str]) -> None:
        for name in self.recipe.parts:
            if name not in exported:
                raise InputError(
                    f"{self.document.place(('parts', name))} is not a part of {self.model}, "
                    f"which has: {', '.join(exported)}."
                )

    def quantizing(self, table: Quantize, mode: str) -> Settings:
        """Those of the table's settings that `mode` takes."""
        taken = (key for key in _KEYS if takes(mode, key, _bearing(mode, table)))
        return Settings.checked(mode, **self.options(table, taken))

    def options(self, table: Quantize, keys: Iterable[str]) -> dict[str, Any]:
        """As quantize takes them."""
        values = {key: getattr(table, key) for key in keys}
        paths = (key for key in _PATHS if isinstance(values.get(key), str))
        return values | {key: self.path(values[key]) for key in paths}


def read_plan(path: Path, *, model: str | None = None, output: Path | None = None) -> Plan:
    """`model` and `output` take the place of the recipe's own."""
    document = Document.read(path)
    recipe = document.parse(Recipe)
    if model is None:
        # Whatever could not be a Hub id is a path, even if there is nothing at it.
        folder = _beside(path, recipe.model)
        is_path = recipe.model.startswith((".", "~", "/")) or recipe.model.count("/") > 1
        model = str(folder.absolute()) if is_path or folder.is_dir() else recipe.model
    output = output or _beside(path, recipe.output or f"build/{path.stem}")
    plan = Plan(document, recipe, model, output)
    _check_export(plan)
    _check_scope(plan, (), recipe, [recipe, *map(plan.part, recipe.parts)])
    for name, part in recipe.parts.items():
        _check_scope(plan, ("parts", name), part, [plan.part(name)])
    return plan


def fixed_sizes(table: Export) -> dict[str, Any]:
    """The settings of the five parts that the recipe gives."""
    sizes = table.model_dump(exclude={"revision", "dialect", "layout", "trace"}, exclude_none=True)
    return {name: tuple(size) if isinstance(size, list) else size for name, size in sizes.items()}


def _beside(recipe: Path, name: str) -> Path:
    return recipe.parent / os.path.expanduser(name)  # noqa: PTH111 - pathlib's raises on ~nobody


def _check_export(plan: Plan) -> None:
    table = plan.recipe.export
    with _at(plan, "export"):
        ExportOptions(table.dialect, table.layout, **fixed_sizes(table))
    for name in plan.recipe.parts:
        if (name in FIVE_PARTS) != (table.layout == "parts"):
            with _at(plan, "parts", name):
                raise InputError(f"export.layout is {table.layout!r}, which has no such part.")


def _check_scope(plan: Plan, keys: Keys, written: Part, heirs: list[Part]) -> None:
    """Refuse a setting of `written` that is wrong for, or lost on, the parts that it reaches."""
    for stage in heirs[0].skip if keys else ():
        if stage.replace("-", "_") in written.model_fields_set:
            with _at(plan, *keys, stage):
                raise InputError(f"the part skips {stage}. Take it out of `skip`, or drop this.")
    for stage, table in ((SLIM, written.slim), (QUANTIZE, written.quantize)):
        if table.inputs and not plan.path(table.inputs).is_file():
            with _at(plan, *keys, stage, "inputs"):
                raise InputError(f"there is no file {plan.path(table.inputs)}.")
    if not heirs[0].slim.compare:
        for key in written.slim.model_fields_set & {"inputs", "shape", "tolerance"}:
            with _at(plan, *keys, SLIM, key):
                raise InputError("it has no use with `compare = false`.")
    _check_quantize(plan, (*keys, QUANTIZE), written.quantize, [part.quantize for part in heirs])


def _check_quantize(plan: Plan, keys: Keys, written: Quantize, heirs: list[Quantize]) -> None:
    places = {
        key: (*keys, Quantize.model_fields[key].alias or key)
        for key in sorted(written.model_fields_set - {"modes"})
        if getattr(written, key) not in (getattr(Quantize(), key), getattr(Settings(""), key))
    }
    for key, place in places.items():
        with _at(plan, *place):
            read_options(plan.options(written, [key]))
    uses = [(mode, table) for table in heirs for mode in table.modes if mode != UNQUANTIZED]
    for key, place in places.items():
        if not any(takes(mode, key, _bearing(mode, table)) for mode, table in uses):
            others = [mode for mode in MODES if takes(mode, key)]
            others += ["method gptq", "target-size"] * (key == "calibration")
            modes = ", ".join(dict.fromkeys(mode for table in heirs for mode in table.modes))
            with _at(plan, *place):
                raise InputError(f"it is for {listed(others)}, but the modes are {modes}.")
    # Where there are parts, they may supply what the recipe's own table lacks.
    for mode, table in uses if len(heirs) == 1 else ():
        with _at(plan, *keys):
            plan.quantizing(table, mode)


def _bearing(mode: str, table: Quantize) -> Settings:
    """The settings that decide which others a mode takes."""
    deciding = table.model_dump(include={"method", "overrides", "target_size"})
    return Settings(mode, **read_options(deciding))


@contextmanager
def _at(plan: Plan, *keys: str | int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise type(error)(f"{plan.document.place(keys)}: {error}") from error
