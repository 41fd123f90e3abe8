#include "layers.h"

namespace fastdil::FASTDIL_ISA {
namespace {

int64_t choose_block_frames(const StageCall& call) {
  const int64_t frames = call.parameter_gradients || call.width > 64 ? 192 : 96;
  return min(frames, 4 * count_rows(call.batch));
}

}  // namespace

Layers::Layers(const StageCall& call, Arena& arena)
    : call_(call),
      most_terms_(LayerPlan::most_terms(call)),
      block_frames_(choose_block_frames(call)),
      weights_(call, arena),
      threads_{call.threads.parallel_for,
               min(call.threads.count, ceil_div(count_rows(call.batch), kTileRows))} {
  Arena measure(nullptr);
  take_scratch(measure);
  scratch_spacing_ = measure.bytes() / sizeof(float);
  scratch_ = arena.floats(threads_.count * scratch_spacing_);
}

Layers::Scratch Layers::take_scratch(Arena& arena) const {
  const int64_t width = call_.width, backward = call_.parameter_gradients != nullptr;
  return {.terms = arena.matrices(most_terms_, block_frames_, width),
          .points = arena.matrices(min(most_terms_, Winograd4::kPoints), block_frames_, width),
          .hidden = arena.matrix(block_frames_, width),
          .update = arena.matrix(block_frames_, width),
          .zeros = arena.floats(width),
          .sums = {.filter = arena.matrices(backward * most_terms_, width, width),
                   .mix = arena.matrix(backward * width, width),
                   .bias = arena.floats(width),
                   .mix_bias = arena.floats(width),
                   .spacing = scratch_spacing_}};
}

Layers::Scratch Layers::scratch_of(int64_t slot) const {
  Arena arena(scratch_ + slot * scratch_spacing_);
  return take_scratch(arena);
}

Layers::Branch Layers::branch_of(const LayerPlan& plan, int64_t index) const {
  return {plan, index, plan.convolution[index], Dropout(call_.seed, plan.index, call_.dropout[plan.index])};
}

uint64_t* Layers::gates_of(int64_t layer) const {
  const int64_t words = call_.batch.size * call_.batch.frames * ceil_div(call_.width, kWordChannels);
  return call_.saved.gates ? call_.saved.gates + layer * words : nullptr;
}

// Calls body(block, scratch, whether it is the slot's first) on every block. Returns the number of slots.
template <class Body>
int64_t Layers::for_blocks(const Convolution& convolution, const Body& body) const {
  const int64_t work = (convolution.terms() + convolution.outputs) * call_.width * call_.width;
  const Split split(threads_, convolution.tiles, kTileRows, work);
  parallel(threads_, split, [&](int64_t slot, Range tiles) {
    const Scratch scratch = scratch_of(slot);
    fill_zero({scratch.zeros, 0}, 1, call_.width);
    TileCursor cursor(convolution, call_.batch, tiles);
    Block block;
    for (bool first = true; cursor.next(block, block_frames_); first = false) body(block, scratch, first);
  });
  return split.slots;
}

// scratch.hidden from scratch.terms.
void Layers::compute_hidden(const Branch& branch, const Block& block, const Scratch& scratch) const {
  multiply_terms(scratch.points, scratch.terms, weights_.filter(branch.index), branch.convolution, block);
  const float* bias = weights_.bias(branch.index);
  const Vec floor = splat(call_.form == Form::official ? -__builtin_inff() : 0);
  transform_outputs(scratch.points, branch.convolution, block,
                    [=, hidden = scratch.hidden](int64_t output, int64_t column, Vec value) {
                      value += load(bias + column);
                      store(hidden[output] + column, value < floor ? floor : value);
                    });
}

// The rest of the layer, from scratch.hidden. The first of two branches leaves its update in `out`.
void Layers::compute_output(const Branch& branch, const Block& block, const Scratch& scratch, Matrix x,
                            Matrix out) const {
  const int64_t width = call_.width, words = ceil_div(width, kWordChannels);
  const Matrix update = branch.plan.folded ? scratch.hidden : scratch.update;
  if (!branch.plan.folded)
    multiply(update, scratch.hidden, weights_.mix(branch.index), {block.frames, width, width});
  if (branch.index + 1 < branch.plan.branches) {
    for (int64_t output = 0; output < block.frames; ++output) {
      float* target = out[block.row[output]];
      for (int64_t column = 0; column < width; column += kLanes)
        store(target + column, load(update[output] + column));
    }
    return;
  }

  const bool second = branch.index > 0, gated = call_.form == Form::official;
  const float* bias = weights_.mix_bias();
  const float* mask = call_.batch.mask;
  const Dropout dropout = branch.dropout;
  const Vec scale = splat(dropout.scale());
  uint64_t* gates = gates_of(branch.plan.index);
  for (int64_t output = 0; output < block.frames; ++output) {
    const int64_t row = block.row[output];
    const float *updates = update[output], *inputs = x[row];
    float* outputs = out[row];
    const Vec factor = splat(mask ? mask[row] : 1);
    for (int64_t word = 0; word < words; ++word) {
      const int64_t first = word * kWordChannels, count = min(kWordChannels, width - first);
      const uint64_t kept = dropout.kept(row * words + word);
      uint64_t open = 0;
      for (int64_t bit = 0; bit < count; bit += kLanes) {
        const int64_t column = first + bit;
        Vec value = load(updates + column) + load(bias + column);
        if (second) value += load(outputs + column);
        if (gates) open |= relu_bits(value) << bit;
        if (gated) value = relu(value);
        store(outputs + column, (load(inputs + column) + value * where_bits(kept >> bit, scale)) * factor);
      }
      if (gates) gates[row * words + word] = open;
    }
  }
}

void Layers::forward(int64_t layer, Matrix x, Matrix out) {
  const LayerPlan plan(call_, layer);
  weights_.prepare(plan, {.filter = true, .transposed_filter = false});
  for (int64_t index = 0; index < plan.branches; ++index) {
    const Branch branch = branch_of(plan, index);
    for_blocks(branch.convolution, [&](const Block& block, const Scratch& scratch, bool) {
      transform_inputs(scratch.terms, x, scratch.zeros, branch.convolution, block);
      compute_hidden(branch, block, scratch);
      compute_output(branch, block, scratch, x, out);
    });
  }
}

// Takes the gradient of the layer's output back through the mask, the dropout and the official form's ReLU.
void Layers::compute_update_gradient(const Branch& branch, const Block& block, Matrix update,
                                     Matrix gradient) const {
  const int64_t width = call_.width, words = ceil_div(width, kWordChannels);
  const float* mask = call_.batch.mask;
  const Dropout dropout = branch.dropout;
  const uint64_t* gates = gates_of(branch.plan.index);
  for (int64_t output = 0; output < block.frames; ++output) {
    const int64_t row = block.row[output];
    const float* incoming = gradient[row];
    float* updates = update[output];
    const Vec scale = splat(dropout.scale() * (mask ? mask[row] : 1));
    for (int64_t word = 0; word < words; ++word) {
      const int64_t first = word * kWordChannels, count = min(kWordChannels, width - first);
      const uint64_t kept = dropout.kept(row * words + word), open = gates ? gates[row * words + word] : 0;
      for (int64_t bit = 0; bit < count; bit += kLanes) {
        const Vec value = load(incoming + first + bit) * where_bits(kept >> bit, scale);
        store(updates + first + bit, gates ? where_bits(open >> bit, value) : value);
      }
    }
  }
}

// Finds the gradients of a branch's parameters and of its convolution's output. The hidden activation is
// computed again, from the transformed inputs that the filter's gradient needs anyway.
void Layers::branch_backward(const Branch& branch, const Backward& pass) {
  const LayerPlan& plan = branch.plan;
  const Convolution& convolution = branch.convolution;
  const int64_t width = call_.width;
  const Parameters wanted(call_, call_.parameter_gradients);
  const Range sides = plan.sides_of(branch.index);
  const Conv1d mix = wanted.mix(plan.index), dilated = wanted.dilated(plan.index, sides.begin),
               other = wanted.dilated(plan.index, sides.end - 1);
  const bool filter_wanted = dilated.weight || other.weight || (plan.folded && mix.weight);
  const bool rectified = call_.form != Form::official;
  const bool needs_hidden = !plan.folded && (rectified || mix.weight);
  const Matrix hidden_gradient = pass.hidden_gradient[plan.folded ? 0 : branch.index];
  const bool keep = pass.propagate && !(plan.folded && branch.index > 0);
  if (!(keep || mix || dilated || other || pass.out)) return;

  const int64_t slots = for_blocks(convolution, [&](const Block& block, const Scratch& scratch, bool first) {
    const BranchSums& sums = scratch.sums;
    if (first) {
      fill_zero({sums.bias, 0}, 1, width);
      fill_zero({sums.mix_bias, 0}, 1, width);
    }
    if (needs_hidden || filter_wanted)
      transform_inputs(scratch.terms, pass.x, scratch.zeros, convolution, block);
    if (needs_hidden) compute_hidden(branch, block, scratch);
    if (pass.out) compute_output(branch, block, scratch, pass.x, pass.out);

    compute_update_gradient(branch, block, scratch.update, pass.gradient);
    if (mix.bias && branch.index == 0) add_rows(sums.mix_bias, scratch.update, block.frames, width);
    Matrix local = scratch.update;  // the gradient of the convolution's output
    if (!plan.folded) {
      if (mix.weight) {
        multiply(sums.mix, transposed(scratch.update), scratch.hidden, {width, width, block.frames}, !first);
      }
      const Matrix product = scratch.points[0];
      multiply(product, scratch.update, weights_.transposed_mix(branch.index), {block.frames, width, width});
      local = scratch.hidden;
      for (int64_t output = 0; output < block.frames; ++output) {
        for (int64_t column = 0; column < width; column += kLanes) {
          const Vec value = load(product[output] + column);
          store(local[output] + column,
                rectified ? relu_gradient(load(local[output] + column), value) : value);
        }
      }
    }
    add_rows(sums.bias, local, block.frames, width);
    for (int64_t output = 0; keep && output < block.frames; ++output) {
      float* target = hidden_gradient[block.row[output]];
      for (int64_t column = 0; column < width; column += kLanes)
        store(target + column, load(local[output] + column));
    }
    if (!filter_wanted) return;
    transform_output_gradients(scratch.points, local, scratch.zeros, convolution, block);
    for (int64_t term = 0; term < convolution.terms(); ++term) {
      multiply(sums.filter[term], transposed(scratch.terms[term]), scratch.points[term % convolution.points],
               {width, width, block.tiles}, !first);
    }
  });

  if (!(mix || dilated || other)) return;
  BranchSums sums = scratch_of(0).sums;
  if (!filter_wanted) sums.filter.data = nullptr;
  weights_.write_gradients(plan, branch.index, sums, slots);
}

// Adds the transposed convolution of `hidden_gradient` to `gradient`, which the first branch also masks.
void Layers::propagate(const Branch& branch, Matrix hidden_gradient, Matrix gradient) const {
  const Convolution convolution = branch.convolution.transposed();
  const float* mask = branch.index == 0 ? call_.batch.mask : nullptr;
  for_blocks(convolution, [&](const Block& block, const Scratch& scratch, bool) {
    transform_inputs(scratch.terms, hidden_gradient, scratch.zeros, convolution, block);
    multiply_terms(scratch.points, scratch.terms, weights_.transposed_filter(branch.index), convolution,
                   block);
    transform_outputs(scratch.points, convolution, block,
                      [=, &block](int64_t output, int64_t column, Vec value) {
                        const int64_t row = block.row[output];
                        float* target = gradient[row] + column;
                        store(target, mask ? load(target) * mask[row] + value : load(target) + value);
                      });
  });
}

// Replicate padding is a sequence's first or last frame, which so gets the gradient of every tap that read
// it.
void Layers::propagate_padding(const Branch& branch, Matrix hidden_gradient, Matrix gradient) const {
  const int64_t width = call_.width;
  const Taps taps = weights_.taps(branch.index);
  const Split split(threads_, call_.batch.size, 1, call_.kernel_size * width * width * kWorkPerCopy);
  parallel(threads_, split, [&](int64_t slot, Range sequences) {
    const Matrix sum = scratch_of(slot).update;
    for (int64_t sequence = 0, first = 0; sequence < sequences.end;
         first += length_of(call_.batch, sequence++)) {
      const int64_t length = length_of(call_.batch, sequence);
      for (int64_t tap = 0; sequence >= sequences.begin && tap < call_.kernel_size; ++tap) {
        const int64_t offset = (tap - call_.anchor) * branch.convolution.dilation;
        if (offset == 0) continue;
        const int64_t readers = min(length, offset < 0 ? -offset : offset);
        fill_zero(sum, 1, width);
        add_rows(sum[0], hidden_gradient.from(offset < 0 ? first : first + length - readers), readers, width);
        float* edge = gradient[offset < 0 ? first : first + length - 1];
        for (int64_t input = 0; input < width; ++input) edge[input] += dot(taps[tap][input], sum[0], width);
      }
    }
  });
}

void Layers::backward(int64_t layer, const Backward& pass) {
  const LayerPlan plan(call_, layer);
  weights_.prepare(plan, {.filter = !plan.folded, .transposed_filter = pass.propagate});
  for (int64_t index = 0; index < plan.branches; ++index) branch_backward(branch_of(plan, index), pass);
  for (int64_t index = 0; pass.propagate && index < plan.branches; ++index) {
    const Matrix hidden_gradient = pass.hidden_gradient[plan.folded ? 0 : index];
    propagate(branch_of(plan, index), hidden_gradient, pass.gradient);
    if (call_.replicate) propagate_padding(branch_of(plan, index), hidden_gradient, pass.gradient);
  }
}

}  // namespace fastdil::FASTDIL_ISA
