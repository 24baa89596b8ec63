"""llguidance, which only structured output needs."""

from typing import Any

from modelkiln.engine.extras import require


def parser_limits() -> Any:
    """Its own bounds on the work of one token, and errors that do not quote the grammar."""
    return require("llguidance").LLParserLimits(verbose_errors=False)
