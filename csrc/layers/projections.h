// The two ends of a stage, between the caller's (B,channels,T) tensors and activations of (rows, width).
//
// Each projection's backward pass is the other's forward pass, so three routines serve both.
#pragma once

#include "base/frames.h"
#include "layers/magnitudes.h"
#include "products/matmul.h"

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

  // Of the rows that inward() and read() have filled.
  const Magnitudes& magnitudes() const { return magnitudes_; }

 private:
  // One task's memory. The chunk comes first: the processor prefetches well past the end of its columns, and
  // would take lines from the core that is writing the next task.
  struct Scratch {
    Matrix chunk, probabilities;  // (channels, frames)
    Matrix product;               // (frames, channels or width); in outward(), the packed rows
    float* packed;                // a chunk of the weight; in write_gradients(), the packed rows
    Matrix bias;
    Matrix sums;          // (channels + 1, width): the weight's gradient, then the inside bias's
    Matrix outside_sums;  // (1, channels)
  };

  // A block of one task's rows.
  struct Piece {
    Span span, next;
    Scratch scratch;
    bool is_first;
  };

  Scratch lay_out_scratch(Arena& arena) const;
  Scratch scratch_of(int64_t task) const;
  template <class Body>
  int64_t for_blocks(int64_t work_per_row, const Body& body, Sharing sharing = Sharing::helped);
  template <class Body>
  void for_chunks(const Outside& outside, const Piece& piece, int64_t size, const Body& body) const;
  template <class Body>
  void for_parts(const Outside& outside, Range channels, const Piece& piece, bool in_place,
                 const Body& body) const;
  bool is_usable(const Outside& outside) const;
  Matrix read_chunk(const Outside& outside, Range channels, const Piece& piece) const;
  void apply_mask(Matrix chunk, int64_t channels, const Span& span) const;
  void inward_unpacked(const Piece& piece, Matrix rows, const Outside& outside, View weight) const;

  const StageCall& call_;
  const int64_t rows_;
  Threads threads_;
  int64_t most_frames_;  // of a block
  TaskArenas tasks_;
  Magnitudes magnitudes_;
};

}  // namespace fastdil::FASTDIL_ISA
