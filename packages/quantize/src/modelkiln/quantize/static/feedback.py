"""Rounding a weight one input at a time, while the later inputs make up for each error.

This is GPTQ's rule. The correlation of a convolution's inputs is taken to be that of its channels
times that of its taps, which needs a ninth of the data and an eightieth of the memory for 3 x 3.
"""

import functools

import numpy as np

from modelkiln.quantize.static.plan import Floats

_DAMPING = 0.05  # of the mean power: the calibration data is little, and inputs will differ
_BATCH = 32  # inputs whose errors are passed on together
_LARGEST_PAIR = 128


def round_with_feedback(
    levels: Floats,
    products: Floats,
    smoothness: float,
    kernel: tuple[int, ...],
    top: int,
    paired: bool,
) -> Floats:
    """`levels` is [groups, outputs, taps, inputs], and `products` the Gram matrix of all inputs.

    With `paired`, codes 2i and 2i + 1 of an output sum to no more than 16-bit kernels can take.
    """
    groups, _, taps, inputs = levels.shape
    own = np.arange(groups)
    across = _shares(products.reshape(groups, inputs, groups, inputs)[own, :, own])
    distances = (np.abs(np.subtract.outer(np.arange(n), np.arange(n))) for n in kernel)
    nearness = functools.reduce(np.kron, (smoothness**d for d in distances), np.ones((1, 1)))
    (along,) = _shares(nearness[None].astype(np.float32))
    wanted = levels.transpose(2, 0, 3, 1).copy()  # [taps, groups, inputs, outputs]
    codes, last = np.empty_like(wanted), np.zeros_like(wanted[0, :, 0])
    for tap in range(taps):
        moved, errors = wanted[tap].copy(), np.empty_like(wanted[tap])
        for start in range(0, inputs, _BATCH):
            batch = slice(start, min(start + _BATCH, inputs))
            moved[:, batch] -= across[:, :start, batch].mT @ errors[:, :start]
            for at in range(batch.start, batch.stop):
                earlier = across[:, None, start:at, at] @ errors[:, start:at]
                value = moved[:, at] - earlier[:, 0]
                code = np.rint(value).clip(-top, top)
                if paired and (tap * inputs + at) % 2:
                    code = code.clip(-_LARGEST_PAIR - last, _LARGEST_PAIR - last)
                codes[tap, :, at], errors[:, at], last = code, value - code, code
        wanted[tap + 1 :] -= np.multiply.outer(along[tap, tap + 1 :], wanted[tap] - codes[tap])
    return codes.transpose(1, 3, 0, 2)


def _shares(products: Floats) -> Floats:
    """For each Gram matrix, at [i, j], how much of input i's error the later j makes up for."""
    power = np.trace(products, axis1=1, axis2=2)[:, None, None] / products.shape[1]
    damped = products / np.where(power > 0, power, 1) + _DAMPING * np.eye(products.shape[1])
    # The upper Cholesky factor of the inverse, by way of the matrix in reverse order.
    upper = np.linalg.inv(np.linalg.cholesky(damped[:, ::-1, ::-1]))[:, ::-1, ::-1]
    return np.asarray(upper / np.diagonal(upper, axis1=1, axis2=2)[:, :, None], np.float32)
