"""The Jinja dialect that chat templates are written in. Importing this imports Jinja."""

from collections.abc import Callable, Mapping

from jinja2 import Template, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from modelkiln.contract.errors import InputError


class _GenerationBlock(Extension):
    """`{% generation %}` marks the answers for training. Here it is just its content."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it so

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def compile_template(source: str, file: str, filters: Mapping[str, Callable[..., str]]) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlock]
    )
    environment.filters.update(filters)
    try:
        source.encode()  # JSON can spell half a character, which no tokenizer takes
        return environment.from_string(source)
    except (TemplateSyntaxError, SyntaxError, RecursionError, ValueError) as error:
        where = f" at line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
        raise InputError(
            f"The model's chat template in {file} is not valid Jinja{where}: "
            f"{str(error).rstrip('.')}. Correct it, or use --raw."
        ) from error
