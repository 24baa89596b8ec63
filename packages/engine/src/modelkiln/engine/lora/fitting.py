"""Matching an adapter's modules to an engine's linears, and refusing one for another model."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from modelkiln.contract.errors import InputError, LimitError, UnsupportedError
from modelkiln.engine.lora.peft import Pair, Peft
from modelkiln.engine.lora.targets import Target
from modelkiln.engine.lowering.program import Floats

# transformers has wrapped the same decoder in different ways from one version or class to the next.
_WRAPPERS = re.compile(r"^((model|transformer|language_model|text_model)\.)+")
_VISION = re.compile(r"\b(visual|vision_model|vision_tower|connector|multi_modal_projector)\.")
# The relative error within which a saved copy of a module's weights is taken for the engine's.
_ROUNDING = {"fp32": 0.004, "fp16": 0.004, "bf16": 0.004, "q8": 0.03, "q4": 0.3}
_LARGEST = 1e30  # leaves fp32 room for the folded scales
_OTHER_MODEL = "Load it into an engine of the model that it was trained on."


@dataclass(frozen=True)
class Update:
    """What an adapter does to some rows of one operation, in the engine's own scales."""

    op: int
    module: str  # the parts of one module share `down`
    rows: npt.NDArray[np.intp]
    down: Floats
    up: Floats
    gains: Floats | None


def fit(
    adapter: Peft, targets: Mapping[str, Sequence[Target]], weights: memoryview, max_rank: int
) -> list[Update]:
    own = {_WRAPPERS.sub("", name): name for name in targets}
    matched: dict[str, Pair] = {}
    for name, pair in adapter.pairs.items():
        module = name if name in targets else own.get(_WRAPPERS.sub("", name))
        if module is None and _VISION.search(name):
            raise UnsupportedError(
                f"{adapter.path} adapts {name}, but an engine adapts only its decoder, not the "
                "vision encoder. Merge the adapter with PEFT's merge_and_unload, and export that."
            )
        if module is None or module in matched:
            raise InputError(
                f"{adapter.path} adapts {name}, which is not among the {len(targets)} linears in "
                f"the {_layers(targets)} layers of this engine's decoder. {_OTHER_MODEL}"
            )
        _check_shape(adapter, name, pair, targets[module])
        matched[module] = pair
    adapter.config.check_patterns(targets)
    for module in targets:
        if module not in matched and adapter.config.targets(module):
            raise InputError(
                f"{adapter.path} targets {module}, but has no tensors for it: it has "
                f"{_layers(matched)} layers, and this engine {_layers(targets)}. {_OTHER_MODEL}"
            )
    module = max(matched, key=lambda name: len(matched[name].down))
    if (rank := len(matched[module].down)) > max_rank:
        raise LimitError(
            f"{adapter.path} has rank {rank} (in {module}), but this engine's max_lora_rank is "
            f"{max_rank}. Build it with --max-lora-rank {rank}."
        )
    updates: list[Update] = []
    for module, pair in matched.items():
        if pair.base is not None and not _same_base(pair.base, targets[module], weights):
            raise InputError(
                f"{adapter.path} holds weights for {module} that are not this engine's. "
                f"{_OTHER_MODEL}"
            )
        peaks = (float(np.abs(values).max()) for values in (pair.down, pair.up, pair.scale))
        if math.prod(max(1, peak) for peak in peaks) > _LARGEST:
            raise InputError(
                f"In {adapter.path}, {module} overflows: its weights times lora_alpha are over "
                f"{_LARGEST:.0e}. Train it again."
            )
        updates += _updates(module, pair, targets[module], weights)
    return updates


def _layers(modules: Mapping[str, object]) -> int:
    return len({found[0] for name in modules if (found := re.search(r"\.\d+\.", name))})


def _check_shape(adapter: Peft, name: str, pair: Pair, parts: Sequence[Target]) -> None:
    inputs, outputs = parts[0].weight.columns, parts[-1].part.stop
    if (pair.down.shape[1], len(pair.up)) != (inputs, outputs):
        raise InputError(
            f"In {adapter.path}, {name} has {pair.down.shape[1]:,} inputs and {len(pair.up):,} "
            f"outputs, but in this engine {inputs:,} and {outputs:,}. {_OTHER_MODEL}"
        )


def _same_base(saved: Floats, parts: Sequence[Target], weights: memoryview) -> bool:
    if saved.shape != (parts[-1].part.stop, parts[0].weight.columns):
        return False
    for target in parts:
        slabs = target.slabs(weights)
        error = sum(float(np.square(held - saved[rows]).sum()) for rows, held in slabs)
        if error**0.5 > _ROUNDING[target.weight.storage] * np.linalg.norm(saved[target.part]):
            return False
    return True


def _updates(
    module: str, pair: Pair, parts: Sequence[Target], weights: memoryview
) -> Iterator[Update]:
    up = pair.up * np.float32(pair.scale)
    for target in parts:
        gains = None
        if pair.lengths is not None:
            slabs = target.slabs(weights)
            found = [np.linalg.norm(held + up[rows] @ pair.down, axis=1) for rows, held in slabs]
            lengths = np.concatenate(found)
            gains = (pair.lengths[target.part] / np.where(lengths, lengths, np.inf)).astype(
                np.float32
            )
        folded = (pair.down * target.inputs, up[target.part] / target.outputs[:, None])
        yield Update(target.op, module, target.rows, *folded, gains)
