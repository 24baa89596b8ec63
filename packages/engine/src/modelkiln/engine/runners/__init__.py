"""Finding and loading runners. In a wheel, their libraries lie in this folder."""

from modelkiln.engine.runners.choice import available

__all__ = ["available"]
