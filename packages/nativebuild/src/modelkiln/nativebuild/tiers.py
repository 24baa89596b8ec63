"""The CPU tiers. A tier is a set of features; its flags and its checks follow from them."""

from dataclasses import dataclass

BASELINE = "cpu"

# Each feature by the probe's name for it, with the macro that compilers define when it is on.
MACROS = {
    "x86_64": {
        "sse2": "__SSE2__",
        "sse3": "__SSE3__",
        "ssse3": "__SSSE3__",
        "sse4.1": "__SSE4_1__",
        "sse4.2": "__SSE4_2__",
        "popcnt": "__POPCNT__",
        "avx": "__AVX__",
        "avx2": "__AVX2__",
        "fma": "__FMA__",
        "f16c": "__F16C__",
        "avxvnni": "__AVXVNNI__",
        "avx512f": "__AVX512F__",
        "avx512bw": "__AVX512BW__",
        "avx512dq": "__AVX512DQ__",
        "avx512vl": "__AVX512VL__",
        "avx512vnni": "__AVX512VNNI__",
    },
    "aarch64": {
        "neon": "__ARM_NEON",
        "dotprod": "__ARM_FEATURE_DOTPROD",
        "i8mm": "__ARM_FEATURE_MATMUL_INT8",
    },
}


@dataclass(frozen=True)
class Tier:
    machine: str
    name: str
    priority: int  # the highest that the CPU can run is loaded; gaps leave room for new tiers
    requires: tuple[str, ...]
    flags: tuple[str, ...]


def _x86(name: str, priority: int, *features: str) -> Tier:
    # -march is spelled out because some distributions' compilers default to x86-64-v2 or v3.
    flags = ("-march=x86-64", *(f"-m{feature}" for feature in features))
    return Tier("x86_64", name, priority, ("sse2", *features), flags)


def _arm(name: str, priority: int, level: str, *features: str) -> Tier:
    flags = ("+".join((f"-march={level}", *features)),)
    return Tier("aarch64", name, priority, ("neon", *features), flags)


_AVX = ("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "avx")
_AVX2 = (*_AVX, "avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

TIERS = (
    _x86(BASELINE, 0),
    _x86("cpu_avx", 10, *_AVX),
    _x86("cpu_avx2", 20, *_AVX2),
    _x86("cpu_avxvnni", 30, *_AVX2, "avxvnni"),
    _x86("cpu_avx512", 40, *_AVX512),
    _x86("cpu_avx512vnni", 50, *_AVX512, "avx512vnni"),
    _arm(BASELINE, 0, "armv8-a"),
    _arm("cpu_dotprod", 10, "armv8.2-a", "dotprod"),
    _arm("cpu_i8mm", 20, "armv8.2-a", "dotprod", "i8mm"),
)

TIER_NAMES = tuple(dict.fromkeys(tier.name for tier in TIERS))
