"""The modes, as data."""

from dataclasses import dataclass

# How a matrix is stored and multiplied.
BLOCKS = "blocks"  # MatMulNBits
BNB4 = "bnb4"  # MatMulBnb4
DYNAMIC = "dynamic"  # 8 bits, and activations that are rounded as the graph runs
STATIC = "static"  # 8 bits, and activations whose ranges were measured


@dataclass(frozen=True)
class Mode:
    scheme: str | None  # None leaves the weights floats
    bits: int | None = None
    head_bits: tuple[int, ...] = ()  # the widths that the output head may have
    accuracy_level: int | None = None  # of MatMulNBits: 4 lets a runtime round activations to int8
    half: bool = False  # computes in float16
    signed: bool | None = None  # of dynamic weights; None goes by the graph's operators


DEFAULT_HEAD_BITS = 8
MODES = {
    "q4": Mode(BLOCKS, bits=4, head_bits=(4, 8), accuracy_level=4),
    "q8w": Mode(BLOCKS, bits=8, head_bits=(8,)),
    "fp16": Mode(None, half=True),
    "q4f16": Mode(BLOCKS, bits=4, head_bits=(4, 8), accuracy_level=4, half=True),
    "bnb4": Mode(BNB4, bits=4, head_bits=(4, 8)),
    "q8": Mode(DYNAMIC, bits=8),
    "int8": Mode(DYNAMIC, bits=8, signed=True),
    "uint8": Mode(DYNAMIC, bits=8, signed=False),
    "qdq": Mode(STATIC, bits=8),
}
METHODS = ("rtn", "gptq")

# What an override can make of a weight.
OVERRIDES = {
    **{name: MODES[name] for name in ("q4", "q8w", "bnb4", "q8", "int8", "uint8", "fp16")},
    "fp32": Mode(None),
}

BLOCK_SIZES = (16, 32, 64, 128, 256)  # those that onnxruntime's CPU kernels take
QUANT_TYPES = ("fp4", "nf4")  # numbered as MatMulBnb4 has them
