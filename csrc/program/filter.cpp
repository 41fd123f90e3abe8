#include "program/filter.h"

#include "base/kept.h"
#include "layers/by_frames/worker.h"

namespace fastdil::FASTDIL_ISA {

Filter::Filter(const ProgramCall& call, const Step& step, bool is_direct, Arena& arena)
    : call_(&call),
      step_(&step),
      inputs_(call.is_backward ? step.result.width : step.sources[0].width),
      outputs_(call.is_backward ? step.sources[0].width : step.result.width),
      shift_(step.padding % step.dilation * (call.is_backward ? 1 : -1)),
      stage_{} {
  stage_.is_backward = call.is_backward;
  stage_.width = max(inputs_, outputs_);
  // With few channels on either side, the transforms of the other would cost more than they save.
  const bool is_thin = min(inputs_, outputs_) < max(kLineFloats, stage_.width / 16);
  stage_.is_direct = is_direct || step.taps == 1 || is_thin;
  stage_.kernel_size = step.taps;
  stage_.anchor = step.padding / step.dilation;
  stage_.causal = stage_.anchor == step.taps - 1;
  stage_.dilations = &step.dilation;
  stage_.batch = call.batch;
  if (shift_) stage_.batch.frames = stage_.batch.longest += step.dilation;  // one more tap may reach a frame
  stage_.kept = call.kept;
  stage_.threads = call.threads;
  convolution_ = is_thin ? Convolution::direct(stage_, 0, 0) : Convolution::plan(stage_, 0, 0);
  if (stage_.causal && convolution_.method == Method::direct) split_off_rest();
  if (call.is_backward) convolution_ = convolution_.transposed(), rest_ = rest_.transposed();
  convolution_.width = rest_.width = step.sources[0].width;
  convolution_.skips_padding =
      step.taps == 1 || (convolution_.method == Method::direct && !shift_ && has_long_sequences(call.batch));
  take_memory(arena);
}

// A causal filter can use only F(2,3), and only on whole groups of three taps. The one or two that are left
// over go directly into its first and last point, each of which is added to just one of the two outputs.
void Filter::split_off_rest() {
  const int64_t rest = step_->taps % 3;
  if (stage_.is_direct || rest == 0 || step_->taps < 3 || convolution_.live_taps.begin > 0) return;
  StageCall part = stage_;
  part.kernel_size -= rest, part.anchor -= rest;
  const Convolution groups = Convolution::plan(part, 0, 0);
  if (groups.method != Method::f2_3) return;
  if (groups.products_per_row(part) + rest > convolution_.products_per_row(stage_)) return;
  convolution_ = groups;
  part.kernel_size = rest, part.anchor = stage_.anchor;
  rest_ = Convolution::plan(part, 0, 0);
}

void Filter::take_memory(Arena& arena) {
  packed_rest_ = Packed(arena, rest_.groups, rest_.width, step_->result.width);
  packed_ = Packed(arena, convolution_.terms(), convolution_.width, step_->result.width);
  bias_ = arena.floats(step_->result.width);
}

int64_t Filter::block_tiles() const { return Worker::block_tiles(stage_, convolution_); }

View Filter::weight_in(void* const* tensors) const {
  const View all{tensors[step_->tensor], call_->parameter_dtype, step_->all_inputs * step_->taps};
  return all ? all.from(0, step_->first_input * step_->taps) : all;
}

View Filter::bias_in(void* const* tensors) const {
  return {step_->bias < 0 ? nullptr : tensors[step_->bias], call_->parameter_dtype, 0};
}

Filter::Scratch Filter::lay_out(Arena& own, Arena& shared, int64_t tiles) const {
  const int64_t backward = call_->is_backward, taps = step_->taps;
  const bool is_direct = convolution_.method == Method::direct;
  return {.sums = own.matrices(backward * terms(), inputs_, outputs_),
          .bias_sum = own.matrix(backward, outputs_),
          .zeros = own.floats(stage_.width),
          .terms = shared.matrices(convolution_.skips_padding ? 0 : terms() + 1, tiles,
                                   words_in(convolution_.width)),
          .points = shared.matrices(is_direct ? 0 : convolution_.points, tiles, step_->result.width),
          .plain = shared.matrix(kWeightChunk * taps, outputs_),
          .flipped = shared.matrix(backward * outputs_ * taps, kWeightChunk)};
}

// Calls body(input channels). Each filter starts at another share, as it may have only one chunk.
template <class Body>
void Filter::for_chunks(Share share, const Body& body) const {
  const int64_t first = (share.index + step_->number) % share.count * kWeightChunk;
  for (int64_t begin = first; begin < inputs_; begin += share.count * kWeightChunk)
    body(Range{begin, min(begin + kWeightChunk, inputs_)});
}

void Filter::find_kept(const Scratch& scratch) {
  const uint64_t variant = step_->number << 32 | convolution_.live_taps.size() << 5 | rest_.groups << 3 |
                           static_cast<int>(convolution_.method);
  const auto lay_out = [&](Arena& lasting) { Filter(*this).take_memory(lasting); };
  Arena kept(kept_memory(stage_, KeptKind::branch, variant, lay_out, [&](Arena& lasting) {
    take_memory(lasting);
    pack(scratch, {0, 1});
  }));
  is_kept_ = kept.has_memory();
  if (is_kept_) take_memory(kept);
}

void Filter::pack(const Scratch& scratch, Share share) const {
  if (is_kept_) return;
  const FilterLayout layout{inputs_, step_->taps};
  const Range all{0, outputs_};
  for_chunks(share, [&](Range channels) {
    const View bias = bias_in(call_->parameters), weight = weight_in(call_->parameters).transposed();
    if (channels.begin == 0) fill_zero({bias_, 0}, 1, step_->result.width);
    if (channels.begin == 0 && bias && !call_->is_backward) copy(Matrix{bias_, 0}, bias, 1, outputs_);
    copy(scratch.plain, weight.from(channels.begin * step_->taps), channels.size() * step_->taps, outputs_);
    const auto transform = [&](const Packed& packed, const Convolution& part, int64_t first_tap) {
      const Taps taps = layout.taps(scratch.plain.from(first_tap));
      if (!call_->is_backward) return transform_filter(packed, taps, channels, all, part);
      const Taps flipped =
          transpose_taps(layout.taps(scratch.flipped), taps, outputs_, channels.size(), part);
      transform_filter(packed, flipped, all, channels, part);
    };
    transform(packed_rest_, rest_, 0);
    transform(packed_, convolution_, rest_.groups);
  });
}

void Filter::start(const Scratch& scratch) const {
  fill_zero({scratch.zeros, 0}, 1, stage_.width);
  if (!call_->is_backward) return;
  fill_zero(scratch.bias_sum, 1, outputs_);
  for (int64_t term = 0; term < terms(); ++term) fill_zero(scratch.sums[term], inputs_, outputs_);
}

void Filter::run(const Operands& o, const Scratch& scratch, Prefetcher& prefetcher) const {
  const Convolution& convolution = convolution_;
  const bool is_direct = convolution.method == Method::direct;  // its frames are consecutive
  const int64_t depth = o.a.width, columns = o.result.width;
  Block& block = o.block;
  const History history(stage_, 0);  // empty
  if (!convolution.skips_padding) {
    const auto move_tiles = [&](int64_t frames) {
      for (int64_t i = 0; frames && i < block.tiles; ++i)
        block.tile[i].row += frames, block.tile[i].frame += frames;
    };
    move_tiles(shift_);
    transform_inputs(scratch.terms, o.a.matrix, history, scratch.zeros, convolution, block);
    move_tiles(-shift_);
  }
  const int64_t own_terms = convolution.terms();
  Convolution gathering = rest_;  // a tile's second output reads one row more than its first
  gathering.groups += 1;
  if (rest_.groups)
    transform_inputs(scratch.terms.from(own_terms), o.a.matrix, history, scratch.zeros, gathering, block);
  // Calls body(term, its point, tiles, their rows of that term).
  const auto for_terms = [&](const auto& body) {
    const Range all{0, block.tiles};
    if (step_->taps == 1) return body(0, 0, all, o.a.from(0));
    for (int64_t term = 0; term < own_terms; ++term) {
      for_live_tiles(convolution, block, term, [&](Range tiles) {
        const Matrix in_place = o.a.from(tiles.begin, convolution.offset_of(term));
        body(term, term % convolution.points, tiles,
             convolution.skips_padding ? in_place : rounded(scratch.terms[term]));
      });
    }
    for (int64_t term = own_terms; term < terms(); ++term) {
      body(term, 0, all, rounded(scratch.terms[term]));
      body(term, convolution.points - 1, all, rounded(scratch.terms[term + 1]));
    }
  };

  if (o.c) {
    Convolution of_inputs = convolution;
    of_inputs.width = inputs_;
    if (!is_direct)
      transform_output_gradients(scratch.points, o.c.matrix, o.c.row, scratch.zeros, of_inputs, block);
    for_terms([&](int64_t term, int64_t point, Range tiles, Operand rows) {
      const Operand inputs = is_direct ? o.c.from(tiles.begin) : rounded(scratch.points[point]);
      multiply(scratch.sums[term], transposed(inputs), rows, {inputs_, outputs_, tiles.size()}, true,
               prefetcher);
    });
  }
  for (int64_t column = 0; call_->is_backward && step_->bias >= 0 && column < depth; column += kLineFloats) {
    Vec sums[kLineFloats / kLanes] = {};
    for (int64_t index = 0; index < block.frames; ++index) {
      for (int v = 0; v < kLineFloats / kLanes; ++v) sums[v] += load(o.a[index] + column + v * kLanes);
    }
    for (int v = 0; v < kLineFloats / kLanes; ++v) add_to(scratch.bias_sum[0] + column + v * kLanes, sums[v]);
  }
  if (!o.result) return;

  // The direct method sums in the result, which starts from the bias and b unless it has neither or is b.
  const Matrix addend = o.b ? o.b.from(0) : Matrix{scratch.zeros, 0};
  const bool has_bias = step_->bias >= 0 && !call_->is_backward, resumes = has_bias || o.b || step_->taps > 1;
  if (is_direct && resumes && (has_bias || addend.data != o.result[0]))
    add_matrices(o.result.from(0), {bias_, 0}, addend, block.frames, columns);
  for_terms([&](int64_t term, int64_t point, Range tiles, Operand rows) {
    const Matrix sums = is_direct ? o.result.from(tiles.begin) : scratch.points[point];
    const Right filter = term < own_terms ? packed_[term] : packed_rest_[term - own_terms];
    multiply(sums, rows, filter, {tiles.size(), columns, depth},
             is_direct ? resumes : term >= convolution.points, prefetcher);
  });
  if (is_direct) return note(Path::direct);
  transform_outputs(scratch.points, columns, convolution, block, {0, block.tiles}, [&](int64_t index) {
    return [to = o.result[index], bias = bias_, addend = o.b ? o.b[index] : scratch.zeros](int64_t column,
                                                                                           Vec value) {
      store(to + column, value + load(bias + column) + load(addend + column));
    };
  });
}

void Filter::write_gradients(const Scratch& first, int64_t spacing, int64_t tasks, const Scratch& scratch,
                             Share share) const {
  const View weight = weight_in(call_->gradients), bias = bias_in(call_->gradients);
  const int64_t taps = step_->taps;
  for_chunks(share, [&](Range channels) {
    if (channels.begin == 0 && bias)
      copy(bias, sum_tasks(first.bias_sum, spacing, tasks, 1, outputs_), 1, outputs_);
    if (!weight) return;
    const Matrices sums{first.sums[0][channels.begin], first.sums.stride, first.sums.spacing};
    for (int64_t term = 0; tasks > 1 && term < terms(); ++term)
      sum_tasks(sums[term], spacing, tasks, channels.size(), outputs_);
    const auto taps_from = [&](int64_t tap) {
      return FilterLayout{inputs_, taps}.taps(scratch.plain.from(tap));
    };
    transform_filter_gradient(taps_from(0), sums.from(convolution_.terms()), channels.size(), outputs_,
                              rest_);
    transform_filter_gradient(taps_from(rest_.groups), sums, channels.size(), outputs_, convolution_);
    copy(weight.from(0, channels.begin * taps), View(scratch.plain).transposed(), outputs_,
         channels.size() * taps);
  });
}

}  // namespace fastdil::FASTDIL_ISA
