// One layer's weights in the layouts that the products want, and the way back for their gradients.
//
// They are prepared on every call, because nothing tells us when a user has edited a weight in place.
#pragma once

#include "layer_plan.h"

namespace fastdil::FASTDIL_ISA {

// One slot's share of a branch's gradients. The other slots' follow at multiples of `spacing`.
struct BranchSums {
  Matrices filter;  // [term] (input channel, output channel)
  Matrix mix;       // (output channel, hidden channel)
  float* bias;
  float* mix_bias;
  int64_t spacing;
};

class LayerWeights {
 public:
  LayerWeights(const StageCall& call, Arena& arena);

  struct Needs {
    bool filter, transposed_filter;
  };
  void prepare(const LayerPlan& plan, Needs needs);

  // Adds up the slots' sums, which it overwrites, and writes the gradients that are wanted.
  void write_gradients(const LayerPlan& plan, int64_t branch, const BranchSums& sums, int64_t slots);

  // A branch's filter, folded if the plan says so, before any Winograd transform.
  Taps taps(int64_t branch) const { return taps_in(effective_[branch]); }
  const float* bias(int64_t branch) const { return effective_[branch][bias_row_]; }
  const Packed& filter(int64_t branch) const { return filter_[branch]; }
  const Packed& transposed_filter(int64_t branch) const { return transposed_filter_[branch]; }
  Right mix(int64_t side) const { return mix_[side]; }                        // (hidden, output)
  Right transposed_mix(int64_t side) const { return transposed_mix_[side]; }  // (output, hidden)
  const float* mix_bias() const { return mix_bias_; }

 private:
  Taps taps_in(Matrix rows) const { return {rows.data, call_.kernel_size * rows.stride, rows.stride}; }
  Range rows_of(Range channels) const;
  void prepare_mix(const LayerPlan& plan, Range channels);
  void prepare_filter(const LayerPlan& plan, int64_t branch, Needs needs, Range channels, int64_t slot);
  void write_filter_gradient(const LayerPlan& plan, int64_t branch, Range channels, int64_t slot);

  const StageCall& call_;
  const Parameters parameters_, gradients_;
  const int64_t bias_row_;
  // A filter has a row for each input channel and tap, and then its bias, which so folds like the rest.
  Matrices plain_, effective_;  // [side], [branch]
  Matrix filter_gradient_;
  Packed filter_[2], transposed_filter_[2], mix_, transposed_mix_;
  float* mix_bias_;
  Matrices scratch_, transposed_scratch_;  // [slot]
};

}  // namespace fastdil::FASTDIL_ISA
