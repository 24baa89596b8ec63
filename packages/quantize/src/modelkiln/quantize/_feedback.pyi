import numpy as np
import numpy.typing as npt

_Floats = npt.NDArray[np.float32]
_Bytes = npt.NDArray[np.uint8]

def round_block(
    tier: str,
    weights: _Floats,
    carried: _Floats,
    feedback: _Floats,
    costs: _Floats,
    bits: int,
    zero_points: bool,
    levels: _Floats,
) -> tuple[_Bytes, _Floats, _Floats, _Bytes, _Floats]:
    """Codes and errors [columns, rows]; scales, zero points and losses [rows]."""
