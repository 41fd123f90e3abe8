// From the sums that the tasks make over their frames to the gradients of a branch's parameters.
#pragma once

#include "layers/by_frames/weights.h"

namespace fastdil::FASTDIL_ISA {

// A branch's gradients, or one task's share of them, stacked in one matrix.
struct Sums {
  int64_t rows;
  Matrix filter;  // as it is run, in FilterLayout
  Matrix bias;    // the last row of that
  Matrix mix;     // a row for each channel of the sparser factor: output in the official form, else hidden
  Matrix mix_bias;

  Sums(const StageCall& call, Arena& arena) : rows(call.width * (call.kernel_size + 1) + 2) {
    filter = arena.matrix(call.is_backward ? rows : 0, call.width);
    bias = filter.from(call.width * call.kernel_size);
    mix = bias.from(1);
    mix_bias = mix.from(call.width);
  }
};

class WeightGradients {
 public:
  WeightGradients(const StageCall& call, Arena& arena);

  // `sums` are the first task's, and are overwritten. The others' follow at multiples of `spacing`.
  void write(const Branch& branch, const Weights& weights, const Sums& sums, int64_t spacing, int64_t tasks);

 private:
  void write_filter(const Branch& branch, const Weights& weights, const Sums& sums, Range channels,
                    int64_t task);
  void unfold_mix(const Branch& branch, const Weights& weights, const Sums& sums, Range channels,
                  int64_t task);

  const StageCall& call_;
  const Parameters gradients_;
  const FilterLayout layout_;

  Matrices scratch_;  // [task]
};

}  // namespace fastdil::FASTDIL_ISA
