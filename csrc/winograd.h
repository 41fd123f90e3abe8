// Ways to compute kOutputs results of a filter of kTaps with kPoints multiplications:
//
//     outputs = kOutput ((kFilter taps) * (kInput inputs))
//
// Here each multiplication is a product of width x width, so the three transforms cost little beside it.
#pragma once

#include "simd.h"

namespace fastdil::FASTDIL_ISA {

struct Direct {
  static constexpr int kOutputs = 1, kTaps = 1, kPoints = 1;
  static constexpr float kInput[1][1] = {{1}}, kFilter[1][1] = {{1}}, kOutput[1][1] = {{1}};
};

// Winograd's F(2,3). Each output touches only the three inputs that it depends on, so it is causal even
// in its rounding.
struct Winograd2 {
  static constexpr int kOutputs = 2, kTaps = 3, kPoints = 4;
  static constexpr float kInput[4][4] = {{1, 0, -1, 0}, {0, 1, 1, 0}, {0, -1, 1, 0}, {0, -1, 0, 1}};
  static constexpr float kFilter[4][3] = {{1, 0, 0}, {0.5, 0.5, 0.5}, {0.5, -0.5, 0.5}, {0, 0, 1}};
  static constexpr float kOutput[2][4] = {{1, 1, 1, 0}, {0, 1, -1, 1}};
};

// F(4,3), interpolating at 0, a, -a, b, -b and infinity. These a and b round less than the usual 1 and 2,
// and keep kInput and kOutput exact in float32.
struct Winograd4 {
  static constexpr int kOutputs = 4, kTaps = 3, kPoints = 6;
  static constexpr float a = 0.625f, b = 1.5f, aa = a * a, bb = b * b;
  static constexpr float at_a = 2 * aa * (aa - bb), at_b = 2 * bb * (bb - aa);
  // clang-format off
  static constexpr float kInput[6][6] = {
      {aa * bb, 0,       -aa - bb, 0,        1, 0},
      {0,       -a * bb, -bb,      a,        1, 0},
      {0,       a * bb,  -bb,      -a,       1, 0},
      {0,       -b * aa, -aa,      b,        1, 0},
      {0,       b * aa,  -aa,      -b,       1, 0},
      {0,       aa * bb, 0,        -aa - bb, 0, 1}};
  static constexpr float kFilter[6][3] = {
      {1 / (aa * bb), 0,         0},
      {1 / at_a,      a / at_a,  aa / at_a},
      {1 / at_a,      -a / at_a, aa / at_a},
      {1 / at_b,      b / at_b,  bb / at_b},
      {1 / at_b,      -b / at_b, bb / at_b},
      {0,             0,         1}};
  static constexpr float kOutput[4][6] = {
      {1, 1,      1,       1,      1,       0},
      {0, a,      -a,      b,      -b,      0},
      {0, aa,     aa,      bb,     bb,      0},
      {0, a * aa, -a * aa, b * bb, -b * bb, 1}};
  // clang-format on
};

enum class Method { direct, winograd2, winograd4 };

// Calls body with the struct that describes `method`.
template <class Body>
FASTDIL_INLINE auto with_method(Method method, const Body& body) {
  if (method == Method::winograd4) return body(Winograd4{});
  if (method == Method::winograd2) return body(Winograd2{});
  return body(Direct{});
}

// out = table in, or with the table transposed. Unrolling folds the table away: zeros and ones cost nothing.
template <bool Transposed = false, int Rows, int Columns>
FASTDIL_INLINE void transform(Vec* out, const float (&table)[Rows][Columns], const Vec* in) {
  FASTDIL_UNROLL
  for (int i = 0; i < (Transposed ? Columns : Rows); ++i) {
    Vec sum = -Vec{};  // adding to -0, unlike 0, changes nothing and so compiles to nothing
    FASTDIL_UNROLL
    for (int j = 0; j < (Transposed ? Rows : Columns); ++j) {
      const float factor = Transposed ? table[j][i] : table[i][j];
      if (factor != 0) sum += factor * in[j];
    }
    out[i] = sum;
  }
}

}  // namespace fastdil::FASTDIL_ISA
