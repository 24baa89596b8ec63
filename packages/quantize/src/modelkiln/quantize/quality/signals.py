"""The signal-to-noise ratio of a graph's outputs, and of each layer's result."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from modelkiln.contract import InputError, progress
from modelkiln.quantize.layers import LayerRecord, decibels, squares
from modelkiln.quantize.quality.findings import OUTLYING, Scores, Trace
from modelkiln.quantize.running.decoder import LOGITS
from modelkiln.quantize.running.samples import Runs
from modelkiln.quantize.running.sessions import Array, Feed, Session

_POSITIONS = 256  # about as many of an input are searched for outliers


def compare_outputs(source: Session, result: Session, runs: Runs) -> Scores:
    sums: dict[str, Array] = defaultdict(lambda: np.zeros(2))
    agreements = []
    with progress.stage("Comparing with the source", len(runs)) as advance:
        for feed in runs:
            exact, rounded = (s.run(source.outputs, s.typed(feed)) for s in (source, result))
            for name in source.outputs:
                sums[name] += squares(exact[name], rounded[name])
            scores = exact.get(LOGITS, np.zeros(()))
            if scores.ndim > 1 and scores.shape[-1] > 1 and scores.shape == rounded[LOGITS].shape:
                agreements.append((scores.argmax(-1) == rounded[LOGITS].argmax(-1)).ravel())
            advance(1)
    outputs = {name: decibels(*pair.tolist()) for name, pair in sums.items() if pair.any()}
    if not outputs:
        raise InputError(
            f"On {runs.description}, {source.path.name} gives no float but zero or NaN, so there "
            "is nothing to compare. Give --eval other inputs."
        )
    top1 = float(np.concatenate(agreements).mean()) if agreements else None
    return Scores(runs.description, outputs, top1)


def traced_values(graph: ir.Graph, layers: Sequence[LayerRecord]) -> dict[str, str | None]:
    """The name of each layer's result in the main graph, and of its input if that is rounded."""
    writers = {value.name: node for node in graph for value in node.outputs}
    inputs: dict[str, str | None] = {}
    for layer in layers:
        if (node := writers.get(layer.result)) is not None:
            read = node.inputs[0] if layer.float_option else None
            inputs[layer.result] = None if read is None or read.is_initializer() else read.name
    return inputs


def trace_layers(
    source: Session,
    result: Session,
    feeds: Iterable[tuple[Feed, Feed]],
    layers: Sequence[LayerRecord],
    inputs: dict[str, str | None],
) -> Trace:
    """Both sessions expose `traced_values`. A layer's error includes that of all before it."""
    written = {value.name for node in result.model.graph for value in node.outputs}
    names = [name for name in inputs if name in written]
    if not names:
        return Trace()
    wanted = {*names, *filter(None, inputs.values())} - source.inputs.keys()
    sums: dict[LayerRecord, Array] = defaultdict(lambda: np.zeros(2))
    sizes: dict[LayerRecord, Array] = {}
    with progress.stage("Tracing the layers"):
        for own, other in feeds:
            exact, rounded = own | source.run(sorted(wanted), own), result.run(names, other)
            for layer in layers:
                if layer.result not in rounded:
                    continue
                sums[layer] += squares(exact[layer.result], _unscaled(layer, rounded[layer.result]))
                if (read := inputs[layer.result]) is not None:
                    sizes[layer] = sizes.get(layer, 0) + _sizes(exact[read], layer.channel_axis)
    usual = {layer: float(np.median(each)) for layer, each in sizes.items()}
    outliers = {layer: float(sizes[layer].max()) / size for layer, size in usual.items() if size}
    return Trace(
        {layer: decibels(*pair.tolist()) for layer, pair in sums.items() if pair.any()},
        {layer: ratio for layer, ratio in outliers.items() if ratio >= OUTLYING},
    )


def _unscaled(layer: LayerRecord, values: Array) -> Array:
    if layer.result_scales is None:
        return values
    channels_last = np.moveaxis(values, layer.channel_axis, -1) / layer.result_scales
    return np.moveaxis(channels_last, -1, layer.channel_axis)


def _sizes(values: Array, axis: int) -> Array:
    """Each channel's size at many positions, and not at a few, such as a text's first token."""
    rows = np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis])
    rows = np.abs(rows[:: len(rows) // _POSITIONS | 1].astype(np.float32))
    return np.asarray(np.quantile(rows, 0.75, axis=0) if len(rows) else rows.sum(0))
