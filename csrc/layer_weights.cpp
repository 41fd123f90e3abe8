#include "layer_weights.h"

namespace fastdil::FASTDIL_ISA {
namespace {

// Weights are handled this many channels at a time: a cache line of a transposed matrix.
constexpr int64_t kChunk = kLineFloats;

// Calls body(channels, slot) on chunks of the layer's channels.
template <class Body>
void for_channels(const StageCall& call, int64_t work_per_channel, const Body& body) {
  parallel(call.threads, Split(call.threads, call.width, kChunk, work_per_channel),
           [&](int64_t slot, Range range) {
             for_pieces(range, kChunk, [&](Range channels) { body(channels, slot); });
           });
}

}  // namespace

LayerWeights::LayerWeights(const StageCall& call, Arena& arena)
    : call_(call),
      parameters_(call, call.parameters),
      gradients_(call, call.parameter_gradients),
      bias_row_(call.width * call.kernel_size) {
  const int64_t width = call.width, sides = convs_per_layer(call), terms = LayerPlan::most_terms(call);
  const int64_t backward = call.parameter_gradients != nullptr;
  const int64_t slots = backward * min(call.threads.count, ceil_div(width, kChunk));
  plain_ = arena.matrices(sides, bias_row_ + 1, width);
  effective_ = LayerPlan::folds(call) ? arena.matrices(sides, bias_row_ + 1, width) : plain_;
  filter_gradient_ = arena.matrix(backward * (bias_row_ + 1), width);
  for (int64_t side = 0; side < sides; ++side) {
    filter_[side] = Packed(arena, terms, width, width);
    transposed_filter_[side] = Packed(arena, backward * terms, width, width);
  }
  mix_ = Packed(arena, sides, width, width);
  transposed_mix_ = Packed(arena, backward * sides, width, width);
  mix_bias_ = arena.floats(width);
  scratch_ = arena.matrices(slots, kChunk * call.kernel_size + 1, width);
  transposed_scratch_ = arena.matrices(slots, width * call.kernel_size, kChunk);
}

// The rows of a filter that belong to these input channels. The last channels take the bias with them.
Range LayerWeights::rows_of(Range channels) const {
  return {channels.begin * call_.kernel_size,
          channels.end * call_.kernel_size + (channels.end == call_.width)};
}

void LayerWeights::prepare(const LayerPlan& plan, Needs needs) {
  const int64_t width = call_.width, per_channel = plan.sides * width * kWorkPerCopy;
  copy(Matrix{mix_bias_, 0}, parameters_.mix(plan.index).bias, 1, width);
  if (plan.folded)
    for_channels(call_, per_channel, [&](Range channels, int64_t) { prepare_mix(plan, channels); });
  const int64_t work = per_channel * (call_.kernel_size + plan.convolution[0].terms());
  for_channels(call_, work, [&](Range channels, int64_t slot) {
    if (!plan.folded) prepare_mix(plan, channels);
    for (int64_t branch = 0; branch < plan.branches; ++branch)
      prepare_filter(plan, branch, needs, channels, slot);
  });
}

void LayerWeights::prepare_mix(const LayerPlan& plan, Range channels) {
  const int64_t width = call_.width;
  for (int64_t side = 0; side < plan.sides; ++side) {
    const View weight = parameters_.mix(plan.index).weight.from(0, side * width);
    pack(mix_[side].from(channels.begin), weight.transposed().from(channels.begin), channels.size(), width);
    if (call_.parameter_gradients) {
      pack(transposed_mix_[side].from(channels.begin), weight.from(channels.begin), channels.size(), width);
    }
  }
}

void LayerWeights::prepare_filter(const LayerPlan& plan, int64_t branch, Needs needs, Range channels,
                                  int64_t slot) {
  const int64_t width = call_.width;
  const Range rows = rows_of(channels), sides = plan.sides_of(branch);
  const Matrix effective = effective_[branch].from(rows.begin);
  for (int64_t side = sides.begin; side < sides.end; ++side) {
    const Conv1d conv = parameters_.dilated(plan.index, side);
    const Matrix plain = plain_[side].from(rows.begin);
    copy(plain, conv.weight.transposed().from(rows.begin), channels.size() * call_.kernel_size, width);
    if (rows.end > bias_row_) copy(plain_[side].from(bias_row_), conv.bias, 1, width);
    if (plan.folded) multiply(effective, plain, mix_[side], {rows.size(), width, width}, side > sides.begin);
  }

  const Convolution& convolution = plan.convolution[branch];
  const Taps taps = taps_in(effective);
  if (needs.filter) transform_filter(filter_[branch], taps, channels, {0, width}, convolution);
  if (needs.transposed_filter) {
    const Taps flipped = taps_in(transposed_scratch_[slot]);
    for (int64_t tap = convolution.live_taps.begin; tap < convolution.live_taps.end; ++tap) {
      copy(flipped[tap], View(taps[tap]).transposed(), width, channels.size());
    }
    transform_filter(transposed_filter_[branch], flipped, {0, width}, channels, convolution.transposed());
  }
}

void LayerWeights::write_gradients(const LayerPlan& plan, int64_t branch, const BranchSums& sums,
                                   int64_t slots) {
  const int64_t width = call_.width;
  const Convolution& convolution = plan.convolution[branch];
  const Range sides = plan.sides_of(branch);
  const Conv1d mix = gradients_.mix(plan.index);
  const auto total = [&](Matrix first, int64_t rows) {
    return sum_slots(first, sums.spacing, slots, rows, width);
  };

  if (mix.bias && branch == 0) copy(mix.bias, total({sums.mix_bias, 0}, 1), 1, width);
  copy(filter_gradient_.from(bias_row_), total({sums.bias, 0}, 1), 1, width);
  const int64_t work = width * kWorkPerCopy * (call_.kernel_size + convolution.terms() * slots);
  for_channels(call_, work, [&](Range channels, int64_t slot) {
    if (sums.filter.data) {
      const Matrices terms{sums.filter[0][channels.begin], sums.filter.stride, sums.filter.spacing};
      for (int64_t term = 0; term < convolution.terms(); ++term) total(terms[term], channels.size());
      const Taps taps = taps_in(filter_gradient_.from(rows_of(channels).begin));
      transform_filter_gradient(taps, terms, channels.size(), convolution);
    }
    write_filter_gradient(plan, branch, channels, slot);
    if (mix.weight && !plan.folded) {
      const Matrix rows = total(sums.mix.from(channels.begin), channels.size());
      copy(mix.weight.from(channels.begin, branch * width), rows, channels.size(), width);
    }
  });

  if (!mix.weight || !plan.folded) return;
  for_channels(call_, bias_row_ * width, [&](Range channels, int64_t slot) {
    const Left folded = transposed(filter_gradient_.from(0, channels.begin));
    for (int64_t side = sides.begin; side < sides.end; ++side) {
      multiply(scratch_[slot], folded, plain_[side], {channels.size(), width, bias_row_ + 1});
      copy(mix.weight.from(channels.begin, side * width), scratch_[slot], channels.size(), width);
    }
  });
}

void LayerWeights::write_filter_gradient(const LayerPlan& plan, int64_t branch, Range channels,
                                         int64_t slot) {
  const int64_t width = call_.width, weight_rows = channels.size() * call_.kernel_size;
  const Range rows = rows_of(channels), sides = plan.sides_of(branch);
  for (int64_t side = sides.begin; side < sides.end; ++side) {
    const Conv1d conv = gradients_.dilated(plan.index, side);
    Matrix gradient = filter_gradient_.from(rows.begin);
    if (conv && plan.folded) {
      multiply(scratch_[slot], gradient, transposed_mix_[side], {rows.size(), width, width});
      gradient = scratch_[slot];
    }
    if (conv.weight) copy(conv.weight.from(0, rows.begin), View(gradient).transposed(), width, weight_rows);
    if (conv.bias && rows.end > bias_row_) copy(conv.bias, gradient.from(weight_rows), 1, width);
  }
}

}  // namespace fastdil::FASTDIL_ISA
