"""llguidance, which only structured output needs."""

from importlib import import_module
from typing import Any

from modelkiln.contract.errors import UnsupportedError


def require_llguidance() -> Any:
    try:
        return import_module("llguidance")
    except ImportError as error:
        raise UnsupportedError(
            f"JSON output and tools need llguidance, which cannot be imported ({error}). Run "
            "`pip install llguidance`, or install modelkiln-engine with its `structured` extra."
        ) from error


def parser_limits() -> Any:
    """Its own bounds on the work of one token, and errors that do not quote the grammar."""
    return require_llguidance().LLParserLimits(verbose_errors=False)
