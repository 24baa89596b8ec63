"""Keeping short what torch and transformers print and raise."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout


def one_line(error: BaseException) -> str:
    """torch's errors run to pages. The first cause says the most, and `--debug` shows the rest."""
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300].rstrip('.')}"


@contextmanager
def silenced() -> Iterator[None]:
    """torch prints whole graphs when it fails, and warns of its own internals when it does not."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(before)
