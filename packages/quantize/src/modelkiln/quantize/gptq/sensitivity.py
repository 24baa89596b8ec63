"""How much the model's output suffers from each matrix in each format.

A probe is one small batch that meets one rounded matrix, and float weights everywhere else. Its
error at the output is the price of that rounding. Other formats are priced from it, by how their
errors at the matrix's own output compare. In a deep model, most probes hand over on the way.
"""

from collections.abc import Collection, Sequence
from functools import partial

import numpy as np

from modelkiln.quantize.blocks import Floats, Matrix
from modelkiln.quantize.gptq.handover import Ledger, drift
from modelkiln.quantize.gptq.layers import balance, token_weights
from modelkiln.quantize.gptq.solver import Feedback, Format, damped
from modelkiln.quantize.gptq.stages import Between, Stage, State, name, result
from modelkiln.quantize.gptq.store import Arrays, Store
from modelkiln.quantize.gptq.walk import Walk, checked, move_on, read
from modelkiln.quantize.running.sessions import Array
from modelkiln.quantize.sites import Site

_PROBED = Format(4, 32, True)
_COMPARED_ROWS = 64
_ERROR = ""  # its key in a state, where no value has this name


class Sensitivity:
    """With `feedback`, the matrices are rounded as by gptq. `language`: the error is KL."""

    def __init__(
        self,
        walk: Walk,
        matrices: Sequence[Matrix],
        formats: Sequence[Format],
        scaled: Collection[Matrix],
        *,
        feedback: bool,
        language: bool,
    ) -> None:
        self._walk, self._matrices, self._formats = walk, matrices, formats
        self._scaled, self._feedback, self._language = scaled, feedback, language
        wanted = set(matrices)
        sites = (site for stage in walk.stages for site in stage.sites if site.matrix in wanted)
        self._probed = {site: f"ratios-{index}" for index, site in enumerate(sites)}

    def measure(self, feeds: Sequence[State], probe: State, store: Store) -> Arrays:
        """Under the key `errors`, an array [matrices, formats]."""
        stages, pool, count = self._walk.stages, self._walk.pool, len(feeds)
        states = [*feeds, probe]  # and then the ledger, and the probes that are under way
        first, last = count + 2, len(stages) - 2
        costs = [stage.products for stage in stages[:-1]]
        for index, stage, onward in self._walk.steps("Probing", states, store, costs):
            if index == 0:
                states.append({})
            ledger = Ledger(states[count + 1])
            weights = [read(site.matrix) for site in stage.sites]
            moments = self._moments(stage, weights, states, count, onward if index < last else None)
            exact = stage.apply(states[count], weights)
            fresh = [
                exact | {name(site.node.outputs[0]): result(site, states[count], rounded)}
                for site, rounded in self._round(stage, weights, moments, store)
            ]
            states[count] = expected = onward(exact)
            settle = partial(self._settle, onward, stages[index + 1], expected)
            step = partial(move_on, stage, weights, settle, states)
            list(pool.map(step, range(first, len(states))))
            states += pool.map(settle, fresh)
            ledger.record([state.pop(_ERROR) for state in states[first:]])
            if ledger.is_crowded:
                kept = ledger.thin([*pool.map(partial(drift, expected), states[first:])])
                states[first:] = [states[first + place] for place in kept]

        errors = {matrix: np.zeros(len(self._formats)) for matrix in self._matrices}
        found = Ledger(states[count + 1]).errors()
        for (site, key), error in zip(self._probed.items(), found, strict=True):
            errors[site.matrix] += error * store.needed(key)["ratios"]
        return {"errors": np.array([*errors.values()])}

    def _moments(
        self,
        stage: Stage,
        weights: list[Floats],
        states: list[State],
        count: int,
        after: Between | None,
    ) -> Floats:
        """Of the first `count` states, which are moved on."""

        @np.errstate(all="ignore")  # `checked` says what went wrong
        def work(batch: int) -> Floats:
            state = states[batch]
            if after is not None or stage.residual:
                state = stage.apply(state, weights)
            if after is not None:
                states[batch] = after(state)
            if not stage.is_linear:
                return np.eye(weights[0].shape[1], dtype=np.float32)
            inputs = stage.rows(state)
            if (factors := token_weights(stage, state)) is not None:
                inputs = inputs * factors
            return inputs.T @ inputs if self._feedback else np.diag(np.square(inputs).sum(0))

        total = sum(self._walk.pool.map(work, range(count)), np.zeros((), np.float32))
        return damped(checked(total, stage))

    def _round(
        self, stage: Stage, weights: list[Floats], moments: Floats, store: Store
    ) -> list[tuple[Site, Floats]]:
        """The probed sites' rounded weights. Saves how the formats compare for each."""
        pairs = [pair for pair in zip(stage.sites, weights, strict=True) if pair[0] in self._probed]
        if not pairs:
            return []
        pool, blocks = self._walk.pool, sorted({f.block for f in (_PROBED, *self._formats)})
        feedbacks = dict(zip(blocks, pool.map(partial(Feedback, moments), blocks), strict=True))
        scales = np.ones(len(moments), np.float32)
        if stage.sites[0].matrix in self._scaled:
            scales = balance(moments, feedbacks, _PROBED.block, weights)

        def loss(rows: Floats, form: Format) -> float:
            return feedbacks[form.block].round(rows, form.bits, form.symmetric).loss

        results = []
        for site, matrix in pairs:
            rows = matrix[:: max(1, len(matrix) // _COMPARED_ROWS)] * scales
            base, *others = pool.map(partial(loss, rows), (_PROBED, *self._formats))
            store.save(self._probed[site], {"ratios": np.array(others) / (base or 1)})
            rounded = feedbacks[_PROBED.block].round(
                matrix * scales, _PROBED.bits, _PROBED.symmetric, pool.map
            )
            results.append((site, rounded.values(len(scales)) / scales))
        return results

    def _settle(self, onward: Between, stage: Stage, expected: State, state: State) -> State:
        """On to `stage`. Of the outputs on the way only the error is kept, as logits are large."""
        state, measure = onward(state), _divergence if self._language else _noise
        error = sum(measure(expected[key], state[key]) for key in stage.outputs)
        return {key: state[key] for key in state.keys() & stage.live} | {_ERROR: np.asarray(error)}


def _divergence(expected: Array, found: Array) -> float:
    """KL to second order, which float32 sums do not drown. Early tokens are untypical."""
    start = expected.shape[-2] // 4
    scores = expected[..., start:, :].astype(np.float32)
    change = found[..., start:, :] - scores
    odds = np.exp(scores - scores.max(-1, keepdims=True))
    odds /= odds.sum(-1, keepdims=True)
    change -= np.vecdot(odds, change)[..., None]
    return float(np.vecdot(odds, np.square(change)).mean() / 2)


def _noise(expected: Array, found: Array) -> float:
    if expected.shape != found.shape:  # as when a detector keeps other boxes
        return 1.0
    signal = np.square(expected, dtype=np.float64).sum()
    return float(np.square(found - expected, dtype=np.float64).sum() / (signal or 1))
