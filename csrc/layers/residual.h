// The end of a layer, which treats each frame alone: the mix's bias, the official form's ReLU, dropout, the
// residual and the mask.
#pragma once

#include "api.h"
#include "base/dropout.h"
#include "base/matrix.h"

namespace fastdil::FASTDIL_ISA {

// Row i of an update belongs to row[i] of the activations.
struct RowList {
  const int64_t* row;
  int64_t count;
};

class ConsecutiveRows {
 public:
  static constexpr int64_t kMost = 64;

  ConsecutiveRows(int64_t first, int64_t count) : count_(count) {
    for (int64_t index = 0; index < count; ++index) rows_[index] = first + index;
  }
  RowList list() const { return {rows_, count_}; }

 private:
  int64_t rows_[kMost], count_;
};

class Residual {
 public:
  Residual(const StageCall& call, int64_t layer);

  // With `resumes`, `out` holds another branch's update, to be added to this one.
  void forward(Matrix out, Matrix x, Matrix update, const float* bias, RowList rows, bool resumes) const;

  // Fills `update` with its gradient, from that of the layer's output.
  void backward(Matrix update, Matrix gradient, RowList rows) const;

 private:
  int64_t width_, words_;
  bool gated_, training_;
  const float* mask_;
  uint64_t* gates_;
  Dropout dropout_;
};

}  // namespace fastdil::FASTDIL_ISA
