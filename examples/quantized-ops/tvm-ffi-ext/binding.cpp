// The graph operators: each checks its arguments, makes its outputs and calls a kernel.

#include <algorithm>

#include "arguments.h"
#include "quantized_ops.h"

namespace {

using namespace graph;
using quantized::Type;
using Inputs = ffi::Array<ffi::Any>;

constexpr int64_t kAnyRank = 64;
constexpr int64_t kOnnxFloat = 1, kOnnxUint8 = 2, kOnnxInt8 = 3;

quantized::Codes CodesAt(void* data, const std::string& dtype) {
  return {data, dtype == "int8" ? Type::kInt8 : dtype == "uint8" ? Type::kUint8 : Type::kInt32};
}

quantized::Codes CodesOf(const Input& input) { return CodesAt(input.data(), input.dtype()); }

float* Floats(const ffi::Tensor& tensor) { return static_cast<float*>(tensor.data_ptr()); }

// A scale's type tells that of the floats, so a node whose scale has no known type is declined.
void CheckScale(const Input& scale) {
  Require(!scale.Needed().dtype().empty(), scale.name(), "has no known type");
  scale.Is({"float32"});
}

void CheckZeroPoint(const Input& zero_point, const Input& codes, const Input& scale) {
  if (!codes.dtype().empty()) zero_point.Is({codes.dtype()});
  zero_point.Holds(scale.count());
}

quantized::Grid GridOf(const Input& scale, const Input& zero_point) {
  return {*scale.data<float>(), zero_point ? CodesOf(zero_point)[0] : 0};
}

// What QuantizeLinear and DequantizeLinear share. One scale is per tensor, several per channel.
struct Affine {
  Input x, scale, zero_point;
  int64_t axis;

  Affine(const Inputs& in, const Attributes& attributes)
      : x(in, 0, "x"), scale(in, 1, "scale"), zero_point(in, 2, "zero_point") {
    axis = Integer(attributes, "axis", 1);
    Require(Integer(attributes, "block_size", 0) == 0, "block_size", "is not supported");
    x.Needed();
    CheckScale(scale.Ranks(0, 1));
    zero_point.Holds(scale.count());
    if (scale.count() >= 0 && scale.count() != 1) scale.Holds(x.size(axis));
  }

  quantized::Channels Channels() const {
    quantized::Channels c{1, 1, x.count(), scale.data<float>(), CodesOf(zero_point)};
    if (scale.count() == 1) return c;
    c.inner = 1;
    for (int64_t i = 0, at = axis < 0 ? axis + x.rank() : axis; i < x.rank(); ++i) {
      (i < at ? c.outer : i == at ? c.channels : c.inner) *= x.size(i);
    }
    return c;
  }
};

struct QuantizeLinear : Affine {
  std::string dtype;

  QuantizeLinear(const Inputs& in, const Attributes& attributes) : Affine(in, attributes) {
    const int64_t named = Integer(attributes, "output_dtype", 0);
    Require(named == 0 || named == kOnnxUint8 || named == kOnnxInt8, "output_dtype",
            "must be int8 or uint8");
    Require(Integer(attributes, "precision", 0) <= kOnnxFloat, "precision", "must be float32");
    x.Is({"float32"});
    dtype = zero_point ? zero_point.dtype() : named == kOnnxInt8 ? "int8" : "uint8";
    Require(!dtype.empty(), "zero_point", "has no known type");
    zero_point.Is({"int8", "uint8"});
  }

  Outputs Run() const {
    const ffi::Tensor y = Empty(x.shape(), dtype);
    quantized::Quantize(CodesAt(y.data_ptr(), dtype), x.data<float>(), Channels());
    return {y};
  }
};

struct DequantizeLinear : Affine {
  DequantizeLinear(const Inputs& in, const Attributes& attributes) : Affine(in, attributes) {
    Require(Integer(attributes, "output_dtype", 0) <= kOnnxFloat, "output_dtype",
            "must be float32");
    const Input& typed = x.dtype().empty() ? zero_point : x;
    Require(!typed.dtype().empty(), "x", "has no known type");
    typed.Is({"int8", "uint8", "int32"});
    CheckZeroPoint(zero_point, x, scale);
  }

