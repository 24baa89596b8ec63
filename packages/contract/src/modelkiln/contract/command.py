"""The behaviour that every command shares: `--debug`, `--quiet`, and how errors end it."""

import functools
import inspect
import io
import os
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from modelkiln.contract import progress
from modelkiln.contract.errors import ModelkilnError

Command = Callable[..., None]

_Debug = Annotated[bool, typer.Option("--debug", help="Log details, and an error's traceback.")]
_Quiet = Annotated[bool, typer.Option("--quiet", help="Show no progress.")]
_USER_ERROR = 2


def make_app(description: str, commands: Mapping[str, Command]) -> typer.Typer:
    """An application of `commands`. With only one, its name is left off the command line.

    A command's `parser` attribute, if it has one, is the class that reads its words.
    """
    app = typer.Typer(
        help=_help_text(description),
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name, command in commands.items():
        parser, text = getattr(command, "parser", None), command.__doc__ or ""
        mount = app.command(name, cls=parser, help=_help_text(text), short_help=summary(text))
        mount(_with_shared_options(command))
    return app


def _help_text(description: str) -> str:
    """With an example that can be pasted: on one line, and with the script that is installed."""
    text, script = inspect.cleandoc(description), Path(sys.argv[0]).name
    if re.fullmatch(r"modelkiln-[a-z]+", script):
        text = re.sub(r"(?<=Example: )modelkiln( export| quantize| native)? ", f"{script} ", text)
    return text.replace("Example:", "\b\nExample:")  # click does not wrap such a paragraph


def summary(description: str) -> str:
    """For a list of commands, which would otherwise cut it off at the end of one line."""
    return " ".join(description.partition("\n\n")[0].split())


def print_error(error: Exception) -> None:
    message = str(error)
    if isinstance(error, OSError) and error.strerror and error.filename:
        message = f"{error.filename}: {error.strerror}."
    print(f"error: {progress.printable(message)}", file=sys.stderr)


def print_path(path: Path) -> None:
    """A command's result. A script gets the path as it is, and a terminal gets it escaped."""
    print(progress.printable(str(path)) if sys.stdout.isatty() else path)


def _with_shared_options(command: Command) -> Command:
    @functools.wraps(command)
    def wrapper(*, debug: bool, quiet: bool, **arguments: Any) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it on import
        if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
            # A name that the locale cannot spell must not fail a command whose work is done.
            is_utf8 = sys.stdout.encoding.lower() == "utf-8"
            sys.stdout.reconfigure(errors="surrogateescape" if is_utf8 else "backslashreplace")
        try:
            with progress.shown(not quiet), progress.verbose(debug):
                command(**arguments)
        except BrokenPipeError:
            raise  # the reader of stdout has left; typer ends quietly
        except KeyboardInterrupt:
            with suppress(BrokenPipeError):  # Ctrl-C ends a whole pipeline
                print("Interrupted.", file=sys.stderr)
            raise  # typer exits with status 130
        except (ModelkilnError, OSError) as error:
            if debug:
                import traceback

                print(progress.printable(traceback.format_exc()), end="", file=sys.stderr)
            print_error(error)
            raise typer.Exit(_USER_ERROR) from error

    shared = {"debug": _Debug, "quiet": _Quiet}
    signature = inspect.signature(command)
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=False, annotation=hint)
        for name, hint in shared.items()
    ]
    wrapper.__dict__["__signature__"] = signature.replace(
        parameters=[*signature.parameters.values(), *added]
    )
    wrapper.__annotations__ = {**command.__annotations__, **shared}
    return wrapper
