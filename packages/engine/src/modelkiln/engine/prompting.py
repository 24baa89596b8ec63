"""What the commands that generate text share: their flags, and how they print an answer."""

import functools
import io
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from modelkiln.contract import InputError, progress
from modelkiln.contract.textfiles import parse_json, plain_text, read_text
from modelkiln.engine.admission import check_options
from modelkiln.engine.engine import Engine
from modelkiln.engine.flags import LoadFlags, flag
from modelkiln.engine.options import Keywords
from modelkiln.engine.profiling import check_destination
from modelkiln.engine.prompts import Prompt
from modelkiln.engine.results import Acceptance

# A model's text must not drive the terminal.
_ESCAPES = {
    code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"
}


@dataclass(frozen=True)
class Flags(LoadFlags):
    max_tokens: Annotated[
        int | None, flag("N", "The most tokens to generate. Default: until the context is full.")
    ] = None
    temperature: Annotated[float, flag("T", "0 always takes the likeliest token.")] = 0.0
    top_k: Annotated[int, flag("K", "Sample among the K likeliest tokens. 0 is all.")] = 0
    top_p: Annotated[float, flag("P", "Sample among the likeliest that sum to P.")] = 1.0
    min_p: Annotated[float, flag("P", "Drop tokens less than P times as likely as the best.")] = 0.0
    repetition_penalty: Annotated[float, flag("X", "Above 1 discourages repeats.")] = 1.0
    presence_penalty: Annotated[float, flag("X", "Taken off a token once generated.")] = 0.0
    frequency_penalty: Annotated[float, flag("X", "Taken off each time it was generated.")] = 0.0
    seed: Annotated[int | None, flag("N", "Makes sampling repeatable.")] = None
    stop: Annotated[list[str] | None, flag("TEXT", "End before TEXT. May be repeated.")] = None
    ignore_eos: Annotated[
        bool, typer.Option("--ignore-eos", help="Go on past the model's end token.")
    ] = False
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")
    ] = False
    json_schema: Annotated[
        str | None, flag("SCHEMA", "Answer in JSON that fits this schema: a file, or JSON itself.")
    ] = None
    json_object: Annotated[
        bool, typer.Option("--json-object", help="Answer with any JSON object.")
    ] = False
    as_json: Annotated[
        bool, typer.Option("--json", help="Print each finished answer as a line of JSON.")
    ] = False
    image: Annotated[
        list[str] | None, flag("FILE", "An image to put before the prompt. May be repeated.")
    ] = None
    adapter: Annotated[str | None, flag("FOLDER", "A PEFT LoRA adapter to answer with.")] = None
    profile: Annotated[Path | None, flag("F", "Write a Chrome trace of every operation.")] = None

    def __post_init__(self) -> None:
        if "" in (self.stop or ()):
            raise InputError("--stop is empty. Give the text to stop before.")
        check_options(self.options)  # a wrong value is refused before an engine is built or loaded
        if self.image and self.raw:
            raise InputError("--image needs the chat template to place it. Leave --raw out.")
        super().__post_init__()
        check_destination(self.profile)
        if self.adapter is not None and not Path(self.adapter).is_dir():
            raise InputError(f"--adapter needs a PEFT adapter's folder, not {self.adapter!r}.")
        filters = (self.top_k, self.top_p != 1, self.min_p, self.seed is not None)
        if self.temperature == 0 and any(filters) and "input_file" not in self.given:
            progress.note(
                "--temperature is 0, so the likeliest token is always taken. Raise it for "
                "--top-k, --top-p, --min-p and --seed to matter."
            )

    @property
    def options(self) -> dict[str, Any]:
        """The flags that are keywords of `Engine.generate`."""
        found = {name: getattr(self, name) for name in vars(self).keys() & Keywords.__annotations__}
        return found | ({"response_format": self._format} if self._format else {})

    @functools.cached_property
    def _format(self) -> dict[str, Any] | None:
        if self.json_schema is None:
            return {"type": "json_object"} if self.json_object else None
        if self.json_object:
            raise InputError("Give either --json-schema or --json-object.")
        if (text := plain_text(self.json_schema)).lstrip().startswith("{"):
            schema = parse_json(text, Path("--json-schema"))
        else:
            schema = parse_json(read_text(path := Path(self.json_schema)), path)
        return {"type": "json_schema", "json_schema": {"schema": schema}}

    def load(self, engine: Path) -> Engine:
        loaded = Engine.load(engine, **self.loading)
        if self.adapter is not None:
            loaded.load_adapter(self.adapter, self.adapter)
        return loaded

    def images(self) -> list[object]:
        return [read_image(name) for name in self.image or ()]

    def prompt(self, text: str) -> Prompt:
        # As "$(cat FILE)" gives it, which takes only the LF off a file's last CRLF.
        plain = plain_text(text.rstrip("\r\n") if text.endswith("\r") else text)
        if not self.raw:
            text = plain
        elif text != plain:
            progress.note("The prompt has a byte order mark or a carriage return. --raw keeps it.")
        # The template would hide it from the engine's own check.
        if not text and not self.raw and not self.image:
            raise InputError("The prompt is empty: it has 0 tokens, and needs at least 1.")
        return text if self.raw else [user_message(text, self.images())]


def read_image(name: str) -> object:
    """Read at once: a bad file is found before any wait, and a chat outlives a deleted one."""
    from modelkiln.engine.vision.extras import load_image

    return load_image(name)


def user_message(text: str, images: Sequence[object]) -> dict[str, Any]:
    parts = [{"type": "image", "image": image} for image in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}


def announce(engine: Engine) -> None:
    drafter = f", speculating with {engine.speculation}" if engine.speculation else ""
    progress.note(f"Running {engine.mode} on {engine.runner}{drafter}")


def answer(engine: Engine, prompt: Prompt, flags: Flags) -> str:
    """Print the answer, as it comes unless it is to be JSON, and return its text."""
    if flags.as_json:
        done = engine.generate(prompt, **flags.options)
        print(json.dumps(done.as_json() | {"runner": engine.runner}), flush=True)
        return done.text

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    escapes = _ESCAPES if sys.stdout.isatty() else {}
    text, tokens, reason = [], 0, None
    with engine.stream(prompt, **flags.options) as pieces:
        try:
            for piece in pieces:
                print(piece.text.translate(escapes), end="", flush=True)
                text.append(piece.text)
                tokens, reason = tokens + len(piece.token_ids), piece.finish_reason
        finally:
            print(flush=True)
    if reason == "length":
        cause = "--max-tokens" if tokens == flags.max_tokens else "the engine's context is full"
        progress.note(f"Stopped at token {tokens:,}: {cause}.")
    if pieces.acceptance is not None:
        progress.note(_describe(pieces.acceptance))
    return "".join(text)


def _describe(tally: Acceptance) -> str:
    if not tally.verifications:
        return "Speculation checked no guesses: none promised to save time."
    return (
        f"Speculation checked guesses in {tally.verifications:,} of {tally.steps:,} steps, for "
        f"{tally.tokens_per_verification:.2f} tokens per verification."
    )
