#include "layers/by_frames/weights.h"

namespace fastdil::FASTDIL_ISA {

Weights::Weights(const StageCall& call, const Threads& threads, const Folding& folding, int64_t most_terms,
                 Arena& lasting, Arena& arena)
    : call_(call), threads_(threads), layout_{call.width, call.kernel_size}, ahead_(folding.ahead) {
  const int64_t width = call.width, sides = convs_per_layer(call), rows = layout_.bias_row() + 1;
  const int64_t backward = call.is_backward;
  plain_ = arena.matrices(sides, rows, width);
  effective_ = folding.folded && !folding.is_ahead ? arena.matrices(sides, rows, width) : plain_;
  filter_ = Packed(lasting, most_terms, width, width);
  mix_ = (folding.folded ? arena : lasting).matrices(has_mix(call) * sides, width, width);
  transposed_mix_ = arena.matrices(backward * has_mix(call) * sides, width, width);
  bias_ = lasting.floats(width);
  mix_bias_ = lasting.floats(width);
  scratch_ = arena.matrices(backward * min(threads.count, ceil_div(width, kWeightChunk)), rows, kWeightChunk);
}

void Weights::fold_ahead(const Branch& branch) {
  load_mix(branch, {0, call_.width});
  load_filter(branch, {0, call_.width}, true);
}

void Weights::load(const Branch& branch, bool with_filter) {
  const int64_t width = call_.width, copy_work = width * kWorkPerCopy;
  copy(Matrix{mix_bias_, 0}, parameters_of(call_).mix(branch.layer).bias, 1, width);
  const bool folds = branch.folded && !ahead_.data;
  const bool reads = !ahead_.data || call_.is_backward;  // gradients unfold with the plain weights
  // Folding any part of the filter takes all of the mix.
  if (folds) {
    for_weight_chunks(threads_, width, copy_work,
                      [&](Range channels, int64_t) { load_mix(branch, channels); });
  }
  const int64_t work = copy_work * (call_.kernel_size + branch.convolution.terms());
  for_weight_chunks(threads_, width, work, [&](Range channels, int64_t task) {
    if (reads && !folds) load_mix(branch, channels);
    if (reads) load_filter(branch, channels, folds);
    if (with_filter) transform_chunk(branch, branch.convolution, channels, task);
  });
  copy(Matrix{bias_, 0}, effective(branch).from(layout_.bias_row()), 1, width);
}

void Weights::transform(const Branch& branch, const Convolution& convolution) {
  const int64_t work = call_.width * kWorkPerCopy * (call_.kernel_size + convolution.terms());
  for_weight_chunks(threads_, call_.width, work, [&](Range channels, int64_t task) {
    transform_chunk(branch, convolution, channels, task);
  });
}

void Weights::load_mix(const Branch& branch, Range channels) {
  if (!has_mix(call_)) return;
  const int64_t width = call_.width;
  for (int64_t side = branch.sides.begin; side < branch.sides.end; ++side) {
    const View weight = parameters_of(call_).mix(branch.layer).weight.from(0, side * width);
    const auto load = [&](Matrix to, View from) {
      copy(to.from(channels.begin), from.from(channels.begin), channels.size(), width);
      pair_in_place(to.from(channels.begin), channels.size(), width);
    };
    load(mix_[side], weight.transposed());
    if (call_.is_backward) load(transposed_mix_[side], weight);
  }
}

void Weights::load_filter(const Branch& branch, Range channels, bool folds) {
  const int64_t width = call_.width;
  const Range rows = layout_.rows_of(channels);
  for (int64_t side = branch.sides.begin; side < branch.sides.end; ++side) {
    const Conv1d conv = parameters_of(call_).dilated(branch.layer, side);
    const Matrix plain = plain_[side].from(rows.begin);
    copy(plain, conv.weight.transposed().from(rows.begin), channels.size() * call_.kernel_size, width);
    if (channels.end == width) copy(plain_[side].from(layout_.bias_row()), conv.bias, 1, width);
  }
  if (!folds) return;
  fold_side(branch, branch.side, channels);
  if (branch.sides.size() == 2) fold_side(branch, 1 - branch.side, channels);
}

// The branch's own side comes first, and the other is added to it.
void Weights::fold_side(const Branch& branch, int64_t side, Range channels) {
  const int64_t width = call_.width;
  const bool adds = side != branch.side;
  note(adds ? Path::shared_anchor : Path::folded);
  const Range rows = layout_.rows_of(channels);
  const Matrix to = effective(branch).from(rows.begin), from = plain_[side].from(rows.begin);
  const auto fold = [&](Matrix target, Matrix source, int64_t count) {
    multiply(target, source, mix(side), {count, width, width}, adds);
  };
  const Range taps = dilation_of(call_, branch.layer, side) == branch.convolution.dilation
                         ? branch.convolution.live_taps
                         : Range{call_.anchor, call_.anchor + 1};
  const bool has_bias = channels.end == width && (!adds || branch.is_alone);
  // All taps in one product, if possible, so that a wide mix is read once.
  if (taps.size() == call_.kernel_size) return fold(to, from, channels.size() * taps.size() + has_bias);
  for (int64_t tap = taps.begin; tap < taps.end; ++tap) {
    fold(layout_.taps(to)[tap], layout_.taps(from)[tap], channels.size());
  }
  if (has_bias) fold(to.from(rows.size() - 1), from.from(rows.size() - 1), 1);
}

void Weights::transform_chunk(const Branch& branch, const Convolution& convolution, Range channels,
                              int64_t task) {
  const Range all{0, call_.width};
  const Taps taps = layout_.taps(effective(branch).from(layout_.rows_of(channels).begin));
  if (!convolution.is_transposed) return transform_filter(filter_, taps, channels, all, convolution);
  const Taps flipped =
      transpose_taps(layout_.taps(scratch_[task]), taps, call_.width, channels.size(), convolution);
  transform_filter(filter_, flipped, all, channels, convolution);
}

void Weights::prefetch(Prefetcher& prefetcher, int64_t layer) const {
  if (call_.kept) return;  // the processor follows packed panels by itself
  if (ahead_.data) prefetcher.add(ahead_[2 * layer].data, 2 * ahead_.spacing * sizeof(float));
  if (ahead_.data && !call_.is_backward) return;
  const Parameters parameters = parameters_of(call_);
  const int64_t bytes = call_.width * call_.width * size_of(call_.parameter_dtype),
                sides = convs_per_layer(call_);
  prefetcher.add(parameters.mix(layer).weight.data, sides * bytes);
  for (int64_t side = 0; side < sides; ++side) {
    prefetcher.add(parameters.dilated(layer, side).weight.data, call_.kernel_size * bytes);
  }
}

}  // namespace fastdil::FASTDIL_ISA
