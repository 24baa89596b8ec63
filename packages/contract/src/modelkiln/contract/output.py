"""Atomic output: write beside the destination, then rename into place.

A failure or a kill leaves the earlier output whole. A staging folder is locked for as long as its
writer lives, which is how the next run tells leftovers from a parallel run's work.
"""

import ctypes
import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from modelkiln.contract.errors import ModelkilnError, OutputError
from modelkiln.contract.manifest import MANIFEST, Kind, Manifest, list_files

_STAGING = ".modelkiln-staging-"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


@contextmanager
def staged_folder(destination: Path, kind: Kind) -> Iterator[Path]:
    """Yield an empty folder that replaces `destination` when the block succeeds.

    The block must write the manifest. The destination may be absent, empty, or an earlier output
    of the same kind; files that someone added to that output are carried over.
    """
    destination = destination.resolve()
    _earlier_manifest(destination, kind)
    with _staging(destination) as area:
        staged = area / "new"
        staged.mkdir()
        yield staged
        with _locked(destination.parent):
            if earlier := _earlier_manifest(destination, kind):
                _carry_over(destination, earlier, staged)
                _exchange(staged, destination, area / "old")
            else:
                staged.rename(destination)


@contextmanager
def staged_file(destination: Path) -> Iterator[Path]:
    """Yield a path whose file replaces `destination` when the block succeeds."""
    destination = destination.resolve()
    if destination.is_dir():
        raise OutputError(f"{destination} is a folder, where a file is to be written.")
    with _staging(destination) as area:
        yield area / destination.name
        (area / destination.name).replace(destination)


@contextmanager
def scratch_folder(destination: Path) -> Iterator[Path]:
    """Yield a folder beside `destination` for what is needed only while that is being made."""
    with _staging(destination.resolve()) as area:
        # Not the area itself: that is locked, and staging an output inside it would wait for ever.
        (area / "scratch").mkdir()
        yield area / "scratch"


def link_or_copy(source: Path, target: Path) -> None:
    """Give `target` the content of `source`, sharing its storage where the file system can."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)


def _earlier_manifest(destination: Path, kind: Kind) -> Manifest | None:
    if not destination.exists() or (destination.is_dir() and not any(destination.iterdir())):
        return None
    if not (destination / MANIFEST).is_file():
        raise OutputError(
            f"{destination} exists, and modelkiln did not write it. Choose a new or empty folder."
        )
    try:
        return Manifest.read(destination, kind)
    except ModelkilnError as error:
        raise OutputError(f"{error} Remove {destination} or choose another folder.") from error


def _carry_over(destination: Path, earlier: Manifest, staged: Path) -> None:
    for name in list_files(destination):
        if name in earlier.files:
            continue
        if os.path.lexists(staged / name):
            raise OutputError(
                f"{destination / name} would be replaced, but modelkiln did not write it. "
                "Move it away or choose another folder."
            )
        link_or_copy(destination / name, staged / name)


def _exchange(staged: Path, destination: Path, spare: Path) -> None:
    """Swap in one step on Linux. Elsewhere the destination is absent between two renames."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    old, new = os.fsencode(staged), os.fsencode(destination)
    if renameat2 and renameat2(_AT_FDCWD, old, _AT_FDCWD, new, _RENAME_EXCHANGE) == 0:
        return
    destination.rename(spare)
    try:
        staged.rename(destination)
    except BaseException:
        spare.rename(destination)
        raise


@contextmanager
def _staging(destination: Path) -> Iterator[Path]:
    parent = destination.parent
    with ExitStack() as stack:
        try:
            for folder in reversed([path for path in destination.parents if not path.exists()]):
                folder.mkdir(exist_ok=True)
                stack.callback(_remove_if_empty, folder)
            with _locked(parent):
                _remove_leftovers(parent)
                area = Path(tempfile.mkdtemp(prefix=_STAGING, dir=parent))
                stack.enter_context(_locked(area))
                stack.callback(shutil.rmtree, area, ignore_errors=True)
        except OSError as error:
            raise OutputError(f"Cannot write to {parent}: {error.strerror}.") from error
        try:
            yield area
        except OSError as error:
            if error.errno in _WRITE_ERRORS:
                raise OutputError(f"Cannot write {destination}: {error.strerror}.") from error
            raise


def _remove_leftovers(parent: Path) -> None:
    for area in parent.glob(_STAGING + "*"):
        with suppress(OSError), _locked(area, fcntl.LOCK_NB):
            shutil.rmtree(area)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def _locked(folder: Path, flags: int = 0) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)
