"""What a run did, and which weights it left alone."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from modelkiln.contract import Bundle
from modelkiln.quantize.sites import FLOAT_TYPES, Survey

_PREPARING = ("Cast", "Identity", "Reshape", "Transpose")
_NAMES_SHOWN = 3


@dataclass(frozen=True)
class Report:
    bundle: Bundle
    graph: Path
    bytes_before: int
    bytes_after: int
    found: Survey
    skipped: dict[str, list[str]]

    def __str__(self) -> str:
        linears = {site.matrix for site in self.found.sites if site.is_linear}
        tables = {site.matrix for site in self.found.sites if not site.is_linear}
        heads = {site.matrix for site in self.found.heads}
        roles = {"linear": linears - heads, "head": heads, "embedding": tables}
        kinds = Counter(
            (matrix.bits, " and ".join(role for role in roles if matrix in roles[role]))
            for matrix in self.found.matrices
        )
        lines = [f"{self.graph}: {_size(self.bytes_after)}, from {_size(self.bytes_before)}"]
        for (bits, role), count in sorted(kinds.items()):
            lines.append(f"  {bits} bits: {count} {role} weight{'s' if count > 1 else ''}")
        return "\n".join([*lines, *(f"  skipped {line}" for line in describe(self.skipped))])


def skipped_weights(model: ir.Model, found: Survey) -> dict[str, list[str]]:
    """The names of the float matrices that a rewritten model still holds, by reason."""
    values = [value for graph in model.graphs() for value in graph.initializers.values()]
    values += [node.outputs[0] for node in model.graph.all_nodes() if node.op_type == "Constant"]
    skipped = defaultdict(list)
    for value in values:
        tensor = ir.convenience.get_const_tensor(value)
        if tensor is None or tensor.dtype not in (*FLOAT_TYPES, ir.DataType.DOUBLE):
            continue
        if sum(size > 1 for size in tensor.shape.numpy()) < 2 and value not in found.passed_over:
            continue
        readers = _readers(value)
        if readers and not readers & {"MatMulNBits", "GatherBlockQuantized"}:
            usual = f"read by {', '.join(sorted(readers))}, not as the weight of a linear"
            skipped[found.passed_over.get(value, usual)].append(value.name or "")
    return dict(skipped)


def describe(skipped: dict[str, list[str]]) -> list[str]:
    lines = []
    for reason, names in skipped.items():
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        lines.append(f"{', '.join(names[:_NAMES_SHOWN])}{more}: {reason}")
    return lines


def _readers(value: ir.Value) -> set[str]:
    readers: set[str] = set()
    for node in value.consumers():
        onward = _readers(node.outputs[0]) if node.op_type in _PREPARING else None
        readers |= onward or {node.op_type}
    return readers


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"
