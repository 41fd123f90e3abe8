// Matrix products that skip the zeros of the left operand. A ReLU and dropout each leave half of them.
//
// One row of the result stays in registers, and each nonzero adds a row of the right operand to it. Every
// multiply-add so has a load of its own, and the product gains only where about a third or more are zero.
// The bfloat16 build never chooses these products, so they never read a rounded or paired operand.
#pragma once

#include "base/threads.h"
#include "products/matmul.h"

namespace fastdil::FASTDIL_ISA {

// The left operand is searched in squares of this side: a word has a bit for each element of a row.
constexpr int64_t kSparseSide = 64;

// The time of a sparse product as a share of the dense one's.
double sparse_cost(int64_t depth, int64_t columns, double density);

// out = left right, or out += left right. Columns are rounded up to whole vectors.
void multiply_sparse(Matrix out, Left left, Matrix right, Shape shape, bool accumulate,
                     Prefetcher& prefetcher);

// Whichever of the sparse and the dense product is quicker if that share of `left` is nonzero. The choice
// never looks at `left`, so no frame can change the rounding of another. If `right` is a weight, `density`
// comes from density_against().
void multiply_thinned(Matrix out, Left left, double density, Right right, Shape shape, bool accumulate,
                      Prefetcher& prefetcher);

// `density`, or 1 if zeros may not be skipped: zero times a weight of NaN or infinity gives NaN, as in torch.
double density_against(double density, Right weight, int64_t rows, int64_t columns);

// A square of a transposed left operand, searched once for several products.
class SparseSquare {
 public:
  // `matrix` is (depth, rows), and neither is above kSparseSide.
  SparseSquare(Matrix matrix, int64_t rows, int64_t depth);

  // Sums over the steps of the depth whose bits are set. Step i reads row `shift` + i of `right`, which need
  // exist for no other step.
  void multiply(Matrix out, Matrix right, int64_t shift, int64_t columns, uint64_t steps, bool accumulate,
                Prefetcher& prefetcher) const;

 private:
  Matrix matrix_;
  int64_t rows_;
  alignas(64) uint32_t halves_[2][kSparseSide];  // of each row's word
};

}  // namespace fastdil::FASTDIL_ISA
