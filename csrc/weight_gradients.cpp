#include "weight_gradients.h"

namespace fastdil::FASTDIL_ISA {

WeightGradients::WeightGradients(const StageCall& call, Arena& arena)
    : call_(call), gradients_(call, call.parameter_gradients), layout_{call.width, call.kernel_size} {
  const int64_t width = call.parameter_gradients ? call.width : 0;
  const int64_t slots = min(call.threads.count, ceil_div(width, kWeightChunk));
  filter_ = arena.matrix(layout_.bias_row() + 1, width);
  scratch_ = arena.matrices(slots, kWeightChunk * call.kernel_size + 1, width);
}

void WeightGradients::write(const Branch& branch, const Weights& weights, const Sums& sums, int64_t spacing,
                            int64_t slots) {
  const int64_t width = call_.width;
  const Convolution& convolution = branch.convolution;
  const Wanted wanted(call_, branch);
  const Conv1d mix = gradients_.mix(branch.layer);
  const auto total = [&](Matrix first, int64_t rows) {
    return sum_slots(first, spacing, slots, rows, width);
  };

  if (wanted.mix_bias) copy(mix.bias, total(sums.mix_bias, 1), 1, width);
  if (wanted.bias) copy(filter_.from(layout_.bias_row()), total(sums.bias, 1), 1, width);
  const int64_t work = width * kWorkPerCopy * (call_.kernel_size + convolution.terms() * slots);
  for_weight_chunks(call_.threads, width, work, [&](Range channels, int64_t slot) {
    if (wanted.filter) {
      const Matrices terms{sums.filter[0][channels.begin], sums.filter.stride, sums.filter.spacing};
      for (int64_t term = 0; term < convolution.terms(); ++term) total(terms[term], channels.size());
      const Taps taps = layout_.taps(filter_.from(layout_.rows_of(channels).begin));
      transform_filter_gradient(taps, terms, channels.size(), convolution);
    }
    write_filter(branch, weights, channels, slot);
    if (wanted.mix && !branch.folded) {
      const Matrix rows = total(sums.mix.from(channels.begin), channels.size());
      copy(mix.weight.from(channels.begin, branch.index * width), rows, channels.size(), width);
    }
  });
  if (wanted.mix && branch.folded) {
    for_weight_chunks(call_.threads, width, layout_.bias_row() * width,
                      [&](Range channels, int64_t slot) { unfold_mix(branch, weights, channels, slot); });
  }
}

// For these input channels.
void WeightGradients::write_filter(const Branch& branch, const Weights& weights, Range channels,
                                   int64_t slot) {
  const int64_t width = call_.width, weight_rows = channels.size() * call_.kernel_size;
  const Range rows = layout_.rows_of(channels);
  for (int64_t side = branch.sides.begin; side < branch.sides.end; ++side) {
    const Conv1d conv = gradients_.dilated(branch.layer, side);
    Matrix gradient = filter_.from(rows.begin);
    if (conv && branch.folded) {
      multiply(scratch_[slot], gradient, weights.transposed_mix(side), {rows.size(), width, width});
      gradient = scratch_[slot];
    }
    if (conv.weight) copy(conv.weight.from(0, rows.begin), View(gradient).transposed(), width, weight_rows);
    if (conv.bias && channels.end == width) copy(conv.bias, gradient.from(weight_rows), 1, width);
  }
}

// For these output channels.
void WeightGradients::unfold_mix(const Branch& branch, const Weights& weights, Range channels, int64_t slot) {
  const int64_t width = call_.width;
  const View mix = gradients_.mix(branch.layer).weight;
  for (int64_t side = branch.sides.begin; side < branch.sides.end; ++side) {
    multiply(scratch_[slot], transposed(filter_.from(0, channels.begin)), weights.plain(side),
             {channels.size(), width, layout_.bias_row() + 1});
    copy(mix.from(channels.begin, side * width), scratch_[slot], channels.size(), width);
  }
}

}  // namespace fastdil::FASTDIL_ISA
