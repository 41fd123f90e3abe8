#include "base/copy.h"

#include "base/threads.h"

namespace fastdil::FASTDIL_ISA {
namespace {

// The conversions have no branches, so that the compiler vectorises the loops around them.

FASTDIL_INLINE uint32_t bits_of(float value) { return __builtin_bit_cast(uint32_t, value); }
FASTDIL_INLINE float from_bits(uint32_t bits) { return __builtin_bit_cast(float, bits); }

constexpr uint32_t kInfinity = 0x7f800000;

struct Float32 {
  using Storage = float;
  static FASTDIL_INLINE float widen(float value) { return value; }
  static FASTDIL_INLINE float narrow(float value) { return value; }
};

struct BFloat16 {
  using Storage = uint16_t;
  static FASTDIL_INLINE float widen(uint32_t value) { return from_bits(value << 16); }
  static FASTDIL_INLINE uint16_t narrow(float value) {
    const uint32_t bits = bits_of(value), nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return (bits & 0x7fffffff) > kInfinity ? 0x7fc0 : nearest_even;
  }
};

struct Float16 {
  using Storage = uint16_t;
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  static FASTDIL_INLINE float widen(uint32_t value) {
    const int32_t magnitude = value & 0x7fff;
    const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 2 * kRebias : kRebias);
    const uint32_t subnormal = bits_of(static_cast<float>(magnitude) * 0x1p-24f);
    return from_bits((magnitude < 0x400 ? subnormal : normal) | (value & 0x8000) << 16);
  }
  static FASTDIL_INLINE uint16_t narrow(float value) {
    const uint32_t magnitude = bits_of(value) & 0x7fffffff;
    const uint32_t normal = (magnitude - kRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
    // The last place of 0.5f is the spacing of the subnormals, so the addition does the rounding.
    const uint32_t subnormal = bits_of(from_bits(magnitude) + 0.5f) - bits_of(0.5f);
    const uint32_t finite = magnitude < bits_of(0x1p-14f) ? subnormal : normal;
    const uint32_t overflowed = magnitude > kInfinity ? 0x7e00 : 0x7c00;
    return (magnitude < bits_of(0x1p16f) ? finite : overflowed) | (bits_of(value) >> 16 & 0x8000);
  }
};

template <class To, class From>
void copy_elements(View to, View from, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    auto* __restrict target = static_cast<typename To::Storage*>(to.data) + row * to.row_stride;
    const auto* __restrict source = static_cast<typename From::Storage*>(from.data) + row * from.row_stride;
    const auto copy_row = [&](int64_t step) FASTDIL_INLINE_LAMBDA {
      for (int64_t column = 0; column < columns; ++column) {
        target[column] = To::narrow(From::widen(source[column * step]));
      }
    };
    // A constant step is vectorised. Every second frame is the usual way to halve a frame rate.
    from.column_stride == 1   ? copy_row(1)
    : from.column_stride == 2 ? copy_row(2)
                              : copy_row(from.column_stride);
  }
}

void convert(View to, View from, int64_t rows, int64_t columns) {
  if (from.dtype == Dtype::bfloat16) return copy_elements<Float32, BFloat16>(to, from, rows, columns);
  if (from.dtype == Dtype::float16) return copy_elements<Float32, Float16>(to, from, rows, columns);
  if (to.dtype == Dtype::bfloat16) return copy_elements<BFloat16, Float32>(to, from, rows, columns);
  if (to.dtype == Dtype::float16) return copy_elements<Float16, Float32>(to, from, rows, columns);
  copy_elements<Float32, Float32>(to, from, rows, columns);
}

// A strip is one or two groups of four floats. Shuffles that stay within a group are cheap everywhere.
#if defined(__AVX2__)
constexpr int kStripColumns = 8;
typedef __m256 Strip;
FASTDIL_INLINE Strip load_strip(const float* from, int64_t spacing) {
  return _mm256_loadu2_m128(from + spacing, from);
}
FASTDIL_INLINE Strip zip_low(Strip a, Strip b) { return _mm256_unpacklo_ps(a, b); }
FASTDIL_INLINE Strip zip_high(Strip a, Strip b) { return _mm256_unpackhi_ps(a, b); }
#else
constexpr int kStripColumns = 4;
typedef Vec Strip;
FASTDIL_INLINE Strip load_strip(const float* from, int64_t) { return load(from); }
#if defined(__clang__)
FASTDIL_INLINE Strip zip_low(Strip a, Strip b) { return __builtin_shufflevector(a, b, 0, 4, 1, 5); }
FASTDIL_INLINE Strip zip_high(Strip a, Strip b) { return __builtin_shufflevector(a, b, 2, 6, 3, 7); }
#else
FASTDIL_INLINE Strip zip_low(Strip a, Strip b) { return __builtin_shuffle(a, b, Ints{0, 4, 1, 5}); }
FASTDIL_INLINE Strip zip_high(Strip a, Strip b) { return __builtin_shuffle(a, b, Ints{2, 6, 3, 7}); }
#endif
#endif

// Fills four rows and kStripColumns of `to`.
FASTDIL_INLINE void transpose_strips(Matrix to, Matrix from) {
  Strip in[4];
  FASTDIL_UNROLL
  for (int i = 0; i < 4; ++i) in[i] = load_strip(from[i], 4 * from.stride);
  const Strip low_even = zip_low(in[0], in[2]), low_odd = zip_low(in[1], in[3]);
  const Strip high_even = zip_high(in[0], in[2]), high_odd = zip_high(in[1], in[3]);
  const Strip out[4] = {zip_low(low_even, low_odd), zip_high(low_even, low_odd), zip_low(high_even, high_odd),
                        zip_high(high_even, high_odd)};
  FASTDIL_UNROLL
  for (int i = 0; i < 4; ++i) __builtin_memcpy(to[i], &out[i], sizeof(Strip));
}

// `to` is (rows, columns), and `from` (columns, rows). A last strip that would stick out is moved back.
void transpose(Matrix to, Matrix from, int64_t rows, int64_t columns) {
  if (rows < 4 || columns < kStripColumns) return convert(to, View(from).transposed(), rows, columns);
  // A cache line's worth of columns at a time, so that each line is finished while it is at hand.
  for (int64_t left = 0; left < columns; left += kLineFloats) {
    for (int64_t top = 0; top < rows; top += 4) {
      FASTDIL_UNROLL
      for (int64_t offset = 0; offset < kLineFloats; offset += kStripColumns) {
        const int64_t row = min(top, rows - 4), column = min(left + offset, columns - kStripColumns);
        transpose_strips(to.from(row, column), from.from(column, row));
      }
    }
  }
}

}  // namespace

