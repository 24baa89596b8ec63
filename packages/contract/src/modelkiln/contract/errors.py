"""Errors that a user can act on. Each message gives the cause and the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager


class ModelkilnError(Exception):
    """Base of every expected failure. Commands print it and exit with status 2."""


class InputError(ModelkilnError, ValueError):
    """An argument is wrong, or names something that does not exist."""


class LimitError(InputError):
    """A request exceeds a stated limit. The message has both numbers."""


class UnsupportedError(ModelkilnError):
    """The input is valid, but needs something that modelkiln cannot do."""


class DamagedFileError(ModelkilnError):
    """A file is truncated, altered, or not what its name says."""


class OutputError(ModelkilnError):
    """The destination cannot be written, or holds files that must not be replaced."""


class RunnerError(ModelkilnError):
    """A native library cannot be used on this machine, or reported a failure."""


class ToolError(ModelkilnError):
    """A compiler or another outside program is missing or failed."""


@contextmanager
def panics_as_errors() -> Iterator[None]:
    """Some damage makes a Rust library panic, which `except Exception` would let through."""
    try:
        yield
    except BaseException as error:
        if type(error).__name__ == "PanicException":  # its class cannot be imported
            raise RuntimeError(str(error)) from error
        raise
