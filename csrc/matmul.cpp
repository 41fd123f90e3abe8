#include "matmul.h"

namespace fastdil::FASTDIL_ISA {
namespace {

// A panel this deep fills half of the smallest L1 cache, where it stays while the rows go by.
constexpr int64_t kPanelDepth = 16384 / (kPanelColumns * sizeof(float));

// A piece is prefetched every 384 vector multiply-adds: any faster, and the operands' own loads wait behind
// it.
constexpr int kStepsPerPrefetch = 384 / (kTileRows * kTileVectors);

// Columns that are a whole number of tiles, or fewer than one.
struct Panel {
  Matrix out;
  Left left;
  Right right;
  Shape shape;
  bool accumulate;
  Prefetcher& prefetcher;
};

template <int Rows, int Vectors, bool Transposed>
FASTDIL_INLINE void multiply_tile(const Panel& panel, int64_t first_row, int64_t first_column) {
  const int64_t row_step = Transposed ? 1 : panel.left.stride,
                depth_step = Transposed ? panel.left.stride : 1;
  const float* left = panel.left.data + first_row * row_step;
  const float* right = panel.right.at(0, first_column);
  const Matrix out = panel.out.from(first_row, first_column);
  FASTDIL_UNROLL
  for (int row = 0; row < Rows; ++row) {
    if (!panel.accumulate) break;
    FASTDIL_UNROLL
    for (int column = 0; column < Vectors * kLanes; column += kLineFloats) {
      __builtin_prefetch(out[row] + column);
    }
  }
  Vec sums[Rows][Vectors] = {};
  const int64_t right_step = panel.right.stride, spacing = panel.right.panel_spacing;
  const auto step = [&]() FASTDIL_INLINE_LAMBDA {
    Vec factors[Vectors];
    FASTDIL_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      factors[v] = load(right + v / kTileVectors * spacing + v % kTileVectors * kLanes);
    }
    FASTDIL_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Vec element = splat(left[row * row_step]);
      FASTDIL_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[row][v] += element * factors[v];
    }
    left += depth_step;
    right += right_step;
  };
  int64_t remaining = panel.shape.depth;
  for (; remaining >= kStepsPerPrefetch; remaining -= kStepsPerPrefetch) {
    panel.prefetcher.fetch_piece();
#pragma GCC unroll 4
    for (int k = 0; k < kStepsPerPrefetch; ++k) step();
  }
  for (; remaining > 0; --remaining) step();

  if (panel.accumulate) {
    FASTDIL_UNROLL
    for (int row = 0; row < Rows; ++row) {
      FASTDIL_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[row][v] += load(out[row] + v * kLanes);
    }
  }
  FASTDIL_UNROLL
  for (int row = 0; row < Rows; ++row) {
    FASTDIL_UNROLL
    for (int v = 0; v < Vectors; ++v) store(out[row] + v * kLanes, sums[row][v]);
  }
}

template <int Vectors, bool Transposed>
__attribute__((noinline)) void multiply_rows(const Panel& panel) {
  constexpr int kRows = Vectors > kTileVectors ? 4 : kTileRows;
  const int64_t rows = panel.shape.rows;
  for (int64_t column = 0; column < panel.shape.columns; column += Vectors * kLanes) {
    // Two tiles of four rows are quicker than one of six and one of two, which waits on its sums.
    const int64_t fours = kRows == 4 ? 0 : rows % 6 == 2 && rows > 2 ? 8 : 0;
    int64_t row = 0;
    for (; row + kRows <= rows - fours; row += kRows) multiply_tile<kRows, Vectors, Transposed>(panel, row, column);
    for (; kRows > 4 && row + 4 <= rows; row += 4) multiply_tile<4, Vectors, Transposed>(panel, row, column);
    if ((rows - row) & 2) multiply_tile<2, Vectors, Transposed>(panel, row, column);
    if ((rows - row) & 1) multiply_tile<1, Vectors, Transposed>(panel, rows - 1, column);
  }
}

template <int Vectors>
void multiply_panel(const Panel& panel) {
  if constexpr (Vectors > 1) {
    if (panel.shape.columns <= (Vectors - 1) * kLanes) return multiply_panel<Vectors - 1>(panel);
  }
  panel.left.is_transposed ? multiply_rows<Vectors, true>(panel) : multiply_rows<Vectors, false>(panel);
}

// Each column is a sum of its own, to cover the latency of the FMA units.
template <int Columns>
FASTDIL_INLINE void dot_products(float* out, const float* left, Matrix columns, int64_t depth) {
  Vec sums[Columns] = {};
  int64_t k = 0;
  for (; k + kLanes <= depth; k += kLanes) {
    FASTDIL_UNROLL
    for (int i = 0; i < Columns; ++i) sums[i] += load(left + k) * load(columns[i] + k);
  }
  FASTDIL_UNROLL
  for (int i = 0; i < Columns; ++i) out[i] = sum_lanes(sums[i]);
  for (; k < depth; ++k) {
    FASTDIL_UNROLL
    for (int i = 0; i < Columns; ++i) out[i] += left[k] * columns[i][k];
  }
}

}  // namespace

void multiply_unpacked(Matrix out, Matrix left, View right, Shape shape) {
  constexpr int kColumns = 8;
  const Matrix columns{static_cast<float*>(right.data), right.column_stride};
  for (int64_t column = 0; column < shape.columns;) {
    const bool whole = column + kColumns <= shape.columns;
    for (int64_t row = 0; row < shape.rows; ++row) {
      if (whole) {
        dot_products<kColumns>(out[row] + column, left[row], columns.from(column), shape.depth);
      } else {
        dot_products<1>(out[row] + column, left[row], columns.from(column), shape.depth);
      }
    }
    column += whole ? kColumns : 1;
  }
}

void multiply(Matrix out, Left left, Right right, Shape shape, bool accumulate, Prefetcher& prefetcher) {
  // A lone vector has too few sums to cover their latency, and so joins the panel before it.
  const int64_t vectors = ceil_div(shape.columns, kLanes), over = vectors % kTileVectors;
  const int64_t whole = (vectors - over - (over == 1 && vectors > 1 ? kTileVectors : 0)) * kLanes;
  for (int64_t k = 0; k < shape.depth; k += kPanelDepth) {
    const int64_t depth = min(kPanelDepth, shape.depth - k);
    const auto panel = [&](int64_t first, int64_t end) {
      return Panel{out.from(0, first), left.from(0, k), right.from(k, first), {shape.rows, end - first, depth},
                   accumulate || k > 0, prefetcher};
    };
    if (whole > 0) multiply_panel<kTileVectors>(panel(0, whole));
    if (over > 0) multiply_panel<kTileVectors + 1>(panel(whole, shape.columns));
  }
}

}  // namespace fastdil::FASTDIL_ISA
