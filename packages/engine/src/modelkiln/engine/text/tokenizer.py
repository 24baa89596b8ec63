"""A folder's tokenizer, giving the token ids that transformers gives."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tokenizers
from tokenizers import decoders, pre_tokenizers

from modelkiln.contract.errors import DamagedFileError, InputError, panics_as_errors
from modelkiln.contract.textfiles import read_json, read_text
from modelkiln.engine.text.chat import ChatTemplate, find_templates
from modelkiln.engine.text.content import Messages, Tools, check_messages, images_in
from modelkiln.engine.text.escaping import MARK, Escaper, encode_text
from modelkiln.engine.text.pieces import Pieces

if TYPE_CHECKING:
    from modelkiln.engine.text.call_formats import CallFormat

TEXT_ONLY = (
    "This model takes only text: it has no vision encoder. For images, use a vision-language "
    "model such as HuggingFaceTB/SmolVLM-256M-Instruct."
)

_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
_LLAMA_CLASSES = ("LlamaTokenizer", "LlamaTokenizerFast")
_LLAMA_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}


class Tokenizer:
    """Holds everything in memory, so the folder may change or go once it is loaded."""

    def __init__(self, folder: Path) -> None:
        config = _optional_json(folder / "tokenizer_config.json")
        if "added_tokens_decoder" not in config:  # an older layout, where the map has the last word
            config |= _optional_json(folder / "special_tokens_map.json")
        self._backend = _read_backend(folder / "tokenizer.json")
        self._backend.encode_special_tokens = bool(config.get("split_special_tokens"))
        if config.get("tokenizer_class") in _LLAMA_CLASSES and self.pieces.byte_fallback:
            config = _LLAMA_TOKENS | config
            _set_leading_spaces(self._backend, config)
        self._named = {
            key: token
            for key, value in config.items()
            if key.endswith("_token") and (token := _content(value))
        }
        _add_configured_tokens(self._backend, config, self._named)
        file, sources = find_templates(folder, config, ("default", "tool_use"))
        self._templates = {text: ChatTemplate(text, self._named, file) for text in sources if text}
        self._template, self._tool_template = map(self._templates.get, sources)

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer | None":
        """None for a folder with no tokenizer.json."""
        return cls(folder) if (folder / "tokenizer.json").exists() else None

    @property
    def eos_token_id(self) -> int | None:
        token = self._named.get("eos_token")
        return None if token is None else self.token_id(token)

    def token_id(self, token: str) -> int | None:
        found: int | None = self._backend.token_to_id(token)
        return found

    def vocabulary(self) -> dict[str, int]:
        """Without the added tokens."""
        return dict(self._backend.get_vocab(with_added_tokens=False))

    @cached_property
    def pieces(self) -> Pieces:
        return Pieces(self._backend)

    def encode(self, text: str) -> list[int]:
        """The ids of raw text, with whatever the tokenizer puts around it, such as BOS."""
        return self._encode(text, add_special_tokens=True)

    def encode_chat(self, messages: Messages, tools: Tools | None = None) -> list[int]:
        """The ids of a conversation, up to where the assistant's next answer starts."""
        check_messages(messages)
        if images_in(messages):
            raise InputError(TEXT_ONLY)
        return self.encode_rendered(self.render_chat(messages, tools))

    def encode_rendered(self, text: str) -> list[int]:
        """The template has already put any BOS in place."""
        return self._encode(text, add_special_tokens=False)

    def render_chat(self, messages: Messages, tools: Tools | None = None) -> str:
        """Only `encode_rendered` takes out the marks that keep the messages' text as text."""
        return self._chat_template(bool(tools)).render(messages, tools, self._escaper)

    def from_client(self, messages: Messages) -> Messages:
        """With special tokens as text in every role, the system's and the assistant's too."""
        return list(map(self._escaper.from_client, messages))

    def call_format(self) -> "CallFormat":
        return self._chat_template(for_tools=True).tool_chat.format

    @cached_property
    def _escaper(self) -> Escaper:
        return Escaper(self._backend, "".join(self._templates))

    def _chat_template(self, for_tools: bool) -> ChatTemplate:
        if (template := self._tool_template if for_tools else self._template) is None:
            raise InputError(
                "This model has no chat template, so it can only continue raw text. "
                "Use --raw, or in Python pass the prompt as a string."
            )
        return template

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"The prompt is not valid Unicode: it holds the lone surrogate "
                f"U+{ord(text[error.start]):04X}. Check that it was read as UTF-8."
            ) from None
        try:
            with panics_as_errors():
                if MARK in text and not add_special_tokens:
                    return self._escaper.encode(text)
                return encode_text(self._backend, text, add_special_tokens)
        except Exception as error:  # the library raises plain Exception
            raise InputError(
                f"The model's tokenizer.json cannot encode this prompt: {error}"
            ) from error


