"""Scaling each linear's columns, and undoing that in the norm or the linear before it."""

import base64
import json
from concurrent.futures import Executor
from typing import Any

import numpy as np
import numpy.typing as npt

from modelkiln.contract import progress
from modelkiln.quantize.channels import Link, find_links
from modelkiln.quantize.editing import Editor
from modelkiln.quantize.estimates import Estimates, Power
from modelkiln.quantize.sites import Site

# Key in the model's metadata. docs/quantize.md gives the format.
FOLDS_KEY = "modelkiln.folds"

_LARGEST_SCALE = 8.0  # bounds the harm of a wrong estimate
_LEAST_POWER = 1e-4  # of a mean of 1


def fold_scales(editor: Editor, sites: list[Site], pool: Executor) -> dict[str, float]:
    """Set each matrix's scales and importance, rewrite norms and biases, and record the scales.

    Returns the name of each value that is rescaled, and the most that it can grow by.
    """
    if not (links := useful_links(sites)):
        return {}
    # The last linears feed nothing that is estimated, and one of them is the large head.
    linked = {site for link in links for site in (*link.readers, link.writer)}
    reach = max(index for index, site in enumerate(sites) if site in linked) + 1
    total = sum(site.matrix.weight.tensor.nbytes for site in sites[:reach])
    with progress.stage("Measuring weights", total) as advance:
        estimates = Estimates(editor.model.graph, sites[:reach], links, pool, advance)

    folds = []
    for link in links:
        activations = np.maximum(estimates.activations(link), _LEAST_POWER)
        scales = _balance(activations, estimates.weights(link))
        for site in link.readers:
            site.matrix.importance = (activations / np.square(scales)).astype(np.float32)
        folds.append((link, scales))
    return apply_folds(editor, folds)


def useful_links(sites: list[Site]) -> list[Link]:
    return [link for link in find_links(sites) if any(s.matrix.bits == 4 for s in link.readers)]


def apply_folds(
    editor: Editor, folds: list[tuple[Link, npt.NDArray[np.float32]]]
) -> dict[str, float]:
    """As `fold_scales`, for given scales, which float16 must hold exactly."""
    if not folds:
        return {}
    record: dict[str, Any] = {"scales": [], "inputs": {}, "outputs": {}}
    growth: dict[str, float] = {}
    for link, scales in folds:
        index = len(record["scales"])
        record["scales"].append(base64.b64encode(scales.astype("<f2").tobytes()).decode())
        growth.update(dict.fromkeys(link.rescaled(), 1 / float(scales.min())))
        for site in link.readers:
            site.matrix.column_scales = scales
            record["inputs"][site.module] = index
        if link.writer is not None:
            link.writer.matrix.row_scales = np.reciprocal(scales)
            record["outputs"][link.writer.module] = index
        for vector in link.vectors:
            folded = vector.weight.read().astype(np.float32) / scales
            stored = editor.store(f"{vector.weight.source.name}.folded", folded)
            editor.set_input(vector.node, vector.index, stored)
    editor.model.metadata_props[FOLDS_KEY] = json.dumps(record, separators=(",", ":"))
    return growth


def _balance(activations: Power, weights: Power) -> npt.NDArray[np.float32]:
    """The scale that leaves a channel's weights and activations equally large.

    A block's rounding error follows its largest member, so this serves the rounding of both.
    """
    ratio = activations / (weights + _LEAST_POWER)
    scales = np.clip(np.sqrt(np.sqrt(ratio)), 1 / _LARGEST_SCALE, _LARGEST_SCALE)
    return scales.astype(np.float16).astype(np.float32)  # so that the record is exact
