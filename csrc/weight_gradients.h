// From the sums that the slots make over their frames to the gradients of a branch's parameters.
#pragma once

#include "weights.h"

namespace fastdil::FASTDIL_ISA {

// A branch's gradients, or one slot's share of them, stacked in one matrix.
struct Sums {
  int64_t rows;
  Matrix filter;  // as it is run, in FilterLayout
  Matrix bias;    // the last row of that
  Matrix mix;     // a row for each channel of the sparser factor: output in the official form, else hidden
  Matrix mix_bias;

  Sums(const StageCall& call, Arena& arena) : rows(call.width * (call.kernel_size + 1) + 2) {
    filter = arena.matrix(call.parameter_gradients ? rows : 0, call.width);
    bias = filter.from(call.width * call.kernel_size);
    mix = bias.from(1);
    mix_bias = mix.from(call.width);
  }
};

class WeightGradients {
 public:
  WeightGradients(const StageCall& call, Arena& arena);

  // `sums` are the first slot's, and are overwritten. The others' follow at multiples of `spacing`.
  void write(const Branch& branch, const Weights& weights, const Sums& sums, int64_t spacing, int64_t slots);

 private:
  void write_filter(const Branch& branch, const Weights& weights, const Sums& sums, Range channels,
                    int64_t slot);
  void unfold_mix(const Branch& branch, const Weights& weights, const Sums& sums, Range channels,
                  int64_t slot);

  const StageCall& call_;
  const Parameters gradients_;
  const FilterLayout layout_;

  Matrices scratch_;  // [slot]
};

}  // namespace fastdil::FASTDIL_ISA
