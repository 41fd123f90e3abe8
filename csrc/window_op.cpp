// Windowed attention by itself, between the caller's (B,channels,T) tensors.
#include "attention/window.h"
#include "entries.h"

namespace fastdil::FASTDIL_ISA {
namespace {

class WindowOp {
 public:
  WindowOp(const WindowCall& call, Arena& arena)
      : call_(call),
        window_{call.form, call.size, call.reach},
        widths_{call.key_width, call.value_width},
        reach_(window_.farthest(call.batch)),
        split_(call.threads, call.batch.rows, kLineFloats,
               (reach_ + 2 * kWorkPerCopy) * (widths_.key + widths_.value)),
        inputs_{arena.matrix(call.batch.rows, widths_.key), arena.matrix(call.batch.rows, widths_.key),
                arena.matrix(call.batch.rows, widths_.value)} {
    if (call.is_backward) key_gradients_ = KeyGradients(call.batch, split_, widths_, reach_, arena);
    Arena measured(nullptr);
    lay_out_scratch(measured);
    tasks_ = TaskArenas(arena, split_.tasks, measured);
  }

  void run() {
    for_all_pieces([&](Scratch&, const Piece& piece) {
      const Span& span = piece.span;
      read_rows(inputs_.queries.from(span.row), call_.query, widths_.key, span);
      read_rows(inputs_.keys.from(span.row), call_.key, widths_.key, span);
      read_rows(inputs_.values.from(span.row), call_.value, widths_.value, span);
    });
    call_.is_backward ? backward() : forward();
  }

 private:
  struct Scratch {
    WindowAttention attention;
    Matrix keys, values, incoming;  // a row for each frame of a piece
    int64_t task;
    KeyGradients::Own sums;
  };

  Scratch lay_out_scratch(Arena& arena, int64_t task = 0) const {
    const auto rows = [&](int64_t width) { return arena.matrix(Piece::kFrames, width); };
    return {{call_.batch, window_, widths_, inputs_, call_.is_backward, arena},
            rows(widths_.key),
            rows(widths_.value),
            rows(widths_.value),
            task,
            {}};
  }

  template <class Body>
  void for_all_pieces(const Body& body) const {
    parallel(call_.threads, split_, [&](int64_t task, Range rows) {
      Arena arena = tasks_[task];
      Scratch scratch = lay_out_scratch(arena, task);
      for_attention_pieces(call_.batch, rows, [&](const Piece& piece) { body(scratch, piece); });
    });
  }

  void forward() const {
    for_all_pieces([&](Scratch& scratch, const Piece& piece) {
      Prefetcher idle;
      scratch.attention.forward(piece, scratch.values, call_.normalisers, idle);
      write_rows(call_.result, scratch.values, widths_.value, piece.span);
    });
  }

  void backward() const {
    for_all_pieces([&](Scratch& scratch, const Piece& piece) {
      if (piece.is_first) scratch.sums = key_gradients_.cleared(scratch.task, reach_);
      read_rows(scratch.values, call_.result, widths_.value, piece.span);
      read_rows(scratch.incoming, call_.incoming, widths_.value, piece.span);
      Prefetcher idle;
      scratch.attention.backward(
          piece, {scratch.values, scratch.incoming, scratch.keys, call_.normalisers, scratch.sums}, idle);
      write_rows(call_.query_gradient, scratch.keys, widths_.key, piece.span);
    });
    for_all_pieces([&](Scratch& scratch, const Piece& piece) {
      key_gradients_.collect(scratch.keys, scratch.values, piece.span.rows(), reach_);
      write_rows(call_.key_gradient, scratch.keys, widths_.key, piece.span);
      write_rows(call_.value_gradient, scratch.values, widths_.value, piece.span);
    });
  }

  const WindowCall& call_;
  const Window window_;
  const AttentionWidths widths_;
  const int64_t reach_;
  const Split split_;
  const AttentionInputs inputs_;
  KeyGradients key_gradients_;
  TaskArenas tasks_;
};

}  // namespace

int64_t run_window(const WindowCall& call, void* workspace) {
  Arena arena(workspace);
  WindowOp op(call, arena);
  if (workspace) op.run();
  return arena.bytes();
}

}  // namespace fastdil::FASTDIL_ISA
