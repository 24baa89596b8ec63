"""What a pass did."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

_LISTED = 10


@dataclass(frozen=True)
class Report:
    graph: Path
    data: list[Path]  # its external data files
    size: int  # bytes of them all
    changes: list[str]
    notes: list[str]


def listing(lines: Sequence[str]) -> str:
    """Indented lines to end a message with: the first few, and how many more there are."""
    more = [f"and {len(lines) - _LISTED} more"] if len(lines) > _LISTED else []
    return "".join(f"\n  {line}" for line in [*lines[:_LISTED], *more])
