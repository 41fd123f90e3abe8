// From the sums that the slots make over their frames to the gradients of a branch's parameters.
#pragma once

#include "weights.h"

namespace fastdil::FASTDIL_ISA {

// One slot's share of a branch's gradients.
struct Sums {
  Matrices filter;  // [term] (input channel, output channel)
  Matrix mix;       // (output channel, hidden channel)
  Matrix bias, mix_bias;

  Sums(const StageCall& call, int64_t most_terms, Arena& arena) {
    const int64_t width = call.parameter_gradients ? call.width : 0;
    filter = arena.matrices(most_terms, width, width);
    mix = arena.matrix(width, width);
    bias = arena.matrix(1, width);
    mix_bias = arena.matrix(1, width);
  }
};

class WeightGradients {
 public:
  WeightGradients(const StageCall& call, Arena& arena);

  // `sums` are the first slot's, and are overwritten. The others' follow at multiples of `spacing`.
  void write(const Branch& branch, const Weights& weights, const Sums& sums, int64_t spacing, int64_t slots);

 private:
  void write_filter(const Branch& branch, const Weights& weights, Range channels, int64_t slot);
  void unfold_mix(const Branch& branch, const Weights& weights, Range channels, int64_t slot);

  const StageCall& call_;
  const Parameters gradients_;
  const FilterLayout layout_;
  Matrix filter_;     // the gradient of the filter as it is run
  Matrices scratch_;  // [slot]
};

}  // namespace fastdil::FASTDIL_ISA
