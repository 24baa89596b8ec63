"""The libraries that only some uses need, and how to get one that is missing."""

from importlib import import_module
from typing import Any

from modelkiln.contract.errors import UnsupportedError

SERVING = ("fastapi", "uvicorn", "prometheus_client")
_FOR_SERVE = "fastapi uvicorn prometheus-client llguidance"
_FOR_RAY = ("--ray needs Ray", "'ray[data,serve]<2.64'", "ray")

# For each module: who needs it, what pip is to install, and the extra that brings it.
_EXTRAS = {
    "PIL.Image": ("Images need pillow", "pillow", "image"),
    "onnxruntime": ("Images need onnxruntime", "onnxruntime", "onnxruntime"),
    "llguidance": ("JSON output and tools need llguidance", "llguidance", "structured"),
    **{name: (f"serve needs {name}", _FOR_SERVE, "serve") for name in SERVING},
    "ray.data": _FOR_RAY,
    "ray.serve": _FOR_RAY,
}


def require(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        need, packages, extra = _EXTRAS[module]
        raise UnsupportedError(
            f"{need}, which cannot be imported ({error}). Run `pip install {packages}`, or install "
            f"modelkiln-engine with its `{extra}` extra."
        ) from error
