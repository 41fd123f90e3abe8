#include "attention/layers.h"

#include "base/kept.h"

namespace fastdil::FASTDIL_ISA {
namespace {

constexpr double kPassedByRelu = 0.5;

Window window_of(const StageCall& call, int64_t layer) {
  return {call.attention.form, call.dilations[layer]};
}

// In a backward pass each task sums whole weights, which would outweigh few rows.
Split split_rows(const StageCall& call) {
  const Threads threads{call.threads.parallel_for,
                        min(call.threads.count, ceil_div(call.batch.rows, max(kFewRows, call.width / 4)))};
  return Split(threads, call.batch.rows, kLineFloats, 4 * call.width * (call.width + kWorkPerCopy));
}

}  // namespace

AttentionLayers::AttentionLayers(const StageCall& call, Arena& arena, const Arena& lent)
    : call_(call),
      widths_{call.attention.key_width, call.attention.value_width},
      convolution_(call, arena, lent),
      split_(split_rows(call)),
      sequence_sums_(call.batch, split_, call.width, arena),
      sequence_rows_{arena.matrix(2 * call.batch.size, call.width)},
      hidden_(take_activation(call, arena)),
      inputs_{arena.matrix(call.batch.rows, widths_.key), arena.matrix(call.batch.rows, widths_.key),
              arena.matrix(call.batch.rows, widths_.value)},
      query_gradient_(arena.matrix(call.is_backward * call.batch.rows, widths_.key)),
      context_(take_activation(call, arena, call.attention.context.data)),
      context_gradient_(take_activation(call, arena, call.attention.context_gradient.data)) {
  int64_t longest_reach = 0;
  for (int64_t layer = 0; layer < call.depth; ++layer)
    longest_reach = max(longest_reach, window_of(call, layer).farthest(call.batch));
  if (call.is_backward) key_gradients_ = KeyGradients(call.batch, split_, widths_, longest_reach, arena);
  Arena weights(nullptr), scratch(nullptr);
  Pointwises(call, call.is_backward, weights);
  weights_spacing_ = weights.bytes() / sizeof(float);
  weights_ = arena.floats(call.depth * weights_spacing_);
  lay_out_scratch(window_of(call, 0), scratch);
  tasks_ = TaskArenas(arena, split_.tasks, scratch);
}

AttentionLayers::Scratch AttentionLayers::lay_out_scratch(Window window, Arena& arena) const {
  const auto rows = [&](int64_t width) { return arena.matrix(Piece::kFrames, width); };
  Arena unused(nullptr);
  return {Pointwises(call_, false, call_.is_backward ? arena : unused),
          {call_.batch, window, widths_, inputs_, call_.is_backward, arena},
          rows(call_.width),
          rows(call_.width),
          rows(widths_.key),
          rows(widths_.value),
          rows(widths_.value),
          0,
          {},
          nullptr};
}

// Calls body(scratch, piece, its first row, its number of rows) on all rows of the batch.
template <class Body>
void AttentionLayers::for_all_pieces(const Current& current, const Body& body) const {
  parallel(call_.threads, split_, [&](int64_t task, Range rows) {
    Arena arena = tasks_[task];
    Scratch scratch = lay_out_scratch(current.window, arena);
    Prefetcher prefetcher;
    scratch.task = task;
    scratch.prefetcher = &prefetcher;
    for_attention_pieces(call_.batch, rows, [&](const Piece& piece) {
      prefetcher.restart();
      body(scratch, piece, piece.span.row, piece.span.count);
    });
  });
}

// Queues the rows that lie `ahead` of a piece's.
void AttentionLayers::prefetch(Scratch& scratch, const Piece& piece, Matrix rows, int64_t width,
                               int64_t ahead) const {
  const int64_t begin = piece.span.row + ahead,
                count = min(piece.span.count, split_[scratch.task].end - begin);
  if (rows && count > 0)
    scratch.prefetcher->add(rows[begin], ((count - 1) * rows.stride + width) * sizeof(float));
}

void AttentionLayers::load_weights() {
  const auto take = [&](Arena& arena) { return arena.floats(call_.depth * weights_spacing_); };
  const auto load = [&](float* weights) {
    const Split split(call_.threads, call_.depth, 1, weights_spacing_ * kWorkPerCopy);
    parallel(call_.threads, split, [&](int64_t, Range layers) {
      for (int64_t layer = layers.begin; layer < layers.end; ++layer) {
        Arena arena(weights + layer * weights_spacing_);
        Pointwises(call_, call_.is_backward, arena).load(call_, layer);
      }
    });
  };
  float* kept = kept_memory(call_, KeptKind::attention, 0, take, [&](Arena& arena) { load(take(arena)); });
  kept ? void(weights_ = kept) : load(weights_);
}

// Fills hidden_.
AttentionLayers::Current AttentionLayers::start(int64_t layer, Matrix x) {
  if (!has_started_) load_weights();
  convolution_.forward(layer, x, hidden_);
  Arena weights(weights_ + layer * weights_spacing_);
  Current current{layer,          window_of(call_, layer), {call_, call_.is_backward, weights},
                  {call_, layer}, sequence_rows_,          {},
                  nullptr};
  if (const Saved& saved = call_.saved; saved.attended) {
    const int64_t first = layer * call_.batch.size * call_.batch.frames;
    current.statistics = {
        Matrix{saved.statistics, activation_stride(call_)}.from(2 * layer * call_.batch.size)};
    current.attended = Matrix{saved.attended, round_up(widths_.value, kLineFloats)}.from(first);
    current.normalisers = saved.normalisers + 2 * first;
  }
  return current;
}

// Fills inputs_.
void AttentionLayers::project(const Current& current) {
  const Pointwises& weights = current.weights;
  const bool attends = !current.window.sees_only_itself();
  for_all_pieces(current, [&](Scratch& scratch, const Piece& piece, int64_t row, int64_t count) {
    const Operand normed = rounded_over(scratch.update, call_.width);
    prefetch(scratch, piece, hidden_, call_.width);
    prefetch(scratch, piece, context_, call_.width);
    if (context_ && !has_started_)
      read_rows(context_.from(row), call_.attention.context, call_.width, piece.span);
    if (attends || !context_) normalise(normed, hidden_.from(row), current.statistics, piece, call_.width);
    if (attends) weights.query.apply(inputs_.queries.from(row), normed, count, *scratch.prefetcher);
    if (attends) weights.key.apply(inputs_.keys.from(row), normed, count, *scratch.prefetcher);
    weights.value.apply(inputs_.values.from(row), context_ ? context_.from(row) : normed, count,
                        *scratch.prefetcher);
  });
  has_started_ = true;
}

void AttentionLayers::attend(const Current& current, Matrix x, Matrix out) const {
  const int64_t width = call_.width;
  const Pointwise &mix = current.weights.mix, &folded = current.weights.folded;
  const double mixed = density_against(kPassedByRelu, paired(mix.weight), width, width);
  const double merged = density_against(kPassedByRelu, paired(folded.weight), widths_.value, width);
  for_all_pieces(current, [&](Scratch& scratch, const Piece& piece, int64_t row, int64_t count) {
    const Matrix attended = current.attended ? current.attended.from(row) : scratch.values,
                 update = scratch.update;
    prefetch(scratch, piece, hidden_, width, 0);
    prefetch(scratch, piece, x, width, 0);
    prefetch(scratch, piece, out, width, 0);
    scratch.attention.forward(piece, attended, current.normalisers, *scratch.prefetcher);
    for (int64_t index = 0; index < count; ++index) {
      for (int64_t column = 0; column < widths_.value; column += kLanes) {
        store(attended[index] + column, at_least(Vec{}, load(attended[index] + column)));
      }
      copy_row(update[index], folded.bias(), width);
    }
    multiply_thinned(update, attended, merged, paired(folded.weight), {count, width, widths_.value}, true,
                     *scratch.prefetcher);
    if (call_.batch.mask) scale_rows(update, call_.batch.mask + row, count, width);
    multiply_thinned(update, hidden_.from(row), mixed, paired(mix.weight), {count, width, width}, true,
                     *scratch.prefetcher);
    current.residual.forward(out, x, update, mix.bias(), ConsecutiveRows(row, count).list(), false);
  });
}

void AttentionLayers::forward(int64_t layer, Matrix x, Matrix out) {
  const Current current = start(layer, x);
  for_all_pieces(current, [&](Scratch& scratch, const Piece& piece, int64_t row, int64_t) {
    sequence_sums_.add(scratch.task, piece, hidden_.from(row), hidden_.from(row));
  });
  sequence_sums_.write_statistics(current.statistics);
  project(current);
  attend(current, x, out);
}

// Fills query_gradient_ and key_gradients_.
void AttentionLayers::backward_through_attention(const Current& current, Matrix gradient) const {
  const int64_t width = call_.width;
  const Right unfolding = paired(current.weights.folded.transposed);
  const double density =
      density_against(update_density(call_, current.layer), unfolding, width, widths_.value);
  for_all_pieces(current, [&](Scratch& scratch, const Piece& piece, int64_t row, int64_t count) {
    const Matrix attended = current.attended.from(row), update = scratch.update, incoming = scratch.incoming;
    if (piece.is_first) {
      scratch.sums.clear();
      scratch.key_sums = key_gradients_.cleared(scratch.task, current.window.farthest(call_.batch));
    }
    prefetch(scratch, piece, gradient, width);
    prefetch(scratch, piece, current.attended, widths_.value);
    current.residual.backward(update, gradient, ConsecutiveRows(row, count).list());
    if (call_.batch.mask) scale_rows(update, call_.batch.mask + row, count, width);
    scratch.sums.folded.add_gradient(attended, kPassedByRelu, update, count, *scratch.prefetcher);
    multiply_thinned(incoming, update, density, unfolding, {count, widths_.value, width}, false,
                     *scratch.prefetcher);
    for (int64_t index = 0; index < count; ++index) {
      for (int64_t column = 0; column < widths_.value; column += kLanes) {
        store(incoming[index] + column,
              relu_gradient(load(attended[index] + column), load(incoming[index] + column)));
      }
    }
    // Where the ReLU changed attention's result, the incoming gradient is zero, so the one may stand for the
    // other.
    scratch.attention.backward(
        piece, {attended, incoming, query_gradient_.from(row), current.normalisers, scratch.key_sums},
        *scratch.prefetcher);
  });
}

// Leaves the gradient of the norm's output where the convolution will look for its own.
void AttentionLayers::backward_through_projections(const Current& current) const {
  const int64_t width = call_.width;
  const Pointwises& weights = current.weights;
  for_all_pieces(current, [&](Scratch& scratch, const Piece& piece, int64_t row, int64_t count) {
    const Matrix normed = scratch.update, normed_gradient = convolution_.hidden_gradient().from(row);
    const auto back = [&](const Pointwise& weight, const Pointwise& sum, Matrix input, Matrix incoming,
                          Matrix to, bool adds) {
      sum.add_gradient(input, 1, incoming, count, *scratch.prefetcher);
      if (to)
        multiply(to, incoming, paired(weight.transposed), {count, width, weight.outputs}, adds,
                 *scratch.prefetcher);
    };
    prefetch(scratch, piece, hidden_, width);
    prefetch(scratch, piece, query_gradient_, widths_.key);
    prefetch(scratch, piece, context_, width);
    prefetch(scratch, piece, context_gradient_, width);
    normalise(normed, hidden_.from(row), current.statistics, piece, width);
    key_gradients_.collect(scratch.keys, scratch.values, piece.span.rows(),
                           current.window.farthest(call_.batch));
    if (current.window.sees_only_itself()) {
      fill_zero(normed_gradient, count, width);
    } else {
      back(weights.query, scratch.sums.query, normed, query_gradient_.from(row), normed_gradient, false);
      back(weights.key, scratch.sums.key, normed, scratch.keys, normed_gradient, true);
    }
    if (context_) {
      const Matrix total = context_gradient_ ? context_gradient_.from(row) : Matrix{};
      back(weights.value, scratch.sums.value, context_.from(row), scratch.values, total,
           current.layer + 1 < call_.depth);
      if (total && current.layer == 0) write_rows(call_.attention.context_gradient, total, width, piece.span);
    } else {
      back(weights.value, scratch.sums.value, normed, scratch.values, normed_gradient, true);
    }
    sequence_sums_.add(scratch.task, piece, normed_gradient, normed);
  });
  sequence_sums_.write_means(sequence_rows_);
}

// The hidden activation also goes straight into the mix, so this takes that way back too.
void AttentionLayers::backward_through_norm(const Current& current, Matrix gradient) const {
  const int64_t width = call_.width;
  const Right unmixing = paired(current.weights.mix.transposed);
  const Matrix hidden_gradient = convolution_.hidden_gradient();
  const double density = density_against(update_density(call_, current.layer), unmixing, width, width);
  for_all_pieces(current, [&](Scratch& scratch, const Piece& piece, int64_t row, int64_t count) {
    prefetch(scratch, piece, hidden_gradient, width, 0);
    prefetch(scratch, piece, gradient, width);
    prefetch(scratch, piece, hidden_, width);
    current.residual.backward(scratch.update, gradient, ConsecutiveRows(row, count).list());
    scratch.sums.mix.add_gradient(hidden_.from(row), kPassedByRelu, scratch.update, count,
                                  *scratch.prefetcher);
    multiply_thinned(scratch.other, scratch.update, density, unmixing, {count, width, width}, false,
                     *scratch.prefetcher);
    normalise_backward(hidden_gradient.from(row), scratch.other, hidden_.from(row), current.statistics,
                       sequence_rows_, piece, width);
  });
}

void AttentionLayers::backward(int64_t layer, const LayerBackward& pass) {
  const Current current = start(layer, pass.x);
  project(current);
  backward_through_attention(current, pass.gradient);
  backward_through_projections(current);
  backward_through_norm(current, pass.gradient);
  Arena first = tasks_[0];
  Pointwises(call_, false, first)
      .write_gradients(call_, layer, current.weights, tasks_.spacing(), split_.tasks);
  convolution_.backward(layer, pass);
}

}  // namespace fastdil::FASTDIL_ISA
