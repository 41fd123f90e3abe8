// The layers of a stage that has few frames for its width.
//
// Here moving the weights costs more than multiplying by them, so nothing is folded, and threads
// divide the channels. With very few frames a convolution is one product with its weight as torch lays it
// out.
#pragma once

#include "base/frames.h"
#include "base/parameters.h"
#include "convolution/history.h"
#include "layers/by_channels/wide_convolution.h"
#include "layers/residual.h"
#include "products/matmul.h"
#include "products/sparse.h"

namespace fastdil::FASTDIL_ISA {

class LayersByChannels {
 public:
  LayersByChannels(const StageCall& call, Arena& arena, const Arena& lent);

  void forward(int64_t layer, Matrix x, Matrix out);
  void backward(int64_t layer, const LayerBackward& pass);

 private:
  template <class Body>
  void for_rows(const Body& body) const;
  template <class Body>
  void for_taps(int64_t layer, int64_t side, Matrix x, const Body& body) const;
  template <class Finish>
  void linear(Matrix out, Matrix in, double density, View weight, int64_t depth, int64_t columns,
              const Finish& finish) const;
  void write_bias_gradient(View wanted, Matrix gradient) const;
  void write_weight_gradient(View wanted, Matrix gradient, double density, Matrix in, int64_t columns) const;
  void compute_hidden(int64_t layer, Matrix x) const;
  void compute_output(int64_t layer, Matrix x, Matrix out) const;
  void propagate(int64_t layer, int64_t side, Matrix gradient) const;

  const StageCall& call_;
  const Parameters parameters_;
  const int64_t rows_, sides_;
  const int64_t window_;  // width * kernel_size
  const bool transforms_;
  const WideConvolution convolution_;  // if it transforms
  Matrices windows_;                 // [side]: the frames that each row's taps read, ordered as in the weight
  Matrix hidden_, hidden_gradient_;  // the sides side by side
  Matrix update_;
  float* bias_;
  Matrices chunks_;  // [task]: a part of a weight or of its gradient
};

}  // namespace fastdil::FASTDIL_ISA
