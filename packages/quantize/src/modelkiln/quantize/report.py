"""What a run did, what that cost, and which weights it left alone."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modelkiln.contract import Bundle
from modelkiln.quantize.floats import skipped_weights
from modelkiln.quantize.half.conversion import Converted
from modelkiln.quantize.job import Job
from modelkiln.quantize.layers import LayerRecord, counted, overall_sqnr, percent, relative_error
from modelkiln.quantize.modes import BLOCKS, BNB4, MODES
from modelkiln.quantize.options import OF_WEIGHTS
from modelkiln.quantize.quality.findings import Quality
from modelkiln.quantize.settings import Settings
from modelkiln.quantize.sites import Survey
from modelkiln.quantize.weight_errors import layer_records

_NAMES_SHOWN = 3
# The settings that a manifest has where they were given.
_RECORDED = (*OF_WEIGHTS, "target_size")


@dataclass(frozen=True)
class Outcome:
    """What became of one part."""

    settings: Settings
    bytes_before: int
    bytes_after: int
    layers: list[LayerRecord]
    skipped: dict[str, list[str]]  # the names of weights, by reason
    converted: Converted | None
    gap: str | None  # why not every activation was measured
    activations: int = 0  # these three are of static int8
    integer_nodes: Mapping[str, int] = field(default_factory=dict)  # without weights, by type
    calibration: str | None = None
    quality: Quality | None = None

    @classmethod
    def of(cls, job: Job, bytes_after: int) -> "Outcome":
        """Of a job whose graph is saved."""
        head = (job.settings, job.part.size, bytes_after, layer_records(job))
        if (static := job.static) is None:
            return cls(*head, job.skipped, job.converted, job.gap)
        skipped = skipped_weights(job.editor.model, Survey(passed_over=static.passed_over))
        return cls(
            *head, skipped, None, None, static.activations, static.others, static.calibration
        )

    @property
    def had_work(self) -> bool:
        converted = self.converted and (self.converted.nodes or self.converted.kept)
        return bool(self.layers or self.activations or converted)

    @property
    def sizes(self) -> str:
        return f"{_size(self.bytes_after)}, from {_size(self.bytes_before)}"

    @property
    def weights(self) -> list[dict[str, Any]]:
        """The number of each width and role. A conversion to float16 is counted in nodes."""
        counted_layers = (one for one in self.layers if one.bits < 16 or self.converted is None)
        kinds = Counter((layer.bits, layer.role) for layer in counted_layers)
        return [
            {"bits": bits, "role": role, "count": n} for (bits, role), n in sorted(kinds.items())
        ]

    @property
    def record(self) -> dict[str, Any]:
        """For the manifest."""
        settings, record = self.settings, dict[str, Any]()
        if MODES[settings.mode].scheme in (BLOCKS, BNB4):
            record["method"] = settings.method
            if settings.target_size is None:  # which chooses the head's width itself
                record["head_bits"] = settings.head_bits
        record["skipped"] = self.skipped
        if settings.op_block_list:
            record["op_block_list"] = list(settings.op_block_list)
        if settings.overrides:
            record["overrides"] = [f"{pattern}={mode}" for pattern, mode in settings.overrides]
        record |= {key: given for key in _RECORDED if (given := getattr(settings, key)) is not None}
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
            yield f"{entry['bits']} bits: {counted(entry['count'], entry['role'] + ' weight')}"
        if self.activations:
            nodes = ", ".join(f"{count} {op_type}" for op_type, count in self.integer_nodes.items())
            also = f", and the work of {nodes}" if nodes else ""
            yield f"8 bits: {counted(self.activations, 'activation')}{also}"
            yield f"calibrated on {self.calibration}"
        yield from (f"skipped {line}" for line in describe(self.skipped))
        if self.converted is not None and self.had_work:
            yield from _conversion_lines(self.converted, self.gap)
        if self.layers:
            sqnr, worst = overall_sqnr(self.layers), min(self.layers, key=lambda one: one.sqnr)
            most = f", at most {percent(relative_error(worst.sqnr))} in {worst.name}"
            overall = f"{percent(relative_error(sqnr))} (SQNR {sqnr:.1f} dB)"
            yield f"weight error: {overall}{most * (len(self.layers) > 1)}"
        if self.quality is not None:
            yield from self.quality.lines()

    def as_json(self, graph: Path) -> dict[str, Any]:
        found = {
            "graph": str(graph),
            "bytes_before": self.bytes_before,
            "bytes_after": self.bytes_after,
            "carried_over": not self.had_work,
            "weights": self.weights,
            **self.record,
            "weight_error": None,
        }
        if self.layers:
            sqnr = overall_sqnr(self.layers)
            found |= {"weight_error": relative_error(sqnr), "weight_sqnr_db": sqnr}
        if self.activations:
            found["activations"] = self.activations
            found |= {"integer_nodes": self.integer_nodes, "calibration": self.calibration}
        layers = {layer: layer.as_json() for layer in self.layers}
        if self.quality is not None:
            found["eval"] = self.quality.as_json() | {"page": str(page_of(graph))}
            for layer, sqnr in self.quality.trace.sqnr.items():
                layers[layer]["result_sqnr_db"] = sqnr
            for layer, ratio in self.quality.trace.outliers.items():
                layers[layer]["input_outlier"] = ratio
        return found | {"layers": list(layers.values())}


@dataclass(frozen=True)
class Report:
    bundle: Bundle
    mode: str
    parts: dict[str, Outcome]
    others: list[str]  # the source's graphs that are converted only when named

    def __str__(self) -> str:
        lines = []
        for part, outcome in self.parts.items():
            graph = self._graph(part)
            lines += [f"{graph}: {outcome.sizes}", *(f"  {line}" for line in outcome.lines())]
            if outcome.quality is not None:
                lines.append(f"  error per layer: {page_of(graph)}")
        if self.others:
            lines.append(f"Not converted: {', '.join(self.others)}. Name each with --part.")
        return "\n".join(lines)

    def as_json(self) -> dict[str, Any]:
        return {
            "bundle": str(self.bundle.path),
            "mode": self.mode,
            "parts": {part: one.as_json(self._graph(part)) for part, one in self.parts.items()},
            "not_converted": self.others,
        }

    def _graph(self, part: str) -> Path:
        return self.bundle.parts[part][self.mode]


def page_of(graph: Path) -> Path:
    """Its name starts with the graph's, so the two are replaced together."""
    return graph.with_name(f"{graph.name}.html")


def describe(skipped: dict[str, list[str]]) -> list[str]:
    return [f"{_some(names, 'more')}: {reason}" for reason, names in skipped.items()]


def _conversion_lines(converted: Converted, gap: str | None) -> Iterator[str]:
    yield f"float16: {converted.nodes} node{'' if converted.nodes == 1 else 's'}"
    for reason, counts in converted.kept.items():
        nodes = [f"{count} {op_type}" for op_type, count in counts.items()]
        yield f"kept in float32 {_some(nodes, 'more types')}: {reason}"
    if gap:
        yield (
            f"not every activation was measured, so one may overflow ({gap}). "
            "Check the result with `modelkiln verify`, or give real --inputs."
        )


def _some(names: list[str], others: str) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} {others}" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"
