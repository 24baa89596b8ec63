// Activations and soft caps. MK_MAP and the end of a linear share them, and so round alike.
#pragma once

#include "cpu/vectors.h"
#include "runner_abi.h"

namespace mk {

// Coefficients run from the highest power down.
MK_INLINE Floats polynomial(Floats x, float first, std::initializer_list<float> others) {
  Floats sum = splat(first);
  MK_UNROLL for (float coefficient : others) sum = multiply_add(sum, x, splat(coefficient));
  return sum;
}

// Within 4e-7 of its own size, near zero too: a soft cap multiplies the error by the cap.
MK_INLINE Floats tanh(Floats x) {
  const Floats size = abs(x), square = x * x;
  const Floats series = polynomial(square, -0.00570481436f,
                                   {0.0206389434f, -0.0537396744f, 0.133314418f, -0.333332819f});
  const Floats near = multiply_add(series * square, size, size);
  const Floats far = 1.f - 2.f / (exp2(size * (2 * kLog2E)) + 1.f);
  return Floats(Words(size < 0.625f ? near : far) | (Words(x) & 0x80000000u));
}

// The normal distribution's share below x. A tail is the bell curve times a slowly changing factor.
MK_INLINE Floats normal_share(Floats x) {
  const Floats u = 1.f / multiply_add(abs(x), splat(0.3125f), splat(1));
  const Floats factor = polynomial(u, 0.0350801373f,
                                   {-0.134722452f, 0.138404372f, -0.00262935983f, 0.104342999f,
                                    0.110012565f, 0.124845486f, 0.124666351f});
  const Floats tail = factor * u * exp2(x * x * (-kLog2E / 2));
  return x < 0.f ? tail : 1.f - tail;
}

// (1 + tanh(u)) / 2 is sigmoid(2u).
MK_INLINE Floats tanh_share(Floats x) {
  constexpr float kSlope = 1.59576912f;  // 2 sqrt(2 / pi)
  return sigmoid(x * multiply_add(x * x, splat(0.044715f * kSlope), splat(kSlope)));
}

// Calls `use` with the operation's activation, as a function of a vector.
template <class Use>
MK_INLINE void with_activation(const mk_op& op, Use use) {
  switch (op.activation) {
    case MK_SILU:
      return use([](Floats x) { return x * sigmoid(x); });
    case MK_GELU_TANH:
      return use([](Floats x) { return x * tanh_share(x); });
    case MK_GELU_ERF:
      return use([](Floats x) { return x * normal_share(x); });
    default:
      return use([](Floats x) { return x; });
  }
}

MK_INLINE Floats scaled(Floats x, float scale, float cap) {
  return cap != 0 ? tanh(x * scale) * cap : x * scale;
}

}  // namespace mk
