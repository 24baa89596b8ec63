"""What a run did, and which weights it left alone."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from modelkiln.contract import Bundle
from modelkiln.contract.bundle import graph_name
from modelkiln.quantize.half.conversion import Converted
from modelkiln.quantize.settings import MODES, Settings
from modelkiln.quantize.sites import FLOAT_TYPES, Survey, holds_scales

_PREPARING = ("Cast", "Identity", "Reshape", "Transpose")
_NAMES_SHOWN = 3


@dataclass(frozen=True)
class Outcome:
    """What became of one part."""

    settings: Settings
    bytes_before: int
    bytes_after: int
    weights: list[dict[str, Any]]  # from `count_weights`
    skipped: dict[str, list[str]]
    converted: Converted | None
    gap: str | None  # why not every activation was measured

    @property
    def had_work(self) -> bool:
        return bool(
            self.weights or (self.converted and (self.converted.nodes or self.converted.kept))
        )

    @property
    def record(self) -> dict[str, Any]:
        """For the manifest."""
        settings, record = self.settings, dict[str, Any]()
        if MODES[settings.mode].bits is not None:
            record |= {"method": settings.method, "head_bits": settings.head_bits}
        record["skipped"] = self.skipped
        if settings.op_block_list:
            record["op_block_list"] = list(settings.op_block_list)
        if self.converted is not None:
            record |= {
                "fp16_cache": settings.fp16_cache,
                "fp16_nodes": self.converted.nodes,
                "kept_fp32": self.converted.kept,
                "not_measured": self.gap,
            }
        return record

    def lines(self) -> Iterator[str]:
        if not self.had_work:
            yield "nothing to quantize: carried over as it is"
        for entry in self.weights:
            plural = "s" if entry["count"] > 1 else ""
            yield f"{entry['bits']} bits: {entry['count']} {entry['role']} weight{plural}"
        yield from (f"skipped {line}" for line in describe(self.skipped))
        if self.converted is None or not self.had_work:
            return
        yield f"float16: {self.converted.nodes} node{'' if self.converted.nodes == 1 else 's'}"
        for reason, counts in self.converted.kept.items():
            nodes = [f"{count} {op_type}" for op_type, count in counts.items()]
            yield f"kept in float32 {_some(nodes, 'more types')}: {reason}"
        if self.gap:
            yield (
                f"not every activation was measured, so one may overflow ({self.gap}). "
                "Check the result with `modelkiln verify`, or give real --inputs."
            )


@dataclass(frozen=True)
class Report:
    bundle: Bundle
    mode: str
    parts: dict[str, Outcome]
    others: list[str]  # the source's graphs that are converted only when named

    def __str__(self) -> str:
        lines = []
        for part, outcome in self.parts.items():
            sizes = f"{_size(outcome.bytes_after)}, from {_size(outcome.bytes_before)}"
            lines += [f"{self._graph(part)}: {sizes}", *(f"  {line}" for line in outcome.lines())]
        if self.others:
            lines.append(f"Not converted: {', '.join(self.others)}. Name each with --part.")
        return "\n".join(lines)

    def as_json(self) -> dict[str, Any]:
        parts = {
            part: {
                "graph": str(self._graph(part)),
                "bytes_before": outcome.bytes_before,
                "bytes_after": outcome.bytes_after,
                "carried_over": not outcome.had_work,
                "weights": outcome.weights,
                **outcome.record,
            }
            for part, outcome in self.parts.items()
        }
        return {
            "bundle": str(self.bundle.path),
            "mode": self.mode,
            "parts": parts,
            "not_converted": self.others,
        }

    def _graph(self, part: str) -> Path:
        return self.bundle.path / graph_name(self.mode, part)


def count_weights(found: Survey) -> list[dict[str, Any]]:
    """The number of quantized matrices of each width and role."""
    linears = {site.matrix for site in found.sites if site.is_linear}
    tables = {site.matrix for site in found.sites if not site.is_linear}
    heads = {site.matrix for site in found.heads}
    roles = {"linear": linears - heads, "head": heads, "embedding": tables}
    kinds = Counter(
        (matrix.bits, " and ".join(role for role in roles if matrix in roles[role]))
        for matrix in found.matrices
    )
    return [{"bits": bits, "role": role, "count": n} for (bits, role), n in sorted(kinds.items())]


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
        if readers and not any(map(_is_quantized, readers)):
            types = sorted({node.op_type for node in readers})
            usual = f"read by {', '.join(types)}, not as the weight of a linear"
            skipped[found.passed_over.get(value, usual)].append(value.name or "")
    return dict(skipped)


def describe(skipped: dict[str, list[str]]) -> list[str]:
    return [f"{_some(names, 'more')}: {reason}" for reason, names in skipped.items()]


def _some(names: list[str], others: str) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} {others}" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def _is_quantized(node: ir.Node) -> bool:
    fused = node.op_type in ("MatMulNBits", "GatherBlockQuantized")
    return fused or (node.op_type == "Gather" and holds_scales(node))


def _readers(value: ir.Value) -> set[ir.Node]:
    readers: set[ir.Node] = set()
    for node in value.consumers():
        onward = _readers(node.outputs[0]) if node.op_type in _PREPARING else None
        readers |= onward or {node}
    return readers


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"
