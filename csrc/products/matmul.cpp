#include "products/matmul.h"

namespace fastdil::FASTDIL_ISA {
namespace {

// A panel this deep fills half of the smallest L1 cache, where it stays while the rows go by. AVX-512's is so
// broad that it gains more from storing its sums half as often.
constexpr int64_t kPanelDepth = (kLanes == 16 ? 32768 : 16384) / (kPanelColumns * sizeof(float));

// Vector multiply-adds between prefetches. Any slower, and the input projection outruns them; any faster, and
// the operands' own loads wait behind them.
constexpr int kStepsPerPrefetch = (kLanes == 16 ? 192 : 384) / (kTileRows * kTileVectors);

// Columns that tiles of one breadth cover.
struct Panel {
  Matrix out;
  Left left;
  Right right;
  Shape shape;
  bool accumulate;
  Prefetcher& prefetcher;
};

// Calls body(row, its first element) on each row of a tile. The one pointer steps from row to row, or the
// compiler would keep a pointer for each on the stack.
template <int Rows, class Body>
FASTDIL_INLINE void for_tile_rows(Matrix tile, const Body& body) {
  FASTDIL_UNROLL
  for (int row = 0; row < Rows; ++row) {
    pin(tile.data);
    body(row, tile.data);
    tile.data += tile.stride;
  }
}

template <int Rows, int Columns>
FASTDIL_INLINE void prefetch_tile(Matrix tile) {
  for_tile_rows<Rows>(tile, [](int, float* line) FASTDIL_INLINE_LAMBDA {
    FASTDIL_UNROLL
    for (int column = 0; column < Columns; column += kLineFloats) __builtin_prefetch(line + column);
  });
}

template <int Rows, int Vectors, bool Transposed>
FASTDIL_INLINE void multiply_tile(const Panel& panel, float* out, float* left, const float* right) {
  const int64_t row_step = Transposed ? 1 : panel.left.stride,
                depth_step = Transposed ? panel.left.stride : 1;
  if (panel.accumulate) prefetch_tile<Rows, Vectors * kLanes>({out, panel.out.stride});
  Vec sums[Rows][Vectors];
  const int64_t right_step = panel.right.stride, spacing = panel.right.panel_spacing;
  const auto step = [&](bool is_first) FASTDIL_INLINE_LAMBDA {
    Vec factors[Vectors];
    FASTDIL_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      factors[v] = load(right + v / kTileVectors * spacing + v % kTileVectors * kLanes);
    }
    FASTDIL_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Vec element = splat(left[row * row_step]);
      FASTDIL_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        sums[row][v] = is_first ? element * factors[v] : sums[row][v] + element * factors[v];
      }
    }
    left += depth_step;
    right += right_step;
  };
  // Clearing the sums instead costs as much as two steps.
  step(true);
  for (int64_t remaining = panel.shape.depth - 1; remaining > 0;) {
    const int64_t steps = min(remaining, kStepsPerPrefetch);
    remaining -= steps;
    if (steps > kStepsPerPrefetch / 2) panel.prefetcher.fetch_piece();
    // The processor finds the next tile's rows itself only if they are short.
    if (!Transposed && row_step > 4 * kLineFloats) {
      prefetch_tile<Rows, kStepsPerPrefetch>({left + Rows * row_step, row_step});
    }
#pragma GCC unroll 4
    for (int64_t k = 0; k < steps; ++k) step(false);
  }

  if (panel.accumulate) {
    for_tile_rows<Rows>({out, panel.out.stride}, [&](int row, float* line) FASTDIL_INLINE_LAMBDA {
      FASTDIL_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[row][v] += load(line + v * kLanes);
    });
  }
  for_tile_rows<Rows>({out, panel.out.stride}, [&](int row, float* line) FASTDIL_INLINE_LAMBDA {
    FASTDIL_UNROLL
    for (int v = 0; v < Vectors; ++v) store(line + v * kLanes, sums[row][v]);
  });
}

// Multiplies `count` tiles of rows from `first` on, and returns the row after them.
template <int Rows, int Vectors, bool Transposed>
__attribute__((noinline)) int64_t multiply_tiles(const Panel& panel, int64_t first, int64_t count) {
  const int64_t row_step = Transposed ? 1 : panel.left.stride;
  for (int64_t column = 0; column < panel.shape.columns; column += Vectors * kLanes) {
    const float* right = panel.right.at(0, column);
    float *left = panel.left.data + first * row_step, *out = panel.out[first] + column;
    for (int64_t tile = 0; tile < count; ++tile, left += Rows * row_step, out += Rows * panel.out.stride) {
      multiply_tile<Rows, Vectors, Transposed>(panel, out, left, right);
    }
  }
  return first + count * Rows;
}

template <int Vectors, bool Transposed>
void multiply_rows(const Panel& panel) {
  static_assert(kTileRows == 6);
  const int64_t rows = panel.shape.rows;
  int64_t row = 0;
  if constexpr (Vectors <= kTileVectors) {
    // Two tiles of four rows are quicker than one of six and one of two, which waits on its sums.
    const int64_t sixes = rows / 6 - (rows % 6 == 2);
    if (sixes > 0) row = multiply_tiles<6, Vectors, Transposed>(panel, row, sixes);
  }
  if (rows - row >= 4) row = multiply_tiles<4, Vectors, Transposed>(panel, row, (rows - row) / 4);
  if (rows - row >= 2) row = multiply_tiles<2, Vectors, Transposed>(panel, row, 1);
  if (rows - row >= 1) multiply_tiles<1, Vectors, Transposed>(panel, row, 1);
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
  note(Path::unpacked);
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
      return Panel{out.from(0, first),   left.from(0, k),
                   right.from(k, first), {shape.rows, end - first, depth},
                   accumulate || k > 0,  prefetcher};
    };
    if (whole > 0) multiply_panel<kTileVectors>(panel(0, whole));
    if (over > 0) multiply_panel<kTileVectors + 1>(panel(whole, shape.columns));
  }
}

}  // namespace fastdil::FASTDIL_ISA
