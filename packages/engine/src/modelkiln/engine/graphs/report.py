"""What `exec` prints and saves."""

import math
import statistics
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln.contract.errors import OutputError
from modelkiln.contract.output import staged_file
from modelkiln.contract.progress import printable
from modelkiln.engine.graphs.running import Result

_VALUES, _LINES, _KINDS = 8, 8, 6  # shown of a tensor, of inputs and of outputs, and of operators
_MARK = b"Outputs of modelkiln exec"  # the archive's comment
_RUNTIME = "onnxruntime"


def describe(result: Result) -> dict[str, Any]:
    """The report as JSON."""
    first, *later = result.run_seconds
    return {
        "model": str(result.job.path),
        "runner": result.runner,
        "so_library": None if result.library is None else str(result.library),
        "inputs": {
            name: _kind(array) | {"given": name in result.job.given}
            for name, array in result.feed.items()
        },
        "outputs": {name: _kind(a) | _values(a) for name, a in _tensors(result.outputs)},
        "seconds": {
            "load": result.load_seconds,
            "first_run": first,
            "later_runs": later,
            "functions": result.function_seconds,
        },
        "segments": result.segments,
        "providers": {name: dict(kinds) for name, kinds in result.shares.items()},
        "nodes": [asdict(one) for one in result.placement],
    }


def render(report: Mapping[str, Any], each_node: bool) -> str:
    inputs = [
        f"input {name}: {one['dtype']} {one['shape']}{'' if one['given'] else ', filled in'}"
        for name, one in report["inputs"].items()
    ]
    outputs = [_output(name, one) for name, one in report["outputs"].items()]
    library = f" with {report['so_library']}" if report["so_library"] else ""
    lines = [f"{report['model']} on {report['runner']}{library}"]
    for kind, listed in (("inputs", inputs), ("outputs", outputs)):
        lines += listed[:_LINES]
        if len(listed) > _LINES:
            lines.append(f"and {len(listed) - _LINES} more {kind}; --json lists all")
    seconds = report["seconds"]
    lines.append(f"load {_time(seconds['load'])}, run {_time(seconds['first_run'])}")
    if later := seconds["later_runs"]:
        lines[-1] += f", then {_time(statistics.median(later))} (median of {len(later)})"
    lines += _places(report)
    for node in report["nodes"] if each_node else ():
        lines.append(f"{node['node']} ({node['operator']}): {node['function'] or _RUNTIME}")
    return printable("\n".join(lines))


def check_replaceable(path: Path) -> None:
    if not path.exists():
        return
    if path.is_file() and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if archive.comment == _MARK:
                return
    raise OutputError(f"{path} exists, and exec did not write it. Choose another name.")


def save_outputs(path: Path, outputs: Mapping[str, Any]) -> None:
    """As numpy.savez does, which cannot take an output called `file`."""
    with staged_file(path) as staged, zipfile.ZipFile(staged, "x") as archive:
        archive.comment = _MARK
        for name, array in _tensors(outputs):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                plain = array.astype(str) if array.dtype == object else array
                np.lib.format.write_array(file, plain, allow_pickle=False)


def _tensors(outputs: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A sequence's or a map's members are `name.0` and `name.key`. An empty optional has none."""
    for name, value in outputs.items():
        if isinstance(value, list | dict):
            members = value if isinstance(value, dict) else dict(enumerate(value))
            yield from _tensors(members, f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name}", np.asarray(value)


def _kind(array: Any) -> dict[str, Any]:
    dtype = "string" if array.dtype.kind in "OU" else array.dtype.name
    return {"dtype": dtype, "shape": list(array.shape)}


def _values(array: Any) -> dict[str, Any]:
    """JSON has no NaN or infinity, so they are text, and the statistics leave them out."""
    first = array.ravel()[:_VALUES].tolist()
    found: dict[str, Any] = {
        "first": [str(x) if isinstance(x, float) and not math.isfinite(x) else x for x in first]
    }
    if array.dtype.kind in "biuf":
        finite = array[np.isfinite(array)]
        found["not_finite"] = array.size - finite.size
        if finite.size:
            found |= {"min": finite.min().item(), "max": finite.max().item()}
            found["mean"] = float(finite.mean(dtype=np.float64))
    return found


def _output(name: str, one: Mapping[str, Any]) -> str:
    line, count = f"output {name}: {one['dtype']} {one['shape']}", math.prod(one["shape"])
    if "mean" in one:
        line += "".join(f", {key} {_number(one[key])}" for key in ("min", "max", "mean"))
    if one.get("not_finite"):
        line += f", {one['not_finite']:,} NaN or infinite"
    values = [*map(_number, one["first"]), *["..."] * (count > _VALUES)]
    return f"{line}\n  {' '.join(values)}" if values else line


def _places(report: Mapping[str, Any]) -> Iterator[str]:
    places: dict[str, Counter[str]] = defaultdict(Counter)
    for node in report["nodes"]:
        places[node["function"] or _RUNTIME][node["operator"]] += 1
    for place, counts in sorted(places.items(), key=lambda item: (item[0] == _RUNTIME, item[0])):
        if (seconds := report["seconds"]["functions"].get(place)) is not None:
            segments = report["segments"] if place == _RUNTIME else 0
            place += f", {_time(seconds)}" + (f" in {segments:,} segments" if segments > 1 else "")
        yield f"{place}: {_kinds(counts)}"
    for provider, kinds in report["providers"].items():
        yield f"  {provider}: {_kinds(Counter(kinds))}"
    declined = Counter((one["operator"], one["reason"]) for one in report["nodes"] if one["reason"])
    for (operator, reason), count in declined.most_common(_LINES):
        yield f"declined {count:,} {operator}: {reason}"


def _kinds(counts: Counter[str]) -> str:
    kinds = [f"{count:,} {operator}" for operator, count in counts.most_common(_KINDS)]
    if others := sum(count for _, count in counts.most_common()[_KINDS:]):
        kinds.append(f"{others:,} more")
    return ", ".join(kinds)


def _number(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"
