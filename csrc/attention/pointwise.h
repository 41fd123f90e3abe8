// The 1x1 convolutions of ASFormer's layer, and their gradients.
//
// Nothing lies between `merge` and `mix` but a sum, so the first is multiplied through the second:
//
//     mix(hidden + alpha * merge(attended) * mask) = mix(hidden) + folded(attended) * mask
#pragma once

#include "base/parameters.h"
#include "products/sparse.h"

namespace fastdil::FASTDIL_ISA {

// One convolution, or its gradient: a row for each input and then the bias, and a column for each output.
// Once loaded, the weights that frames go through are paired.
struct Pointwise {
  int64_t inputs, outputs;
  Matrix weight;
  Matrix transposed;  // (outputs, inputs); only for weights in a backward pass

  Pointwise(int64_t inputs, int64_t outputs, bool with_transposed, Arena& arena)
      : inputs(inputs),
        outputs(outputs),
        weight(arena.matrix(inputs + 1, outputs)),
        transposed(arena.matrix(with_transposed * outputs, inputs)) {}

  float* bias() const { return weight[inputs]; }

  // to = from weight + bias
  void apply(Matrix to, Operand from, int64_t rows, Prefetcher& prefetcher) const;
  // Adds to this gradient what these rows give it. That share of `from` is nonzero.
  void add_gradient(Matrix from, double density, Matrix incoming, int64_t rows, Prefetcher& prefetcher) const;
};

// All of a layer's, or one task's sums for their gradients.
struct Pointwises {
  Pointwise query, key, value, mix, folded;
  Pointwise merge;  // times alpha

  Pointwises(const StageCall& call, bool with_transposed, Arena& arena);

  void load(const StageCall& call, int64_t layer) const;

  void clear() const;
  // Adds the other tasks' sums, which follow `spacing` apart, to these, and writes the layer's gradients.
  void write_gradients(const StageCall& call, int64_t layer, const Pointwises& weights, int64_t spacing,
                       int64_t tasks) const;
};

}  // namespace fastdil::FASTDIL_ISA
