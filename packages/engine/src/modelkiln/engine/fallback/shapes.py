"""The range of input shapes that TensorRT compiles a decoder for.

There is one range for prompts and answers together: onnxruntime builds several if asked, but runs
only the first. Its usual shape is that of an answer's steps, which take most of the time.
"""

from typing import Any

import onnx_ir as ir

from modelkiln.contract.onnx_feeds import port_of
from modelkiln.contract.providers import Shapes
from modelkiln.engine.fallback.signature import BRANCH, EMBEDS, IDS, Signature
from modelkiln.engine.graphs.shapes import open_inputs
from modelkiln.engine.limits import Limits
from modelkiln.engine.scheduler import step_rows

TRIED_ROWS, TRIED_PAST = 2, 3  # the most that `build` runs, whatever the limits


def decoder_shapes(
    graph: ir.Graph, config: dict[str, Any], source: str, limits: Limits, long_rope_after: int
) -> Shapes:
    inputs = [port_of(value) for value in graph.inputs if not value.is_initializer()]
    signature = Signature(inputs, list(map(port_of, graph.outputs)), config, source)
    capacity, rows = limits.max_kv_cache_capacity, limits.max_input_len
    if BRANCH not in signature:  # otherwise it takes a prompt only whole
        rows = min(rows, step_rows(limits))
    if long_rope_after < capacity:  # a sequence that passes it is read again, in one step
        rows = max(rows, long_rope_after + 1)
    # TensorRT wants each of the three to be a call that could be made.
    calls = (1, 0), (1, capacity // 2), (max(rows, TRIED_ROWS), max(capacity - 1, TRIED_PAST))
    names = [value.name or "" for value in open_inputs(graph)]
    return {name: [signature.shape(name, *call) for call in calls] for name in names}


def most_rows(shapes: Shapes) -> int | None:
    """The tokens that one step may have."""
    for name, axis in ((IDS, -1), (EMBEDS, -2)):
        if name in shapes:
            return shapes[name][2][axis]
    return None
