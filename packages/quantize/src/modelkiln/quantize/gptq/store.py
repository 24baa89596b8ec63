"""What a run keeps in the cache, so that the same command goes on from where it was stopped."""

import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np

from modelkiln.contract import DamagedFileError, InputError
from modelkiln.contract.cache import cache_root, unwritable
from modelkiln.contract.locks import locked
from modelkiln.contract.manifest import hash_chunks, hash_json
from modelkiln.contract.onnx_feeds import read_inputs
from modelkiln.quantize.running.sessions import Array

Arrays = dict[str, Array]

_SCRATCH = "scratch"
_KEPT_SECONDS = 7 * 24 * 3600  # since an entry's last use


class Store:
    """Named groups of arrays. Each appears whole or not at all."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def load(self, name: str) -> Arrays | None:
        """None also for a damaged file."""
        try:
            return read_inputs(self._path(name))
        except (DamagedFileError, InputError):
            return None

    def needed(self, name: str) -> Arrays:
        """What later work was built on. If that is gone, the entry must start afresh."""
        if (arrays := self.load(name)) is None:
            shutil.rmtree(self.folder, ignore_errors=True)
            raise DamagedFileError(
                f"The cached work in {self.folder} was damaged, and has been removed. "
                "Run the command again."
            )
        return arrays

    def save(self, name: str, arrays: Mapping[str, Array]) -> None:
        staged = self.folder / "unfinished"
        try:
            with staged.open("wb") as file:
                np.savez(file, **arrays)  # type: ignore[arg-type]
            staged.replace(self._path(name))
        except OSError as error:
            raise unwritable(error) from error
        finally:
            with suppress(OSError):
                staged.unlink()

    def scratch(self) -> Path:
        """An empty folder, which lasts until the entry is closed."""
        shutil.rmtree(folder := self.folder / _SCRATCH, ignore_errors=True)
        folder.mkdir()
        return folder

    def drop(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.npz"


@contextmanager
def opened(*key: object) -> Iterator[Store]:
    """The entry for `key`, which is JSON that says all that its content follows from."""
    folder = cache_root() / "gptq" / hash_json(key)
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            os.utime(folder)
            stack.enter_context(locked(folder, "do the same work"))
        except OSError as error:
            raise unwritable(error) from error
        _prune(folder.parent)
        stack.callback(shutil.rmtree, folder / _SCRATCH, ignore_errors=True)
        yield Store(folder)


def _prune(root: Path) -> None:
    for entry in root.glob("[0-9a-f]" * 32):
        with suppress(OSError):
            if time.time() - entry.stat().st_mtime > _KEPT_SECONDS:
                shutil.rmtree(entry)


@cache
def code_digest() -> str:
    """For a key: another version's half-finished work must not be continued."""
    return hash_chunks(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
