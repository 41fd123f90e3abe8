// A dilated convolution over rows of frames, a block of tiles at a time.
//
// A tile is the outputs t, t+d, t+2d... of one Winograd transform. The taps are cut into groups as long as
// the method's filter, and each pair of a point and a group is one "term": one product of width x width.
#pragma once

#include "frames.h"
#include "matmul.h"
#include "winograd.h"

namespace fastdil::FASTDIL_ISA {

struct Convolution {
  Method method;
  int64_t outputs, points, groups;
  int64_t width, kernel_size, dilation;
  Range live_taps;    // the rest read only zero padding
  int64_t first_tap;  // of the first group, which may begin before the live taps
  int64_t window;     // taps in all groups
  int64_t reach;      // the first group begins this many dilations before the output
  bool replicate, is_transposed;
  int64_t tiles;

  // Chooses the method with the fewest multiplications for this batch.
  static Convolution plan(const StageCall& call, int64_t dilation);

  // The convolution that takes the gradient of this one's output to that of its input, but for what
  // replicate padding adds at the ends.
  Convolution transposed() const;

  int64_t terms() const { return points * groups; }
};

constexpr int64_t kMaxBlockFrames = 384;

// Tiles that go through the cache together. Their outputs are numbered in order, without the ones that
// would fall past the end of a sequence.
struct Block {
  struct Tile {
    int64_t row, frame;  // of the first output
    int64_t length;      // of the sequence
    int64_t outputs;
  };
  int64_t tiles, frames;
  Tile tile[kMaxBlockFrames];
  int64_t row[kMaxBlockFrames];  // of each output
};

// Walks a range of tiles in the order of their first outputs, so that neighbours read adjacent rows.
class TileCursor {
 public:
  TileCursor(const Convolution& convolution, const Batch& batch, Range tiles);

  // Takes the next tiles, up to `frames` outputs' worth. False when none are left.
  bool next(Block& block, int64_t frames);

 private:
  const Convolution& convolution_;
  const Batch& batch_;
  int64_t remaining_;
  int64_t sequence_ = 0, first_row_ = 0, frame_ = 0, phase_ = 0;  // phase_ is frame_ modulo the dilation
};

// terms[term][tile] from the rows of `x`. `zeros` is a row of them.
void transform_inputs(Matrices terms, Matrix x, const float* zeros, const Convolution& convolution,
                      const Block& block);

// points[point][tile]: the sum over groups of the input terms times the filter's.
void multiply_terms(Matrices points, Matrices terms, const Packed& filter, const Convolution& convolution,
                    const Block& block);

// Calls write(output, column, value) for every vector of the block's outputs.
template <class Write>
void transform_outputs(Matrices points, const Convolution& convolution, const Block& block,
                       const Write& write) {
  with_method(convolution.method, [&](auto method) {
    using M = decltype(method);
    const int64_t width = convolution.width;
    for (int64_t tile = 0, first = 0; tile < block.tiles; first += block.tile[tile++].outputs) {
      const int64_t outputs = block.tile[tile].outputs;
      for (int64_t column = 0; column < width; column += kLanes) {
        Vec in[M::kPoints], out[M::kOutputs];
        FASTDIL_UNROLL
        for (int point = 0; point < M::kPoints; ++point) in[point] = load(points[point][tile] + column);
        transform(out, M::kOutput, in);
        FASTDIL_UNROLL
        for (int i = 0; i < M::kOutputs; ++i) {
          if (i == 0 || i < outputs) write(first + i, column, out[i]);
        }
      }
    }
  });
}

// The adjoint of transform_outputs: points[point][tile] from one row of `gradient` for each output.
void transform_output_gradients(Matrices points, Matrix gradient, const float* zeros,
                                const Convolution& convolution, const Block& block);

// A filter's taps: row i of tap j, whose columns are output channels, is at data + i*row_stride +
// j*tap_stride.
struct Taps {
  float* data;
  int64_t row_stride, tap_stride;

  Matrix operator[](int64_t tap) const { return {data + tap * tap_stride, row_stride}; }
};

// Fills `rows` and `columns` of each term of the filter from taps that hold just that part.
void transform_filter(const Packed& filter, Taps taps, Range rows, Range columns,
                      const Convolution& convolution);

// The adjoint of transform_filter, for `rows` rows. Taps that are not live get zero.
void transform_filter_gradient(Taps taps, Matrices terms, int64_t rows, const Convolution& convolution);

}  // namespace fastdil::FASTDIL_ISA
