"""Rotary position settings, in each spelling that transformers has used."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from modelkiln.export.config import Config


@dataclass(frozen=True)
class Rope:
    """Pair i of a head turns by `position * theta ** (-i / pairs) * rates[i]`."""

    theta: float
    rates: tuple[float, ...]
    amplitude: float = 1.0  # multiplies both cos and sin


@dataclass(frozen=True)
class _Unscaled:
    theta: float
    pairs: int
    positions: int
    trained_positions: int


def read_rope(config: Config, head_dim: int, positions: int) -> Rope:
    settings = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    kind = settings.text("rope_type", settings.text("type", "default"))
    if kind not in _SCALINGS:
        key = "rope_type" if "rope_type" in settings.values else "type"
        raise settings.unsupported(key, f"The supported RoPE types are {', '.join(_SCALINGS)}.")
    for place in (settings, config):
        if place.number("partial_rotary_factor", 1) != 1:
            raise place.unsupported(
                "partial_rotary_factor",
                "This family rotates whole heads, in transformers too. Remove the key to get that.",
            )
    theta = settings.number("rope_theta", config.number("rope_theta", 10_000))
    if theta <= 1:
        raise (settings if settings.get("rope_theta") else config).invalid("rope_theta", "above 1")
    # Unlike theta, the top level wins here.
    key = "original_max_position_embeddings"
    trained = config.integer(key, settings.integer(key, positions))
    rope = _SCALINGS[kind](settings, _Unscaled(theta, head_dim // 2, positions, trained))
    settings.get("finetuned")  # a remark in early YaRN checkpoints
    if unread := settings.unread():
        raise settings.unsupported(unread[0], f"RoPE of type {kind} has no such setting.")
    return rope


def _default(_settings: Config, base: _Unscaled) -> Rope:
    return Rope(base.theta, (1.0,) * base.pairs)


def _linear(settings: Config, base: _Unscaled) -> Rope:
    return Rope(base.theta, (1 / settings.number("factor"),) * base.pairs)


def _llama3(settings: Config, base: _Unscaled) -> Rope:
    """Pairs that turned few times over the trained length are slowed; fast ones are kept."""
    factor = settings.number("factor")
    few, many = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    if many <= few:
        raise settings.invalid("high_freq_factor", "above low_freq_factor")
    turns = (
        base.trained_positions * base.theta ** (-pair / base.pairs) / math.tau
        for pair in range(base.pairs)
    )
    return Rope(base.theta, tuple(_blend(1 / factor, 1, (n - few) / (many - few)) for n in turns))


def _yarn(settings: Config, base: _Unscaled) -> Rope:
    """Like llama3, but blended by pair index, and with the logits' temperature corrected."""
    factor = settings.number("factor", base.positions / base.trained_positions)

    def pair_that_turns(times: float) -> float:
        return base.pairs * math.log(base.trained_positions / (times * math.tau), base.theta)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first = pair_that_turns(settings.number("beta_fast", 32))
    last = pair_that_turns(settings.number("beta_slow", 1))
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * base.pairs - 1)
    span = last - first or 0.001
    rates = tuple(_blend(1, 1 / factor, (pair - first) / span) for pair in range(base.pairs))
    amplitude = gain(1)
    if all([settings.get("mscale"), settings.get("mscale_all_dim")]):
        amplitude = gain(settings.number("mscale")) / gain(settings.number("mscale_all_dim"))
    return Rope(base.theta, rates, settings.number("attention_factor", amplitude))


def _blend(start: float, end: float, share: float) -> float:
    return start + (end - start) * min(max(share, 0), 1)


_SCALINGS: dict[str, Callable[[Config, _Unscaled], Rope]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
