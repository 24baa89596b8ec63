"""Groups of flags as dataclasses, and the group of every command that loads a decoder."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Annotated, Any

import typer

from modelkiln.contract.command import Command
from modelkiln.engine.limits import check_limit
from modelkiln.engine.speculation.choice import check_tree_size


def flag(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text)


@dataclass(frozen=True)
class LoadFlags:
    threads: Annotated[int | None, flag("N", "Default: one for each usable core.")] = None
    runner: Annotated[
        str | None, flag("NAME", "Such as cpu or cuda. Default: MODELKILN_RUNNER, or the best.")
    ] = None
    max_image_tokens: Annotated[
        int | None,
        flag(
            "N",
            "Scale each image down to at most N tokens. "
            "Default: 1536 in `modelkiln run` and `modelkiln serve`, else all.",
        ),
    ] = None
    speculation: Annotated[
        str,
        flag("DRAFTER", "lookup, eagle, a smaller model, none, or auto: eagle if built."),
    ] = "auto"
    tree_size: Annotated[
        int | None, flag("N", "Check N tokens in every step. Default: as many as pay, or none.")
    ] = None
    no_prefix_cache: Annotated[
        bool, typer.Option("--no-prefix-cache", help="Compute each prompt from its start.")
    ] = False
    provider: Annotated[
        str | None, flag("NAME", "For the onnxruntime back end. Default: as it was built.")
    ] = None
    given: frozenset[str] = frozenset()  # the command's parameters that were on its command line

    def __post_init__(self) -> None:
        if self.max_image_tokens is not None:
            check_limit("--max-image-tokens", self.max_image_tokens)
        check_tree_size(self.tree_size, self.speculation)

    @property
    def load_flags(self) -> dict[str, Any]:
        """Only these fields, to make another command's flags from."""
        return {field.name: getattr(self, field.name) for field in fields(LoadFlags)}

    @property
    def loading(self) -> dict[str, Any]:
        """The keywords of `Engine.load`."""
        names = ("threads", "runner", "max_image_tokens", "speculation", "tree_size", "provider")
        found = {name: getattr(self, name) for name in names}
        return found | {"prefix_cache": not self.no_prefix_cache}


def with_flags(command: Callable[..., None]) -> Command:
    """Put the fields of the parameter `flags`, a dataclass, on the command line in its place."""
    group = command.__annotations__["flags"]
    listed = inspect.signature(group).parameters
    order = (*group.__annotations__, *listed)  # its own fields, before those that it inherits
    shared = {name: listed[name] for name in order if name != "given"}
    own = [p for p in inspect.signature(command).parameters.values() if p.name != "flags"]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter("context", kind, annotation=typer.Context), *own]
    parameters += shared.values()

    @functools.wraps(command)
    def wrapper(context: typer.Context, **arguments: Any) -> None:
        sources = {name: context.get_parameter_source(name) for name in arguments}
        given = frozenset(name for name, at in sources.items() if at and at.name == "COMMANDLINE")
        flags = group(**{name: arguments.pop(name) for name in shared}, given=given)
        command(flags=flags, **arguments)

    wrapper.__dict__["__signature__"] = inspect.Signature(parameters)
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
