"""Naming the graph whose weights are damaged. They are read late, far from where it was opened."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from modelkiln.contract.errors import DamagedFileError


class DamagedWeightsError(DamagedFileError):
    """The message names a tensor, but no file."""


@contextmanager
def reading_weights(*graphs: Path | None) -> Iterator[None]:
    try:
        yield
    except DamagedWeightsError as error:
        raise DamagedFileError(f"{' or '.join(map(str, filter(None, graphs)))}: {error}") from None
