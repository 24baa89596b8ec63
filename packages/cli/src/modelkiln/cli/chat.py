"""A conversation on stdin and stdout: each line is a message."""

import io
import sys
from collections.abc import Iterator
from contextlib import suppress

from modelkiln.contract import InputError, progress
from modelkiln.contract.command import print_error
from modelkiln.engine import Engine
from modelkiln.engine.prompting import Flags, answer

_CLEAR, _EXIT = "/clear", "/exit"


def chat(engine: Engine, flags: Flags) -> None:
    """At a terminal the chat outlives a refused message and Ctrl-C. A piped one ends with them."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # the tokenizer explains a bad byte
    interactive = sys.stdin.isatty()
    if interactive:
        # Finds a missing template before anything has been typed.
        engine.stream(flags.prompt("Hi"), **flags.options).close()
        progress.note(f"{_CLEAR} starts a new conversation. {_EXIT} or Ctrl-D ends it.")
    history: list[dict[str, str]] = []
    for line in _typed_lines() if interactive else sys.stdin:
        text = line.strip()
        if text == _EXIT:
            return
        if text == _CLEAR:
            history = []
        elif text:
            messages = [*history, {"role": "user", "content": text}]
            try:
                reply = answer(engine, messages, flags)
            except (InputError, KeyboardInterrupt) as error:
                if not interactive:
                    raise
                if isinstance(error, InputError):
                    print_error(error)
                progress.note(f"That turn is left out of the conversation. {_CLEAR} empties it.")
            else:
                history = [*messages, {"role": "assistant", "content": reply}]


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 - gives input() line editing and history

    # input() can edit lines only with its prompt on stdout, which must not reach a file.
    on_screen = sys.stdout.isatty()
    while True:
        if not on_screen:
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            yield input("> " if on_screen else "")
        except KeyboardInterrupt:  # drops the line being typed, as a shell does
            print(file=sys.stderr)
        except EOFError:
            print(file=sys.stderr)
            return
