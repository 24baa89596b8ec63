"""Sizes in bytes as people write them."""

import re
from fractions import Fraction

from modelkiln.contract.errors import InputError

_UNITS = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


def parse_size(text: str, setting: str) -> int:
    found = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]{1,20})?)\s*([a-z]*)", text.strip().lower())
    size = int(Fraction(found[1]) * _UNITS.get(found[2] or "b", 0)) if found else 0
    if size < 1 or (found and "." in found[1] and not found[2]):  # a bare 1.5 is not bytes
        raise InputError(
            f"{setting} must be a size such as 1000000, 500MB or 128MiB, not {text!r}. "
            "The units are B, kB, MB, GB, KiB, MiB and GiB."
        )
    return size
