"""Quantizing with calibration data: GPTQ, and spending a budget of bytes."""

from modelkiln.quantize.gptq.preparation import prepare

__all__ = ["prepare"]
