#include "cpu/float_tile.h"

namespace mk {

MK_NOINLINE void multiply_panel(const Product& product, const float* panel) {
  float_tiles<false>(product, panel, panel);
}

template <class T>
void multiply_stored_panel(const Product& product, const T* panel, const T* ahead, float* spare) {
  if (product.rows <= kDirectRows) return float_tiles<true>(product, panel, ahead);
  for (int at = 0, end = product.depth * kPanel; at < end; at += kPanel) {
    prefetch(ahead + at, kPanel * sizeof(T));
    MK_UNROLL for (int i = 0; i < kPanel; i += kLanes) store(spare + at + i, widen(panel + at + i));
  }
  multiply_panel(product, spare);
}

template void multiply_stored_panel(const Product&, const float*, const float*, float*);
template void multiply_stored_panel(const Product&, const Half*, const Half*, float*);
template void multiply_stored_panel(const Product&, const BFloat*, const BFloat*, float*);
template void multiply_stored_panel(const Product&, const int8_t*, const int8_t*, float*);

}  // namespace mk
