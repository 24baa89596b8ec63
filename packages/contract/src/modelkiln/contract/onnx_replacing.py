"""Putting a graph and its other files in place, though only one can be renamed at a time.

At every moment the graph on disk refers to its own data. Where the new data needs names that the
old graph still uses, a *bridge* goes between them: the new graph, over the new data under spare
names. A *journal* lists the files that the run may replace or remove, so that the run after a kill
can tell them from other people's and finish the work.
"""

import os
import secrets
import signal
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir

from modelkiln.contract.errors import DamagedFileError, ModelkilnError
from modelkiln.contract.manifest import stays_inside
from modelkiln.contract.onnx_files import data_files, load_model
from modelkiln.contract.onnx_tensors import file_of, replace_tensors, stored_at
from modelkiln.contract.output import link_or_copy
from modelkiln.contract.textfiles import read_json, write_json


def journal_of(graph: Path) -> Path:
    return graph.with_name(f".{graph.name}.modelkiln-journal")


def journalled(graph: Path) -> set[Path]:
    """The files that a killed run had claimed for `graph`."""
    journal = journal_of(graph)
    names = read_json(journal).get("files", []) if journal.exists() else []
    if not isinstance(names, list) or not all(
        isinstance(name, str) and stays_inside(name) for name in names
    ):
        raise DamagedFileError(
            f"{journal} is damaged: it should list files beside {graph.name}. Remove it."
        )
    return {graph.parent / name for name in names}


def data_or_none(graph: Path) -> list[Path]:
    try:
        return data_files(graph)
    except ModelkilnError:
        return []


@contextmanager
def replaced(
    graph: Path, staged: Path, others: Sequence[Path], owned: set[Path], scratch: Path
) -> Iterator[set[Path]]:
    """Move `staged` to `graph` and the `others` beside it, with that folder locked by the caller.

    `owned` are the old graph's files. Yields those that were removed, while the journal stands.
    """
    folder, journal = graph.parent, journal_of(graph)
    moves = {file: folder / file.name for file in others} | {staged: graph}
    clash = not set(data_or_none(graph)).isdisjoint(moves.values())
    token = secrets.token_hex(4)
    spare = {file: folder / f".{file.name}.{token}" for file in others if clash}
    owned = owned | {*spare.values(), *(moves[file] for file in others)}
    names = sorted(file.relative_to(folder).as_posix() for file in owned)
    write_json(scratch / "journal", {"files": names})
    bridge = _bridge(staged, spare, scratch / "bridge") if clash else None

    with _ctrl_c_put_off():
        (scratch / "journal").replace(journal)
        if bridge:
            for file, name in spare.items():
                link_or_copy(file, name)
            bridge.replace(graph)
        for file, final in moves.items():
            file.replace(final)
        stale = owned - set(moves.values())
        for file in stale:
            file.unlink(missing_ok=True)
        yield stale
        journal.unlink()


def flush(files: Iterable[Path]) -> None:
    for file in files:
        with file.open("rb") as handle:
            os.fsync(handle.fileno())


def _bridge(staged: Path, spare: dict[Path, Path], path: Path) -> Path:
    def moved(tensor: ir.TensorProtocol, _movable: bool) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        return stored_at(tensor, spare[file_of(tensor)], tensor.offset or 0)

    model = load_model(staged)
    replace_tensors(model, moved)
    path.write_bytes(ir.serde.serialize_model(model).SerializeToString())
    flush([path])
    return path


@contextmanager
def _ctrl_c_put_off() -> Iterator[None]:
    """Until the block ends. Only the main thread is ever interrupted."""
    handler, came = signal.getsignal(signal.SIGINT), []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    signal.signal(signal.SIGINT, lambda *details: came.append(details))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if came:
        handler(*came[0])
