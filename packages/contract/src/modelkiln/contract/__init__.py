"""What passes between modelkiln's stages.

The names below are public. The submodules serve the other modelkiln packages and may change.
"""

from modelkiln.contract.bundle import Bundle
from modelkiln.contract.errors import (
    DamagedFileError,
    InputError,
    LimitError,
    ModelkilnError,
    OutputError,
    RunnerError,
    ToolError,
    UnsupportedError,
)
from modelkiln.contract.loading import load_payload

__all__ = [
    "Bundle",
    "DamagedFileError",
    "InputError",
    "LimitError",
    "ModelkilnError",
    "OutputError",
    "RunnerError",
    "ToolError",
    "UnsupportedError",
    "load_payload",
]
