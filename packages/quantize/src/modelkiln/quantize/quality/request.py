"""What the user asked to have measured, and the limits that the result must keep to."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

from modelkiln.contract import InputError


@dataclass(frozen=True)
class Evaluation:
    data: Path | None  # None: inputs that need no file
    max_kl: float | None = None
    min_sqnr: float | None = None

    @classmethod
    def checked(
        cls, wanted: bool | str | os.PathLike[str] | None, max_kl: float | None, min_sqnr: float | None
    ) -> "Evaluation | None":
        """`wanted` is the data, or True for none. A limit implies it."""
        if max_kl is not None and not 0 <= max_kl < math.inf:
            raise InputError(f"--max-kl takes a number from 0 up, such as 0.2, not {max_kl}.")
        if min_sqnr is not None and not math.isfinite(min_sqnr):
            raise InputError(f"--min-sqnr takes decibels, such as 20, not {min_sqnr}.")
        if wanted is None or isinstance(wanted, bool):
            asked = wanted or max_kl is not None or min_sqnr is not None
            return cls(None, max_kl, min_sqnr) if asked else None
        if not (data := Path(wanted)).exists():
            raise InputError(
                f"--eval names {data}, which does not exist. "
                "Name a text file, an .npz file or a folder of images."
            )
        return cls(data, max_kl, min_sqnr)
