"""A recipe that has been read, and checked as far as it can be before any download."""

import os
from collections.abc import Collection, Iterator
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
from modelkiln.quantize.settings import MODES, Settings

_KEYS = [name for name in Quantize.model_fields if name != "modes"]
_EVERY_MODE = ("method", "op_block_list")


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
        taken = {name: getattr(table if _takes(mode, name) else Quantize(), name) for name in _KEYS}
        inputs = taken.pop("inputs")
        return Settings.checked(mode, threads=None, inputs=inputs and self.path(inputs), **taken)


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


def _takes(mode: str, key: str) -> bool:
    if mode == UNQUANTIZED:
        return False
    if key == "head_bits":
        return len(MODES[mode].head_bits) > 1
    return key in _EVERY_MODE or MODES[mode].half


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
    modes = list(dict.fromkeys(mode for part in heirs for mode in part.quantize.modes))
    for key in sorted(written.quantize.model_fields_set - {"modes"}):
        value = getattr(written.quantize, key)
        with _at(plan, *keys, QUANTIZE, key.replace("_", "-")):
            takers = [mode for mode in modes if _takes(mode, key)]
            if not takers and value != getattr(Quantize(), key):
                others = " and ".join(mode for mode in MODES if _takes(mode, key))
                raise InputError(f"it is for {others}, but the modes are {', '.join(modes)}.")
            for mode in takers:
                plan.quantizing(Quantize().model_copy(update={key: value}), mode)


@contextmanager
def _at(plan: Plan, *keys: str | int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise type(error)(f"{plan.document.place(keys)}: {error}") from error
