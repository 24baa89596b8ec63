"""RMS normalisation of float32 rows, for any array that speaks DLPack."""

import json
from pathlib import Path

from ._ops import ops

_DEFAULTS = json.loads(Path(__file__).with_name("defaults.json").read_text())


def rms_norm(out, x, weight, epsilon=_DEFAULTS["epsilon"]):
    """Fill `out` with each row of `x`, divided by its root mean square and times `weight`."""
    ops.rms_norm(out, x, weight, epsilon)
    return out


def variant():
    """The name of the library that was loaded, such as cpu_avx2."""
    return str(ops.variant())


__all__ = ["rms_norm", "variant"]
