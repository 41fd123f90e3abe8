// The frames of a batch as rows of a matrix: sequence after sequence, with no row for a padded frame.
// A batch with a mask has no lengths, so there a row's number is also its index in the mask.
#pragma once

#include "api.h"
#include "base/copy.h"
#include "base/threads.h"

namespace fastdil::FASTDIL_ISA {

inline int64_t length_of(const Batch& batch, int64_t sequence) {
  return batch.lengths ? batch.lengths[sequence] : batch.frames;
}

// Which of `count` frames from `first` on, counted from there, have another `offset` later in their sequence.
inline Range frames_reaching(int64_t first, int64_t count, int64_t length, int64_t offset) {
  return {clamp(-offset - first, 0, count), clamp(length - offset - first, 0, count)};
}

// Consecutive frames of one sequence.
struct Run {
  int64_t sequence, frame, count;
  int64_t offset;  // from the start of its span
};

// Consecutive rows, which may cross from one sequence into the next.
struct Span {
  const Batch* batch;
  int64_t row, count;
  int64_t sequence, frame;  // of the first row

  Range rows() const { return {row, row + count}; }

  // Quickest when `rows` come soon after this span.
  Span moved_to(Range rows) const {
    Span next{batch, rows.begin, rows.size(), sequence, frame + rows.begin - row};
    if (!batch->lengths) {
      return {batch, next.row, next.count, next.row / batch->frames, next.row % batch->frames};
    }
    if (next.frame < 0) next = {batch, next.row, next.count, 0, next.row};
    while (next.count > 0 && next.frame >= batch->lengths[next.sequence])
      next.frame -= batch->lengths[next.sequence++];
    return next;
  }

  template <class Body>
  void for_runs(const Body& body) const {
    for (Run run{sequence, frame, 0, 0}; run.offset < count; run.offset += run.count) {
      run.count = min(count - run.offset, length_of(*batch, run.sequence) - run.frame);
      body(run);
      ++run.sequence;
      run.frame = 0;
    }
  }
};

// Calls body(span) on consecutive spans of `rows`, none longer than `size`.
template <class Body>
void for_spans(const Batch& batch, Range rows, int64_t size, const Body& body) {
  Span span{&batch, 0, 0, 0, 0};
  for_pieces(rows, size, [&](Range piece) {
    span = span.moved_to(piece);
    body(span);
  });
}

// Reads `channels` of a span into `to`, which is (channels, frames).
inline void read_span(Matrix to, const Tensor& from, Range channels, const Span& span) {
  span.for_runs([&](const Run& run) {
    const View source = sequence_of(from, run.sequence).from(channels.begin, run.frame);
    copy(to.from(0, run.offset), source, channels.size(), run.count);
  });
}

// Writes `channels` of a run from `from`, which is (channels, frames). A run that ends its sequence also
// zeroes the padding after it.
inline void write_run(View sequence, View from, Range channels, const Batch& batch, const Run& run) {
  const View target = sequence.from(channels.begin, run.frame);
  copy(target, from, channels.size(), run.count);
  const int64_t end = run.frame + run.count;
  if (end == length_of(batch, run.sequence) && end < batch.frames) {
    clear(target.from(0, run.count), channels.size(), batch.frames - end);
  }
}

inline void write_span(const Tensor& to, View from, Range channels, const Span& span) {
  span.for_runs([&](const Run& run) {
    write_run(sequence_of(to, run.sequence), from.from(0, run.offset), channels, *span.batch, run);
  });
}

// The same two for a matrix of (frames, channels).

inline void read_rows(Matrix to, const Tensor& from, int64_t channels, const Span& span) {
  span.for_runs([&](const Run& run) {
    copy(to.from(run.offset), sequence_of(from, run.sequence).transposed().from(run.frame), run.count,
         channels);
  });
}

inline void write_rows(const Tensor& to, Matrix from, int64_t channels, const Span& span) {
  // A few channels at a time, so that the tensor is written in long runs.
  for_pieces({0, channels}, kLineFloats,
             [&](Range part) { write_span(to, View(from.from(0, part.begin)).transposed(), part, span); });
}

}  // namespace fastdil::FASTDIL_ISA
