// The frames of a batch as rows of a matrix: sequence after sequence, with no row for a padded frame.
// A batch with a mask has no lengths, so there a row's number is also its index in the mask.
#pragma once

#include "api.h"
#include "copy.h"
#include "threads.h"

namespace fastdil::FASTDIL_ISA {

inline int64_t length_of(const Batch& batch, int64_t sequence) {
  return batch.lengths ? batch.lengths[sequence] : batch.frames;
}

// The sum of measure(length) over the sequences.
template <class Measure>
int64_t sum_over_lengths(const Batch& batch, const Measure& measure) {
  if (!batch.lengths) return batch.size * measure(batch.frames);
  int64_t total = 0;
  for (int64_t sequence = 0; sequence < batch.size; ++sequence) total += measure(batch.lengths[sequence]);
  return total;
}

inline int64_t count_rows(const Batch& batch) {
  return sum_over_lengths(batch, [](int64_t length) { return length; });
}

inline int64_t longest_length(const Batch& batch) {
  if (!batch.lengths) return batch.frames;
  int64_t longest = 0;
  for (int64_t sequence = 0; sequence < batch.size; ++sequence)
    longest = max(longest, batch.lengths[sequence]);
  return longest;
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

  // The `rows` that start `distance` after this span's start, or an empty span.
  Span after(int64_t distance, int64_t rows) const {
    Span next{batch, row + distance, rows, sequence, frame + distance};
    while (rows > 0 && next.frame >= length_of(*batch, next.sequence)) {
      next.frame -= length_of(*batch, next.sequence++);
    }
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
    span = span.after(piece.begin - span.row, piece.size());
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

}  // namespace fastdil::FASTDIL_ISA
