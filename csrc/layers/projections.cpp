#include "layers/projections.h"

#include "base/kept.h"
#include "base/softmax.h"

namespace fastdil::FASTDIL_ISA {
namespace {

// A chunk of the outside tensor. Its rows are long enough to stream from memory, and it fits the L2 cache
// beside its product and the chunk after it.
constexpr int64_t kChunkFrames = 504, kChunkChannels = 48;

// A part of a chunk that stays in the L1 cache for all panels of the weight. Where each channel is a stream
// of its own, the processor follows few at once.
struct Patch {
  int64_t frames, channels;
};
constexpr Patch kPatchByChannel{96, 32}, kPatchByFrame{24, 128};

// Rows near a multiple of 4 KB apart crowd a few sets of the L1 cache.
bool crowds_cache(int64_t stride) {
  for (int64_t apart = 1; apart <= 8; ++apart) {
    if ((apart * stride + kLineFloats - 1) % 1024 < 2 * kLineFloats - 1) return true;
  }
  return false;
}

}  // namespace

Projections::Projections(const StageCall& call, Arena& arena)
    : call_(call),
      rows_(call.batch.rows),
      threads_{call.threads.parallel_for, min(call.threads.count, ceil_div(rows_, kFewRows))},
      most_frames_(min(kChunkFrames, round_up(ceil_div(rows_, threads_.count), kTileRows))) {
  Arena measured(nullptr);
  lay_out_scratch(measured);
  tasks_ = TaskArenas(arena, threads_.count, measured);
}

Projections::Scratch Projections::lay_out_scratch(Arena& arena) const {
  const int64_t width = call_.width, backward = call_.is_backward;
  const int64_t channels = max(call_.project_in * call_.inputs, call_.project_out * call_.classes);
  const int64_t frames = most_frames_;
  const int64_t chunk = max(min(channels, kPatchByFrame.channels), call_.softmax * call_.inputs);
  const int64_t deepest = max(round_up(chunk, kPanelColumns), backward * frames);
  const int64_t packed_frames = round_up(frames, kPanelColumns);  // outward() packs them as columns
  return {.chunk = arena.matrix(chunk, frames),
          .probabilities = arena.matrix(backward * call_.softmax * chunk, frames),
          .product = arena.matrix(packed_frames, max(width, max(kChunkChannels, call_.softmax * chunk))),
          .packed = arena.floats(
              max(deepest * round_up(width, kPanelColumns), min(rows_, kMostUnpackedRows) * channels)),
          .bias = arena.matrix(1, max(channels, width)),
          .sums = arena.matrix(backward * (channels + 1), width),
          .outside_sums = arena.matrix(backward, channels)};
}

Projections::Scratch Projections::scratch_of(int64_t task) const {
  Arena arena = tasks_[task];
  return lay_out_scratch(arena);
}

// Calls body(piece) on blocks of rows. Returns the number of tasks.
template <class Body>
int64_t Projections::for_blocks(int64_t work_per_row, const Body& body, Sharing sharing) {
  const Split split(threads_, rows_, kTileRows, work_per_row);
  // Equal blocks, as a short one would use each weight for few rows.
  const int64_t share = ceil_div(rows_, split.tasks * kTileRows) * kTileRows;
  Dealer dealer(split, round_up(ceil_div(share, ceil_div(share, most_frames_)), kTileRows), sharing);
  parallel(threads_, split, [&](int64_t task, Range) {
    Piece piece{{&call_.batch, 0, 0, 0, 0}, {}, scratch_of(task), true};
    for (Range rows; (rows = dealer.take(task)).size() > 0; piece.is_first = false) {
      piece.span = piece.span.moved_to(rows);
      piece.next = piece.span.moved_to(dealer.peek(task));
      body(piece);
    }
  });
  return split.tasks;
}

// Calls body(channels, prefetcher) on the chunks of a piece, with the chunk after each one queued.
template <class Body>
void Projections::for_chunks(const Outside& outside, const Piece& piece, int64_t size,
                             const Body& body) const {
  if (outside.softmax_of) size = outside.channels;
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

Matrix Projections::read_chunk(const Outside& outside, Range channels, const Piece& piece) const {
  const Matrix chunk = piece.scratch.chunk;
  read_span(chunk, outside.tensor, channels, piece.span);
  if (outside.softmax_of) softmax(chunk, {}, chunk, channels.size(), piece.span.count);
  if (outside.masked) apply_mask(chunk, channels.size(), piece.span);
  return chunk;
}

// Whether a product could take the tensor as it is.
bool Projections::is_usable(const Outside& outside) const {
  return outside.tensor.dtype == Dtype::float32 && !outside.softmax_of &&
         !(outside.masked && call_.batch.mask) && has_long_sequences(call_.batch);
}

// Calls body(a left operand of (frames, channels), which frames of the piece it has) until it has had all.
template <class Body>
void Projections::for_parts(const Outside& outside, Range channels, const Piece& piece, bool in_place,
                            const Body& body) const {
  if (!in_place) {
    return body(transposed(read_chunk(outside, channels, piece)), Range{0, piece.span.count});
  }
  note(Path::in_place);
  piece.span.for_runs([&](const Run& run) {
    const View view = sequence_of(outside.tensor, run.sequence).from(channels.begin, run.frame);
    const bool by_frame = view.row_stride == 1;
    const Matrix matrix{static_cast<float*>(view.data), by_frame ? view.column_stride : view.row_stride};
    body(Left(matrix, !by_frame), Range{run.offset, run.offset + run.count});
  });
}

// For a few frames of a stream. They are laid out as rows where the packed weight would be.
void Projections::inward_unpacked(const Piece& piece, Matrix rows, const Outside& outside,
                                  View weight) const {
  const Matrix frames{piece.scratch.packed, outside.channels};
  for_chunks(outside, piece, kChunkChannels, [&](Range channels, Prefetcher&) {
    const View chunk = read_chunk(outside, channels, piece);
    copy(frames.from(0, channels.begin), chunk.transposed(), rows_, channels.size());
  });
  multiply_unpacked(rows, frames, weight, {rows_, call_.width, outside.channels});
}

// A task packs each chunk of the weight as it comes to it. That is quicker than fetching it from another
// core.
void Projections::inward(Matrix rows, const Outside& outside, View weight, View bias) {
  const int64_t width = call_.width;
  const Tensor& tensor = outside.tensor;
  const bool by_frame = tensor.channel_stride == 1;
  const bool in_place =
      is_usable(outside) && (by_frame || (tensor.frame_stride == 1 && !crowds_cache(tensor.channel_stride)));
  const Patch patch = by_frame ? kPatchByFrame : kPatchByChannel;
  const int64_t chunk = outside.softmax_of ? outside.channels : patch.channels,
                pitch = round_up(width, kPanelColumns);
  const auto take_chunks = [&](Arena& arena) { return arena.floats(outside.channels * pitch); };
  float* const kept = kept_memory(call_, KeptKind::projection, chunk, take_chunks, [&](Arena& arena) {
    float* chunks = take_chunks(arena);
    for_pieces({0, outside.channels}, chunk, [&](Range channels) {
      pack(chunks + channels.begin * pitch, weight.from(channels.begin), channels.size(), width);
    });
  });
  const auto multiply_chunks = [&](const Piece& piece, Matrix out) {
    for_chunks(outside, piece, patch.channels, [&](Range channels, Prefetcher& prefetcher) {
      const Right packed =
          kept ? packed_at(kept + channels.begin * pitch, channels.size())
               : pack(piece.scratch.packed, weight.from(channels.begin), channels.size(), width);
      for_parts(outside, channels, piece, in_place, [&](Left left, Range frames) {
        for_pieces({0, frames.size()}, patch.frames, [&](Range group) {
          multiply(out.from(frames.begin + group.begin), left.from(group.begin), packed,
                   {group.size(), width, channels.size()}, channels.begin > 0, prefetcher);
        });
      });
    });
  };
  for_blocks(outside.channels * (width + kWorkPerCopy), [&](const Piece& piece) {
    // Summed apart from `rows`, where the processor would prefetch the next task's lines for every chunk.
    const Matrix sum = piece.scratch.product, offset{piece.scratch.bias.data, 0};
    prefers_unpacked(weight, rows_) ? inward_unpacked(piece, sum, outside, weight)
                                    : multiply_chunks(piece, sum);
    bias ? copy(offset, bias, 1, width) : fill_zero(offset, 1, width);
    add_matrices(rows.from(piece.span.row), sum, offset, piece.span.count, width);
    magnitudes_.add(rows.from(piece.span.row), piece.span.count, width);
  });
}

void Projections::outward(const Outside& outside, Matrix rows, View weight, View bias) {
  const int64_t width = call_.width;
  for_blocks(outside.channels * (width + kWorkPerCopy), [&](const Piece& piece) {
    const Span& span = piece.span;
    const Scratch& scratch = piece.scratch;
    // With frames as its columns, the product is laid out like the outside.
    const Right frames =
        pack(scratch.product.data, View(rows.from(span.row)).transposed(), width, span.count);
    const Matrix factors{scratch.packed, width};
    for_chunks(outside, piece, kChunkChannels, [&](Range channels, Prefetcher& prefetcher) {
      const int64_t count = channels.size();
      copy(factors, weight.transposed().from(channels.begin), count, width);
      multiply(scratch.chunk, factors, frames, {count, span.count, width}, false, prefetcher);
      if (bias) {
        copy(scratch.bias, bias.from(0, channels.begin), 1, count);
        offset_rows(scratch.chunk, scratch.bias[0], count, span.count);
      }
      if (outside.masked) apply_mask(scratch.chunk, count, span);
      if (outside.softmax_of) {
        read_span(scratch.probabilities, *outside.softmax_of, channels, span);
        softmax(scratch.probabilities, {}, scratch.probabilities, count, span.count);
        softmax_backward(scratch.chunk, scratch.probabilities, count, span.count);
      }
      write_span(outside.tensor, scratch.chunk, channels, span);
    });
  });
}

void Projections::write_gradients(const Gradients& gradients, const Outside& outside, Matrix rows) {
  const int64_t width = call_.width, total = outside.channels;
  const bool reads_outside = gradients.weight || gradients.outside_bias;
  if (!reads_outside && !gradients.inside_bias) return;
  const bool in_place = is_usable(outside) && outside.tensor.frame_stride == 1;
  const auto sum_piece = [&](const Piece& piece) {
    const Span& span = piece.span;
    const Scratch& scratch = piece.scratch;
    if (piece.is_first) {
      fill_zero(scratch.sums.from(total), 1, width);
      fill_zero(scratch.outside_sums, 1, total);
    }
    if (gradients.inside_bias) add_rows(scratch.sums[total], rows.from(span.row), span.count, width);
    if (!reads_outside) return;
    const Right packed =
        gradients.weight ? pack(scratch.packed, rows.from(span.row), span.count, width) : Matrix{};
    for_chunks(outside, piece, kChunkChannels, [&](Range channels, Prefetcher& prefetcher) {
      for_parts(outside, channels, piece, in_place, [&](Left part, Range frames) {
        if (gradients.weight) {
          // Packed rows are paired across the ends of sequences.
          const bool splits_words = kIsBfloat16 && frames.size() < span.count;
          multiply(scratch.sums.from(channels.begin), part.flipped(),
                   splits_words ? rows.from(span.row + frames.begin) : packed.from(frames.begin),
                   {channels.size(), width, frames.size()}, !piece.is_first || frames.begin > 0, prefetcher);
        }
        if (gradients.outside_bias) {
          copy(scratch.product, part.view(), frames.size(), channels.size());
          add_rows(scratch.outside_sums[0] + channels.begin, scratch.product, frames.size(), channels.size());
        }
      });
    });
  };
  const int64_t tasks = for_blocks(total * (width + kWorkPerCopy), sum_piece, Sharing::fixed);

  const Scratch first = scratch_of(0);
  const auto add_up = [&](Matrix partial, Range rows, int64_t columns) {
    return sum_tasks(partial.from(rows.begin), tasks_.spacing(), tasks, rows.size(), columns);
  };
  if (gradients.inside_bias)
    copy(gradients.inside_bias, add_up(first.sums, {total, total + 1}, width), 1, width);
  if (gradients.outside_bias)
    copy(gradients.outside_bias, add_up(first.outside_sums, {0, 1}, total), 1, total);
  if (!gradients.weight) return;
  const Split split(call_.threads, total, kLineFloats, tasks * width * kWorkPerCopy);
  parallel(call_.threads, split, [&](int64_t, Range range) {
    for_pieces(range, kChunkChannels, [&](Range channels) {
      const View sum = add_up(first.sums, channels, width);
      const View target = gradients.weight.from(channels.begin);
      if (target.column_stride == 1) return copy(target, sum, channels.size(), width);
      copy(target.transposed(), sum.transposed(), width, channels.size());
    });
  });
}

void Projections::read(Matrix rows, const Tensor& tensor, bool accumulate) {
  for_blocks(call_.width * kWorkPerCopy, [&](const Piece& piece) {
    const Span& span = piece.span;
    const Matrix target = accumulate ? piece.scratch.product : rows.from(span.row);
    read_rows(target, tensor, call_.width, span);
    magnitudes_.add(target, span.count, call_.width);
    if (accumulate) add_matrix(rows.from(span.row), target, span.count, call_.width);
  });
}

void Projections::write(const Tensor& tensor, Matrix rows) {
  for_blocks(call_.width * kWorkPerCopy, [&](const Piece& piece) {
    write_rows(tensor, rows.from(piece.span.row), call_.width, piece.span);
  });
}

}  // namespace fastdil::FASTDIL_ISA
