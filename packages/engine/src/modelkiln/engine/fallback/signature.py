"""What a decoder's inputs mean, going by the names that exporters give them."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from modelkiln.contract.configs import setting
from modelkiln.contract.errors import UnsupportedError
from modelkiln.engine.sequence import ImageRows

Array = npt.NDArray[Any]

IDS, EMBEDS, LOGITS, BRANCH = "input_ids", "inputs_embeds", "logits", "use_cache_branch"


class Call(NamedTuple):
    ids: Sequence[int]
    cached: int
    wanted: int  # how many of the last rows' logits
    images: ImageRows | None = None

    @property
    def places(self) -> range:
        return range(self.cached, self.cached + len(self.ids))

    def positions(self) -> Array:
        """[3, tokens], for M-RoPE's axes. Text has the same position on each."""
        if self.images is None:
            return np.tile(self.places, (3, 1))
        return np.transpose([self.images.position(at) for at in self.places])


_FEEDS: dict[str, Callable[[Call], object]] = {
    IDS: lambda call: call.ids,
    "attention_mask": lambda call: np.ones(call.cached + len(call.ids)),
    "position_ids": Call.positions,
    "cache_position": lambda call: call.places,
    BRANCH: lambda call: call.cached > 0,
    "num_logits_to_keep": lambda call: call.wanted,
    "logits_to_keep": lambda call: call.wanted,
}
_TYPES = {"float": "float32", "double": "float64"}
_TYPES |= {name: name for name in ("float16", "int64", "int32", "int8", "uint8", "bool")}


class Signature:
    """`inputs` and `outputs` are onnxruntime's descriptions, and `source` names the graph."""

    def __init__(
        self, inputs: Sequence[Any], outputs: Sequence[Any], config: dict[str, Any], source: str
    ) -> None:
        self._source = source
        made = [port.name for port in outputs]
        self._inputs = {port.name: port for port in inputs if port.name in (*_FEEDS, EMBEDS)}
        self.presents: dict[str, str] = {}  # for each input of the cache, the output that renews it
        self.empty: dict[str, Array] = {}
        self._pasts = {port.name: port for port in inputs if port.name not in self._inputs}
        self._config = config
        for port in inputs:
            if port.name in self._inputs:
                self._dtype(port)
                continue
            renamed = [port.name.replace(old, "present", 1) for old in ("past_key_values", "past")]
            present = next((name for name in renamed if name != port.name and name in made), None)
            if present is None:
                raise self._refusal(
                    f"its input {port.name} is neither one of {', '.join(_FEEDS)} nor a past "
                    "that has a present output"
                )
            self.presents[port.name] = present
            self.empty[port.name] = np.zeros(self._past_shape(port, 0), self._dtype(port))
        if not self._inputs.keys() & {IDS, EMBEDS} or LOGITS not in made:
            raise self._refusal(f"it does not make {LOGITS} from {IDS}")
        if not self.presents:
            raise self._refusal("it has no cache inputs, such as past_key_values.0.key")

    def __contains__(self, name: str) -> bool:
        return name in self._inputs

    def feed(self, call: Call, embeds: Array | None) -> dict[str, Array]:
        """All but the cache."""
        return {name: self._array(name, call, embeds) for name in self._inputs}

    def shape(self, name: str, tokens: int, cached: int) -> list[int]:
        """Of an input, in a call with that many new and cached tokens."""
        if name in self._pasts:
            return self._past_shape(self._pasts[name], cached)
        if name != EMBEDS:
            return list(self._array(name, Call([0] * tokens, cached, 1), None).shape)
        width = (self._inputs[name].shape or [None])[-1]
        if not isinstance(width, int) and not (width := setting(self._config, "hidden_size")):
            raise self._refusal(f"neither the graph nor config.json gives the width of {name}")
        return [1, tokens, width]

    def _array(self, name: str, call: Call, embeds: Array | None) -> Array:
        port = self._inputs[name]
        array = np.asarray(embeds if name == EMBEDS else _FEEDS[name](call), self._dtype(port))
        rank = len(port.shape) or 2 * (name in (IDS, "attention_mask", "position_ids"))
        if name == "position_ids":
            array = array[:, None] if rank == 3 else array[0]
        return array.reshape((1,) * (rank - array.ndim) + array.shape)

    def _dtype(self, port: Any) -> str:
        name = port.type.removeprefix("tensor(").removesuffix(")")
        if name not in _TYPES:
            raise self._refusal(f"its input {port.name} is a {port.type}")
        return _TYPES[name]

    def _past_shape(self, port: Any, tokens: int) -> list[int]:
        """The usual shape is [batch, heads, tokens, head size], with any of them left open."""
        shape = []
        for axis, size in enumerate(port.shape, -len(port.shape)):
            if not isinstance(size, int):
                meaning = _meaning(size or "", axis, len(port.shape))
                size = _sizes(self._config, tokens).get(meaning)
                if size is None:
                    raise self._refusal(
                        f"neither the graph nor config.json gives the {meaning} of {port.name}"
                    )
            shape.append(size)
        if not shape:
            raise self._refusal(f"its input {port.name} has no shape")
        return shape

    def _refusal(self, reason: str) -> UnsupportedError:
        return UnsupportedError(f"onnxruntime cannot run {self._source} as a decoder: {reason}.")


def _meaning(name: str, axis: int, rank: int) -> str:
    """`axis` counts from the end."""
    if re.search("seq|past|len", name):
        return "tokens"
    if re.search("dim|head_size", name):
        return "head size"
    if "head" in name:  # BLOOM's first axis is the batch times the heads
        return "heads"
    if "batch" in name or axis in (-rank, -4):
        return "batch"
    return {-3: "heads", -2: "tokens"}.get(axis, "head size")


def _sizes(config: dict[str, Any], tokens: int) -> Mapping[str, int | None]:
    heads = setting(config, "num_attention_heads", "n_head")
    width = setting(config, "hidden_size", "n_embd")
    return {
        "batch": 1,
        "tokens": tokens,
        "heads": setting(config, "num_key_value_heads") or heads,
        "head size": setting(config, "head_dim") or (width and heads and width // heads),
    }
