// ASFormer's layers, one at a time. fastdil.spec.AttentionStage has the formulas.
//
// The dilated convolution and its ReLU are a residual layer's. The norm needs every frame before it can
// normalise one, and attention its neighbours' keys, so the rest takes several passes over the rows:
//
//     forward     sum the hidden activation; project it; attend, mix and add the residual
//     backward    project again; back through attention; back through the projections; back through the norm
//
// The backward pass computes all but attention again, from the layer's input.
#pragma once

#include "attention/norm.h"
#include "attention/pointwise.h"
#include "layers/by_frames/layers.h"

namespace fastdil::FASTDIL_ISA {

class AttentionLayers {
 public:
  AttentionLayers(const StageCall& call, Arena& arena, const Arena& lent);

  void forward(int64_t layer, Matrix x, Matrix out);
  void backward(int64_t layer, const LayerBackward& pass);

 private:
  // What every pass over one layer reads.
  struct Current {
    int64_t layer;
    Window window;
    Pointwises weights;
    Residual residual;
    SequenceRows statistics;
    Matrix attended;     // absent unless it is saved
    float* normalisers;  // likewise
  };

  struct Scratch {
    Pointwises sums;
    WindowAttention attention;
    Matrix update, other;           // a row of the stage's width for each frame of a piece
    Matrix keys, values, incoming;  // likewise, of their widths
    int64_t task;
    KeyGradients::Own key_sums;
    Prefetcher* prefetcher;
  };

  Scratch lay_out_scratch(Window window, Arena& arena) const;
  template <class Body>
  void for_all_pieces(const Current& current, const Body& body) const;
  void load_weights();
  Current start(int64_t layer, Matrix x);
  void project(const Current& current);
  void attend(const Current& current, Matrix x, Matrix out) const;
  void backward_through_attention(const Current& current, Matrix gradient) const;
  void backward_through_projections(const Current& current) const;
  void backward_through_norm(const Current& current, Matrix gradient) const;
  void prefetch(Scratch& scratch, const Piece& piece, Matrix rows, int64_t width,
                int64_t ahead = Piece::kFrames) const;

  const StageCall& call_;
  const AttentionWidths widths_;
  LayersByFrames convolution_;
  const Split split_;  // the same for every pass, so that a core finds its own rows in its cache
  const SequenceSums sequence_sums_;
  SequenceRows sequence_rows_;  // the statistics where they are not saved; backward, the means for the norm
  Matrix hidden_;
  AttentionInputs inputs_;
  Matrix query_gradient_;
  KeyGradients key_gradients_;
  Matrix context_, context_gradient_;
  bool has_started_ = false;
  int64_t weights_spacing_;
  float* weights_;  // every layer's Pointwises
  TaskArenas tasks_;
};

}  // namespace fastdil::FASTDIL_ISA
