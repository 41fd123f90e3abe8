#include "products/matmul.h"

#include "base/threads.h"

namespace fastdil::FASTDIL_ISA {
namespace {

// A panel this deep fills half of the smallest L1 cache, where it stays while the rows go by. AVX-512's is so
// broad that it gains more from storing its sums half as often.
constexpr int64_t kPanelDepth = (kLanes == 16 ? 32768 : 16384) / (kPanelColumns * sizeof(float));

// Vector multiply-adds between prefetches. Any slower, and the input projection outruns them; any faster, and
// the operands' own loads wait behind them.
constexpr int kStepsPerPrefetch = (kLanes == 16 ? 192 : 384) / (kTileRows * kTileVectors * kStepsPerWord);

// Columns that tiles of one breadth cover. From here to multiply_words(), a step of the depth is one word.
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
      const Vec element = splat_word(left[row * row_step]);
      FASTDIL_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        sums[row][v] =
            is_first ? product(element, factors[v]) : add_product(sums[row][v], element, factors[v]);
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

void multiply_words(Matrix out, Left left, Right right, Shape shape, bool accumulate,
                    Prefetcher& prefetcher) {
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

// The first `count` floats, and then zeros. It reads no others: an operand may be the caller's own tensor.
FASTDIL_INLINE Vec load_first(const float* from, int64_t count) {
  if (count >= kLanes) return load(from);
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps(low_bits(max(count, 0)), from);
#else
  Vec first{};
  for (int lane = 0; lane < count; ++lane) first[lane] = from[lane];
  return first;
#endif
}

// Makes a row of words from each two rows of `from`, which may be `to` itself.
FASTDIL_INLINE void pair_rows(Matrix to, Operand from, int64_t depth, int64_t columns) {
  const auto pair = [&](int64_t step, bool has_second) FASTDIL_INLINE_LAMBDA {
    const float *first = from.stored[step], *second = from.stored[step + has_second];
    float* words = to[step / 2];
    if (from.is_rounded) {
      for (int64_t column = 0; column < columns; column += kLanes) {
        const Words last_steps = has_second ? load_bfloat16_bits(second, column) << 16 : Words{};
        store(words + column, reinterpret_cast<Vec>(load_bfloat16_bits(first, column) | last_steps));
      }
      return;
    }
    const auto pair_vector = [&](int64_t column, int64_t count) FASTDIL_INLINE_LAMBDA {
      store(words + column, words_of(load_first(first + column, count),
                                     has_second ? load_first(second + column, count) : Vec{}));
    };
    int64_t column = 0;
    for (; column + kLanes <= columns; column += kLanes) pair_vector(column, kLanes);
    if (column < columns) pair_vector(column, columns - column);
  };
  for (int64_t step = 0; step + 1 < depth; step += 2) pair(step, true);
  if (depth % 2) pair(depth - 1, false);
}

// Makes a column of words from each two columns of `from`.
FASTDIL_INLINE void pair_columns(Matrix to, Operand from, int64_t rows, int64_t depth) {
  for (int64_t row = 0; row < rows; ++row) {
    const float* steps = from.stored[row];
    float* words = to[row];
    if (from.is_rounded) {  // and of odd depth, so the last word is half padding
      copy_row(words, steps, words_in(depth));
      __builtin_memset(reinterpret_cast<uint16_t*>(words) + depth, 0, sizeof(uint16_t));
      continue;
    }
    int64_t rest = depth;
    for (; rest >= 2 * kLanes; rest -= 2 * kLanes, steps += 2 * kLanes, words += kLanes) {
      store(words, words_in_order(load(steps), load(steps + kLanes)));
    }
    if (rest > 0)
      store(words, words_in_order(load_first(steps, rest), load_first(steps + kLanes, rest - kLanes)));
  }
}

// Multiplies the operands a part at a time. A part that already has a word for each two steps of the depth is
// read where it lies. Any other is first rounded and paired into the L1 cache.
inline void multiply_rounded(Matrix out, Left left, Right right, Shape shape, bool accumulate,
                             Prefetcher& prefetcher) {
  constexpr int64_t kWords = 64, kRows = 8 * kTileRows, kColumns = 128;
  static_assert(kRows % kLanes == 0 && kColumns % kPanelColumns == 0);
  alignas(64) float left_words[kRows * kWords], right_words[kWords * kColumns];
  note(Path::bfloat16);
  for_pieces({0, shape.depth}, 2 * kWords, [&](Range steps) {
    const int64_t depth = steps.size(), words = words_in(depth);
    for_pieces({0, shape.columns}, right.has_pairs ? shape.columns : kColumns, [&](Range columns) {
      const Right part = right.from(steps.begin, columns.begin);
      const Right paired = right.has_pairs ? Right(part.data, part.stride, part.panel_spacing, false)
                                           : Right(right_words, kPanelColumns, words * kPanelColumns, false);
      for_pieces({0, right.has_pairs ? 0 : columns.size()}, kPanelColumns, [&](Range panel) {
        pair_rows({paired.at(0, panel.begin), paired.stride},
                  {{part.at(0, panel.begin), part.stride}, part.is_rounded}, depth, panel.size());
      });
      const bool has_words = left.is_rounded && !left.is_transposed && depth % 2 == 0;
      for_pieces({0, shape.rows}, has_words ? shape.rows : kRows, [&](Range rows) {
        const Operand from = left.from(rows.begin, steps.begin).operand();
        const Matrix to = has_words
                              ? from.stored
                              : Matrix{left_words, left.is_transposed ? kRows : round_up(words, kLanes)};
        if (left.is_transposed) pair_rows(to, from, depth, rows.size());
        if (!left.is_transposed && !has_words) pair_columns(to, from, rows.size(), depth);
        multiply_words(out.from(rows.begin, columns.begin), {to, left.is_transposed}, paired,
                       {rows.size(), columns.size(), words}, accumulate || steps.begin > 0, prefetcher);
      });
    });
  });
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

Right pack(float* buffer, View from, int64_t depth, int64_t columns) {
  const Right to = packed_at(buffer, depth);
  for_pieces({0, columns}, kPanelColumns, [&](Range part) {
    const Matrix panel{to.at(0, part.begin), to.stride};
    copy(panel, from.from(0, part.begin), depth, part.size());
    if (kIsBfloat16) pair_rows(panel, panel, depth, part.size());
  });
  return to;
}

void pair_in_place(Matrix matrix, int64_t depth, int64_t columns) {
  if (kIsBfloat16) pair_rows({matrix.data, 2 * matrix.stride}, matrix, depth, columns);
}

void multiply(Matrix out, Left left, Right right, Shape shape, bool accumulate, Prefetcher& prefetcher) {
  if constexpr (kIsBfloat16) return multiply_rounded(out, left, right, shape, accumulate, prefetcher);
  multiply_words(out, left, right, shape, accumulate, prefetcher);
}

}  // namespace fastdil::FASTDIL_ISA