  Outputs Run() const {
    const ffi::Tensor y = Empty(x.shape(), "float32");
    quantized::Dequantize(Floats(y), CodesOf(x), Channels());
    return {y};
  }
};

Outputs Scalars(quantized::Grid grid, const std::string& dtype) {
  const ffi::Tensor scale = Empty({}, "float32"), zero_point = Empty({}, dtype);
  *Floats(scale) = grid.scale;
  *static_cast<uint8_t*>(zero_point.data_ptr()) = static_cast<uint8_t>(grid.zero_point);
  return {scale, zero_point};
}

struct ChooseQparams {
  Input x;
  int64_t low, high;

  ChooseQparams(const Inputs& in, const Attributes& attributes) : x(in, 0, "x") {
    low = Integer(attributes, "quant_min", 0);
    high = Integer(attributes, "quant_max", 255);
    x.Needed().Is({"float32"});
    Require(-128 <= low && low < high && high <= (low < 0 ? 127 : 255), "quant_min to quant_max",
            "must be a range of int8 or of uint8");
  }

  quantized::Grid Choose() const {
    return quantized::ChooseQparams(x.data<float>(), x.count(), low, high);
  }

  Outputs Run() const { return Scalars(Choose(), low < 0 ? "int8" : "uint8"); }
};

struct DynamicQuantizeLinear : ChooseQparams {
  DynamicQuantizeLinear(const Inputs& in, const Attributes&) : ChooseQparams(in, {}) {}

  Outputs Run() const {
    const quantized::Grid grid = Choose();
    const Outputs chosen = Scalars(grid, "uint8");
    const ffi::Tensor y = Empty(x.shape(), "uint8");
    const quantized::Codes zero_point{chosen[1].data_ptr(), Type::kUint8};
    quantized::Quantize({y.data_ptr(), Type::kUint8}, x.data<float>(),
                        {1, 1, x.count(), &grid.scale, zero_point});
    return {y, chosen[0], chosen[1]};
  }
};

struct QLinearAdd {
  Input a, a_scale, a_zero, b, b_scale, b_zero, scale, zero;

  QLinearAdd(const Inputs& in, const Attributes&)
      : a(in, 0, "a"),
        a_scale(in, 1, "a_scale"),
        a_zero(in, 2, "a_zero_point"),
        b(in, 3, "b"),
        b_scale(in, 4, "b_scale"),
        b_zero(in, 5, "b_zero_point"),
        scale(in, 6, "scale"),
        zero(in, 7, "zero_point") {
    for (const Input* one : {&a_scale, &b_scale, &scale}) CheckScale(one->Holds(1));
    for (const Input* one : {&a, &b}) one->Needed();
    for (const Input* one : {&a, &b, &a_zero, &b_zero, &zero}) one->Is({"int8", "uint8"});
    CheckZeroPoint(a_zero, a, a_scale);
    CheckZeroPoint(b_zero, b, b_scale);
    zero.Holds(1);
  }

