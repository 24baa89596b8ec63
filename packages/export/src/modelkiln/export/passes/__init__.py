"""Tools for anyone's ONNX graph: slimming, merging external data, fitting WebGPU's limits."""

from modelkiln.export.passes.api import check_gpu_buffers, fix_gpu_buffers, merge, slim
from modelkiln.export.passes.report import Report

__all__ = ["Report", "check_gpu_buffers", "fix_gpu_buffers", "merge", "slim"]
