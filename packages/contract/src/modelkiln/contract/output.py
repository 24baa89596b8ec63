"""Atomic output: write beside the destination, then rename into place.

A failure or a kill leaves the earlier output whole, and the next run removes what is left.
"""

import ctypes
import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from modelkiln.contract.errors import ModelkilnError, OutputError
from modelkiln.contract.leftovers import SET_ASIDE, STAGING, sweep, work_area
from modelkiln.contract.locks import locked
from modelkiln.contract.manifest import MANIFEST, Kind, Manifest, hash_json, list_files

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_MOST_RETRIES = 100  # a folder that can never be made, as in /proc, looks like one just removed
_NOT_ALLOWED = (errno.EACCES, errno.EPERM, errno.EROFS)


@contextmanager
def staged_folder(destination: Path, kind: Kind) -> Iterator[Path]:
    """Yield an empty folder that replaces `destination` when the block succeeds.

    The block must write the manifest. The destination may be absent, empty, or an earlier output
    of the same kind; files that someone added to that output are carried over. Writers of one
    destination take turns, so the block may build on what it finds there.
    """
    destination = destination.resolve()
    try:
        _check_destination(destination, kind)
    except (OutputError, FileNotFoundError):
        with locked(destination.parent):  # another writer may have been between its two renames
            _check_destination(destination, kind)
    with _staging(destination, alone=True) as area:
        staged = area / "new"
        staged.mkdir()
        yield staged
        with locked(destination.parent):
            if earlier := _earlier_manifest(destination, kind):
                _carry_over(destination, earlier, staged)
                _exchange(staged, destination, area / SET_ASIDE / destination.name)
            else:
                staged.rename(destination)


@contextmanager
def edited_folder(destination: Path) -> Iterator[Path]:
    """Yield a likeness of `destination` that replaces it when the block succeeds.

    The two share their files, so the block may add, replace and remove them, but not write in one.
    """
    destination = destination.resolve()
    _check_replaceable(destination)
    with _staging(destination, alone=True) as area:
        staged = area / "new"
        staged.mkdir()
        for path in sorted(destination.rglob("*")):
            if path.is_dir() and not path.is_symlink():
                (staged / path.relative_to(destination)).mkdir()
            else:
                link_or_copy(path, staged / path.relative_to(destination))
        yield staged
        if destination.is_dir():
            _exchange(staged, destination, area / SET_ASIDE / destination.name)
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
    # Beside a link, and not beside its target.
    with _staging(destination.parent.resolve() / destination.name) as area:
        # Not the area itself: that is locked, and staging an output inside it would wait for ever.
        (area / "scratch").mkdir()
        yield area / "scratch"


@contextmanager
def writing(destination: Path) -> Iterator[None]:
    """Turn a full disk, or a refusal to write in `destination`, into an error that names it."""
    try:
        yield
    except OSError as error:
        names = [Path(name) for name in (error.filename, error.filename2) if isinstance(name, str)]
        inside = any(name.is_relative_to(destination) for name in names)
        if error.errno in (*NO_ROOM, errno.EROFS) or (error.errno in _NOT_ALLOWED and inside):
            raise cannot_write(destination, error.errno or 0) from error
        raise


def cannot_write(path: Path, code: int) -> OutputError:
    """A path in a staging folder is gone when this is read, so its nearest lasting one is named."""
    lasting = Path(*takewhile(lambda part: not part.startswith(STAGING), path.parts))
    return OutputError(f"Cannot write {lasting}: {os.strerror(code)}.")


def link_or_copy(source: Path, target: Path) -> None:
    """Give `target` the content of `source`, sharing its storage where the file system can."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)


def _check_destination(destination: Path, kind: Kind) -> None:
    _earlier_manifest(destination, kind)
    _check_replaceable(destination)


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


def _check_replaceable(destination: Path) -> None:
    """What the last rename would find, after all the work."""
    if destination.exists() and not os.access(destination, os.W_OK):
        read_only = os.statvfs(destination).f_flag & os.ST_RDONLY
        raise cannot_write(destination, errno.EROFS if read_only else errno.EACCES)
    if destination.is_mount():
        raise OutputError(
            f"{destination} is a mount point, which cannot be replaced. Name a folder inside it."
        )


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


def _exchange(staged: Path, destination: Path, aside: Path) -> None:
    """Swap in one step, where the file system can.

    Elsewhere the destination is absent between two renames. If the second never comes, whoever
    clears the staging folder puts it back.
    """
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    old, new = os.fsencode(staged), os.fsencode(destination)
    if renameat2 and renameat2(_AT_FDCWD, old, _AT_FDCWD, new, _RENAME_EXCHANGE) == 0:
        return
    aside.parent.mkdir()
    destination.rename(aside)
    staged.rename(destination)


@contextmanager
def _staging(destination: Path, *, alone: bool = False) -> Iterator[Path]:
    """`alone` first waits for any other such writer of `destination`."""
    parent = destination.parent
    prefix = f"{STAGING}{hash_json(destination.name)[:16]}-" if alone else STAGING
    with ExitStack() as stack:
        area, failures = None, 0
        while area is None:
            try:
                _make_parents(destination, stack)
                with locked(parent):
                    rivals = [one for one in sweep(parent) if alone and one.name.startswith(prefix)]
                    area = None if rivals else stack.enter_context(work_area(parent, prefix))
                for rival in rivals:
                    with suppress(FileNotFoundError), locked(rival, f"write {destination}"):
                        pass
            except OSError as error:
                failures += 1
                # A run that fails takes away the folders that it made, perhaps just now.
                if error.errno != errno.ENOENT or failures > _MOST_RETRIES:
                    raise cannot_write(destination, error.errno or 0) from error
        with writing(destination):
            yield area


def _make_parents(destination: Path, stack: ExitStack) -> None:
    for folder in reversed([path for path in destination.parents if not path.exists()]):
        stack.callback(_remove_if_empty, folder)
        folder.mkdir(exist_ok=True)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
