#include "products/sparse.h"

namespace fastdil::FASTDIL_ISA {
namespace {

// A panel of the right operand stays in the L1 cache. A last one may be half as wide again, at most 24 KB.
constexpr int kPanelVectors = min(64 / kLanes, kRegisters / 2), kMostVectors = kPanelVectors * 3 / 2;

struct Panel {
  Matrix out, right;
  const float* left;
  int64_t row_step, depth_step;  // of `left`
  const uint64_t* nonzeros;      // [row]
  int64_t rows;
  bool accumulate;
  Prefetcher& prefetcher;
};

template <int Vectors>
__attribute__((noinline)) void multiply_rows(const Panel& panel) {
  // Eight sums cover the latency of two FMA units. A narrow row gets there by taking nonzeros in pairs.
  constexpr int kChains = Vectors <= 5 ? 2 : 1;
  const Matrix right = panel.right;
  const int64_t depth_step = panel.depth_step;
  uint64_t next_bits = panel.nonzeros[0];
  for (int64_t row = 0; row < panel.rows; ++row) {
    const float* left = panel.left + row * panel.row_step;
    float* out = panel.out[row];
    pin(left);
    // Loaded a row early, as the branch that ends a row is often mispredicted.
    uint64_t bits = next_bits;
    next_bits = panel.nonzeros[min(row + 1, panel.rows - 1)];
    Vec sums[kChains][Vectors] = {};
    const auto add_lowest = [&](int chain, bool is_taken) FASTDIL_INLINE_LAMBDA {
      const int64_t step = __builtin_ctzll(bits);
      const float element = __builtin_bit_cast(
          float, __builtin_bit_cast(uint32_t, left[step * depth_step]) & -uint32_t{is_taken});
      const float* factors = right[step];
      pin(factors);  // an address with an index would cost Intel's cores a second micro-op
      FASTDIL_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[chain][v] += element * load(factors + v * kLanes);
      bits &= bits - is_taken;
    };
    // The loop below takes nonzeros in pairs. Of an even count, this first one adds zero and stays for the
    // loop.
    if (bits) add_lowest(0, kChains == 1 || __builtin_parityll(bits));
    panel.prefetcher.fetch_piece();
    while (bits) {
      add_lowest(0, true);
      if constexpr (kChains == 2) add_lowest(1, true);
    }
    FASTDIL_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      if (kChains == 2) sums[0][v] += sums[kChains - 1][v];
    }
    if (panel.accumulate) {
      FASTDIL_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[0][v] += load(out + v * kLanes);
    }
    FASTDIL_UNROLL
    for (int v = 0; v < Vectors; ++v) store(out + v * kLanes, sums[0][v]);
  }
}

template <int Vectors = kMostVectors>
void multiply_panel(const Panel& panel, int64_t vectors) {
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) return multiply_panel<Vectors - 1>(panel, vectors);
  }
  multiply_rows<Vectors>(panel);
}

void multiply_panels(Panel panel, int64_t columns) {
  note(Path::sparse);
  int64_t vectors = ceil_div(columns, kLanes);
  for (; vectors > kMostVectors; vectors -= kPanelVectors) {
    multiply_rows<kPanelVectors>(panel);
    panel.out = panel.out.from(0, kPanelVectors * kLanes);
    panel.right = panel.right.from(0, kPanelVectors * kLanes);
  }
  multiply_panel(panel, vectors);
}

// NaN counts as nonzero.
FASTDIL_INLINE uint64_t find_nonzeros(const float* row, int64_t count) {
  uint64_t bits = 0;
  for_vectors(count,
              [&](int64_t bit) FASTDIL_INLINE_LAMBDA { bits |= lane_bits(load(row + bit) != 0) << bit; });
  return bits & low_bits(count);
}

}  // namespace

// Cycles for a row of a square. A nonzero waits for its loads or for its seven or so scalar instructions, and
// the end of a row is a mispredicted branch. The figures were fitted on Zen 3, and choose well on Zen 5 too.
double sparse_cost(int64_t depth, int64_t columns, double density) {
  if (kIsBfloat16) return 2;  // it has only float32, in which it barely beats AVX-512's dense product
  const int64_t steps = min(depth, kSparseSide), vectors = min(ceil_div(columns, kLanes), kPanelVectors);
  return (25 + density * steps * 0.55 * max(vectors + 1, 6)) / (0.55 * steps * vectors);
}

void multiply_sparse(Matrix out, Left left, Matrix right, Shape shape, bool accumulate,
                     Prefetcher& prefetcher) {
  // These rows of the result stay in the cache for the whole depth.
  constexpr int64_t kRowsAtOnce = 192;
  for_pieces({0, shape.rows}, left.is_transposed ? kSparseSide : kRowsAtOnce, [&](Range rows) {
    for_pieces({0, shape.depth}, kSparseSide, [&](Range steps) {
      const Matrix part{left.from(rows.begin, steps.begin).data, left.stride}, target = out.from(rows.begin);
      const bool adds = accumulate || steps.begin > 0;
      if (left.is_transposed) {
        return SparseSquare(part, rows.size(), steps.size())
            .multiply(target, right, steps.begin, shape.columns, low_bits(steps.size()), adds, prefetcher);
      }
      uint64_t nonzeros[kRowsAtOnce];
      for (int64_t row = 0; row < rows.size(); ++row) nonzeros[row] = find_nonzeros(part[row], steps.size());
      multiply_panels({target, right.from(steps.begin), part.data, part.stride, 1, nonzeros, rows.size(),
                       adds, prefetcher},
                      shape.columns);
    });
  });
}

double density_against(double density, Right weight, int64_t rows, int64_t columns) {
  return sparse_cost(rows, columns, density) < 1 && is_finite({weight.data, weight.stride}, rows, columns)
             ? density
             : 1;
}

void multiply_thinned(Matrix out, Left left, double density, Right right, Shape shape, bool accumulate,
                      Prefetcher& prefetcher) {
  if (sparse_cost(shape.depth, shape.columns, density) < 1) {
    return multiply_sparse(out, left, {right.data, right.stride}, shape, accumulate, prefetcher);
  }
  multiply(out, left, right, shape, accumulate, prefetcher);
}

SparseSquare::SparseSquare(Matrix matrix, int64_t rows, int64_t depth) : matrix_(matrix), rows_(rows) {
  for (int64_t half = 0; half < 2; ++half) {
    for (int64_t row = 0; row < rows; row += kLanes) {
      Words bits{};
      for (int64_t step = min(depth, 32 * half + 32) - 1; step >= 32 * half; --step) {
        bits += bits - reinterpret_cast<Words>(load(matrix[step] + row) != 0);  // true is -1
      }
      __builtin_memcpy(&halves_[half][row], &bits, sizeof bits);
    }
  }
}

void SparseSquare::multiply(Matrix out, Matrix right, int64_t shift, int64_t columns, uint64_t steps,
                            bool accumulate, Prefetcher& prefetcher) const {
  const int64_t first = steps ? __builtin_ctzll(steps) : 0;
  uint64_t nonzeros[kSparseSide];
  for (int64_t row = 0; row < rows_; ++row) {
    nonzeros[row] = ((halves_[0][row] | uint64_t{halves_[1][row]} << 32) & steps) >> first;
  }
  if (steps) right = right.from(shift + first);
  multiply_panels({out, right, matrix_[first], 1, matrix_.stride, nonzeros, rows_, accumulate, prefetcher},
                  columns);
}

}  // namespace fastdil::FASTDIL_ISA
