// Float32 matrices in the workspace.
//
// Rows are padded to whole vectors. The padding may hold anything, since no sum ever runs across it.
#pragma once

#include "base/simd.h"

namespace fastdil::FASTDIL_ISA {

struct Matrix {
  float* data;
  int64_t stride;

  float* operator[](int64_t row) const { return data + row * stride; }
  Matrix from(int64_t row, int64_t column = 0) const { return {data + row * stride + column, stride}; }
  explicit operator bool() const { return data != nullptr; }
};

// Matrices of one shape, evenly spaced.
struct Matrices {
  float* data;
  int64_t stride, spacing;

  Matrix operator[](int64_t index) const { return {data + index * spacing, stride}; }
  Matrices from(int64_t index) const { return {data + index * spacing, stride, spacing}; }
};

// Rounds floats up to an odd number of cache lines. Streams a power of two apart would crowd a few sets.
constexpr int64_t odd_lines(int64_t floats) { return (ceil_div(floats, kLineFloats) | 1) * kLineFloats; }

// Hands out the workspace. With none it only counts, which is how a call learns the size that it needs.
class Arena {
 public:
  explicit Arena(void* workspace) : base_(static_cast<float*>(workspace)) {}

  float* floats(int64_t count) {
    float* taken = base_ ? base_ + used_ : nullptr;
    used_ += round_up(count, kLineFloats);
    return taken;
  }

  Matrices matrices(int64_t count, int64_t rows, int64_t columns) {
    const int64_t stride = columns <= 4 * kLineFloats ? round_up(columns, kLineFloats) : odd_lines(columns);
    const int64_t spacing = odd_lines(rows * stride);
    return {floats(count * spacing), stride, spacing};
  }

  Matrix matrix(int64_t rows, int64_t columns) {
    const Matrices one = matrices(1, rows, columns);
    return {one.data, one.stride};
  }

  // Lets two users who take turns have the same memory, each from its own copy of this arena.
  void skip_past(const Arena& other) { used_ = max(used_, other.used_); }

  bool has_memory() const { return base_ != nullptr; }
  int64_t bytes() const { return used_ * sizeof(float); }

 private:
  float* base_;
  int64_t used_ = 0;
};

// The same memory for each task: as much as `measured`, an arena that only counts, has handed out.
class TaskArenas {
 public:
  TaskArenas() = default;
  TaskArenas(Arena& arena, int64_t tasks, const Arena& measured)
      : spacing_(measured.bytes() / sizeof(float)), data_(arena.floats(tasks * spacing_)) {}

  Arena operator[](int64_t task) const { return Arena(data_ + task * spacing_); }
  int64_t spacing() const { return spacing_; }

 private:
  int64_t spacing_;
  float* data_;
};

inline void fill_zero(Matrix to, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; column += kLanes) store(to[row] + column, Vec{});
  }
}

FASTDIL_INLINE void copy_row(float* to, const float* from, int64_t columns) {
  for (int64_t column = 0; column < columns; column += kLanes) store(to + column, load(from + column));
}

inline void add_matrices(Matrix to, Matrix first, Matrix second, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      store(to[row] + column, load(first[row] + column) + load(second[row] + column));
    }
  }
}

inline void add_matrix(Matrix to, Matrix from, int64_t rows, int64_t columns) {
  add_matrices(to, to, from, rows, columns);
}

inline void scale_rows(Matrix matrix, const float* factors, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      store(matrix[row] + column, load(matrix[row] + column) * factors[row]);
    }
  }
}

inline void scale_matrix(Matrix matrix, float factor, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; column += kLanes)
      store(matrix[row] + column, load(matrix[row] + column) * factor);
  }
}

inline void offset_rows(Matrix matrix, const float* offsets, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; column += kLanes)
      add_to(matrix[row] + column, splat(offsets[row]));
  }
}

// The sum of the first vector of each row.
FASTDIL_INLINE Vec sum_rows(Matrix from, int64_t rows) {
  Vec sums[8] = {};  // independent, to hide the latency of an addition
  int64_t row = 0;
  for (; row + 8 <= rows; row += 8) {
    FASTDIL_UNROLL
    for (int i = 0; i < 8; ++i) sums[i] += load(from[row + i]);
  }
  for (; row < rows; ++row) sums[0] += load(from[row]);
  return ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]));
}

// It may also deny a matrix whose sums overflow.
inline bool is_finite(Matrix matrix, int64_t rows, int64_t columns) {
  for (int64_t column = 0; column < columns; column += kLanes) {
    if (lane_bits(sum_rows(matrix.from(0, column), rows) * 0 != 0) & low_bits(columns - column)) return false;
  }
  return true;
}

// Adds the sum of the rows of `from` to `total`.
inline void add_rows(float* total, Matrix from, int64_t rows, int64_t columns) {
  for (int64_t column = 0; column < columns; column += kLanes) {
    add_to(total + column, sum_rows(from.from(0, column), rows));
  }
}

// Adds the other tasks' partial sums, which follow `spacing` apart, to the first's, in a fixed order.
inline Matrix sum_tasks(Matrix first, int64_t spacing, int64_t tasks, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      Vec sum = load(first[row] + column);
      for (int64_t task = 1; task < tasks; ++task) sum += load(first[row] + task * spacing + column);
      store(first[row] + column, sum);
    }
  }
  return first;
}

}  // namespace fastdil::FASTDIL_ISA
