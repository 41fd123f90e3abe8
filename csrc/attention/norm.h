// The instance norm: each channel's mean and deviation over the frames of each sequence.
#pragma once

#include "attention/window.h"

namespace fastdil::FASTDIL_ISA {

// Two rows of one value a channel, for each sequence.
struct SequenceRows {
  Matrix rows;

  float* first(int64_t sequence) const { return rows[2 * sequence]; }
  float* second(int64_t sequence) const { return rows[2 * sequence + 1]; }
};

// Sums of a and of a*b over each sequence. They are in double precision, so a variance keeps its digits
// beside a large mean. Each task has its own for each sequence that it touches, and those are added in order.
class SequenceSums {
 public:
  SequenceSums(const Batch& batch, const Split& split, int64_t width, Arena& arena);

  void add(int64_t task, const Piece& piece, Matrix a, Matrix b) const;

  // Each sequence's means of a and of a*b.
  void write_means(SequenceRows means) const;

  // For sums of a*a: each sequence's mean, and the inverse of its deviation.
  void write_statistics(SequenceRows statistics) const;

 private:
  double* sums_of(int64_t task, int64_t sequence) const { return sums_ + (task + sequence) * 2 * stride_; }
  template <class Body>
  void for_means(const Body& body) const;

  const Batch& batch_;
  const Split& split_;
  const int64_t width_, stride_;
  double* const sums_;
};

// `to` and `hidden` are the rows of one piece.
void normalise(Operand to, Matrix hidden, SequenceRows statistics, const Piece& piece, int64_t width);

// Turns the gradient of the norm's output into that of the ReLU's input. `means` are of that gradient, and of
// it times the output. `bypass` is the gradient that reaches the ReLU's output by another way.
void normalise_backward(Matrix gradient, Matrix bypass, Matrix hidden, SequenceRows statistics,
                        SequenceRows means, const Piece& piece, int64_t width);

}  // namespace fastdil::FASTDIL_ISA
