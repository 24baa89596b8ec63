"""Estimating from the weights alone how large each channel's activations are.

A power is a mean square for each channel. Only exactly rounded operations are used (no `log`, no
`**`), so that every machine gets the same bits.
"""

import math
from collections.abc import Sequence
from concurrent.futures import Executor

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from modelkiln.contract.progress import Advance
from modelkiln.quantize.channels import Link
from modelkiln.quantize.sites import Site

Power = npt.NDArray[np.float64]

# A column of tiny weights is more likely unused than fed by huge activations.
_COLUMN_FLOOR = 0.1
_SKIP_NORMS = ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
_SUM = 3  # among their outputs


def relative(power: Power) -> Power:
    """Scaled to a mean of 1."""
    mean = math.fsum(power) / power.size
    return power / mean if mean > 0 else np.ones_like(power)


class Estimates:
    def __init__(
        self,
        graph: ir.Graph,
        sites: list[Site],
        links: list[Link],
        pool: Executor,
        advance: Advance,
    ) -> None:
        """Reads each site's weight once, and advances by its bytes."""
        gains = {site: _gain(link) for link in links if not link.writer for site in link.readers}
        self._columns: dict[Site, Power] = {}
        self._outputs: dict[ir.Value | None, Power] = {}
        for site in sites:
            gain = gains.get(site, np.ones(site.matrix.columns))
            columns, rows = site.matrix.measure(gain.astype(np.float32), pool)
            self._columns[site] = relative(columns)
            self._outputs[site.node.outputs[0]] = relative(rows if site.is_linear else columns)
            advance(site.matrix.weight.tensor.nbytes)
        for node in graph.all_nodes():
            total = node.outputs[_SUM:] if node.op_type in _SKIP_NORMS else ()
            for value in node.outputs if node.op_type == "Add" else total:
                if (power := self._added(node.inputs[:2])) is not None:
                    self._outputs[value] = power

    def weights(self, link: Link) -> Power:
        """The power of the readers' columns, each reader counting the same."""
        return relative(sum((self._columns[site] for site in link.readers), np.zeros(1)))

    def activations(self, link: Link) -> Power:
        """The power of what the readers' columns multiply.

        Three signs are combined. Training leaves small weights on large channels. A channel's gain
        counts by its root only, as a small gain often offsets a large input. And the residual
        stream's outliers lie where the layers before it have large output rows.
        """
        if link.writer is not None:
            power = np.sqrt(self._outputs[link.writer.node.outputs[0]])
        else:
            power, stream = np.sqrt(_gain(link)), self._added(link.stream)
            if stream is not None and stream.size == power.size:
                power *= stream * stream
        return relative(power / (self.weights(link) + _COLUMN_FLOOR))

    def _added(self, values: Sequence[ir.Value | None]) -> Power | None:
        """The power of the sum of `values`, as far as it is known."""
        terms = [self._outputs[value] for value in values if value in self._outputs]
        if len({term.size for term in terms}) != 1:
            return None
        return sum(terms[1:], terms[0])


def _gain(link: Link) -> Power:
    return relative(np.square(link.vectors[0].weight.read().astype(np.float64)))
