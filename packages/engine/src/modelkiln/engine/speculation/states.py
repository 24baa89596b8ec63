"""Tapped hidden states, kept by cache slot, so that a page from the prefix cache has them too."""

from array import array
from collections.abc import Iterable

import numpy as np
import numpy.typing as npt

from modelkiln.engine.runners.abi import PAGE_SLOTS

Lines = npt.NDArray[np.float32]


class StateStore:
    def __init__(self, width: int, rows: int) -> None:
        self._lines = np.empty((rows, width), np.float32)
        self._pages: dict[int, Lines] = {}
        self.out = self._lines.data  # where a step writes a line for each row that wants one

    def keep(self, pages: "array[int]", start: int, lines: Iterable[int]) -> None:
        """These lines of the last step are the states of the positions from `start`."""
        for at, line in enumerate(lines, start):
            page = pages[at // PAGE_SLOTS]
            if page not in self._pages:
                self._pages[page] = np.empty((PAGE_SLOTS, self._lines.shape[1]), np.float32)
            self._pages[page][at % PAGE_SLOTS] = self._lines[line]

    def read(self, pages: "array[int]", start: int, end: int) -> Lines:
        found = np.empty((end - start, self._lines.shape[1]), np.float32)
        for at in range(start, end):
            found[at - start] = self._pages[pages[at // PAGE_SLOTS]][at % PAGE_SLOTS]
        return found

    def release(self, first_page: int) -> None:
        self._pages = {page: lines for page, lines in self._pages.items() if page < first_page}
