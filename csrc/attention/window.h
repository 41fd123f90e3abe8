// Windowed attention over rows of frames, with no matrix of scores beyond one tile's.
//
// A tile is a few consecutive queries, and all keys that any of them sees. Its scores have a row for each key
// and a column for each query, so a vector holds several queries and the softmax never sums across lanes.
// Scores are in units of log 2. Each query's two normalisers are its largest score and the inverse of its
// sum.
#pragma once

#include "base/frames.h"
#include "products/matmul.h"

namespace fastdil::FASTDIL_ISA {

constexpr float kExcludedWeight = 1e-6f;

// As fastdil.spec.Window.
struct Window {
  WindowForm form;
  int64_t size, reach = 0;

  // Such a query takes its own value, and neither it nor the key gets a gradient.
  bool sees_only_itself() const { return size == 1 && reach == 0 && form != WindowForm::whole; }
  // No query sees a key that is further away.
  int64_t farthest(const Batch& batch) const {
    return form == WindowForm::whole ? batch.longest : min(size + size / 2 + reach, batch.longest);
  }
};

// Each has a row for every frame of the batch.
struct AttentionInputs {
  Matrix queries, keys, values;
};

struct AttentionWidths {
  int64_t key, value;
};

// Frames of one sequence that are handled together, with all that comes before and after their attention.
struct Piece {
  static constexpr int64_t kFrames = 64;

  Span span;
  int64_t length;  // of the sequence
  bool is_first;   // of its task
};

// Calls body(piece) on all of a task's rows. Pieces end at multiples of kFrames, as a long window's blocks
// do.
template <class Body>
void for_attention_pieces(const Batch& batch, Range rows, const Body& body) {
  for_spans(batch, rows, rows.size(), [&](const Span& all) {
    all.for_runs([&](const Run& run) {
      for (int64_t done = 0, count; done < run.count; done += count) {
        const int64_t frame = run.frame + done, row = rows.begin + run.offset + done;
        count = min(run.count - done, Piece::kFrames - frame % Piece::kFrames);
        body(Piece{
            {&batch, row, count, run.sequence, frame}, length_of(batch, run.sequence), row == rows.begin});
      }
    });
  });
}

// The gradients of keys and values. A task's queries also see its neighbours' rows, so each task sums into
// rows of its own, and those are added in order afterwards.
class KeyGradients {
 public:
  KeyGradients() = default;
  KeyGradients(const Batch& batch, const Split& split, AttentionWidths widths, int64_t longest_reach,
               Arena& arena);

  // One task's sums, whose first row is `first` of the batch.
  struct Own {
    Matrix keys, values;
    int64_t first;
  };
  Own cleared(int64_t task, int64_t reach) const;

  // Fills `keys` and `values` with all tasks' sums for these rows.
  void collect(Matrix keys, Matrix values, Range rows, int64_t reach) const;

 private:
  Range rows_of(int64_t task, int64_t reach) const;

  const Split* split_;
  AttentionWidths widths_;
  Matrices keys_, values_;  // [task]
};

// One task's scratch, and the two passes on it. The matrices of a piece have a row for each of its frames.
class WindowAttention {
 public:
  WindowAttention(const Batch& batch, Window window, AttentionWidths widths, const AttentionInputs& inputs,
                  bool is_backward, Arena& arena);

  // `normalisers` is of the whole batch, or null.
  void forward(const Piece& piece, Matrix result, float* normalisers, Prefetcher& prefetcher);

  struct Backward {
    Matrix result, incoming;  // of the piece
    Matrix query_gradient;    // of the piece too
    const float* normalisers;
    KeyGradients::Own sums;
  };
  void backward(const Piece& piece, const Backward& pass, Prefetcher& prefetcher);

 private:
  static constexpr int kQueries = Piece::kFrames;

  struct Tile {
    int64_t offset;  // of its first query in the piece
    int64_t row, queries;
    Range keys;   // as rows
    Range plain;  // those that every query includes, with no mask
  };

  template <class IsFinite, class Body>
  void for_tiles(const Piece& piece, const IsFinite& is_finite, const Body& body);
  Tile plan_tile(const Piece& piece, int64_t offset, int64_t queries);
  template <class Body>
  void for_keys(const Tile& tile, Range keys, int64_t column, const Body& body) const;
  void load_columns(Matrix to, Matrix rows, int64_t count, int64_t width, float factor) const;
  void exponentiate(const Tile& tile, Range keys);
  void differentiate(const Tile& tile, Range keys);
  void pass_through(Matrix to, Matrix from, const Piece& piece) const;

  const Batch& batch_;
  const Window window_;
  const AttentionWidths widths_;
  const AttentionInputs inputs_;
  const float scale_;
  const float epsilon_;                  // what an excluded key weighs
  Matrix queries_, incoming_, results_;  // (width, queries)
  Matrix scores_, gradients_;            // (keys, queries)

  // For each query of the tile. Keys count from the tile's first.
  alignas(64) int32_t begin_[kQueries], included_end_[kQueries], end_[kQueries];
  alignas(64) float outside_[kQueries];  // how many places of its window lie outside the sequence
  alignas(64) float peak_[kQueries], total_[kQueries];
  alignas(64) float factor_[kQueries];  // forward, what rescales earlier sums; backward, incoming . result
};

}  // namespace fastdil::FASTDIL_ISA
