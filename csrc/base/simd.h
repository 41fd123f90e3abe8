// Vectors of floats as wide as the instruction set that this translation unit is compiled for.
//
// Each instruction set has its own namespace, FASTDIL_ISA, and the kernels use no standard templates:
// the linker keeps one copy of an inline function, and might keep the AVX-512 one.
#pragma once

#include <stdint.h>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define FASTDIL_INLINE inline __attribute__((always_inline))
#define FASTDIL_INLINE_LAMBDA __attribute__((always_inline))
#define FASTDIL_UNROLL _Pragma("GCC unroll 24")

namespace fastdil::FASTDIL_ISA {

// FASTDIL_EMULATE_AVX512 lets a processor with AVX2 run the 16-lane code, for the sanitizers.
#if defined(__AVX512F__) || defined(FASTDIL_EMULATE_AVX512)
#define FASTDIL_LANES 16
constexpr int kRegisters = 32;
#elif defined(__AVX2__)
#define FASTDIL_LANES 8
constexpr int kRegisters = 16;
#elif defined(__aarch64__)
#define FASTDIL_LANES 4
constexpr int kRegisters = 32;
#else
#define FASTDIL_LANES 4
constexpr int kRegisters = 16;
#endif

constexpr int kLanes = FASTDIL_LANES;

constexpr int kLineFloats = 16;  // a cache line, and the widest vector

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4)));

constexpr int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t max(int64_t a, int64_t b) { return a < b ? b : a; }
constexpr int64_t clamp(int64_t value, int64_t low, int64_t high) { return max(low, min(value, high)); }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// A word with its first `count` bits set, up to all 64.
constexpr uint64_t low_bits(int64_t count) { return count < 64 ? (uint64_t{1} << count) - 1 : ~uint64_t{0}; }

FASTDIL_INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
FASTDIL_INLINE void store(float* to, Vec value) { *reinterpret_cast<UnalignedVec*>(to) = value; }
FASTDIL_INLINE void add_to(float* to, Vec value) { store(to, load(to) + value); }
FASTDIL_INLINE Vec splat(float value) { return value - Vec{}; }

// Hides a value from the compiler, which so has to keep it in a register as it is written.
template <class Value>
FASTDIL_INLINE void pin(Value& value) {
  asm("" : "+r"(value));
}

// For a vector that is used several times, which the compiler would load again for each.
FASTDIL_INLINE Vec load_once(const float* from) {
  Vec value = load(from);
#if defined(__AVX512F__)
  asm("" : "+v"(value));
#endif
  return value;
}

FASTDIL_INLINE float sum_lanes(Vec x) {
  typedef float Quad __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  __builtin_memcpy(quads, &x, sizeof x);
  FASTDIL_UNROLL
  for (int i = 1; i < kLanes / 4; ++i) quads[0] += quads[i];
  return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
}

FASTDIL_INLINE int32_t max_lanes(Ints x) {
  typedef int32_t Quad __attribute__((vector_size(16)));
  const auto larger = [](Quad a, Quad b) { return a > b ? a : b; };
  Quad quads[kLanes / 4];
  __builtin_memcpy(quads, &x, sizeof x);
  Quad peak = quads[0];
  FASTDIL_UNROLL
  for (int i = 1; i < kLanes / 4; ++i) peak = larger(peak, quads[i]);
  peak = larger(peak, Quad{peak[2], peak[3], peak[0], peak[1]});
  return larger(peak, Quad{peak[1], peak[0], peak[3], peak[2]})[0];
}

// Like torch's, these let NaN through.
FASTDIL_INLINE Vec at_least(Vec floor, Vec x) {
// The compiler would compare and blend.
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, floor, x);
#elif FASTDIL_LANES == 8
  return _mm256_max_ps(floor, x);
#else
  return floor > x ? floor : x;
#endif
}
FASTDIL_INLINE Vec relu_gradient(Vec x, Vec incoming) { return x <= 0 ? Vec{} : incoming; }

FASTDIL_INLINE Ints lane_indices() {
  Ints indices{};
  FASTDIL_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) indices[lane] = lane;
  return indices;
}

