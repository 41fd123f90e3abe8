// One task's share of the backward pass of a folded layer, one tap at a time.
//
// The gradient of such a layer's convolutions has passed both dropout and the ReLU, so three quarters of it
// are zero. Skipping them saves more than Winograd's algorithm, whose transforms would fill them in.
// As in the direct method, each tap is a term of its own.
#pragma once

#include "layers/by_frames/weight_gradients.h"
#include "products/sparse.h"

namespace fastdil::FASTDIL_ISA {

class SparseBackward {
 public:
  static bool suits(const StageCall& call, const Branches& branches);

  SparseBackward(const StageCall& call, const Branches& branches, Arena& arena);

  // In multiply-adds, for either pass.
  int64_t work_per_row() const { return ceil_div(count_terms() * call_.width * call_.width, 2); }

  // Fills these rows of `update` from `pass.gradient`, and sums what they add to the weights' gradients.
  void sum_gradients(Range rows, const LayerBackward& pass, Matrix update);

  // These three take a range of output channels.

  // Adds the sums of the other tasks, which follow `spacing` apart, to those of this first one.
  void add_tasks(Range channels, int64_t spacing, int64_t tasks) const;

  // Copies out the sums of one branch.
  void collect(const Branch& branch, const Sums& sums, Range channels) const;

  // Replaces the sums with the filters.
  void load_filters(const Weights& weights, Range channels);

  // Turns the task's rows of `gradient` into that of the layer's input. `filters` has loaded them.
  void propagate(Dealer& dealer, int64_t task, const SparseBackward& filters, Matrix update, Matrix gradient);

  static constexpr int64_t kPropagatedRows = 128;

 private:
  template <class Body>
  void for_terms(const Body& body) const;
  int64_t count_terms() const;
  int64_t term_of(int64_t branch, int64_t tap) const;
  void prefetch_taps(Matrix matrix, Range rows, int64_t direction);

  const StageCall& call_;
  const Branches& branches_;
  const bool wants_filters_;
  Matrices terms_;  // [term] (output channel, input channel): a filter's tap, or its gradient
  Matrix bias_;
  Prefetcher prefetcher_;
};

}  // namespace fastdil::FASTDIL_ISA
