"""Operator types, by what they do to the range and the precision of their inputs."""


def _types(names: str) -> frozenset[str]:
    return frozenset(names.split())


# These stay float32: runtimes lack float16 kernels for them, or the result would differ.
DEFAULT_BLOCK_LIST = _types(
    "Cast Resize Upsample TopK CumSum Min Max NonMaxSuppression RoiAlign Range "
    "RandomNormal RandomNormalLike RandomUniform RandomUniformLike Bernoulli Multinomial "
    "QuantizeLinear DequantizeLinear DynamicQuantizeLinear"
)

# Read a tensor of any type.
ANY_TYPE = _types("Cast Shape Size")
RESHAPING = _types("Identity Reshape Transpose Squeeze Unsqueeze Flatten")
MOVING = RESHAPING | _types(
    "Concat Split Slice Gather GatherElements GatherND Expand Tile Pad Where Trilu "
    "ScatterND ScatterElements TensorScatter"
)

ATTENTION = _types("Attention MultiHeadAttention GroupQueryAttention")
PRODUCTS = _types("MatMul Gemm Einsum Conv ConvTranspose FusedMatMul MatMulNBits MatMulBnb4")
# The size of their first output does not follow their input's.
BOUNDED = _types(
    "Softmax Sigmoid HardSigmoid Tanh Softsign Erf Sign Sin Cos RMSNormalization "
    "LayerNormalization InstanceNormalization GroupNormalization LpNormalization "
    "SimplifiedLayerNormalization SkipLayerNormalization SkipSimplifiedLayerNormalization"
)
SQUARING = _types("Pow Exp ReduceSumSquare ReduceProd")
FINE = _types("Range Reciprocal ReduceL2 LpNormalization")

# The first of the inputs that hold angles, coordinates, or numbers about to be rounded.
EXACT_INPUTS = {
    **dict.fromkeys(("Sin", "Cos", "Tan", "Floor", "Ceil", "Round", "Mod", "Range"), 0),
    **dict.fromkeys(("Resize", "Upsample", "GridSample", "RoiAlign"), 1),
}
