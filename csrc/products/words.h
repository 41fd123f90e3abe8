// The operands of a product, as 32-bit words.
//
// A word is one float32, unless the kernels are compiled with FASTDIL_BFLOAT16. Then it is two bfloat16 from
// consecutive steps of the depth, and one instruction multiplies both and adds them to a float32 sum. So the
// same product serves either precision, and in bfloat16 it takes half as many steps.
#pragma once

#include "base/bfloat16.h"
#include "base/matrix.h"

namespace fastdil::FASTDIL_ISA {

#if !defined(FASTDIL_BFLOAT16)

constexpr int kStepsPerWord = 1;

FASTDIL_INLINE Vec words_of(Vec first_step, Vec) { return first_step; }
FASTDIL_INLINE Vec words_in_order(Vec first, Vec) { return first; }
FASTDIL_INLINE Vec splat_word(float word) { return splat(word); }
FASTDIL_INLINE Vec product(Vec a, Vec b) { return a * b; }
FASTDIL_INLINE Vec add_product(Vec sums, Vec a, Vec b) { return sums + a * b; }
FASTDIL_INLINE Vec as_operand(Vec x) { return x; }

#else

constexpr int kStepsPerWord = 2;

FASTDIL_INLINE Vec first_steps(Vec words) {
  return reinterpret_cast<Vec>(reinterpret_cast<Words>(words) << 16);
}
FASTDIL_INLINE Vec last_steps(Vec words) {
  return reinterpret_cast<Vec>(reinterpret_cast<Words>(words) & 0xffff0000);
}

#if defined(__AVX512BF16__)

// All elements of `first`, and then of `second`.
FASTDIL_INLINE Vec words_in_order(Vec first, Vec second) {
  return reinterpret_cast<Vec>(_mm512_cvtne2ps_pbh(second, first));
}

// Word i has element i of both.
FASTDIL_INLINE Vec words_of(Vec first_step, Vec last_step) {
  const Ints places = lane_indices() | (lane_indices() + kLanes) << 16;
  const Vec in_order = words_in_order(first_step, last_step);
  return reinterpret_cast<Vec>(
      _mm512_permutexvar_epi16(reinterpret_cast<__m512i>(places), reinterpret_cast<__m512i>(in_order)));
}

FASTDIL_INLINE Vec add_product(Vec sums, Vec a, Vec b) {
  return _mm512_dpbf16_ps(sums, reinterpret_cast<__m512bh>(a), reinterpret_cast<__m512bh>(b));
}

#else  // The same three with the same rounding, so that any processor can test the rest.

FASTDIL_INLINE Vec words_in_order(Vec first, Vec second) {
  const Halves both[] = {to_bfloat16(first), to_bfloat16(second)};
  return __builtin_bit_cast(Vec, both);
}

FASTDIL_INLINE Vec words_of(Vec first_step, Vec last_step) {
  return reinterpret_cast<Vec>(nearest_bfloat16(first_step) | nearest_bfloat16(last_step) << 16);
}

FASTDIL_INLINE Vec add_product(Vec sums, Vec a, Vec b) {
  return (sums + last_steps(a) * last_steps(b)) + first_steps(a) * first_steps(b);
}

#endif

// As an integer, since no arithmetic may touch a word's bits.
FASTDIL_INLINE Vec splat_word(float word) {
  return reinterpret_cast<Vec>(Words{} + __builtin_bit_cast(uint32_t, word));
}
FASTDIL_INLINE Vec product(Vec a, Vec b) { return add_product(Vec{}, a, b); }

// The value that a product sees of `x`.
FASTDIL_INLINE Vec as_operand(Vec x) { return last_steps(words_of(x, x)); }

#endif

constexpr bool kIsBfloat16 = kStepsPerWord == 2;

constexpr int64_t words_in(int64_t depth) { return ceil_div(depth, kStepsPerWord); }

// Stores a vector of a row as a product will take it.
FASTDIL_INLINE void store_rounded(float* row, int64_t column, Vec x) {
  kIsBfloat16 ? store_bfloat16(row, column, x) : store(row + column, x);
}

}  // namespace fastdil::FASTDIL_ISA