  Outputs Run() const {
    Sizes shape(std::max(a.rank(), b.rank())), a_strides(shape.size()), b_strides(shape.size());
    int64_t a_step = 1, b_step = 1;
    for (int64_t back = 1, i = std::ssize(shape) - 1; i >= 0; ++back, --i) {
      const int64_t a_size = back <= a.rank() ? a.size(-back) : 1;
      const int64_t b_size = back <= b.rank() ? b.size(-back) : 1;
      Require(a_size == b_size || a_size == 1 || b_size == 1, "a and b", "do not broadcast");
      shape[i] = a_size == 1 ? b_size : a_size;
      a_strides[i] = a_size == 1 ? 0 : a_step;
      b_strides[i] = b_size == 1 ? 0 : b_step;
      a_step *= a_size;
      b_step *= b_size;
    }
    const std::string& dtype = zero ? zero.dtype() : a.dtype();
    const ffi::Tensor sum = Empty(shape, dtype);
    if (a.shape() == b.shape()) shape = {a.count()}, a_strides = b_strides = {1};
    quantized::Add(CodesAt(sum.data_ptr(), dtype), GridOf(scale, zero),
                   {CodesOf(a), GridOf(a_scale, a_zero), a_strides.data()},
                   {CodesOf(b), GridOf(b_scale, b_zero), b_strides.data()}, shape.data(),
                   static_cast<int>(shape.size()));
    return {sum};
  }
};

Outputs Linear(const Input& x, const quantized::Matrix& weight, const Input& bias) {
  Sizes shape = x.shape();
  shape.back() = weight.rows;
  const ffi::Tensor y = Empty(shape, "float32");
  if (y.numel() > 0) {
    const int64_t count = y.numel() / weight.rows;
    quantized::MixedLinear(Floats(y), x.data<float>(), count, weight, bias.data<float>());
  }
  return {y};
}

// Float activations times a weight [K, N], or with transB [N, K], that has a grid for each of N.
struct MixedLinear {
  Input x, weight, scale, zero_point, bias;
  bool transposed;
  int64_t n, k;

  MixedLinear(const Inputs& in, const Attributes& attributes)
      : x(in, 0, "x"),
        weight(in, 1, "weight"),
        scale(in, 2, "scale"),
        zero_point(in, 3, "zero_point"),
        bias(in, 4, "bias") {
    transposed = Integer(attributes, "transB", 0);
    weight.Needed().Is({"int8", "uint8"}).Ranks(2, 2);
    n = weight.size(!transposed), k = weight.size(transposed);
    x.Needed().Is({"float32"}).Ranks(1, kAnyRank).EndsIn(k);
    CheckScale(scale.count() == 1 ? scale : scale.Holds(n));
    CheckZeroPoint(zero_point, weight, scale);
    bias.Is({"float32"}).Ranks(1, 1).Holds(n);
  }

  Outputs Run() const {
    const int64_t step = scale.count() != 1;
    return Linear(x,
                  {CodesOf(weight), n, k, k, transposed ? k : 1, transposed ? 1 : n,
                   scale.data<float>(), step, CodesOf(zero_point), step, 0},
                  bias);
  }
};

// Unsigned codes [rows, blocks, bytes], whose zero point is the middle code unless one is given.
quantized::Matrix Blocks(const Input& codes, const Input& scales, void* zero_points, int64_t bits,
                         int64_t rows, int64_t columns, int64_t block) {
  const Type type = bits == 4 ? Type::kUint4 : Type::kUint8;
  const int64_t blocks = (columns + block - 1) / block;
  const int64_t padded = bits == 4 ? blocks + blocks % 2 : blocks;  // rows start at whole bytes
  return {{codes.data(), type},
          rows,
          columns,
          block,
          blocks * block,
          1,
          scales.data<float>(),
          blocks,
          {zero_points, type},
          padded,
          1 << (bits - 1)};
}

struct MatMulNBits {
  Input x, codes, scales, zero_points, bias;
  int64_t n, k, bits, block;

  MatMulNBits(const Inputs& in, const Attributes& attributes)
      : x(in, 0, "A"),
        codes(in, 1, "B"),
        scales(in, 2, "scales"),
        zero_points(in, 3, "zero_points"),
        bias(in, 5, "bias") {
    n = Integer(attributes, "N", 0), k = Integer(attributes, "K", 0);
    bits = Integer(attributes, "bits", 4), block = Integer(attributes, "block_size", 0);
    Require(bits == 4 || bits == 8, "bits", "must be 4 or 8");
    for (int64_t size : {n, k, block}) {
      Require(0 < size && size < (1 << 28), "N, K and block_size", "must be from 1 to 2^28");
    }
    Require(block % 2 == 0, "block_size", "must be even");
    Require(!Input(in, 4, "g_idx"), "g_idx", "is not supported");
    Require(Integer(attributes, "weight_prepacked", 0) == 0, "B", "must not be prepacked");
    const int64_t blocks = (k + block - 1) / block;
    CheckScale(scales.Holds(n * blocks));
    x.Needed().Is({"float32"}).Ranks(1, kAnyRank).EndsIn(k);
    codes.Needed().Is({"uint8"}).Holds(n * blocks * block * bits / 8);
    zero_points.Is({"uint8"}).Holds(n * ((blocks * bits + 7) / 8));
    bias.Is({"float32"}).Holds(n);
  }

