"""A causal language model in onnxruntime: its feeds, its cache, and text in and out of it."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from modelkiln.contract import DamagedFileError, InputError, UnsupportedError, progress
from modelkiln.contract.configs import setting
from modelkiln.contract.decoder_inputs import step_inputs
from modelkiln.contract.errors import panics_as_errors
from modelkiln.contract.operator_library import OperatorLibrary
from modelkiln.contract.textfiles import pieces_of, read_json, read_text
from modelkiln.quantize.running.sessions import Array, Feed, Session
from modelkiln.quantize.sites import survey

LOGITS = "logits"

_PAST = re.compile(r"past(_key_values)?(?=[._])")
_CAUSAL = re.compile(r"CausalLM|LMHead")
_TOKENS = ("input_ids", "inputs_embeds")
_OTHERS = (
    "attention_mask",
    "position_ids",
    "cache_position",
    "token_type_ids",
    "use_cache_branch",
    "num_logits_to_keep",
)


def read_config(folder: Path) -> dict[str, Any]:
    """The folder's config.json, if any, with a text model's own keys at the top."""
    config = read_json(file) if (file := folder / "config.json").is_file() else {}
    inner = config.get("text_config")
    return config | inner if isinstance(inner, dict) else config


def vocabulary_of(graph: ir.Graph, config: dict[str, Any]) -> int | None:
    """How many tokens the graph's table and head have, or else its config."""
    found = survey(graph)
    sites = [*found.heads, *(site for site in found.sites if not site.is_linear)]
    return min(site.matrix.rows for site in sites) if sites else setting(config, "vocab_size")


def special_tokens(config: dict[str, Any], vocabulary: int | None, *kinds: str) -> list[int]:
    """The ids of those of `kinds`, such as "bos", that the model has. A default may lie outside."""
    ids = (config.get(f"{kind}_token_id") for kind in kinds)
    return [one for one in ids if type(one) is int and 0 <= one < (vocabulary or math.inf)]


def is_decoder(graph: ir.Graph, folder: Path) -> bool:
    """Whether the graph scores each next token from the tokens alone."""
    names = [value.name or "" for value in graph.inputs if not value.is_initializer()]
    plain = [name for name in names if not _PAST.match(name)]
    if not any(value.name == LOGITS for value in graph.outputs):
        return False
    if not set(plain) & set(_TOKENS) or not set(plain) <= {*_TOKENS, *_OTHERS}:
        return False
    return plain != names or bool(_CAUSAL.search(str(read_config(folder).get("architectures"))))


def load_tokenizer(folder: Path) -> Any:
    """A `tokenizers.Tokenizer` that neither pads nor truncates."""
    if not (file := folder / "tokenizer.json").is_file():
        raise InputError(
            f"{folder} has no tokenizer.json, so the model cannot be given text. "
            "Add it, or give an .npz file of input_ids."
        )
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise UnsupportedError(
            "Reading text needs tokenizers. Install it: pip install tokenizers."
        ) from None
    text = read_text(file)
    try:
        with panics_as_errors():
            tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise DamagedFileError(f"{file} is not a tokenizer: {error}") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def tokenize(folder: Path, text: str) -> Array:
    """int64 [tokens], with no special token added."""
    tokenizer, pieces = load_tokenizer(folder), pieces_of(text)
    encoded = (tokenizer.encode(piece, add_special_tokens=False) for piece in pieces)
    try:
        with panics_as_errors():
            return np.concatenate([np.array(piece.ids, np.int64) for piece in encoded])
    except Exception as error:  # the library raises nothing narrower
        raise DamagedFileError(
            f"{folder / 'tokenizer.json'} cannot encode the text ({error}). Download it again."
        ) from error


