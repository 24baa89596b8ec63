"""Checkpoints to ONNX bundles."""

from modelkiln.export.exporter import export

__all__ = ["export"]
