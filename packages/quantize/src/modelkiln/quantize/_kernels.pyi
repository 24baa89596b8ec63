import numpy as np
import numpy.typing as npt

_Floats = npt.NDArray[np.float32]

def tiers() -> list[str]: ...
def quantize(
    tier: str,
    rows: npt.NDArray[np.uint8],
    onnx_type: int,
    bits: int,
    row_scales: _Floats,
    column_scales: _Floats,
    importance: _Floats,
    levels: _Floats,
    /,
) -> tuple[npt.NDArray[np.uint8], npt.NDArray[np.uint16]]: ...
def measure(
    tier: str, rows: npt.NDArray[np.uint8], onnx_type: int, importance: _Floats, /
) -> tuple[_Floats, _Floats]: ...
