"""What a decoder's graph may take beside its cache, under the names that exporters agree on."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

Array = npt.NDArray[Any]


def step_inputs(
    inputs: Mapping[str, ir.Value],
    ids: Array,
    past: int = 0,
    *,
    keep: int = 0,
    rotary: Array | None = None,
) -> dict[str, Array]:
    """For `ids` [batch, tokens] after `past` cached ones. The caller picks them and sets types.

    `keep` is how many of the last logits are wanted, by default all. `rotary` is [3, tokens], where
    an image has set the positions apart from the places in the cache.
    """
    batch, tokens = ids.shape
    places = np.arange(past, past + tokens)
    positions = np.broadcast_to(places if rotary is None else rotary[:, None], (3, batch, tokens))
    declared = inputs["position_ids"].shape if "position_ids" in inputs else None
    return {
        "input_ids": ids,
        "attention_mask": np.ones((batch, past + tokens)),
        "position_ids": positions if len(declared or ()) == 3 else positions[0],
        "cache_position": places,
        "token_type_ids": np.zeros_like(ids),
        "use_cache_branch": np.array([past > 0]),
        "num_logits_to_keep": np.array(keep or tokens),
    }
