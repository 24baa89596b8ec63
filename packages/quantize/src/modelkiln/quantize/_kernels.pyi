import numpy as np
import numpy.typing as npt

_Floats = npt.NDArray[np.float32]
_Sums = tuple[float, float]  # the squared error, and the squared norm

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
    block: int = 32,
    /,
) -> tuple[npt.NDArray[np.uint8], npt.NDArray[np.uint16], _Sums]: ...
def quantize_with_zero_points(
    tier: str,
    rows: npt.NDArray[np.uint8],
    onnx_type: int,
    bits: int,
    row_scales: _Floats,
    column_scales: _Floats,
    importance: _Floats,
    levels: _Floats,
    block: int = 32,
    /,
) -> tuple[npt.NDArray[np.uint8], npt.NDArray[np.uint16], npt.NDArray[np.uint8], _Sums]: ...
def compare(
    tier: str,
    rows: npt.NDArray[np.uint8],
    onnx_type: int,
    bits: int,
    block: int,
    row_scales: _Floats,
    column_scales: _Floats,
    codes: npt.NDArray[np.uint8],
    scales: npt.NDArray[np.uint16],
    zero_points: npt.NDArray[np.uint8] | None,
    /,
) -> _Sums: ...
def measure(
    tier: str, rows: npt.NDArray[np.uint8], onnx_type: int, importance: _Floats, /
) -> tuple[_Floats, _Floats]: ...
