// Copies between the caller's tensors, of any strides and dtype, and float32 matrices.
#pragma once

#include "api.h"
#include "base/matrix.h"

namespace fastdil::FASTDIL_ISA {

constexpr int64_t size_of(Dtype dtype) { return dtype == Dtype::float32 ? 4 : 2; }

struct View {
  void* data;
  Dtype dtype;
  int64_t row_stride, column_stride;

  View(void* data, Dtype dtype, int64_t row_stride, int64_t column_stride = 1)
      : data(data), dtype(dtype), row_stride(row_stride), column_stride(column_stride) {}
  View(Matrix matrix) : View(matrix.data, Dtype::float32, matrix.stride) {}

  View from(int64_t row, int64_t column = 0) const {
    const int64_t offset = (row * row_stride + column * column_stride) * size_of(dtype);
    return {static_cast<char*>(data) + offset, dtype, row_stride, column_stride};
  }
  View transposed() const { return {data, dtype, column_stride, row_stride}; }
  explicit operator bool() const { return data != nullptr; }
};

// For a view of float32 whose columns are adjacent.
inline Matrix as_matrix(View view) { return {static_cast<float*>(view.data), view.row_stride}; }

// One sequence of a tensor, as (channels, frames).
inline View sequence_of(const Tensor& tensor, int64_t sequence, int64_t stage = 0) {
  const int64_t offset =
      (stage * tensor.stage_stride + sequence * tensor.batch_stride) * size_of(tensor.dtype);
  return {static_cast<char*>(tensor.data) + offset, tensor.dtype, tensor.channel_stride, tensor.frame_stride};
}

// The columns of `to` are adjacent, and one of the two is float32. Nothing outside the shape is touched.
void copy(View to, View from, int64_t rows, int64_t columns);

// Copies whole rows, padding included, between two dtypes of one layout. One of the two is float32.
void convert_rows(const Threads& threads, View to, View from, int64_t rows);

// The columns of `to` are adjacent.
void clear(View to, int64_t rows, int64_t columns);

}  // namespace fastdil::FASTDIL_ISA
