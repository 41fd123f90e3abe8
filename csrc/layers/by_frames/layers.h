// A stage's layers, one at a time, with the frames of each pass divided among the tasks.
#pragma once

#include "layers/by_frames/sparse_backward.h"
#include "layers/by_frames/worker.h"

namespace fastdil::FASTDIL_ISA {

class LayersByFrames {
 public:
  // `lent` has handed out memory that overlaps the tasks' scratch, and is in use only between layers.
  LayersByFrames(const StageCall& call, Arena& arena, const Arena& lent);

  void forward(int64_t layer, Matrix x, Matrix out);

  void backward(int64_t layer, const LayerBackward& pass);

  // Unless the call has_mix(), a layer ends with its ReLU. backward() then starts from this matrix, which the
  // caller has filled with the gradient of the convolution's output.
  Matrix hidden_gradient() const { return hidden_gradient_[0]; }

 private:
  struct Task {
    Weights weights;
    Sums sums;
    Arena rest;  // for a Worker or a SparseBackward
  };

  Task lay_out_task(Arena arena) const;
  Task task_at(int64_t task) const;
  Weights lay_out_kept(const Branch& branch, Arena& lasting) const;
  float* kept_weights(const Branch& branch) const;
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
  Arena shared_;  // where the weights are, if the tasks share them
  TaskArenas tasks_;
  Matrix hidden_gradient_[2];  // of each branch's convolution's output; when folded the two are one
};

}  // namespace fastdil::FASTDIL_ISA
