"""GPTQ, a stage at a time.

Each batch is carried twice: through the float model, and through what is quantized so far. A linear
is fitted on the second's inputs to the first's outputs, so it also makes up for earlier errors.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import partial

import numpy as np

from modelkiln.quantize.blocks import Floats, Matrix
from modelkiln.quantize.gptq.solver import Blocks, Feedback, damped
from modelkiln.quantize.gptq.stages import Between, Stage, State, name
from modelkiln.quantize.gptq.store import Arrays, Store
from modelkiln.quantize.gptq.walk import Walk, checked, move_on, read

# How much of its fit to a residual's error a linear takes on. On other text, the rest is noise.
_RESIDUAL_SHARE = 0.7
_BALANCE = 0.2  # below the 1/4 that suits a block's mean, as its error follows its largest value
_LARGEST_SCALE = 8.0


class Layers:
    """`matrices` are to be rounded. Those of `scaled` have their columns scaled first."""

    def __init__(
        self, walk: Walk, matrices: Sequence[Matrix], scaled: Collection[Matrix], store: Store
    ) -> None:
        self._walk, self._scaled, self._store = walk, scaled, store
        self._names = {matrix: f"matrix-{index}" for index, matrix in enumerate(matrices)}
        sites = [(stage, site) for stage in walk.stages for site in stage.sites]
        self._uses = Counter(site.matrix for _, site in sites)
        self._first = {site.matrix: stage for stage, site in reversed(sites) if site.is_linear}

    def fit(self, feeds: Sequence[State]) -> Arrays:
        """The results go to the store as they are found."""
        stages, count = self._walk.stages, len(feeds)
        fitted = {id(self._first[matrix]) for matrix in self._names}
        end = max(index for index, stage in enumerate(stages) if id(stage) in fitted) + 1
        states = [*feeds, *feeds]  # the exact ones, then the rough
        costs = [stage.products for stage in stages[:end]]
        costs[-1] //= 8  # the last stage is measured and rounded, but not run
        for index, stage, onward in self._walk.steps("Calibrating", states, self._store, costs):
            weights = [read(site.matrix) for site in stage.sites]
            after = onward if index + 1 < end else None
            sums = self._measure(stage, weights, states, after)
            rounded = weights if sums is None else self._round(stage, weights, *sums)
            if after is not None:
                step = partial(move_on, stage, rounded, after, states)
                list(self._walk.pool.map(step, range(count, 2 * count)))
        return {}

    def result(self, matrix: Matrix) -> Arrays:
        """The fields of `Blocks`, and the column scales that are in them."""
        return self._store.needed(self._names[matrix])

    def _measure(
        self, stage: Stage, weights: list[Floats], states: list[State], after: Between | None
    ) -> tuple[Floats, Floats] | None:
        """Sums `_moments` over the batches, and moves the exact states on."""
        count = len(states) // 2

        @np.errstate(all="ignore")  # `checked` says what went wrong
        def work(batch: int) -> tuple[Floats, Floats] | None:
            exact = states[batch]
            if after is not None or stage.residual:
                exact = stage.apply(exact, weights)
            if after is not None:
                states[batch] = after(exact)
            rough = states[count + batch]
            return _moments(stage, weights[0], exact, rough) if stage.is_linear else None

        total = None
        for sums in self._walk.pool.map(work, range(count)):
            total = (total[0] + sums[0], total[1] + sums[1]) if total and sums else sums
        return total

    def _round(
        self, stage: Stage, weights: list[Floats], moments: Floats, drift: Floats
    ) -> list[Floats]:
        """The weights that the stage's sites now have."""
        moments = damped(checked(moments, stage))
        step = np.linalg.solve(moments, checked(drift, stage).T).T
        feedbacks = {block: Feedback(moments, block) for block in self._blocks(stage)}
        scales = np.ones(len(moments), np.float32)
        if stage.sites[0].matrix in self._scaled:
            scales = balance(moments, feedbacks, min(feedbacks), weights)

        results = []
        for site, target in zip(stage.sites, weights, strict=True):
            matrix = site.matrix
            if matrix in self._names and self._first[matrix] is stage:
                if self._uses[matrix] == 1:  # its other uses have other errors before them
                    target = target + (_RESIDUAL_SHARE * step if stage.residual else target @ step)
                blocks = feedbacks[matrix.block].round(
                    target * scales, matrix.bits, matrix.symmetric, self._walk.pool.map
                )
                self._store.save(self._names[matrix], blocks.arrays() | {"columns": scales})
                target = blocks.values(matrix.columns) / scales
            elif matrix in self._names:
                target = Blocks.of(self.result(matrix)).values(matrix.columns)
            results.append(target)
        return results

    def _blocks(self, stage: Stage) -> set[int]:
        return {site.matrix.block for site in stage.sites if site.matrix in self._names}


def balance(
    moments: Floats, feedbacks: Mapping[int, Feedback], block: int, weights: Sequence[Floats]
) -> Floats:
    """Column scales that give finer steps to the columns whose errors cost most.

    Those costs are what rounding the weights sees, and the powers what rounding activations sees.
    The costs are taken at the size `block`, and all `feedbacks` are rescaled.
    """
    inputs = np.sqrt(feedbacks[block].costs) * np.sqrt(moments.diagonal())
    columns = [np.square(matrix).mean(0) for matrix in weights]
    sizes = np.mean([power / (power.mean() or 1) for power in columns], 0) + 0.01
    scales = (inputs / np.median(inputs) / sizes) ** _BALANCE
    scales = np.clip(scales, 1 / _LARGEST_SCALE, _LARGEST_SCALE)
    exact = np.asarray(scales.astype(np.float16), np.float32)  # as the record will have them
    for feedback in feedbacks.values():
        feedback.rescale(exact)
    return exact


def token_weights(stage: Stage, state: State) -> Floats | None:
    """[tokens, 1]: the inverse size of the sum that the stage's result goes into, if there is one.

    A norm divides by it next. Without this, a few tokens with huge activations decide the fit.
    """
    if stage.residual is None:
        return None
    result = state[name(stage.sites[0].node.outputs[0])]
    if state[stage.residual].shape != result.shape:
        return None
    total = np.add(result, state[stage.residual], dtype=np.float32).reshape(-1, result.shape[-1])
    power = np.square(total).mean(1, keepdims=True)
    typical = np.median(power) or np.float32(1)
    return np.asarray(np.sqrt(typical / np.maximum(power, typical)), np.float32)


def _moments(stage: Stage, weights: Floats, exact: State, rough: State) -> tuple[Floats, Floats]:
    """The rough inputs' products with themselves, and with what the rough stream lacks.

    That is its lack in the inputs, or for a stage with a residual, in the sum.
    """
    inputs = stage.rows(rough)
    lack = stage.rows(exact) - inputs
    if stage.residual is not None:
        lack = lack @ weights.T
        if (factors := token_weights(stage, exact)) is not None:
            lack += (exact[stage.residual] - rough[stage.residual]).reshape(lack.shape)
            inputs, lack = inputs * factors, lack * factors
    return inputs.T @ inputs, lack.T @ inputs