void copy(View to, View from, int64_t rows, int64_t columns) {
  if (from.column_stride == 1 || from.row_stride != 1) return convert(to, from, rows, columns);
  if (to.dtype == from.dtype) return transpose(as_matrix(to), as_matrix(from.transposed()), rows, columns);

  // Half precision is converted in one step and transposed in another, through a square in the L1 cache.
  constexpr int64_t kSide = 64;
  alignas(64) float floats[kSide * kSide];
  const Matrix square{floats, kSide};
  for (int64_t row = 0; row < rows; row += kSide) {
    for (int64_t column = 0; column < columns; column += kSide) {
      const int64_t height = min(kSide, rows - row), breadth = min(kSide, columns - column);
      const View target = to.from(row, column), source = from.from(row, column).transposed();
      if (to.dtype == Dtype::float32) {
        convert(square, source, breadth, height);
        transpose(as_matrix(target), square, height, breadth);
      } else {
        transpose(square, as_matrix(source), height, breadth);
        convert(target, square, height, breadth);
      }
    }
  }
}

void convert_rows(const Threads& threads, View to, View from, int64_t rows) {
  parallel(threads, Split(threads, rows, 1, to.row_stride * kWorkPerCopy / 2), [&](int64_t, Range part) {
    convert(to.from(part.begin), from.from(part.begin), 1, part.size() * to.row_stride);
  });
}

void clear(View to, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    __builtin_memset(to.from(row).data, 0, columns * size_of(to.dtype));
  }
}

}  // namespace fastdil::FASTDIL_ISA