  Outputs Run() const {
    return Linear(x, Blocks(codes, scales, zero_points.data(), bits, n, k, block), bias);
  }
};

// Rows of a table: uint8 [rows, blocks, bytes] at 4 or 8 bits, or int8 [rows, columns].
struct Embedding {
  Input codes, scales, ids, zero_points;
  int64_t bits;

  Embedding(const Inputs& in, const Attributes& attributes)
      : codes(in, 0, "codes"),
        scales(in, 1, "scales"),
        ids(in, 2, "ids"),
        zero_points(in, 3, "zero_points") {
    bits = Integer(attributes, "bits", 8);
    Require(bits == 4 || bits == 8, "bits", "must be 4 or 8");
    codes.Needed().Ranks(2, 3).Is({codes.rank() == 2 && bits == 8 ? "int8" : "uint8"});
    Require(codes.rank() == 3 || bits == 8, "codes", "must be [rows, blocks, bytes] at 4 bits");
    Require(codes.count() != 0, "codes", "must not be empty");
    CheckScale(scales.Holds(codes.count() < 0 ? -1 : codes.count() / codes.size(-1)));
    ids.Needed().Is({"int64", "int32"});
    if (!zero_points) return;
    const int64_t rows = codes.Ranks(3, 3).size(0), bytes = (codes.size(1) * bits + 7) / 8;
    zero_points.Is({"uint8"}).Holds(codes.count() < 0 ? -1 : rows * bytes);
  }

  Outputs Run() const {
    const int64_t rows = codes.size(0), block = codes.size(-1) * 8 / bits;
    const int64_t columns = codes.count() / rows * 8 / bits;
    quantized::Matrix table = Blocks(codes, scales, zero_points.data(), bits, rows, columns, block);
    if (codes.rank() == 2) table.codes.type = Type::kInt8, table.middle = 0;
    Sizes shape = ids.shape();
    if (codes.rank() == 3) shape.push_back(codes.size(1));
    shape.push_back(block);
    const ffi::Tensor y = Empty(shape, "float32");
    const bool wide = ids.dtype() == "int64";
    for (int64_t i = 0, count = ids.count(); i < count; ++i) {
      const int64_t id = wide ? ids.data<int64_t>()[i] : ids.data<int32_t>()[i];
      if (id < -rows || id >= rows) {
        throw Refusal{"the id " + std::to_string(id) + " is outside a table of " +
                      std::to_string(rows) + " rows"};
      }
      quantized::EmbeddingRow(Floats(y) + i * columns, table, id < 0 ? id + rows : id);
    }
    return {y};
  }
};

}  // namespace

EXPORT_OPERATOR(onnx_QuantizeLinear, QuantizeLinear);
EXPORT_OPERATOR(onnx_DequantizeLinear, DequantizeLinear);
EXPORT_OPERATOR(onnx_DynamicQuantizeLinear, DynamicQuantizeLinear);
EXPORT_OPERATOR(com_microsoft_QLinearAdd, QLinearAdd);
EXPORT_OPERATOR(com_microsoft_MatMulNBits, MatMulNBits);
EXPORT_OPERATOR(modelkiln_MixedLinear, MixedLinear);
EXPORT_OPERATOR(modelkiln_Embedding, Embedding);
EXPORT_OPERATOR(quantized_ChooseQparams, ChooseQparams);
