"""Build an engine from an ONNX bundle, and run it."""

from modelkiln.engine.builder import build
from modelkiln.engine.engine import Engine
from modelkiln.engine.results import Completion, Piece

__all__ = ["Completion", "Engine", "Piece", "build"]
