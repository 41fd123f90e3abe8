// Rows of bfloat16 in the workspace, a vector at a time. Such a row takes half as many floats as it has
// columns.
#pragma once

#include "base/simd.h"

namespace fastdil::FASTDIL_ISA {

typedef uint16_t Halves __attribute__((vector_size(sizeof(Vec) / 2), aligned(2), may_alias));

// The nearest bfloat16, in the low half of each word.
FASTDIL_INLINE Words nearest_bfloat16(Vec x) {
  const Words bits = reinterpret_cast<Words>(x);
  return (x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) >> 16;
}

FASTDIL_INLINE Halves to_bfloat16(Vec x) {
#if defined(__AVX512BF16__)
  return reinterpret_cast<Halves>(_mm512_cvtneps_pbh(x));
#else
  return __builtin_convertvector(nearest_bfloat16(x), Halves);
#endif
}

FASTDIL_INLINE void store_bfloat16(float* row, int64_t column, Vec x) {
  *reinterpret_cast<Halves*>(reinterpret_cast<uint16_t*>(row) + column) = to_bfloat16(x);
}

// In the low half of each word.
FASTDIL_INLINE Words load_bfloat16_bits(const float* row, int64_t column) {
  const Halves halves = *reinterpret_cast<const Halves*>(reinterpret_cast<const uint16_t*>(row) + column);
// The compiler would widen each half of the vector by itself.
#if defined(__AVX512F__)
  return reinterpret_cast<Words>(_mm512_maskz_cvtepu16_epi32(0xffff, reinterpret_cast<__m256i>(halves)));
#elif FASTDIL_LANES == 8
  return reinterpret_cast<Words>(_mm256_cvtepu16_epi32(reinterpret_cast<__m128i>(halves)));
#else
  return __builtin_convertvector(halves, Words);
#endif
}

FASTDIL_INLINE Vec load_bfloat16(const float* row, int64_t column) {
  return reinterpret_cast<Vec>(load_bfloat16_bits(row, column) << 16);
}

}  // namespace fastdil::FASTDIL_ISA
