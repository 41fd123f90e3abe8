#include "layers/by_frames/weight_gradients.h"

namespace fastdil::FASTDIL_ISA {

WeightGradients::WeightGradients(const StageCall& call, Arena& arena)
    : call_(call), gradients_(gradients_of(call)), layout_{call.width, call.kernel_size} {
  const int64_t width = call.is_backward ? call.width : 0;
  const int64_t tasks = min(call.threads.count, ceil_div(width, kWeightChunk));
  scratch_ = arena.matrices(tasks, kWeightChunk * call.kernel_size + 1, width);
}

void WeightGradients::write(const Branch& branch, const Weights& weights, const Sums& sums, int64_t spacing,
                            int64_t tasks) {
  const int64_t width = call_.width, copy_work = width * kWorkPerCopy;
  if (tasks > 1) {
    parallel(call_.threads, Split(call_.threads, sums.rows, 1, tasks * copy_work), [&](int64_t, Range rows) {
      sum_tasks(sums.filter.from(rows.begin), spacing, tasks, rows.size(), width);
    });
  }

  const Wanted wanted(call_, branch);
  const Conv1d mix = gradients_.mix(branch.layer);
  if (wanted.mix_bias) copy(mix.bias, sums.mix_bias, 1, width);
  const int64_t work = (copy_work + branch.folded * width * width) * (call_.kernel_size + 1);
  for_weight_chunks(call_.threads, width, work, [&](Range channels, int64_t task) {
    write_filter(branch, weights, sums, channels, task);
    if (wanted.mix && branch.folded) unfold_mix(branch, weights, sums, channels, task);
    if (wanted.mix && !branch.folded) {
      const View sum = call_.form == Form::official ? View(sums.mix) : View(sums.mix).transposed();
      copy(mix.weight.from(channels.begin, branch.index * width), sum.from(channels.begin), channels.size(),
           width);
    }
  });
}

// For these input channels.
void WeightGradients::write_filter(const Branch& branch, const Weights& weights, const Sums& sums,
                                   Range channels, int64_t task) {
  const int64_t width = call_.width, weight_rows = channels.size() * call_.kernel_size;
  const Range rows = layout_.rows_of(channels);
  for (int64_t side = branch.sides.begin; side < branch.sides.end; ++side) {
    const Conv1d conv = gradients_.dilated(branch.layer, side);
    Matrix gradient = sums.filter.from(rows.begin);
    if (conv && branch.folded) {
      multiply(scratch_[task], gradient, weights.transposed_mix(side), {rows.size(), width, width});
      gradient = scratch_[task];
    }
    if (conv.weight) copy(conv.weight.from(0, rows.begin), View(gradient).transposed(), width, weight_rows);
    if (conv.bias && channels.end == width) copy(conv.bias, gradient.from(weight_rows), 1, width);
  }
}

// For these output channels.
void WeightGradients::unfold_mix(const Branch& branch, const Weights& weights, const Sums& sums,
                                 Range channels, int64_t task) {
  const int64_t width = call_.width;
  const View mix = gradients_.mix(branch.layer).weight;
  for (int64_t side = branch.sides.begin; side < branch.sides.end; ++side) {
    multiply(scratch_[task], transposed(sums.filter.from(0, channels.begin)), weights.plain(side),
             {channels.size(), width, layout_.bias_row() + 1});
    copy(mix.from(channels.begin, side * width), scratch_[task], channels.size(), width);
  }
}

}  // namespace fastdil::FASTDIL_ISA
