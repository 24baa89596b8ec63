"""One part in one mode: what each step of a run is given, and what it leaves for the report."""

from concurrent.futures import Executor
from dataclasses import dataclass, field

import onnx_ir as ir

from modelkiln.quantize.editing import Editor
from modelkiln.quantize.half.conversion import Converted
from modelkiln.quantize.half.inputs import Samples
from modelkiln.quantize.layers import LayerRecord
from modelkiln.quantize.settings import Settings
from modelkiln.quantize.sites import Survey, Tables
from modelkiln.quantize.source import Part, Source


@dataclass(frozen=True)
class Static:
    """What static int8 did."""

    layers: list[LayerRecord]
    others: dict[str, int]  # the nodes without weights that compute in int8, by type
    activations: int
    calibration: str
    passed_over: dict[ir.Value, str]


@dataclass
class Job:
    settings: Settings
    source: Source
    name: str
    part: Part  # the job uses up its model
    tables: Tables
    samples: Samples
    pool: Executor
    editor: Editor

    found: Survey = field(default_factory=Survey)
    kept: set[ir.Node] = field(default_factory=set)  # that an override leaves in float32
    skipped: dict[str, list[str]] = field(default_factory=dict)
    converted: Converted | None = None
    gap: str | None = None  # why not every activation was measured
    fused: list[str] = field(default_factory=list)  # weights of LSTM and Attention, at 8 bits
    static: Static | None = None