def end_token_ids(folder: Path, tokenizer: Tokenizer | None) -> frozenset[int]:
    """Every token that either config or the tokenizer names as the end of an answer."""
    found: set[int] = set()
    generation = folder / "generation_config.json"
    for path in (folder / "config.json", generation):
        config = _optional_json(path)
        # What a composite model's decoder ended with may be stale, so it is only a fallback.
        if isinstance(inner := config.get("text_config"), dict) and not generation.exists():
            config = inner | {key: value for key, value in config.items() if value is not None}
        value = config.get("eos_token_id")
        ids = [] if value is None else value if isinstance(value, list) else [value]
        if any(type(token) is not int for token in ids):
            raise DamagedFileError(
                f"eos_token_id in {path} should be a token id or a list of them, not {value!r}."
            )
        found.update(token for token in ids if token >= 0)  # some configs write -1 for none
    if tokenizer is not None and tokenizer.eos_token_id is not None:
        found.add(tokenizer.eos_token_id)
    return frozenset(found)


def check_text_files(folder: Path) -> Tokenizer | None:
    """Read them as an engine will, so that a fault is found early and in the user's own file."""
    tokenizer = Tokenizer.load(folder)
    end_token_ids(folder, tokenizer)
    return tokenizer


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _read_backend(path: Path) -> tokenizers.Tokenizer:
    text = read_text(path)
    try:
        with panics_as_errors():
            backend: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises plain Exception
        raise DamagedFileError(
            f"{path} is not a tokenizer that tokenizers {tokenizers.__version__} can read "
            f"({error}). Download it again, or upgrade tokenizers."
        ) from error
    backend.no_truncation()
    backend.no_padding()
    return backend


def _set_leading_spaces(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
    """Older Llama files put a space after every special token. The config decides instead."""
    scheme = "always" if config.get("legacy") else "first"
    if config.get("add_prefix_space") is False:
        scheme = "never"
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence(steps)
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def _add_configured_tokens(
    backend: tokenizers.Tokenizer, config: Mapping[str, Any], named: Mapping[str, str]
) -> None:
    """Fine-tunes often declare their new tokens in the config alone."""
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    try:
        listed = (config.get("added_tokens_decoder") or {}).items()
        for _, fields in sorted(listed, key=lambda item: int(item[0])):
            if fields["content"] not in known:
                known.add(fields["content"])
                # The library would print any other key to stdout.
                rules = {key: fields[key] for key in _TOKEN_FIELDS if key in fields}
                backend.add_tokens([tokenizers.AddedToken(**rules)])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DamagedFileError(
            "added_tokens_decoder in tokenizer_config.json should map ids to tokens. "
            "Download the tokenizer again."
        ) from error
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    extra = list(extra.values()) if isinstance(extra, dict) else extra
    special = [*named.values(), *map(_content, extra if isinstance(extra, list) else [])]
    if missing := [token for token in special if token and token not in known]:
        try:
            backend.add_special_tokens(missing)
        except (TypeError, ValueError) as error:
            raise DamagedFileError(
                "A special token in tokenizer_config.json or special_tokens_map.json is not valid "
                "Unicode. Download the tokenizer again."
            ) from error


def _content(token: object) -> str | None:
    """A config writes a token as a string, or as an object with its matching rules."""
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None
