"""Rotary position settings, in each spelling that transformers has used."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from modelkiln.export.config import Config


@dataclass(frozen=True)
class Rope:
    """Pair i of a head turns by `position * theta ** (-i / pairs) * rates[i] / stretches[i]`."""

    theta: float
    rates: tuple[float, ...]
    amplitude: float = 1.0  # multiplies both cos and sin
    # LongRoPE. A call that reaches position `long_from` uses the long ones for all its tokens.
    stretches: tuple[float, ...] = ()
    long_stretches: tuple[float, ...] = ()
    long_from: int = 0
    axes: tuple[int, ...] = ()  # M-RoPE: which of a token's three positions turns each pair

    @property
    def pairs(self) -> int:
        return len(self.rates)


@dataclass(frozen=True)
class RopeRules:
    """What a family's code in transformers makes of the rotary keys."""

    theta: float = 10_000
    theta_key: str = "rope_theta"  # at the top level
    trained_positions: int | None = None  # for an absent original_max_position_embeddings
    aliases: Mapping[str, str] = field(default_factory=dict)  # older names of RoPE types
    layer_type: str | None = None  # where rope_parameters has an entry for each
    partial: bool = False  # it reads partial_rotary_factor
    sections: bool = False  # it requires mrope_section


PLAIN_RULES = RopeRules()
_AXES = 3
# Those of the scaled types. They are often left behind when the type is changed.
_SETTINGS = (
    *("factor", "attention_factor", "low_freq_factor", "high_freq_factor"),
    *("beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim"),
    *("short_factor", "long_factor"),
)


@dataclass(frozen=True)
class _Unscaled:
    theta: float
    pairs: int
    positions: int
    trained_positions: int


def read_rope(config: Config, head_dim: int, positions: int, rules: RopeRules) -> Rope:
    settings = _settings(config, rules.layer_type)
    kind = settings.text("rope_type", settings.text("type", "default"))
    kind = rules.aliases.get(kind, kind)
    if kind not in _SCALINGS:
        key = "rope_type" if "rope_type" in settings.values else "type"
        raise settings.unsupported(key, f"The supported RoPE types are {', '.join(_SCALINGS)}.")
    theta = settings.number("rope_theta", config.number(rules.theta_key, rules.theta))
    if theta <= 1:
        place, key = (
            (settings, "rope_theta") if settings.get("rope_theta") else (config, rules.theta_key)
        )
        raise place.invalid(key, "above 1")
    # Unlike theta, the top level wins here.
    key = "original_max_position_embeddings"
    inner = settings.integer(key, positions)
    trained = config.integer(key, rules.trained_positions or inner)
    pairs = _pairs(config, settings, head_dim, rules.partial, scaled=kind != "default")
    rope = _SCALINGS[kind](settings, _Unscaled(theta, pairs, positions, trained))
    if rules.sections:
        rope = replace(rope, axes=_axes(settings, rope))
    settings.get("finetuned")  # a remark in early YaRN checkpoints
    for key in settings.unread():
        if key not in _SETTINGS:
            raise settings.unsupported(key, f"RoPE of type {kind} has no such setting.")
        settings.pass_over(key)
    return rope


def _settings(config: Config, layer_type: str | None) -> Config:
    scaled = bool(config.get("rope_scaling"))
    if layer_type is None:
        return config.section("rope_scaling" if scaled else "rope_parameters")
    by_type = config.section("rope_parameters")
    for key in by_type.values.keys() - {"full_attention", "sliding_attention"}:
        raise by_type.invalid(key, "inside full_attention or sliding_attention")
    own = by_type.section(layer_type)
    if not scaled or layer_type != "full_attention":
        return own
    scaling = config.section("rope_scaling").values
    theta = {"rope_theta": own.get("rope_theta")}
    return Config(config.path, {**theta, **scaling}, "rope_scaling.")


def _pairs(config: Config, settings: Config, head_dim: int, partial: bool, *, scaled: bool) -> int:
    key = "partial_rotary_factor"
    shares = {
        place: place.number(key, 1) for place in (config, settings) if place.get(key) is not None
    }
    if not partial:
        for place in (place for place, share in shares.items() if share != 1):
            if scaled:
                raise place.unsupported(
                    key,
                    "This family rotates whole heads, and with a scaled RoPE transformers fails "
                    "on that key too. Remove it.",
                )
            place.pass_over(key)
        return head_dim // 2
    place = settings if settings in shares else config
    width = int(head_dim * shares.get(place, 1))
    if width % 2 or not 0 < width <= head_dim:
        raise place.invalid(key, f"a share of the head size ({head_dim}) that is an even number")
    return width // 2


def _axes(settings: Config, rope: Rope) -> tuple[int, ...]:
    sections = settings.integers("mrope_section", _AXES)
    if sum(sections) != rope.pairs:
        raise settings.invalid("mrope_section", f"a list that adds up to {rope.pairs}, half a head")
    if rope.long_from:
        raise settings.unsupported("mrope_section", "That is not supported with LongRoPE.")
    return tuple(axis for axis, count in enumerate(sections) for _ in range(count))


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


def _longrope(settings: Config, base: _Unscaled) -> Rope:
    """A searched factor for each pair: one set within the trained length, and one past it."""
    short, long = (tuple(settings.numbers(f"{n}_factor", base.pairs)) for n in ("short", "long"))
    factor = settings.number("factor", base.positions / base.trained_positions)
    growth = math.log(max(factor, 1), max(base.trained_positions, 2))
    amplitude = settings.number("attention_factor", math.sqrt(1 + growth))
    rope = Rope(base.theta, (1.0,) * base.pairs, amplitude, short)
    if base.positions <= base.trained_positions:
        return rope
    return replace(rope, long_stretches=long, long_from=base.trained_positions)


def _blend(start: float, end: float, share: float) -> float:
    return start + (end - start) * min(max(share, 0), 1)


_SCALINGS: dict[str, Callable[[Config, _Unscaled], Rope]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
