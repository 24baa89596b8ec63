"""Which of the base's layers a draft reads."""

from collections.abc import Sequence

from modelkiln.contract import InputError


def usual_layers(count: int) -> list[int]:
    """2, L/2 and L-3, kept inside a model of very few layers."""
    return [min(max(layer, 0), count - 1) for layer in (2, count // 2, count - 3)]


def checked_layers(layers: object, count: int | None = None) -> list[int]:
    if not (
        isinstance(layers, Sequence)
        and len(layers) == 3
        and all(type(layer) is int and layer >= 0 for layer in layers)
    ):
        raise InputError(f"--eagle-layers must be three whole numbers from 0, not {layers!r}.")
    if count is not None and max(layers) >= count:
        raise InputError(
            f"--eagle-layers has {max(layers)}, but the base's layers are 0 to {count - 1}."
        )
    return list(layers)
