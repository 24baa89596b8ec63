"""Bounding the probes that are under way, so that their time is linear in a model's depth.

When there are too many, one hands over to another that has changed the same values, and is dropped.
Its error is taken to keep, up to the model's outputs, the ratio to the other's that it has now.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from modelkiln.quantize.gptq.stages import State
from modelkiln.quantize.running.sessions import Array

MOST_PROBES = 32


class Drift(NamedTuple):
    """How a probe differs from the exact state."""

    values: frozenset[str]  # those that it has changed
    size: float  # the sum of their relative squared errors


def drift(exact: State, probe: State) -> Drift:
    changed = [k for k, v in probe.items() if v is not exact[k] and not np.array_equal(v, exact[k])]
    sizes = {key: _relative_error(exact[key], probe[key]) for key in changed}
    return Drift(frozenset(key for key in changed if sizes[key]), math.fsum(sizes.values()))


@np.errstate(all="ignore")
def _relative_error(expected: Array, found: Array) -> float:
    """By rows, and averaged before it is squared, or a few huge tokens would decide it."""
    if expected.shape != found.shape or expected.dtype.kind not in "biuf":
        return 1.0
    rows = np.atleast_1d(expected.astype(np.float32, copy=False))
    sizes = np.linalg.norm(rows, axis=-1)
    errors = np.linalg.norm(found.astype(np.float32, copy=False) - rows, axis=-1) / sizes
    # Rows of zeros or with a mask's infinities say nothing. A probe's own overflow must show.
    telling = errors[np.isfinite(sizes) & (sizes > 0)]
    return float(np.nan_to_num(telling.mean(), nan=np.inf)) ** 2 if telling.size else 0.0


class Ledger:
    """Which sites each probe stands for. Sites are numbered in the order of their probes' starts.

    All of it is in `arrays`, which a checkpoint holds as it does any state.
    """

    def __init__(self, arrays: State) -> None:
        self._arrays = arrays
        arrays.setdefault("errors", np.zeros(0))  # by site, in the outputs that its probe reached
        arrays.setdefault("probes", np.zeros((0, 2), np.int64))  # its site, and how many it has
        # From a site, to a site, the ratio of their drifts, and the latter's error until then.
        arrays.setdefault("handovers", np.zeros((0, 4)))

    @property
    def is_crowded(self) -> bool:
        return len(self._arrays["probes"]) > MOST_PROBES

    def record(self, errors: Sequence[Array]) -> None:
        """A stage's error for each probe that was under way, and then for each that it started."""
        arrays, count = self._arrays, len(errors) - len(self._arrays["probes"])
        fresh = np.column_stack([len(arrays["errors"]) + np.arange(count), np.ones(count, int)])
        arrays["probes"] = np.vstack([arrays["probes"], fresh])
        arrays["errors"] = np.append(arrays["errors"], np.zeros(count))
        arrays["errors"][arrays["probes"][:, 0]] += errors

    def thin(self, drifts: Sequence[Drift]) -> list[int]:
        """The indices of the probes that go on. Those of different branches all do."""
        (sites, counts), errors = self._arrays["probes"].T.tolist(), self._arrays["errors"]
        alike, handovers = defaultdict(list), []
        for probe, found in enumerate(drifts):
            alike[found.values].append(probe)

        def loss(pair: tuple[int, int]) -> float:
            """Two errors compare well once many layers have mixed them."""
            stake: float = min(drifts[probe].size * counts[probe] for probe in pair)
            return stake / (len(errors) - int(sites[pair[1]]))

        for _ in range(len(drifts) - max(MOST_PROBES, len(alike))):
            pair = min((pair for group in alike.values() for pair in pairwise(group)), key=loss)
            small, large = sorted(pair, key=lambda probe: drifts[probe].size)
            ratio = drifts[small].size / (drifts[large].size or 1)
            handovers.append((sites[small], sites[large], ratio, errors[sites[large]]))
            counts[large] += counts[small]
            alike[drifts[small].values].remove(small)
        kept = sorted(probe for group in alike.values() for probe in group)
        self._arrays["probes"] = np.column_stack([sites, counts])[kept]
        self._arrays["handovers"] = np.vstack([self._arrays["handovers"], *handovers])
        return kept

    def errors(self) -> npt.NDArray[np.float64]:
        """Of every site, in all of the outputs."""
        errors = self._arrays["errors"].copy()
        for site, leader, ratio, before in self._arrays["handovers"][::-1]:
            errors[int(site)] += ratio * (errors[int(leader)] - before)
        return errors
