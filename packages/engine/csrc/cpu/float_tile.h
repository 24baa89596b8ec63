// Rows of floats times a float panel: the kernel of float linears and of both halves of attention.
//
// Each result is one chain of multiply-adds in the order of the inputs, so it does not depend on
// how rows are tiled, or on where the chain is cut and resumed.
#pragma once

#include <algorithm>

#include "cpu/panels.h"

namespace mk {

constexpr int kTileVectors = std::min(4, kPanel / kLanes);
#if MK_VECTOR_BITS == 512
constexpr int kTileRows = 8;
#elif MK_ARM
constexpr int kTileRows = 4;
#elif MK_AVX2
constexpr int kTileRows = 3;
#else
constexpr int kTileRows = 2;
#endif

// Up to this many rows read a panel as it is stored. More are worth widening it first.
constexpr int kDirectRows = std::max(4, 2 * kTileRows);

// out[row][0, 32) = (resume ? out : 0) + the sum over k < depth of in[row][k] * panel[k].
struct Product {
  const float* in;
  size_t in_stride;
  float* out;
  size_t out_stride;
  int rows, depth;
  bool resume;
};

template <int Rows, bool Prefetch, class T>
MK_INLINE void float_tile(const Product& product, int first, const T* panel, const T* ahead) {
  const size_t in_stride = product.in_stride, out_stride = product.out_stride;
  const float* in = product.in + first * in_stride;
  const int depth = product.depth;
  for (int column = 0; column < kPanel; column += kTileVectors * kLanes) {
    float* out = product.out + first * out_stride + column;
    Floats sums[Rows][kTileVectors];
    MK_UNROLL for (int r = 0; r < Rows; r++) {
      MK_UNROLL for (int v = 0; v < kTileVectors; v++) {
        sums[r][v] = product.resume ? load(out + r * out_stride + v * kLanes) : Floats{};
      }
    }
#pragma GCC unroll 2
    for (ptrdiff_t k = 0; k < depth; k++) {
      if (Prefetch) prefetch(ahead + k * kPanel, kPanel * sizeof(T));
      Floats inputs[Rows];
      MK_UNROLL for (int r = 0; r < Rows; r++) inputs[r] = splat(in[r * in_stride + k]);
      MK_UNROLL for (int v = 0; v < kTileVectors; v++) {
        Floats weights = widen(panel + k * kPanel + column + v * kLanes);
        if (Rows > 1) MK_KEEP(weights);  // or it is loaded again for each row
        MK_UNROLL for (int r = 0; r < Rows; r++) {
          sums[r][v] = multiply_add(inputs[r], weights, sums[r][v]);
        }
      }
    }
    MK_UNROLL for (int r = 0; r < Rows; r++) {
      MK_UNROLL for (int v = 0; v < kTileVectors; v++) {
        store(out + r * out_stride + v * kLanes, sums[r][v]);
      }
    }
  }
}

template <bool Prefetch, int Rows = kTileRows, class T>
MK_INLINE void float_tiles(const Product& product, const T* panel, const T* ahead, int first = 0) {
  for (; first + Rows <= product.rows; first += Rows) {
    float_tile<Rows, Prefetch>(product, first, panel, ahead);
  }
  if constexpr (Rows > 1) float_tiles<Prefetch, Rows - 1>(product, panel, ahead, first);
}

// For a panel that is already in the first-level cache.
void multiply_panel(const Product& product, const float* panel);

// For a panel in memory, of float, Half, BFloat or int8_t. Fetches as much from `ahead` as it
// reads. `spare` has room for the panel as floats.
template <class T>
void multiply_stored_panel(const Product& product, const T* panel, const T* ahead, float* spare);

}  // namespace mk
