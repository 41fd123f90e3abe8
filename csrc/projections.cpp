#include "projections.h"

#include "softmax.h"

namespace fastdil::FASTDIL_ISA {
namespace {

// A chunk of the outside tensor. Its rows are long enough to stream from memory, and it fits the L2 cache
// beside its product and the chunk after it.
constexpr int64_t kChunkFrames = 384, kChunkChannels = 64;

}  // namespace

Projections::Projections(const StageCall& call, Arena& arena)
    : call_(call),
      rows_(call.batch.rows),
      threads_{call.threads.parallel_for, min(call.threads.count, ceil_div(rows_, kTileRows))} {
  const int64_t slots = threads_.count, backward = call.parameter_gradients != nullptr;
  const int64_t channels = max(call.project_in * call.inputs, call.project_out * call.classes);
  const int64_t frames = min(rows_, kChunkFrames), chunk = max(kChunkChannels, call.softmax * call.inputs);
  packed_ = arena.floats(round_up(channels, kPanelColumns) * round_up(call.width, kPanelColumns));
  bias_ = arena.floats(max(channels, call.width));
  chunks_ = arena.matrices(slots, chunk, frames);
  probabilities_ = arena.matrices(slots * backward * call.softmax, chunk, frames);
  products_ = arena.matrices(slots, frames, max(chunk, call.width));
  sums_ = arena.matrices(slots * backward, channels + 1, call.width);
  outside_sums_ = arena.matrices(slots * backward, 1, channels);
}

// Calls body(piece) on blocks of rows. Returns the number of slots.
template <class Body>
int64_t Projections::for_blocks(int64_t work_per_row, const Body& body, bool sums) {
  const Split split(threads_, rows_, kTileRows, work_per_row);
  // Equal blocks, as a short one would use each weight for few rows.
  const int64_t share = ceil_div(rows_, split.slots * kTileRows) * kTileRows;
  Dealer dealer(split, round_up(ceil_div(share, ceil_div(share, kChunkFrames)), kTileRows), !sums);
  parallel(threads_, split, [&](int64_t slot, Range own) {
    Span span{&call_.batch, 0, 0, 0, 0};
    for (Range rows; (rows = dealer.take(slot)).size() > 0;) {
      span = span.moved_to(rows);
      body(Piece{span, span.moved_to(dealer.peek(slot)), slot, rows.begin == own.begin});
    }
  });
  return split.slots;
}

// Calls body(channels, prefetcher) on the chunks of a piece, with the chunk after each one queued.
template <class Body>
void Projections::for_chunks(const Outside& outside, const Piece& piece, const Body& body) const {
  const int64_t size = outside.softmax_of ? outside.channels : kChunkChannels;
  Prefetcher prefetcher;
  for_pieces({0, outside.channels}, size, [&](Range channels) {
    const bool last = channels.end == outside.channels;
    const int64_t first = last ? 0 : channels.end;
    prefetcher.restart();
    (last ? piece.next : piece.span).for_runs([&](const Run& run) {
      prefetcher.add(sequence_of(outside.tensor, run.sequence).from(first, run.frame),
                     min(size, outside.channels - first), run.count);
    });
    body(channels, prefetcher);
  });
}

void Projections::apply_mask(Matrix chunk, int64_t channels, const Span& span) const {
  if (!call_.batch.mask) return;
  const float* __restrict mask = call_.batch.mask + span.row;
  for (int64_t channel = 0; channel < channels; ++channel) {
    for (int64_t frame = 0; frame < span.count; ++frame) chunk[channel][frame] *= mask[frame];
  }
}

Matrix Projections::read_chunk(const Outside& outside, Range channels, const Span& span, int64_t slot) const {
  const Matrix chunk = chunks_[slot];
  read_span(chunk, outside.tensor, channels, span);
  if (outside.softmax_of) softmax(chunk, {}, chunk, channels.size(), span.count);
  if (outside.masked) apply_mask(chunk, channels.size(), span);
  return chunk;
}

Right Projections::pack_weight(View weight, int64_t depth, int64_t columns) {
  const Right packed(packed_, kPanelColumns, depth * kPanelColumns);
  parallel(call_.threads, Split(call_.threads, depth, kLineFloats, columns * kWorkPerCopy),
           [&](int64_t, Range rows) {
             pack(packed.from(rows.begin), weight.from(rows.begin), rows.size(), columns);
           });
  return packed;
}

// For a few frames of a stream. They are laid out as rows where the packed weight would be.
void Projections::inward_unpacked(Matrix rows, const Outside& outside, View weight, bool biased) {
  const Matrix frames{packed_, outside.channels};
  for_blocks(1, [&](const Piece& piece) {
    for_chunks(outside, piece, [&](Range channels, Prefetcher&) {
      const View chunk = read_chunk(outside, channels, piece.span, piece.slot);
      copy(frames.from(0, channels.begin), chunk.transposed(), rows_, channels.size());
    });
    multiply_unpacked(rows, frames, weight, {rows_, call_.width, outside.channels});
    if (biased) add_matrix(rows, {bias_, 0}, rows_, call_.width);
  });
}

void Projections::inward(Matrix rows, const Outside& outside, View weight, View bias) {
  const int64_t width = call_.width;
  if (bias) copy(Matrix{bias_, 0}, bias, 1, width);
  if (prefers_unpacked(weight, rows_)) return inward_unpacked(rows, outside, weight, bool(bias));
  const Right packed = pack_weight(weight, outside.channels, width);
  for_blocks(outside.channels * (width + kWorkPerCopy), [&](const Piece& piece) {
    const Span& span = piece.span;
    const Matrix out = rows.from(span.row);
    for_chunks(outside, piece, [&](Range channels, Prefetcher& prefetcher) {
      const Matrix chunk = read_chunk(outside, channels, span, piece.slot);
      multiply(out, transposed(chunk), packed.from(channels.begin), {span.count, width, channels.size()},
               channels.begin > 0, prefetcher);
    });
    if (bias) add_matrix(out, {bias_, 0}, span.count, width);
  });
}

void Projections::outward(const Outside& outside, Matrix rows, View weight, View bias) {
  const int64_t width = call_.width;
  const Right packed = pack_weight(weight, width, outside.channels);
  if (bias) copy(Matrix{bias_, 0}, bias, 1, outside.channels);
  for_blocks(outside.channels * (width + kWorkPerCopy), [&](const Piece& piece) {
    const Span& span = piece.span;
    for_chunks(outside, piece, [&](Range channels, Prefetcher& prefetcher) {
      const int64_t count = channels.size();
      const Matrix product = products_[piece.slot], chunk = chunks_[piece.slot];
      multiply(product, rows.from(span.row), packed.from(0, channels.begin), {span.count, count, width},
               false, prefetcher);
      if (bias) add_matrix(product, {bias_ + channels.begin, 0}, span.count, count);
      copy(chunk, View(product).transposed(), count, span.count);
      if (outside.masked) apply_mask(chunk, count, span);
      if (outside.softmax_of) {
        const Matrix probabilities = probabilities_[piece.slot];
        read_span(probabilities, *outside.softmax_of, channels, span);
        softmax(probabilities, {}, probabilities, count, span.count);
        softmax_backward(chunk, probabilities, count, span.count);
      }
      write_span(outside.tensor, chunk, channels, span);
    });
  });
}

void Projections::write_gradients(const Gradients& gradients, const Outside& outside, Matrix rows) {
  const int64_t width = call_.width, total = outside.channels;
  const bool reads_outside = gradients.weight || gradients.outside_bias;
  if (!reads_outside && !gradients.inside_bias) return;
  const int64_t slots = for_blocks(
      total * (width + kWorkPerCopy),
      [&](const Piece& piece) {
        const Span& span = piece.span;
        const Matrix sums = sums_[piece.slot], outside_sums = outside_sums_[piece.slot];
        if (piece.is_first) {
          fill_zero(sums.from(total), 1, width);
          fill_zero(outside_sums, 1, total);
        }
        if (gradients.inside_bias) add_rows(sums[total], rows.from(span.row), span.count, width);
        if (!reads_outside) return;
        for_chunks(outside, piece, [&](Range channels, Prefetcher& prefetcher) {
          const Matrix chunk = read_chunk(outside, channels, span, piece.slot);
          if (gradients.weight) {
            multiply(sums.from(channels.begin), chunk, rows.from(span.row),
                     {channels.size(), width, span.count}, !piece.is_first, prefetcher);
          }
          if (gradients.outside_bias) {
            copy(products_[piece.slot], View(chunk).transposed(), span.count, channels.size());
            add_rows(outside_sums[0] + channels.begin, products_[piece.slot], span.count, channels.size());
          }
        });
      },
      true);

  const auto add_up = [&](Matrices partial, Range rows, int64_t columns) {
    return sum_slots(partial[0].from(rows.begin), partial.spacing, slots, rows.size(), columns);
  };
  if (gradients.inside_bias) copy(gradients.inside_bias, add_up(sums_, {total, total + 1}, width), 1, width);
  if (gradients.outside_bias) copy(gradients.outside_bias, add_up(outside_sums_, {0, 1}, total), 1, total);
  if (!gradients.weight) return;
  const Split split(call_.threads, total, kLineFloats, slots * width * kWorkPerCopy);
  parallel(call_.threads, split, [&](int64_t, Range range) {
    for_pieces(range, kChunkChannels, [&](Range channels) {
      const View sum = add_up(sums_, channels, width);
      const View target = gradients.weight.from(channels.begin);
      if (target.column_stride == 1) return copy(target, sum, channels.size(), width);
      copy(target.transposed(), sum.transposed(), width, channels.size());
    });
  });
}

void Projections::read(Matrix rows, const Tensor& tensor, bool accumulate) {
  for_blocks(call_.width * kWorkPerCopy, [&](const Piece& piece) {
    const Span& span = piece.span;
    const Matrix target = accumulate ? products_[piece.slot] : rows.from(span.row);
    span.for_runs([&](const Run& run) {
      const View source = sequence_of(tensor, run.sequence).transposed().from(run.frame);
      copy(target.from(run.offset), source, run.count, call_.width);
    });
    if (accumulate) add_matrix(rows.from(span.row), target, span.count, call_.width);
  });
}

void Projections::write(const Tensor& tensor, Matrix rows) {
  for_blocks(call_.width * kWorkPerCopy, [&](const Piece& piece) {
    const Span& span = piece.span;
    // A few channels at a time, so that the tensor is written in long runs.
    for_pieces({0, call_.width}, kLineFloats, [&](Range channels) {
      write_span(tensor, View(rows.from(span.row, channels.begin)).transposed(), channels, span);
    });
  });
}

}  // namespace fastdil::FASTDIL_ISA
