"""A token table in one part of a model, and the output head in another."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from modelkiln.quantize.blocks import Matrix
from modelkiln.quantize.sites import Tables, survey

_PIECE_VALUES = 1 << 20
_SAMPLE_ROWS = 64


def find_tables(models: Iterable[ir.Model]) -> Tables:
    """What each of `models` must know of the others. Only equal shapes have their values read."""
    surveys = [survey(model.graph) for model in models]
    if len(surveys) < 2:
        return Tables()
    tables = [(found, s.matrix) for found in surveys for s in found.sites if not s.is_linear]
    tied = {
        table.shape
        for owner, table in tables
        for found in surveys
        if found is not owner
        for site in found.sites
        if site.is_linear and site.matrix.shape == table.shape and _equal(site.matrix, table)
    }
    vocabularies = tuple(sorted({table.rows for _, table in tables}))
    return Tables(vocabularies, tuple(sorted(tied)), tables[0][1] if tables else None)


def some_embeddings(tables: Tables) -> npt.NDArray[Any] | None:
    table = tables.first
    return None if table is None else table.reader()(slice(0, min(table.rows, _SAMPLE_ROWS)))


def _equal(first: Matrix, second: Matrix) -> bool:
    one, other = first.reader(), second.reader()
    return all(np.array_equal(one(rows), other(rows)) for rows in first.pieces(_PIECE_VALUES))
