// A stage's layers, one at a time, with the frames of each pass divided among the slots.
#pragma once

#include "sparse_backward.h"
#include "worker.h"

namespace fastdil::FASTDIL_ISA {

class Layers {
 public:
  // Between calls, others may overwrite what `lent` has handed out.
  Layers(const StageCall& call, Arena& arena, const Arena& lent);

  void forward(int64_t layer, Matrix x, Matrix out);

  void backward(int64_t layer, const LayerBackward& pass);

 private:
  struct Slot {
    Weights weights;
    Sums sums;
    Arena rest;  // for a Worker or a SparseBackward
  };

  Slot lay_out_slot(Arena arena) const;
  Slot slot_at(int64_t slot) const;
  void fold_ahead();
  template <class Prepare, class Body>
  int64_t run_pass(const Branch& branch, const Convolution& convolution, Sharing sharing,
                   const Prepare& prepare, const Body& body);
  void sparse_backward(const Branches& branches, const LayerBackward& pass);
  void branch_backward(const Branch& branch, const LayerBackward& pass);
  void propagate(const Branch& branch, Matrix hidden_gradient, Matrix gradient);
  void propagate_padding(const Branch& branch, Matrix hidden_gradient, Matrix gradient);

  const StageCall& call_;
  const Threads threads_;
  const bool shares_weights_;
  Folding folding_;
  bool has_folded_ = false;
  const int64_t most_terms_;
  WeightGradients weight_gradients_;
  Arena shared_;  // where the weights are, if the slots share them
  SlotArenas slots_;
  Matrix hidden_gradient_[2];  // of each branch's convolution's output; when folded the two are one
};

}  // namespace fastdil::FASTDIL_ISA
