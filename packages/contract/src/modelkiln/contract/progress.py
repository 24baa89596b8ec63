"""Progress on stderr. Library calls are silent unless a command has turned it on."""

import functools
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_shown: ContextVar[bool] = ContextVar("modelkiln_progress", default=False)
_verbose: ContextVar[bool] = ContextVar("modelkiln_verbose", default=False)

Advance = Callable[[int], None]


@contextmanager
def shown(enabled: bool = True) -> Iterator[None]:
    token = _shown.set(enabled)
    try:
        yield
    finally:
        _shown.reset(token)


@contextmanager
def verbose(enabled: bool = True) -> Iterator[None]:
    token = _verbose.set(enabled)
    try:
        yield
    finally:
        _verbose.reset(token)


def is_shown() -> bool:
    return _shown.get()


def is_verbose() -> bool:
    return _verbose.get()


def debug(message: str) -> None:
    """One line of the verbose log."""
    if _verbose.get():
        print(f"debug: {printable(message)}", file=sys.stderr, flush=True)


def note(message: str) -> None:
    """One line about what was chosen or skipped."""
    if is_shown():
        print(printable(message), file=sys.stderr, flush=True)


@functools.cache
def warn(message: str) -> None:
    """Something fell back. Said once."""
    warn_each_time(message)


def warn_each_time(message: str) -> None:
    """Where no progress is shown, through `logging`."""
    if is_shown():
        note(message)
    else:
        import logging

        logging.getLogger("modelkiln").warning("%s", printable(message))


def printable(text: str) -> str:
    """Escape control characters, so that a name from a model cannot drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


@contextmanager
def stage(title: str, total: int | None = None) -> Iterator[Advance]:
    """Show a stage of `total` units of work. Yields the function that counts units as done.

    A terminal gets a live bar; a log gets a line at the start and one at the end.
    """
    start = time.monotonic()
    if is_shown() and sys.stderr.isatty():
        with _bar(printable(title), total) as advance:
            yield advance
    else:
        note(f"{title} ...")
        yield lambda _units: None
    note(f"{title}: done in {time.monotonic() - start:.1f} s")


@contextmanager
def _bar(title: str, total: int | None) -> Iterator[Advance]:
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(title, total=total)
        yield lambda units: bar.advance(task, units)
