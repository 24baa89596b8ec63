// Runs the quantizer's kernels on awkward shapes and values, in arrays of just the size promised.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <memory>

#include "feedback.h"
#include "kernels.h"

namespace {

using namespace modelkiln;

template <class T>
using Array = std::unique_ptr<T[]>;

template <class T>
Array<T> room(size_t size) {
  return Array<T>(new T[size]);
}

// If `wild`, any bits at all: subnormals, infinities and NaN among them.
Array<float> floats(size_t size, bool wild) {
  const float rare[] = {0, -0.f, 3e38f, -3e38f, __builtin_inff(), -__builtin_inff()};
  Array<float> values = room<float>(size);
  for (size_t i = 0; i < size; i++) {
    const uint32_t bits = uint32_t(mrand48());
    values[i] = float(drand48()) + 0.5f;
    if (wild) std::memcpy(&values[i], &bits, sizeof bits);
    if (wild && bits % 16 == 0) values[i] = rare[bits / 16 % 6];
  }
  return values;
}

void blocks(size_t rows, size_t columns, size_t block, int bits, bool zeros, bool wild) {
  const Type types[] = {Type::kFloat32, Type::kFloat16, Type::kBFloat16};
  const Type type = types[lrand48() % 3];
  const size_t bytes = rows * columns * (type == Type::kFloat32 ? 4 : 2);
  const auto stored = room<unsigned char>(bytes + 1);  // at an odd address
  std::memcpy(&stored[1], floats(rows * columns, wild).get(), bytes);
  const Rows weights{&stored[1], type, rows, columns};
  const auto by_row = floats(rows, wild), by_column = floats(columns, wild);
  const auto importance = floats(columns, wild), levels = floats(2, wild);
  const Format format{bits, block, by_row.get(), by_column.get()};
  const size_t count = rows * ((columns + block - 1) / block);
  const auto codes = room<uint8_t>(count * block * bits / 8);
  const auto points = zeros ? room<uint8_t>(count) : nullptr;
  const auto scales = room<uint16_t>(count);
  TIER::kKernels.quantize(weights, format, {importance.get(), levels.get(), 2},
                          {codes.get(), scales.get(), points.get()});
  TIER::kKernels.compare(weights, format, {codes.get(), scales.get(), points.get()});
  TIER::kKernels.measure(weights, importance.get(), by_column.get(), by_row.get());
}

void with_feedback(size_t rows, size_t columns, int bits, bool zeros, bool wild) {
  const size_t size = rows * columns, level_count = 1 + lrand48() % 5;
  const auto weights = floats(size, wild), carried = floats(size, wild);
  const auto shares = floats(columns * columns, wild), costs = floats(columns, wild);
  const auto levels = floats(level_count, wild);
  const auto codes = room<uint8_t>(size), points = room<uint8_t>(rows);
  const auto errors = room<float>(size), scales = room<float>(rows), losses = room<float>(rows);
  feedback::TIER::Round({columns, rows, weights.get(), carried.get(), shares.get(), costs.get()},
                        {bits, zeros, levels.get(), level_count},
                        {codes.get(), errors.get(), scales.get(), points.get(), losses.get()});
}

}  // namespace

int main() {
  int cases = 0;
  srand48(0);
  for (size_t block = 16; block <= 256; block *= 2) {
    for (size_t rows : {1, 8, 9}) {
      for (size_t columns : {size_t{1}, block - 1, block, block + 1}) {
        for (int kind = 0; kind < 8; kind++, cases++) {
          const int bits = kind & 1 ? 8 : 4;
          blocks(rows, columns, block, bits, kind & 2, kind & 4);
          if (columns <= 33 || (columns == feedback::kLargestBlock && rows == 1)) {
            with_feedback(rows, columns, bits, kind & 2, kind & 4);
          }
        }
      }
    }
  }
  std::printf("%d\n", cases);
}
