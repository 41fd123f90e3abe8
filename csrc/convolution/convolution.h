// A dilated convolution over rows of frames, a block of tiles at a time.
//
// A tile is the outputs t, t+d, t+2d... of one Winograd transform. The taps are cut into groups as long as
// the method's filter, and each pair of a point and a group is one "term": one product of width x width.
#pragma once

#include "base/frames.h"
#include "convolution/history.h"
#include "convolution/winograd.h"
#include "products/matmul.h"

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
  bool skips_padding;  // the direct method, if sequences are long enough to be multiplied one at a time
  bool skips_anchor;   // the direct method again: the tap that reads a frame itself is left to the caller

  static Convolution direct(const StageCall& call, int64_t layer, int64_t side);
  // Chooses the method with the fewest multiplications for this batch.
  static Convolution plan(const StageCall& call, int64_t layer, int64_t side, bool may_skip_anchor = false);

  // The convolution that takes the gradient of this one's output to that of its input, but for what
  // replicate padding adds at the ends.
  Convolution transposed() const;

  bool is_empty() const { return skips_anchor && live_taps.size() == 1; }
  // How many frames ahead a term of the direct method reads.
  int64_t offset_of(int64_t term) const { return (term - reach) * dilation; }
  int64_t terms() const { return points * groups; }
  // Products of width x width for each frame, with the preparing of the terms counted in.
  double products_per_row(const StageCall& call) const;
  int64_t count_tiles(const Batch& batch) const;
};

constexpr int64_t kMaxBlockFrames = 216;  // whole register tiles of rows, with any method

// Tiles that go through the cache together. Their outputs are numbered in order, without the ones that
// would fall past the end of a sequence.
struct Block {
  struct Tile {
    int64_t row, frame;  // of the first output
    int64_t sequence, length;
    int64_t outputs;
  };
  int64_t tiles, frames;
  Tile tile[kMaxBlockFrames];
  int64_t row[kMaxBlockFrames];  // of each output
};

// Tiles are numbered in the order of their first outputs, so that neighbours read adjacent rows.
class TileCursor {
 public:
  TileCursor(const Convolution& convolution, const Batch& batch) : convolution_(convolution), batch_(batch) {}

  // Quickest when `tiles` follow those of the call before.
  void fill(Block& block, Range tiles);

 private:
  void seek(int64_t tile);

  const Convolution& convolution_;
  const Batch& batch_;
  int64_t tile_ = 0, sequence_ = 0, first_row_ = 0, frame_ = 0;
  int64_t phase_ = 0;  // frame_ modulo the dilation
};

// terms[term][tile], rounded, from the rows of `x`. `zeros` is a row of them.
void transform_inputs(Matrices terms, Matrix x, const History& history, const float* zeros,
                      const Convolution& convolution, const Block& block);

// Calls body(tiles) on ranges that leave out those for which a term of the direct method is zero padding.
template <class Body>
void for_live_tiles(const Convolution& convolution, const Block& block, int64_t term, const Body& body) {
  const int64_t offset = convolution.offset_of(term);
  if (offset == 0 && convolution.skips_anchor) return;
  if (!convolution.skips_padding) return body(Range{0, block.tiles});
  for (int64_t first = 0; first < block.tiles;) {
    const Block::Tile& tile = block.tile[first];
    const int64_t count = min(block.tiles - first, tile.length - tile.frame);
    const Range live = frames_reaching(tile.frame, count, tile.length, offset);
    if (live.size() > 0) body(Range{first + live.begin, first + live.end});
    first += count;
  }
}

// Queue the rows that the block reads, or writes.
void prefetch_inputs(Prefetcher& prefetcher, Matrix x, const Convolution& convolution, const Block& block);
void prefetch_outputs(Prefetcher& prefetcher, Matrix out, const Convolution& convolution, const Block& block);

// Calls writer_for(output)(column, value) for every vector of the outputs of some tiles of the block. They
// are numbered from zero, and their count is returned.
template <class WriterFor>
int64_t transform_outputs(Matrices points, int64_t columns, const Convolution& convolution,
                          const Block& block, Range tiles, const WriterFor& writer_for) {
  note(static_cast<Path>(convolution.method));
  return with_method(convolution.method, [&](auto method) {
    using M = decltype(method);
    const int64_t spacing = points.spacing;
    const auto transform_tile = [&](const float* source, int64_t first,
                                    int64_t outputs) FASTDIL_INLINE_LAMBDA {
      static_assert(M::kOutputs <= 6);
      const auto writer_at = [&](int i) { return writer_for(first + min(i, outputs - 1)); };
      const decltype(writer_at(0)) writers[] = {writer_at(0), writer_at(1), writer_at(2),
                                                writer_at(3), writer_at(4), writer_at(5)};
      for (int64_t column = 0; column < columns; column += kLanes) {
        Vec in[M::kPoints], out[M::kOutputs];
        FASTDIL_UNROLL
        for (int point = 0; point < M::kPoints; ++point)
          in[point] = load_once(source + point * spacing + column);
        combine(out, M::kOutput, in);
        FASTDIL_UNROLL
        for (int i = 0; i < M::kOutputs; ++i) {
          if (i < outputs) writers[i](column, out[i]);
        }
      }
    };
    int64_t first = 0;
    for (int64_t tile = tiles.begin; tile < tiles.end; first += block.tile[tile++].outputs) {
      const int64_t outputs = block.tile[tile].outputs;
      // The first call is compiled without the tests.
      outputs == M::kOutputs ? transform_tile(points[0][tile], first, M::kOutputs)
                             : transform_tile(points[0][tile], first, outputs);
    }
    return first;
  });
}

// The adjoint of transform_outputs: points[point][tile], rounded, from the row of `gradient` that `rows`
// lists for each output, or with no list from a row for each output.
void transform_output_gradients(Matrices points, Matrix gradient, const int64_t* rows, const float* zeros,
                                const Convolution& convolution, const Block& block);

// A filter's taps: row i of tap j, whose columns are output channels, is at data + i*row_stride +
// j*tap_stride.
struct Taps {
  float* data;
  int64_t row_stride, tap_stride;

  Matrix operator[](int64_t tap) const { return {data + tap * tap_stride, row_stride}; }
};

// A plain filter is a Conv1d's weight transposed: a row for each input channel and tap, and a column for each
// output channel. The bias is one more row, and so folds and unfolds with the rest.
struct FilterLayout {
  int64_t width, kernel_size;

  int64_t bias_row() const { return width * kernel_size; }
  // The last channels take the bias with them.
  Range rows_of(Range channels) const {
    return {channels.begin * kernel_size, channels.end * kernel_size + (channels.end == width)};
  }
  Taps taps(Matrix rows) const { return {rows.data, kernel_size * rows.stride, rows.stride}; }
};

// Fills `rows` and `columns` of each live tap of `to`, and returns it.
Taps transpose_taps(Taps to, Taps from, int64_t rows, int64_t columns, const Convolution& convolution);

// Fills `rows` and `columns` of each term of the filter from taps that hold just that part. The rows begin
// at an even one, and end at an even one or the last.
void transform_filter(const Packed& filter, Taps taps, Range rows, Range columns,
                      const Convolution& convolution);

// The adjoint of transform_filter. Taps that are not live get zero.
void transform_filter_gradient(Taps taps, Matrices terms, int64_t rows, int64_t columns,
                               const Convolution& convolution);

}  // namespace fastdil::FASTDIL_ISA
