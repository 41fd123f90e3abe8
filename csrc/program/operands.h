// What a step of a program sees of its values: the rows of one block of frames.
#pragma once

#include "convolution/convolution.h"

namespace fastdil::FASTDIL_ISA {

struct Rows {
  Matrix matrix;
  const int64_t* row;  // of each of the block's frames
  int64_t width;

  float* operator[](int64_t index) const { return matrix[row[index]]; }
  // The rows from that of a frame on, or from `offset` frames later.
  Matrix from(int64_t index, int64_t offset = 0) const { return matrix.from(row[index] + offset); }
  explicit operator bool() const { return bool(matrix); }
};

struct Operands {
  Block& block;
  int64_t spacing;  // between the frames of a tile
  Rows result, a, b, c, d;
};

// Any step but a convolution and the sums over a sequence.
void run_step(const ProgramCall& call, const Step& step, const Operands& operands);

}  // namespace fastdil::FASTDIL_ISA
