#include "layers/by_frames/worker.h"

namespace fastdil::FASTDIL_ISA {

// A block is long enough to repay streaming the filter's terms through the L1 cache, and short enough to
// stay in the L2 cache beside them. A backward pass also streams their gradients.
int64_t Worker::block_tiles(const StageCall& call, const Convolution& convolution) {
  constexpr int64_t kForwardFrames = kLanes == 16 ? 192 : 96, kBackwardFrames = kLanes == 16 ? 216 : 144;
  constexpr int64_t kLeastWideTiles = 24;  // when the terms come from further than the L2 cache
  static_assert(kForwardFrames <= kMaxBlockFrames && kBackwardFrames <= kMaxBlockFrames);
  const int64_t frames = call.is_backward ? kBackwardFrames : kForwardFrames;
  const int64_t tiles = round_up(frames / convolution.outputs, kTileRows);
  return min(call.width > kWidestCached ? max(tiles, kLeastWideTiles) : tiles, call.batch.rows);
}

Worker::Worker(const StageCall& call, const Branch& branch, const Convolution& convolution,
               const Weights& weights, Arena& arena)
    : call_(call),
      branch_(branch),
      convolution_(convolution),
      weights_(weights),
      history_(call, branch.layer),
      block_tiles_(block_tiles(call, convolution)),
      terms_(arena.matrices(convolution.skips_padding ? 0 : convolution.terms(), block_tiles_,
                            words_in(call.width))),
      points_(arena.matrices(convolution.points, block_tiles_, call.width)),
      hidden_(arena.matrix(block_tiles_ * convolution.outputs, call.width)),
      update_(arena.matrix(block_tiles_ * convolution.outputs, call.width)),
      filter_gradient_(arena.matrices(call.is_backward ? convolution.terms() : 0, call.width, call.width)),
      zeros_(arena.floats(call.width)) {}

// Calls body(block, whether it is the first) on each block, after prefetch(block, the next one) has queued
// what the two will need. The last block prefetches the parameters of `next_layer` instead, if there is one.
template <class Prefetch, class Body>
void Worker::for_blocks(Tiles tiles, int64_t next_layer, const Prefetch& prefetch, const Body& body) {
  fill_zero({zeros_, 0}, 1, call_.width);
  TileCursor cursor(convolution_, call_.batch);
  Block blocks[2];
  Range guess{};
  for (int64_t index = 0;; ++index) {
    Block &block = blocks[index % 2], &next = blocks[1 - index % 2];
    const Range taken = tiles.dealer.take(tiles.task);
    if (taken.size() == 0) return;
    if (guess.size() == 0 || taken.begin != guess.begin) cursor.fill(block, taken);
    guess = tiles.dealer.peek(tiles.task);
    cursor.fill(next, guess);
    prefetcher_.restart();
    prefetch(block, next);
    if (next.tiles == 0 && next_layer >= 0 && next_layer < call_.depth) {
      weights_.prefetch(prefetcher_, next_layer);
    }
    body(block, index == 0);
  }
}

void Worker::scatter(Matrix to, Matrix from, RowList rows) const {
  for (int64_t index = 0; index < rows.count; ++index)
    copy_row(to[rows.row[index]], from[index], call_.width);
}

Matrix Worker::gather(Matrix to, Matrix from, const Block& block) const {
  for (int64_t output = 0; output < block.frames; ++output)
    copy_row(to[output], from[block.row[output]], call_.width);
  return to;
}

// The terms of a convolution that skips its padding are rows of `x` as they are.
void Worker::read_inputs(const Block& block, Matrix x) {
  inputs_ = x;
  if (!convolution_.skips_padding) transform_inputs(terms_, x, history_, zeros_, convolution_, block);
}

Operand Worker::term_rows(const Block& block, int64_t term, int64_t tile) const {
  if (!convolution_.skips_padding) return rounded(terms_[term].from(tile));
  return inputs_.from(block.tile[tile].row + convolution_.offset_of(term));
}

// points_ from the terms.
void Worker::multiply_terms(const Block& block) {
  const int64_t width = call_.width;
  const bool skips = convolution_.skips_padding;
  for (int64_t point = 0; point < convolution_.points; ++point) {
    if (skips) fill_zero(points_[point], block.tiles, width);
    for (int64_t term = point; term < convolution_.terms(); term += convolution_.points) {
      for_live_tiles(convolution_, block, term, [&](Range tiles) {
        multiply(points_[point].from(tiles.begin), term_rows(block, term, tiles.begin),
                 weights_.filter()[term], {tiles.size(), width, width}, skips || term != point, prefetcher_);
      });
    }
  }
}

// The rows of `to`, which has one for each of the block's outputs or, if `scattered`, of the batch's frames.
void Worker::compute_hidden(const Block& block, Matrix to, bool scattered) {
  multiply_terms(block);
  const float* bias = weights_.bias();
  const Vec floor = hidden_floor(call_);
  transform_outputs(points_, call_.width, convolution_, block, {0, block.tiles}, [=, &block](int64_t output) {
    return hidden_writer(to.from(scattered ? block.row[output] : output), bias, floor);
  });
}

// The rest of the layer, from a row of `hidden` for each of `rows`.
void Worker::compute_output(Operand hidden, RowList rows, Matrix x, Matrix out) {
  const int64_t width = call_.width;
  const Matrix update = branch_.folded ? hidden.stored : update_;
  if (!branch_.folded) {
    multiply_thinned(update, hidden, mixed_density_, weights_.mix(branch_.index), {rows.count, width, width},
                     false, prefetcher_);
  }
  if (!branch_.is_last) return scatter(out, update, rows);

  branch_.residual.forward(out, x, update, weights_.mix_bias(), rows, branch_.index > 0);
}

// From points_ to the layer's output, in pieces that stay in the L1 cache beside a narrow mix.
void Worker::finish_block(const Block& block, Matrix x, Matrix out) {
  constexpr int64_t kPieceFrames = 8 * kTileRows;
  const int64_t width = call_.width;
  const int64_t piece = width > kWidestCached ? block.tiles : kPieceFrames / convolution_.outputs;
  const Operand hidden = branch_.folded ? hidden_ : rounded_over(hidden_, width);
  const float* bias = weights_.bias();
  const Vec floor = hidden_floor(call_);
  const int64_t* rows = block.row;
  for_pieces({0, block.tiles}, piece, [&](Range tiles) {
    const int64_t count = transform_outputs(points_, width, convolution_, block, tiles, [=](int64_t output) {
      return hidden_writer(hidden.from(output), bias, floor);
    });
    compute_output(hidden, {rows, count}, x, out);
    rows += count;
  });
}

double Worker::density_against_mix(double density) const {
  return branch_.folded || !has_mix(call_)
             ? 1
             : density_against(density, weights_.mix(branch_.index), call_.width, call_.width);
}

void Worker::forward(Tiles tiles, Matrix x, Matrix out) {
  mixed_density_ = density_against_mix(hidden_density(call_));
  const auto prefetch = [&](const Block& block, const Block& next) {
    prefetch_outputs(prefetcher_, out, convolution_, block);
    prefetch_inputs(prefetcher_, x, convolution_, next);
  };
  for_blocks(tiles, branch_.layer + branch_.is_last, prefetch, [&](const Block& block, bool) {
    read_inputs(block, x);
    if (!has_mix(call_) || (branch_.folded && !branch_.is_last)) return compute_hidden(block, out, true);
    multiply_terms(block);
    finish_block(block, x, out);
  });
}

// Replaces hidden_ with the gradient of the convolution's output, from update_.
void Worker::compute_hidden_gradient(const Block& block) {
  const int64_t width = call_.width, frames = block.frames;
  const bool rectified = call_.form != Form::official;
  // The points are free now, and have more rows in all than the block has outputs.
  const Matrix hidden = hidden_, unmixed = rectified ? points_[0] : hidden;
  multiply_thinned(unmixed, update_, unmixed_density_, weights_.transposed_mix(branch_.index),
                   {frames, width, width}, false, prefetcher_);
  for (int64_t output = 0; rectified && output < frames; ++output) {
    for (int64_t column = 0; column < width; column += kLanes) {
      store(hidden[output] + column,
            relu_gradient(load(hidden[output] + column), load(unmixed[output] + column)));
    }
  }
}

// Returns the gradient of the convolution's output, with a row for each of the block's.
Matrix Worker::backward_through_mix(const Block& block, const BackwardRows& rows, const Sums& sums,
                                    bool first) {
  const int64_t width = call_.width;
  const Wanted wanted(call_, branch_);
  if (rows.out) compute_output(hidden_, {block.row, block.frames}, rows.x, rows.out);

  branch_.residual.backward(update_, rows.gradient, {block.row, block.frames});
  if (wanted.mix_bias) add_rows(sums.mix_bias[0], update_, block.frames, width);
  if (wanted.mix && !branch_.folded) {
    const Shape shape{width, width, block.frames};
    if (call_.form == Form::official) {
      multiply_thinned(sums.mix, transposed(update_), update_density(call_, branch_.layer), hidden_, shape,
                       !first, prefetcher_);
    } else {
      multiply_thinned(sums.mix, transposed(hidden_), hidden_density(call_), update_, shape, !first,
                       prefetcher_);
    }
  }

  if (!branch_.folded) compute_hidden_gradient(block);
  const Matrix hidden_gradient = branch_.folded ? update_ : hidden_;
  if (rows.hidden_gradient) scatter(rows.hidden_gradient, hidden_gradient, {block.row, block.frames});
  return hidden_gradient;
}

void Worker::backward(Tiles tiles, const BackwardRows& rows, const Sums& sums) {
  const int64_t width = call_.width;
  const Wanted wanted(call_, branch_);
  const bool folded = branch_.folded;
  const bool needs_hidden = has_mix(call_) && !folded && (call_.form != Form::official || wanted.mix);
  const bool needs_inputs = needs_hidden || wanted.filter;
  if (rows.out) mixed_density_ = density_against_mix(hidden_density(call_));
  unmixed_density_ = density_against_mix(update_density(call_, branch_.layer));
  fill_zero(sums.bias, 1, width);
  fill_zero(sums.mix_bias, 1, width);

  const auto prefetch = [&](const Block& block, const Block& next) {
    if (has_mix(call_))
      prefetch_outputs(prefetcher_, rows.gradient, convolution_, needs_hidden ? block : next);
    if (rows.hidden_gradient) {
      prefetch_outputs(prefetcher_, rows.hidden_gradient, convolution_,
                       folded || !has_mix(call_) ? next : block);
    }
    if (rows.out) prefetch_outputs(prefetcher_, rows.out, convolution_, block);
    if (needs_inputs) prefetch_inputs(prefetcher_, rows.x, convolution_, next);
  };
  for_blocks(tiles, -1, prefetch, [&](const Block& block, bool first) {
    if (needs_inputs) read_inputs(block, rows.x);
    if (needs_hidden) compute_hidden(block, hidden_, false);
    const Matrix hidden_gradient = has_mix(call_) ? backward_through_mix(block, rows, sums, first)
                                                  : gather(hidden_, rows.hidden_gradient, block);
    if (wanted.bias) add_rows(sums.bias[0], hidden_gradient, block.frames, width);
    if (!wanted.filter) return;
    transform_output_gradients(points_, hidden_gradient, nullptr, zeros_, convolution_, block);
    for (int64_t term = 0; term < convolution_.terms(); ++term) {
      const bool skips = convolution_.skips_padding;
      if (first && skips) fill_zero(filter_gradient_[term], width, width);
      for_live_tiles(convolution_, block, term, [&](Range tiles) {
        multiply(filter_gradient_[term], transposed(term_rows(block, term, tiles.begin)),
                 rounded(points_[term % convolution_.points].from(tiles.begin)), {width, width, tiles.size()},
                 skips || !first, prefetcher_);
      });
    }
  });
  const Taps taps = FilterLayout{width, call_.kernel_size}.taps(sums.filter);
  if (wanted.filter) transform_filter_gradient(taps, filter_gradient_, width, width, convolution_);
}

void Worker::propagate(Tiles tiles, Matrix hidden_gradient, Matrix gradient) {
  const float* mask = branch_.index == 0 ? call_.batch.mask : nullptr;
  const auto prefetch = [&](const Block& block, const Block& next) {
    prefetch_outputs(prefetcher_, gradient, convolution_, block);
    prefetch_inputs(prefetcher_, hidden_gradient, convolution_, next);
  };
  for_blocks(tiles, branch_.is_last ? branch_.layer - 1 : -1, prefetch, [&](const Block& block, bool) {
    read_inputs(block, hidden_gradient);
    multiply_terms(block);
    transform_outputs(
        points_, call_.width, convolution_, block, {0, block.tiles}, [=, &block](int64_t output) {
          const int64_t row = block.row[output];
          return [target = gradient[row], factor = mask ? mask[row] : 1](int64_t column, Vec value) {
            store(target + column, load(target + column) * factor + value);
          };
        });
  });
}

}  // namespace fastdil::FASTDIL_ISA
