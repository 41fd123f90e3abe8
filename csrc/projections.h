// The two ends of a stage, between the caller's (B,channels,T) tensors and activations of (rows, width).
//
// Each projection's backward pass is the other's forward pass, so three routines serve both.
#pragma once

#include "frames.h"
#include "matmul.h"

namespace fastdil::FASTDIL_ISA {

// The caller's side of a projection.
struct Outside {
  Tensor tensor;
  int64_t channels;
  bool masked;
  const Tensor* softmax_of;  // if set, the projection sees the softmax of this tensor instead
};

class Projections {
 public:
  Projections(const StageCall& call, Arena& arena);

  // rows = outside weight + bias, where weight is (channels, width). The bias may be absent.
  void inward(Matrix rows, const Outside& outside, View weight, View bias);

  // outside = rows weight + bias, where weight is (width, channels). A softmax is passed backwards.
  void outward(const Outside& outside, Matrix rows, View weight, View bias);

  // Any of these may be absent.
  struct Gradients {
    View weight;        // (channels, width)
    View outside_bias;  // the sum of the outside's frames
    View inside_bias;   // the sum of the rows
  };
  void write_gradients(const Gradients& gradients, const Outside& outside, Matrix rows);

  // The same ends without a projection.
  void read(Matrix rows, const Tensor& tensor, bool accumulate = false);
  void write(const Tensor& tensor, Matrix rows);

 private:
  // A block of one slot's rows.
  struct Piece {
    Span span, next;
    int64_t slot;
    bool is_first;
  };

  template <class Body>
  int64_t for_blocks(int64_t work_per_row, const Body& body, bool sums = false);
  template <class Body>
  void for_chunks(const Outside& outside, const Piece& piece, const Body& body) const;
  Matrix read_chunk(const Outside& outside, Range channels, const Span& span, int64_t slot) const;
  void apply_mask(Matrix chunk, int64_t channels, const Span& span) const;
  void inward_unpacked(Matrix rows, const Outside& outside, View weight, bool biased);
  Right pack_weight(View weight, int64_t depth, int64_t columns);

  const StageCall& call_;
  const int64_t rows_;
  Threads threads_;
  float* packed_;
  float* bias_;
  Matrices chunks_, probabilities_;  // [slot] (channels, frames)
  Matrices products_;                // [slot] (frames, channels or width)
  Matrices sums_;                    // [slot] (channels + 1, width): the weight's gradient, the inside bias's
  Matrices outside_sums_;            // [slot] (1, channels)
};

}  // namespace fastdil::FASTDIL_ISA
