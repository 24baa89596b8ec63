"""A conversation on stdin and stdout: each line is a message."""

import io
import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from modelkiln.contract import InputError, ModelkilnError, progress
from modelkiln.contract.command import print_error
from modelkiln.contract.textfiles import read_lines
from modelkiln.engine import Engine
from modelkiln.engine.prompting import Flags, answer, read_image, user_message
from modelkiln.engine.text.tokenizer import TEXT_ONLY

_CLEAR, _EXIT, _IMAGE = "/clear", "/exit", "/image"


def chat(engine: Engine, flags: Flags, images: list[object]) -> None:
    """At a terminal the chat outlives a refused message and Ctrl-C. A piped one ends with them.

    `images` go with the first message.
    """
    interactive = sys.stdin.isatty()
    if interactive:
        # Finds a missing template before anything has been typed.
        engine.stream([user_message("Hi", ())], **flags.options).close()
        progress.note(f"{_CLEAR} starts a new conversation. {_EXIT} or Ctrl-D ends it.")
        if engine.takes_images:
            progress.note(f"{_IMAGE} FILE adds an image to the next message.")
    history: list[dict[str, Any]] = []
    for line in _typed_lines() if interactive else read_lines(sys.stdin, "The standard input"):
        text = line.strip()
        if text == _EXIT:
            break
        if text == _CLEAR:
            history, images = [], []
        elif text.split()[:1] == [_IMAGE]:
            try:
                images = [*images, _image(engine, text.removeprefix(_IMAGE).strip())]
            except ModelkilnError as error:
                if not interactive:
                    raise
                print_error(error)
        elif text:
            messages, images = [*history, user_message(text, images)], []
            try:
                reply = answer(engine, messages, flags)
            except (InputError, KeyboardInterrupt) as error:
                if not interactive:
                    raise
                if isinstance(error, InputError):
                    print_error(error)
                progress.note(f"That turn is left out of the conversation. {_CLEAR} empties it.")
            else:
                if engine.takes_images:  # SmolVLM's template writes the answer's first space itself
                    reply = reply.removeprefix(" ")
                history = [*messages, {"role": "assistant", "content": reply}]
    if images:
        progress.note("The chat ended with no message about the last image.")


def _image(engine: Engine, name: str) -> object:
    if not engine.takes_images:
        raise InputError(TEXT_ONLY)
    if not name:
        raise InputError(f"{_IMAGE} needs a file, as in `{_IMAGE} photo.jpg`.")
    # A terminal quotes or escapes the name of a file that is dropped on it.
    with suppress(ValueError, OSError):
        if len(words := shlex.split(name)) == 1 and not Path(name).exists():
            name = words[0]
    return read_image(name)


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 - gives input() line editing and history

    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # the tokenizer explains a bad byte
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
