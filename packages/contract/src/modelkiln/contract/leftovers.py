"""Folders of unfinished work, and removing those whose writer has died.

Such a folder is locked for as long as its writer lives, which is how the next run tells leftovers
from a parallel run's work.
"""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from modelkiln.contract.locks import locked

STAGING = ".modelkiln-staging-"
SET_ASIDE = "earlier"  # in a staging folder: an output that is between two renames
_TEMPORARY = "modelkiln-temporary-"


@contextmanager
def work_area(parent: Path, prefix: str) -> Iterator[Path]:
    """Yield a new, locked folder in `parent`, which goes when the block ends."""
    while True:
        with ExitStack() as stack:
            area = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
            try:
                with suppress(FileNotFoundError):
                    stack.enter_context(locked(area))
                if area.exists():  # or else it was swept away before it was locked
                    yield area
                    return
            finally:
                _clear(area)


@contextmanager
def temporary_folder(parent: Path | None = None) -> Iterator[Path]:
    """Like TemporaryDirectory, but the next use removes what a kill left."""
    parent = parent or Path(tempfile.gettempdir())
    sweep(parent, _TEMPORARY)
    with work_area(parent, _TEMPORARY) as area:
        (area / "files").mkdir()  # the area itself is locked
        yield area / "files"


def sweep(parent: Path, prefix: str = STAGING) -> list[Path]:
    """Remove this user's leftovers in `parent`. Returns the folders that are still in use."""
    in_use = []
    for area in parent.glob(f"{prefix}*"):
        try:
            if area.lstat().st_uid in (os.geteuid(), parent.stat().st_uid):
                with locked(area, wait=False):
                    _clear(area)
        except BlockingIOError:
            in_use.append(area)
        except OSError:
            continue
    return in_use


def discard(folder: Path) -> None:
    """Remove `folder` so that a kill leaves all of it in its place, or a leftover."""
    leftover = folder.with_name(STAGING + os.urandom(8).hex())
    try:
        with suppress(FileNotFoundError):
            folder.rename(leftover)
    finally:
        _clear(leftover)


def _clear(area: Path) -> None:
    try:
        _remove(area)
    except KeyboardInterrupt:
        _remove(area)
        raise


def _remove(area: Path) -> None:
    if area.is_symlink() or (area / SET_ASIDE).is_symlink():
        return
    for earlier in area.glob(f"{SET_ASIDE}/*"):
        if not os.path.lexists(area.parent / earlier.name):
            earlier.rename(area.parent / earlier.name)
    shutil.rmtree(area, ignore_errors=True)
    if area.exists():  # it holds a replaced output with read-only folders
        with suppress(OSError):
            for _, _, _, descriptor in os.fwalk(area):
                os.fchmod(descriptor, 0o700)
        shutil.rmtree(area, ignore_errors=True)
