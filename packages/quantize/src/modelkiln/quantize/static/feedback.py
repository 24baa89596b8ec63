"""Rounding a weight one input at a time, while the later inputs make up for each error.

This is GPTQ's rule. The correlation of a convolution's inputs is taken to be that of its channels
times that of its taps, which needs a ninth of the data and an eightieth of the memory for 3 x 3.
"""

import numpy as np

from modelkiln.quantize.running.sessions import Array
from modelkiln.quantize.static.observer import Channels
from modelkiln.quantize.static.plan import Floats

_DAMPING = 0.02  # of the mean power, however much data there is
_BATCH = 32  # inputs whose errors are passed on together
_LARGEST_PAIR = 128


def round_with_feedback(
    levels: Floats,
    seen: Channels,
    divisors: Floats | None,
    kernel: tuple[int, ...],
    top: int,
    paired: bool,
) -> Floats:
    """`levels` is [groups, outputs, taps, inputs]. `divisors` are those of the inputs.

    With `paired`, codes 2i and 2i + 1 of an output sum to no more than 16-bit kernels can take.
    """
    groups, _, taps, inputs = levels.shape
    if (products := seen.products()) is None:
        return np.rint(levels)
    if divisors is not None:
        products = products / np.outer(divisors, divisors)
    # With few samples for each input, much of the correlation is chance.
    own, damping = np.arange(groups), _DAMPING + min(inputs / max(seen.count, 1), 1)
    across = _shares(products.reshape(groups, inputs, groups, inputs)[own, :, own], damping)
    nearness: Array = np.ones((1, 1))
    for places in map(np.arange, kernel):
        nearness = np.kron(nearness, seen.smoothness ** np.abs(places[:, None] - places))
    (along,) = _shares(nearness[None], _DAMPING)
    exact = np.ascontiguousarray(levels.transpose(2, 0, 3, 1))  # [taps, groups, inputs, outputs]
    codes, last = np.empty_like(exact), np.zeros_like(exact[0, :, 0])
    for tap in range(taps):
        wanted = exact[tap] + np.tensordot(along[:tap, tap], exact[:tap] - codes[:tap], 1)
        errors = np.empty_like(wanted)
        for start in range(0, inputs, _BATCH):
            batch = slice(start, min(start + _BATCH, inputs))
            moved = wanted[:, batch] + across[:, :start, batch].mT @ errors[:, :start]
            for at in range(batch.start, batch.stop):
                recent = across[:, None, start:at, at] @ errors[:, start:at]
                code = np.rint(moved[:, at - start] + recent[:, 0]).clip(-top, top)
                if paired and (tap * inputs + at) % 2:
                    code = code.clip(-_LARGEST_PAIR - last, _LARGEST_PAIR - last)
                codes[tap, :, at], errors[:, at], last = code, wanted[:, at] - code, code
    return codes.transpose(1, 3, 0, 2)


def _shares(products: Array, damping: float) -> Floats:
    """For each Gram matrix, at [i, j], how much of input i's error the later j makes up for."""
    power = np.trace(products, axis1=1, axis2=2)[:, None, None] / products.shape[1]
    damped = products / np.where(power > 0, power, 1) + damping * np.eye(products.shape[1])
    # With U @ U.T in place of the usual L @ L.T, no inverse is needed.
    upper = np.linalg.cholesky(damped[:, ::-1, ::-1])[:, ::-1, ::-1]
    return np.ascontiguousarray(upper / np.diagonal(upper, axis1=1, axis2=2)[:, None], np.float32)
