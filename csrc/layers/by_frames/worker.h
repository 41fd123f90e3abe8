// One task's share of one pass of a branch: its tiles, a block at a time, without leaving the cache.
#pragma once

#include "layers/by_frames/weight_gradients.h"
#include "products/sparse.h"

namespace fastdil::FASTDIL_ISA {

// The activations, each (rows, width), that a branch's backward pass works on.
struct BackwardRows {
  Matrix x;
  Matrix gradient;         // of the layer's output
  Matrix hidden_gradient;  // if present, gets the gradient of the convolution's output; with no mix, has it
  Matrix out;              // if present, gets the layer's output again; residual form only
};

// Where a worker gets its blocks.
struct Tiles {
  Dealer& dealer;
  int64_t task;
};

class Worker {
 public:
  static int64_t block_tiles(const StageCall& call, const Convolution& convolution);

  // `convolution` is the branch's, or for propagate() its transpose.
  Worker(const StageCall& call, const Branch& branch, const Convolution& convolution, const Weights& weights,
         Arena& arena);

  // The first of two branches leaves its update in `out`, for the second to finish.
  void forward(Tiles tiles, Matrix x, Matrix out);

  // The hidden activation is computed again, from the transformed inputs that the filter's gradient needs.
  void backward(Tiles tiles, const BackwardRows& rows, const Sums& sums);

  // Turns `gradient` into that of the layer's input, or adds the second branch's part to it.
  void propagate(Tiles tiles, Matrix hidden_gradient, Matrix gradient);

 private:
  template <class Prefetch, class Body>
  void for_blocks(Tiles tiles, int64_t next_layer, const Prefetch& prefetch, const Body& body);
  double density_against_mix(double density) const;
  void read_inputs(const Block& block, Matrix x);
  Operand term_rows(const Block& block, int64_t term, int64_t tile) const;
  void multiply_terms(const Block& block);
  void compute_hidden(const Block& block, Matrix to, bool scattered);
  void compute_output(Operand hidden, RowList rows, Matrix x, Matrix out);
  void finish_block(const Block& block, Matrix x, Matrix out);

  void compute_hidden_gradient(const Block& block);
  Matrix backward_through_mix(const Block& block, const BackwardRows& rows, const Sums& sums, bool first);
  Matrix gather(Matrix to, Matrix from, const Block& block) const;
  void scatter(Matrix to, Matrix from, RowList rows) const;

  const StageCall& call_;
  const Branch& branch_;
  const Convolution& convolution_;
  const Weights& weights_;
  const History history_;
  const int64_t block_tiles_;
  Matrix inputs_;             // what the block's terms come from
  Matrices terms_, points_;   // a row for each tile; in bfloat16, rounded where products read them
  Matrix hidden_, update_;    // a row for each output; `hidden_` is rounded if only the mix reads it
  Matrices filter_gradient_;  // [term], summed over the blocks so far
  float* zeros_;
  double mixed_density_ = 1, unmixed_density_ = 1;  // of what the mix, and its transpose, multiply
  Prefetcher prefetcher_;
};

}  // namespace fastdil::FASTDIL_ISA
