// A dilated convolution of a batch that is short for its width, yet long enough for Winograd's algorithm.
//
// All frames are transformed at once. Threads then divide the channels, and transform each chunk of the
// filter as they come to it, so that neither its terms nor their gradients ever leave the L2 cache.
#pragma once

#include "base/parameters.h"
#include "convolution/convolution.h"

namespace fastdil::FASTDIL_ISA {

class WideConvolution {
 public:
  static bool suits(const StageCall& call);

  // Takes no memory unless it suits the call.
  WideConvolution(const StageCall& call, Arena& arena);

  // `bias` is that of the convolution, as float32.
  void forward(int64_t layer, int64_t side, Matrix x, const float* bias, Matrix hidden) const;

  // Follows forward() of the same side, whose transformed inputs it uses.
  void write_gradient(int64_t layer, int64_t side, Matrix hidden_gradient, View weight_gradient) const;

  // Adds to `gradient`, and overwrites the side's transformed inputs.
  void propagate(int64_t layer, int64_t side, Matrix hidden_gradient, Matrix gradient) const;

 private:
  struct Scratch {
    Matrix plain, flipped;  // a chunk of the weight in FilterLayout, and of the transposed convolution's
    Packed filter;          // [term] of that chunk
    Matrix sums;            // [point] (tiles, columns), or [term] of a chunk of the filter's gradient
  };

  Scratch lay_out_scratch(Arena& arena) const;
  template <class Body>
  void for_blocks(const Convolution& convolution, Range tiles, const Body& body) const;
  template <class Body>
  void for_blocks_in_parallel(const Convolution& convolution, const Body& body) const;
  template <class Body>
  void for_column_chunks(const Body& body) const;
  void load_filter(const Scratch& scratch, const Convolution& convolution, View weight, Range rows,
                   Range columns) const;
  template <class WriterFor>
  void convolve(const Convolution& convolution, int64_t layer, int64_t side, Matrix x,
                const WriterFor& writer_for) const;

  const StageCall& call_;
  int64_t most_terms_ = 0, most_rows_ = 0;
  Matrix terms_[2];  // [side]: the rows of all tiles, term after term; rounded in bfloat16
  Matrix points_;    // of the hidden activation's gradient, likewise
  float* zeros_;
  TaskArenas tasks_;
};

}  // namespace fastdil::FASTDIL_ISA
