// The dense matrix product.
#pragma once

#include "base/copy.h"
#include "base/matrix.h"
#include "base/paths.h"
#include "base/prefetch.h"
#include "products/words.h"

namespace fastdil::FASTDIL_ISA {

// The register tile. Its 12 or 24 sums cover the latency of two FMA units, and leave registers for one
// row of the right operand and a broadcast of the left.
constexpr int kTileRows = 6, kTileVectors = kRegisters / 8;
constexpr int kPanelColumns = kTileVectors * kLanes;

// A product of fewer rows wastes much of its last tile, and barely repays packing its right operand.
constexpr int64_t kFewRows = 4 * kTileRows;

// Whether the sequences are long enough for each to have products of its own.
inline bool has_long_sequences(const Batch& batch) { return batch.rows >= kFewRows * batch.size; }

// A matrix that a product may take on either side. A pass that writes one only for products can round it at
// once, with store_rounded(), which saves them a pass of their own.
struct Operand {
  Matrix stored;
  bool is_rounded;

  Operand(Matrix stored, bool is_rounded = false) : stored(stored), is_rounded(is_rounded) {}

  // `column` starts a word.
  Operand from(int64_t row, int64_t column = 0) const {
    return {stored.from(row, is_rounded ? column / kStepsPerWord : column), is_rounded};
  }
  // A vector of the first row.
  FASTDIL_INLINE void write(int64_t column, Vec value) const {
    kIsBfloat16&& is_rounded ? store_rounded(stored.data, column, value) : store(stored.data + column, value);
  }
};

inline Operand rounded(Matrix words) { return {words, kIsBfloat16}; }

// Rounded rows of this many columns, in the memory of as many rows of floats.
inline Operand rounded_over(Matrix floats, int64_t columns) {
  return rounded({floats.data, kIsBfloat16 ? round_up(words_in(columns), kLineFloats) : floats.stride});
}

// The left operand, (rows, depth). Its elements are broadcast, so either axis may be the adjacent one.
struct Left {
  float* data;
  int64_t stride;
  bool is_transposed, is_rounded;

  Left(Operand rows, bool is_transposed = false)
      : data(rows.stored.data),
        stride(rows.stored.stride),
        is_transposed(is_transposed),
        is_rounded(rows.is_rounded) {}
  Left(Matrix matrix, bool is_transposed = false) : Left(Operand(matrix), is_transposed) {}

  Operand operand() const { return {{data, stride}, kIsBfloat16 && is_rounded}; }
  Left from(int64_t row, int64_t step = 0) const {
    return {is_transposed ? operand().from(step, row) : operand().from(row, step), is_transposed};
  }
  Left flipped() const { return {operand(), !is_transposed}; }
  // Only for an operand that is not rounded.
  View view() const { return is_transposed ? View({data, stride}).transposed() : View({data, stride}); }
};

inline Left transposed(Operand rows) { return {rows, true}; }

// The right operand, (depth, columns), as panels of kPanelColumns.
struct Right {
  float* data;
  int64_t stride, panel_spacing;
  // If so, each stored row has two steps in bfloat16, and a part of the depth must not split a word.
  bool has_pairs;
  bool is_rounded = false;

  Right(float* data, int64_t stride, int64_t panel_spacing, bool has_pairs)
      : data(data), stride(stride), panel_spacing(panel_spacing), has_pairs(has_pairs) {}
  Right(Matrix matrix) : Right(matrix.data, matrix.stride, kPanelColumns, false) {}
  Right(Operand rows) : Right(rows.stored) {
    is_rounded = rows.is_rounded;
    if (is_rounded) panel_spacing = words_in(kPanelColumns);
  }

  float* at(uint64_t step, uint64_t column) const {
    const uint64_t row = kIsBfloat16 && has_pairs ? step / 2 : step;
    return data + column / kPanelColumns * panel_spacing + row * stride + column % kPanelColumns;
  }
  // `column` starts a panel.
  Right from(int64_t step, int64_t column = 0) const {
    Right part = *this;
    part.data = at(step, column);
    return part;
  }
};

// Right operands of one shape whose panels are contiguous, so that they stream from the cache in order.
class Packed {
 public:
  Packed() = default;
  Packed(Arena& arena, int64_t count, int64_t depth, int64_t columns)
      : panel_spacing_(odd_lines(words_in(depth) * kPanelColumns)),
        spacing_(odd_lines(panel_spacing_ * ceil_div(columns, kPanelColumns))),
        data_(arena.floats(count * spacing_)) {}

  Right operator[](int64_t index) const {
    return {data_ + index * spacing_, kPanelColumns, panel_spacing_, kIsBfloat16};
  }
  int64_t spacing() const { return spacing_; }

 private:
  int64_t panel_spacing_, spacing_;
  float* data_;
};

// What pack() has left in `buffer`.
inline Right packed_at(float* buffer, int64_t depth) {
  return {buffer, kPanelColumns, depth * kPanelColumns, kIsBfloat16};
}

// `buffer` has room for whole panels of float32.
Right pack(float* buffer, View from, int64_t depth, int64_t columns);

// For weights that many products read. pair_in_place() leaves each row of words over the first of its two
// rows, and paired() is the result. A part may be paired by itself if it starts at an even row, and ends
// before another or with the matrix.
void pair_in_place(Matrix matrix, int64_t depth, int64_t columns);
inline Right paired(Matrix matrix) {
  return {matrix.data, kStepsPerWord * matrix.stride, kPanelColumns, kIsBfloat16};
}

struct Shape {
  int64_t rows, columns, depth;
};

// out = left right, or out += left right. Columns are rounded up to whole vectors. In bfloat16 both operands
// are rounded, and the sums stay float32.
void multiply(Matrix out, Left left, Right right, Shape shape, bool accumulate, Prefetcher& prefetcher);

constexpr int64_t kMostUnpackedRows = 4;

// Whether multiply_unpacked applies, and beats packing `right` first.
inline bool prefers_unpacked(View right, int64_t rows) {
  return rows <= kMostUnpackedRows && right.dtype == Dtype::float32 && right.row_stride == 1;
}

// out = left right, as float32 dot products with the columns of `right`. It writes no column past the shape.
void multiply_unpacked(Matrix out, Matrix left, View right, Shape shape);

inline void multiply(Matrix out, Left left, Right right, Shape shape, bool accumulate = false) {
  Prefetcher idle;
  multiply(out, left, right, shape, accumulate, idle);
}

}  // namespace fastdil::FASTDIL_ISA
