"""Bounding the probes that are under way, so that their time is linear in a model's depth.

When there are too many, one hands over to a neighbour and is dropped. Its error is taken to keep,
up to the model's output, the ratio to that neighbour's which it has now.
"""

from collections.abc import Sequence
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
    changed = [k for k, v in exact.items() if v is not probe[k] and not np.array_equal(v, probe[k])]
    sizes = {key: _relative_error(exact[key], probe[key]) for key in changed}
    return Drift(frozenset(key for key in changed if sizes[key]), sum(sizes.values()))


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
        arrays.setdefault("probes", np.zeros((0, 2), np.int64))  # its site, and how many it has
        arrays.setdefault("handovers", np.zeros((0, 3)))  # from a site, to a site, at a ratio

    @property
    def _started(self) -> int:
        return len(self._arrays["probes"]) + len(self._arrays["handovers"])

    @property
    def is_crowded(self) -> bool:
        return len(self._arrays["probes"]) > MOST_PROBES

    def start(self, count: int) -> None:
        fresh = np.column_stack([self._started + np.arange(count), np.ones(count, np.int64)])
        self._arrays["probes"] = np.vstack([self._arrays["probes"], fresh])

    def thin(self, drifts: Sequence[Drift]) -> list[int]:
        """The indices of the probes that go on."""
        sites, counts = self._arrays["probes"].T.tolist()
        kept, started, handovers = list(range(len(drifts))), self._started, []

        def loss(place: int) -> tuple[bool, float]:
            """Errors compare well in the same values, and after many layers have mixed them."""
            older, newer = pair = kept[place : place + 2]
            stake = min(drifts[probe].size * counts[probe] for probe in pair)
            return drifts[older].values != drifts[newer].values, stake / (started - sites[newer])

        while len(kept) > MOST_PROBES:
            place = min(range(len(kept) - 1), key=loss)
            small, large = sorted(kept[place : place + 2], key=lambda probe: drifts[probe].size)
            ratio = drifts[small].size / (drifts[large].size or 1)
            handovers.append((sites[small], sites[large], ratio))
            counts[large] += counts[small]
            kept.remove(small)
        self._arrays["probes"] = np.column_stack([sites, counts])[kept]
        self._arrays["handovers"] = np.vstack([self._arrays["handovers"], *handovers])
        return kept

    def errors(self, arrived: Sequence[Array]) -> npt.NDArray[np.float64]:
        """Of every site, from those of the probes that reached the output."""
        errors = np.zeros(self._started)
        errors[self._arrays["probes"][:, 0]] = arrived
        for site, leader, ratio in self._arrays["handovers"][::-1]:
            errors[int(site)] = ratio * errors[int(leader)]
        return errors
