// A stage's layers, one at a time, on activations of shape (rows, width).
#pragma once

#include "dropout.h"
#include "layer_weights.h"

namespace fastdil::FASTDIL_ISA {

class Layers {
 public:
  Layers(const StageCall& call, Arena& arena);

  void forward(int64_t layer, Matrix x, Matrix out);

  struct Backward {
    Matrix x;
    Matrix gradient;            // of the layer's output on entry, and of its input on return if `propagate`
    Matrix hidden_gradient[2];  // scratch for each branch; a folded layer has one for both
    Matrix out;  // if present, the layer's output is computed again into it; residual form only
    bool propagate;
  };
  void backward(int64_t layer, const Backward& pass);

 private:
  // What one slot works in. The terms and points have a row for each tile, the rest one for each output.
  struct Scratch {
    Matrices terms, points;
    Matrix hidden, update;
    float* zeros;
    BranchSums sums;
  };
  struct Branch {
    const LayerPlan& plan;
    int64_t index;
    const Convolution& convolution;
    Dropout dropout;
  };

  Scratch take_scratch(Arena& arena) const;
  Scratch scratch_of(int64_t slot) const;
  Branch branch_of(const LayerPlan& plan, int64_t index) const;
  uint64_t* gates_of(int64_t layer) const;
  template <class Body>
  int64_t for_blocks(const Convolution& convolution, const Body& body) const;

  void compute_hidden(const Branch& branch, const Block& block, const Scratch& scratch) const;
  void compute_output(const Branch& branch, const Block& block, const Scratch& scratch, Matrix x,
                      Matrix out) const;
  void compute_update_gradient(const Branch& branch, const Block& block, Matrix update,
                               Matrix gradient) const;
  void branch_backward(const Branch& branch, const Backward& pass);
  void propagate(const Branch& branch, Matrix hidden_gradient, Matrix gradient) const;
  void propagate_padding(const Branch& branch, Matrix hidden_gradient, Matrix gradient) const;

  const StageCall& call_;
  const int64_t most_terms_, block_frames_;
  LayerWeights weights_;
  Threads threads_;
  float* scratch_;
  int64_t scratch_spacing_;
};

}  // namespace fastdil::FASTDIL_ISA
