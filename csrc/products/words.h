// The operands of a product, as 32-bit words.
//
// A word is one float32, unless the kernels are compiled with FASTDIL_BFLOAT16. Then it is two bfloat16 from
// consecutive steps of the depth, and one instruction multiplies both and adds them to a float32 sum. So the
// same product serves either precision, and in bfloat16 it takes half as many steps.
#pragma once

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
FASTDIL_INLINE void store_rounded(float* row, int64_t column, Vec x) { store(row + column, x); }
FASTDIL_INLINE Vec load_rounded(const float* row, int64_t column) { return load(row + column); }
FASTDIL_INLINE Vec words_of_rounded(Vec first_step, Vec) { return first_step; }

#else

constexpr int kStepsPerWord = 2;

typedef uint32_t Words __attribute__((vector_size(sizeof(Vec))));
typedef uint16_t Halves __attribute__((vector_size(sizeof(Vec) / 2), aligned(2), may_alias));

FASTDIL_INLINE Vec first_steps(Vec words) {
  return reinterpret_cast<Vec>(reinterpret_cast<Words>(words) << 16);
}
FASTDIL_INLINE Vec last_steps(Vec words) {
  return reinterpret_cast<Vec>(reinterpret_cast<Words>(words) & 0xffff0000);
}

#if defined(__AVX512BF16__)

FASTDIL_INLINE Halves halves_of(Vec x) { return reinterpret_cast<Halves>(_mm512_cvtneps_pbh(x)); }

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

#else  // The same with the same rounding, so that any processor can test the rest.

FASTDIL_INLINE Words nearest_bfloat16(Vec x) {
  const Words bits = reinterpret_cast<Words>(x);
  return (x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) >> 16;
}

FASTDIL_INLINE Halves halves_of(Vec x) { return __builtin_convertvector(nearest_bfloat16(x), Halves); }

FASTDIL_INLINE Vec words_in_order(Vec first, Vec second) {
  const Halves both[] = {halves_of(first), halves_of(second)};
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

// A rounded row has its columns in order, two to a word. These take the kLanes from `column` on.
FASTDIL_INLINE void store_rounded(float* row, int64_t column, Vec x) {
  *reinterpret_cast<Halves*>(reinterpret_cast<uint16_t*>(row) + column) = halves_of(x);
}
FASTDIL_INLINE Vec load_rounded(const float* row, int64_t column) {
  const Halves halves = *reinterpret_cast<const Halves*>(reinterpret_cast<const uint16_t*>(row) + column);
#if defined(__AVX512F__)  // the compiler would widen each half of the vector by itself
  return first_steps(
      reinterpret_cast<Vec>(_mm512_maskz_cvtepu16_epi32(0xffff, reinterpret_cast<__m256i>(halves))));
#else
  return first_steps(reinterpret_cast<Vec>(__builtin_convertvector(halves, Words)));
#endif
}
FASTDIL_INLINE Vec words_of_rounded(Vec first_step, Vec last_step) {
  return reinterpret_cast<Vec>(reinterpret_cast<Words>(first_step) >> 16 |
                               reinterpret_cast<Words>(last_step));
}

#endif

constexpr bool kIsBfloat16 = kStepsPerWord == 2;

constexpr int64_t words_in(int64_t depth) { return ceil_div(depth, kStepsPerWord); }

}  // namespace fastdil::FASTDIL_ISA