class Decoder:
    """`embedding` is the graph that turns ids into `inputs_embeds`, where the model is in parts.

    `folder` has the model's config, which says what the graph leaves open.
    """

    def __init__(
        self,
        graph: Path,
        threads: int,
        embedding: Path | None = None,
        exposed: Iterable[str] = (),
        library: OperatorLibrary | None = None,
        folder: Path | None = None,
    ) -> None:
        self._folder = folder or graph.parent
        self.session = Session(graph, threads, exposed, library)
        self._embedding = None if embedding is None else Session(embedding, threads, (), library)
        inputs = self.session.inputs
        if "inputs_embeds" in inputs and embedding is None:
            raise UnsupportedError(
                f"{graph} takes inputs_embeds, and no embed_tokens.onnx lies beside it."
            )
        # Each input of the cache, and the output that it continues from.
        self._cache = {n: _PAST.sub("present", n, count=1) for n in inputs if _PAST.match(n)}
        self.has_cache = bool(self._cache) and {*self._cache.values()} <= {*self.session.outputs}

    def feed(self, ids: Array, past: int = 0, cache: Feed | None = None, keep: int = 0) -> Feed:
        """For `ids` [batch, tokens] after `past` cached ones. `keep`: the last logits wanted."""
        batch, inputs = len(ids), self.session.inputs
        made = step_inputs(inputs, ids, past, keep=keep)
        if self._embedding is not None and "inputs_embeds" in inputs:
            table = self._embedding
            (made["inputs_embeds"],) = table.run(table.outputs[:1], {"input_ids": ids}).values()
        made |= cache or {name: _empty(inputs[name], batch, self._folder) for name in self._cache}
        if unknown := [name for name in inputs if name not in made]:
            raise UnsupportedError(
                f"{self.session.path} takes {unknown[0]}, which is no input of a language model."
            )
        return {name: _typed(made[name], value) for name, value in inputs.items()}

    def fitted(self, window: Array, most: int | None = None) -> Array:
        """The window as a batch, cut to `most` tokens unless the graph fixes their number."""
        tokens = token_input(self.session.model.graph)
        return np.tile(window[: fixed_size(tokens, 1) or most], (fixed_size(tokens, 0) or 1, 1))

    def logits(self, ids: Array, keep: int = 0) -> Array:
        """float32 [batch, tokens or `keep`, vocabulary], from an empty cache."""
        scores = self.session.run([LOGITS], self.feed(ids, keep=keep))[LOGITS]
        return scores[:, -keep:].astype(np.float32)

    def sample(self, prompts: Array, length: int, seed: int) -> Array:
        """Continue `prompts` [batch, tokens] to [batch, length]. An end token stops nothing."""
        ids, random = np.asarray(prompts, np.int64), np.random.default_rng(seed)
        presents = list(self._cache.values()) if self.has_cache else []
        past, cache = 0, None
        with progress.stage("Sampling text", length - ids.shape[1]) as advance:
            while ids.shape[1] < length:
                results = self.session.run(
                    [LOGITS, *presents], self.feed(ids[:, past:], past, cache, keep=1)
                )
                if self.has_cache:
                    past, cache = ids.shape[1], {n: results[o] for n, o in self._cache.items()}
                scores = results[LOGITS][:, -1].astype(np.float32)
                odds = np.exp(scores - scores.max(-1, keepdims=True)).cumsum(-1, np.float64)
                drawn = (odds < random.random((len(ids), 1)) * odds[:, -1:]).sum(-1, keepdims=True)
                ids = np.concatenate([ids, drawn], axis=1)
                advance(1)
        return ids


def fixed_size(value: ir.Value, axis: int) -> int | None:
    size = value.shape[axis] if value.shape is not None and axis < len(value.shape) else None
    return size if isinstance(size, int) and size > 0 else None


def token_input(graph: ir.Graph) -> ir.Value:
    return next(value for value in graph.inputs if value.name in _TOKENS)


def _empty(value: ir.Value, batch: int, folder: Path) -> Array:
    """The batch axis is the first dynamic one, and the others count tokens."""
    sizes = [fixed_size(value, axis) or 0 for axis in range(len(value.shape or ()))]
    if len(sizes) == 4 and sizes[2:] == [0, 0]:  # onnxruntime-genai leaves the head size open
        sizes[3] = _head_size(folder)
    if sizes.count(0) > 1:
        sizes[sizes.index(0)] = batch
    return np.zeros(sizes)


def _head_size(folder: Path) -> int:
    try:
        if (file := folder / "genai_config.json").is_file():
            return int(read_json(file)["model"]["decoder"]["head_size"])
        config = read_config(folder)
        return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        raise InputError(
            f"The graph does not give its cache's head size, nor does a config in {folder}. "
            "Add the model's config.json there."
        ) from None


def _typed(data: Any, value: ir.Value) -> Array:
    array = np.asarray(data, None if value.dtype is None else value.dtype.numpy())
    return array.reshape(1) if array.ndim == 0 and len(value.shape or ()) == 1 else array