// Lane i of `value` where bit first+i is set, and zero elsewhere. `first` is a multiple of kLanes.
FASTDIL_INLINE Vec where_bits(uint64_t bits, int64_t first, Vec value) {
#if defined(__AVX512F__)
  return _mm512_maskz_mov_ps(static_cast<__mmask16>(bits >> first), value);
#else
  // One broadcast serves all the vectors of half a word.
  const Ints half = Ints{} + static_cast<int32_t>(bits >> (first & 32));
  const Ints own = (Ints{} + 1) << (lane_indices() + static_cast<int32_t>(first & 31));
  return (half & own) == own ? value : Vec{};
#endif
}

// Bit i is lane i of a comparison.
FASTDIL_INLINE uint64_t lane_bits(Ints comparison) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(reinterpret_cast<__m512i>(comparison));
#elif FASTDIL_LANES == 8
  return _mm256_movemask_ps(reinterpret_cast<Vec>(comparison));
#elif FASTDIL_LANES == 4 && defined(__x86_64__)
  return _mm_movemask_ps(reinterpret_cast<Vec>(comparison));
#else
  const Ints set = comparison & ((Ints{} + 1) << lane_indices());
  int32_t bits = 0;
  FASTDIL_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) bits |= set[lane];
  return bits;
#endif
}

// Calls body(first column) for each vector of `count` columns, or of the first 64: one word of bits.
template <class Body>
FASTDIL_INLINE void for_vectors(int64_t count, const Body& body) {
  if (count >= 64) {
    FASTDIL_UNROLL
    for (int64_t column = 0; column < 64; column += kLanes) body(column);
  } else {
    for (int64_t column = 0; column < count; column += kLanes) body(column);
  }
}

constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;  // few bits, so multiples are exact

// exp(x) for x <= 0 or NaN: a power of two times a Taylor series on [-ln(2)/2, ln(2)/2].
FASTDIL_INLINE Vec exp_nonpositive(Vec x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Vec shifted = x * 1.44269504f + kRounder, power = shifted - kRounder;
  const Vec r = x - power * kLn2High - power * kLn2Low;
  Vec series = r * (1.f / 5040) + 1.f / 720;
  series = series * r + 1.f / 120;
  series = series * r + 1.f / 24;
  series = series * r + 1.f / 6;
  series = series * r + 0.5f;
  series = (series * r + 1) * r + 1;
  const Vec scale = reinterpret_cast<Vec>(((reinterpret_cast<Ints>(shifted) + 127) & 0xff) << 23);
  return x < -87 ? Vec{} : series * scale;
}

// 2^x for x <= 0 or NaN, to 1e-7, in about half the instructions: attention takes one for every score.
FASTDIL_INLINE Vec exp2_nonpositive(Vec x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves the exponent's bits at the low end
  x = at_least(splat(-127), x);
  const Vec shifted = x + kRounder, r = x - (shifted - kRounder);
  Vec series = r * 0.00132647271f + 0.00967151265f;  // of least relative error on [-1/2, 1/2]
  series = series * r + 0.0555073374f;
  series = series * r + 0.240222421f;
  series = series * r + 0.693146978f;
  return (series * r + 1) * reinterpret_cast<Vec>(reinterpret_cast<Words>(shifted) << 23);
}

// log(x) for finite x >= 1 or NaN: an exponent plus the series of 2 atanh((m-1)/(m+1)), m near 1.
FASTDIL_INLINE Vec log_at_least_one(Vec x) {
  constexpr int32_t kHalfRootTwo = 0x3f3504f3;
  const Ints offset = (reinterpret_cast<Ints>(x) & 0x7fffffff) - kHalfRootTwo;
  const Vec power = __builtin_convertvector(offset >> 23, Vec);
  const Vec m = reinterpret_cast<Vec>((offset & 0x7fffff) + kHalfRootTwo);
  const Vec s = (m - 1) / (m + 1), square = s * s;
  const Vec series = (((square * (2.f / 9) + 2.f / 7) * square + 2.f / 5) * square + 2.f / 3) * square + 2;
  return x == x ? power * kLn2High + (s * series + power * kLn2Low) : x;
}

}  // namespace fastdil::FASTDIL_ISA
