"""Finding the nodes that each `--override` names."""

import difflib
import re
from collections.abc import Iterable, Iterator
from functools import cache

import onnx_ir as ir

from modelkiln.contract import InputError
from modelkiln.contract.onnx_weights import MODULE_KEY, find_weight
from modelkiln.quantize.options import Overrides

OVERRIDDEN = "named by --override"

_SIGNS = {"*": ".*", "?": ".", ".": "[./]", "/": "[./]"}


def override_of(overrides: Overrides, nodes: Iterable[ir.Node]) -> str | None:
    """The mode of the last pattern that names one of `nodes`."""
    names = [name for node in nodes for name in _names(node)] if overrides else []
    return next((mode for pattern, mode in reversed(overrides) if _fits(pattern, names)), None)


def kept_float(overrides: Overrides, graph: ir.Graph) -> set[ir.Node]:
    return {node for node in graph.all_nodes() if override_of(overrides, [node]) == "fp32"}


def check_pattern(pattern: str, mode: str, able: list[ir.Node], every: list[ir.Node]) -> None:
    """Refuse a pattern that names none of the nodes that are `able` to take its mode."""
    names = [name for node in able for name in _names(node)]
    if _fits(pattern, names):
        return
    given = f"--override '{pattern}={mode}'"
    if others := sorted({node.op_type for node in every if _fits(pattern, _names(node))}):
        raise InputError(
            f"{given} matches only {', '.join(others[:4])} nodes, none of which has a weight that "
            f"can be stored as {mode}. Name a linear or an embedding that is not on the block list."
        )
    words = {word for name in names for word in (name, *re.split(r"[./]", name))}
    close = difflib.get_close_matches(pattern, sorted(words), n=1)
    hint = f"Did you mean {close[0]!r}?" if close else "Name a module, a node or a weight"
    example = f", such as {names[-1]!r}." if names else "."
    raise InputError(f"{given} matches nothing. {hint}{'' if close else example}")


def _names(node: ir.Node) -> Iterator[str]:
    weights = (weight.source.name for value in node.inputs if (weight := find_weight(value)))
    return filter(None, (node.name, *weights, node.metadata_props.get(MODULE_KEY)))


def _fits(pattern: str, names: Iterable[str]) -> bool:
    return any(map(_compiled(pattern).search, names))


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    """A glob over whole words of a name, so that `layers.1` is not also `layers.12`."""
    parts = re.split(r"(\[!?[\w-]+\])", re.sub(r"\*+", "*", pattern.strip("./") or pattern))
    parts[::2] = ["".join(_SIGNS.get(c, re.escape(c)) for c in part) for part in parts[::2]]
    body = "".join(parts).replace("[!", "[^")
    try:
        return re.compile(rf"(?<![^./]){body}(?![^./])")
    except re.error as error:
        raise InputError(f"--override has the pattern {pattern!r}: {error.msg}.") from error
