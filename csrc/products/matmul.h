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

// The left operand, (rows, depth). Its elements are broadcast, so either axis may be the adjacent one.
struct Left {
  float* data;
  int64_t stride;
  bool is_transposed;

  Left(Matrix matrix, bool is_transposed = false)
      : data(matrix.data), stride(matrix.stride), is_transposed(is_transposed) {}

  Left from(int64_t row, int64_t step = 0) const {
    const Matrix stored{data, stride};
    return {is_transposed ? stored.from(step, row) : stored.from(row, step), is_transposed};
  }
  Left flipped() const { return {{data, stride}, !is_transposed}; }
  View view() const { return is_transposed ? View({data, stride}).transposed() : View({data, stride}); }
};

inline Left transposed(Matrix matrix) { return {matrix, true}; }

// The right operand, (depth, columns), as panels of kPanelColumns.
struct Right {
  float* data;
  int64_t stride, panel_spacing;
  // If so, each stored row has two steps in bfloat16, and a part of the depth must not split a word.
  bool has_pairs;

  Right(float* data, int64_t stride, int64_t panel_spacing, bool has_pairs)
      : data(data), stride(stride), panel_spacing(panel_spacing), has_pairs(has_pairs) {}
  Right(Matrix matrix) : Right(matrix.data, matrix.stride, kPanelColumns, false) {}

  float* at(uint64_t step, uint64_t column) const {
    const uint64_t row = kIsBfloat16 && has_pairs ? step / 2 : step;
    return data + column / kPanelColumns * panel_spacing + row * stride + column % kPanelColumns;
  }
  // `column` starts a panel.
  Right from(int64_t step, int64_t column = 0) const {
    return {at(step, column), stride, panel_spacing, has_pairs};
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
