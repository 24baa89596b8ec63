"""`modelkiln inspect`: an engine's limits, memory and plan, without loading it."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import typer

from modelkiln.contract import progress
from modelkiln.contract.manifest import Manifest
from modelkiln.contract.memory import memory_budget
from modelkiln.engine.descriptions import describe
from modelkiln.engine.folders import DRAFT, Role, read_role
from modelkiln.engine.footprint import Needs, size_text
from modelkiln.engine.plan import Op
from modelkiln.engine.request import ONNXRUNTIME

Report = dict[str, Any]


def inspect_command(
    engine: Annotated[Path, typer.Argument(metavar="ENGINE", help="The engine's folder.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show an engine's limits, the memory that it needs at full capacity, and its plan.

    Example: modelkiln inspect smol-engine
    """
    report = inspect_engine(engine)
    print(json.dumps(report, indent=2) if as_json else progress.printable("\n".join(_text(report))))


def inspect_engine(folder: Path) -> Report:
    manifest = Manifest.read(folder, "engine")
    manifest.check_sizes(folder)
    options = manifest.options
    base, draft = (read_role(folder, manifest, draft) for draft in (False, True))
    roles = [role for role in (base, draft) if role]
    limits = asdict(roles[0].plan.limits) if roles else {}
    if base and draft:
        limits["max_draft_tree_size"] = draft.plan.limits.max_draft_tree_size
    settings = {n: v for n, v in options.items() if n not in limits and not isinstance(v, dict)}
    in_graph = options.get("backend") == ONNXRUNTIME
    return {
        "path": str(folder),
        "options": settings | ({DRAFT: True} if DRAFT in options else {}),
        "source": manifest.source,
        "limits": limits or None,
        "memory": _memory(roles) if roles else None,
        "plan": None if base is None or in_graph else list(map(_operation, base.plan.ops)),
        "draft_plan": draft and list(map(_operation, draft.plan.ops)),
        "files": {name: record.size for name, record in manifest.files.items()},
    }


def _memory(roles: list[Role]) -> Report:
    """A draft runs within its base's limits."""
    whole = sum((role.needs for role in roles), Needs(0)).at(roles[0].plan.limits)
    sizes = whole._asdict() | {"total": whole.total, "machine": memory_budget()}
    return {f"{name}_bytes": size for name, size in sizes.items()}


def _operation(op: Op) -> Report:
    return {
        "kind": op.kind,
        "description": describe(op),
        "modules": list(op.modules),
        "weight_bytes": op.matrix_bytes,
        "ends_layer": op.layer or None,
        "nodes": list(op.nodes),
    }


def _text(report: Report) -> Iterator[str]:
    yield f"Engine {report['path']}"
    yield from _table({name: _shown(value) for name, value in report["options"].items()})
    if report["limits"]:
        yield "\nLimits"
        yield from _table({name: f"{value:,}" for name, value in report["limits"].items()})
    if memory := report["memory"]:
        yield "\nMemory at full capacity"
        sizes = {name.removesuffix("_bytes"): size_text(size) for name, size in memory.items()}
        verdict = "too little" if memory["total_bytes"] > memory["machine_bytes"] else "enough"
        sizes["this machine"] = f"{sizes.pop('machine')}, which is {verdict}"
        yield from _table(sizes)
    for title, ops in (("Plan", report["plan"]), ("Draft's plan", report["draft_plan"])):
        if ops:
            yield f"\n{title}: {len(ops):,} operations"
            yield from _plan_text(ops)
    if not report["plan"]:
        yield "\nFiles"
        yield from _table({name: size_text(size) for name, size in report["files"].items()})


def _shown(value: object) -> str:
    return ("yes" if value else "no") if isinstance(value, bool) else str(value)


def _table(rows: dict[str, str]) -> Iterator[str]:
    width = max(map(len, rows), default=0)
    return (f"  {name:<{width}}  {value}" for name, value in rows.items())


def _plan_text(ops: list[Report]) -> Iterator[str]:
    """Layers that are alike are shown once. With their nodes' names, none are."""
    layers: list[list[Report]] = [[]]
    for op in ops:
        layers[-1].append(op)
        if op["ends_layer"] or op["kind"] == "embed":
            layers.append([])
    for lines, alike in groupby(layers, key=_lines):
        names = [layer[-1]["ends_layer"] for layer in alike if layer]
        if names and names[0]:
            yield f"  {names[0]}" + (f" to {names[-1]}, each" if len(names) > 1 else "")
        yield from (("    " if names[0] else "  ") + line for line in lines)


def _lines(layer: list[Report]) -> list[str]:
    return [
        line for op in layer for line in (op["description"], *(f"    {n}" for n in op["nodes"]))
    ]
