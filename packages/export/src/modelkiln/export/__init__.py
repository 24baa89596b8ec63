"""Checkpoints to ONNX bundles."""

from typing import TYPE_CHECKING

from modelkiln.export.exporter import export

__all__ = ["export", "train_draft"]

if TYPE_CHECKING:
    from modelkiln.export.eagle.training import train_draft
else:

    def __getattr__(name: str) -> object:
        """`modelkiln run` imports this package on every start, and trains nothing."""
        if name != "train_draft":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from modelkiln.export.eagle.training import train_draft

        return train_draft
