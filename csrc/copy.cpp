#include "copy.h"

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

typedef float Quad __attribute__((vector_size(16)));

FASTDIL_INLINE Quad zip_low(Quad a, Quad b) { return Quad{a[0], b[0], a[1], b[1]}; }
FASTDIL_INLINE Quad zip_high(Quad a, Quad b) { return Quad{a[2], b[2], a[3], b[3]}; }

template <class To, class From>
struct Copy {
  typename To::Storage* __restrict to;
  const typename From::Storage* __restrict from;
  int64_t to_stride, row_stride, column_stride;

  FASTDIL_INLINE void adjacent(int64_t rows, int64_t columns) const {
    for (int64_t row = 0; row < rows; ++row) {
      auto* __restrict target = to + row * to_stride;
      const auto* __restrict source = from + row * row_stride;
      for (int64_t column = 0; column < columns; ++column) {
        target[column] = To::narrow(From::widen(source[column]));
      }
    }
  }

  FASTDIL_INLINE void scattered(int64_t first_row, int64_t rows, int64_t first_column,
                                int64_t columns) const {
    for (int64_t row = first_row; row < rows; ++row) {
      for (int64_t column = first_column; column < columns; ++column) {
        to[row * to_stride + column] =
            To::narrow(From::widen(from[row * row_stride + column * column_stride]));
      }
    }
  }

  FASTDIL_INLINE void transpose_quads(int64_t row, int64_t column) const {
    Quad in[4];
    FASTDIL_UNROLL
    for (int i = 0; i < 4; ++i) {
      const auto* source = from + (column + i) * column_stride + row;
      in[i] = Quad{From::widen(source[0]), From::widen(source[1]), From::widen(source[2]),
                   From::widen(source[3])};
    }
    const Quad low_even = zip_low(in[0], in[2]), low_odd = zip_low(in[1], in[3]);
    const Quad high_even = zip_high(in[0], in[2]), high_odd = zip_high(in[1], in[3]);
    const Quad out[4] = {zip_low(low_even, low_odd), zip_high(low_even, low_odd),
                         zip_low(high_even, high_odd), zip_high(high_even, high_odd)};
    FASTDIL_UNROLL
    for (int i = 0; i < 4; ++i) {
      const typename To::Storage narrowed[4] = {To::narrow(out[i][0]), To::narrow(out[i][1]),
                                                To::narrow(out[i][2]), To::narrow(out[i][3])};
      __builtin_memcpy(to + (row + i) * to_stride + column, narrowed, sizeof narrowed);
    }
  }

  // Goes through squares of a cache line a side, so that each line is finished while it is at hand.
  FASTDIL_INLINE void transposing(int64_t rows, int64_t columns) const {
    const int64_t whole_rows = rows & ~3, whole_columns = columns & ~3;
    for (int64_t left = 0; left < whole_columns; left += kLineFloats) {
      const int64_t right = min(left + kLineFloats, whole_columns);
      for (int64_t row = 0; row < whole_rows; row += 4) {
        for (int64_t column = left; column < right; column += 4) transpose_quads(row, column);
      }
    }
    scattered(0, whole_rows, whole_columns, columns);
    scattered(whole_rows, rows, 0, columns);
  }
};

template <class To, class From>
void copy_as(View to, View from, int64_t rows, int64_t columns) {
  const Copy<To, From> copy{static_cast<typename To::Storage*>(to.data),
                            static_cast<const typename From::Storage*>(from.data), to.row_stride,
                            from.row_stride, from.column_stride};
  if (from.column_stride == 1) return copy.adjacent(rows, columns);
  if (from.row_stride == 1) return copy.transposing(rows, columns);
  copy.scattered(0, rows, 0, columns);
}

}  // namespace

void copy(View to, View from, int64_t rows, int64_t columns) {
  if (from.dtype == Dtype::bfloat16) return copy_as<Float32, BFloat16>(to, from, rows, columns);
  if (from.dtype == Dtype::float16) return copy_as<Float32, Float16>(to, from, rows, columns);
  if (to.dtype == Dtype::bfloat16) return copy_as<BFloat16, Float32>(to, from, rows, columns);
  if (to.dtype == Dtype::float16) return copy_as<Float16, Float32>(to, from, rows, columns);
  copy_as<Float32, Float32>(to, from, rows, columns);
}

void clear(View to, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row)
    __builtin_memset(to.from(row).data, 0, columns * size_of(to.dtype));
}

}  // namespace fastdil::FASTDIL_ISA
