"""Checkpoints to ONNX bundles."""

from modelkiln.export.eagle.training import train_draft
from modelkiln.export.exporter import export

__all__ = ["export", "train_draft"]
