// Cross-entropy and the smoothing term of every stage, in one pass over the logits each way.
#include "base/frames.h"
#include "base/softmax.h"
#include "entries.h"

namespace fastdil::FASTDIL_ISA {
namespace {

// With the frame on each side, a run fills whole vectors of every width.
constexpr int64_t kRunFrames = 126;
// A logit takes about as long as this many multiply-adds.
constexpr int64_t kWorkPerLogit = 64;

struct Sums {
  double cross_entropy, weight, smoothing;
};

// A run of frames of one stage. Column c is the run's frame c-1, so it has a neighbour on each side.
struct Window {
  Matrix logs, probabilities, gradient;  // (classes, columns)
  float* pair_weights;                   // of the pair that ends at each column, where there is one
};

class Loss {
 public:
  Loss(const LossCall& call, Arena& arena)
      : call_(call),
        rows_(call.batch.rows),
        split_(call.threads, rows_, kLineFloats, call.stages * call.classes * kWorkPerLogit),
        // The spare vector lets the last columns be loaded from any offset.
        // A fourth matrix keeps the processor's prefetches out of the next task.
        matrices_(
            arena.matrices(4 * split_.tasks, call.classes + 1, min(rows_, kRunFrames) + 2 + kLineFloats)),
        sums_(reinterpret_cast<Sums*>(arena.floats(split_.tasks * sizeof(Sums) / sizeof(float)))) {}

  void forward() {
    parallel(call_.threads, split_, [&](int64_t task, Range rows) {
      Sums sums{};
      for_windows(task, rows, [&](const Window& window, const Run& run, int64_t stage) {
        for_labels(run, [&](int64_t column, int64_t label, float weight) {
          sums.cross_entropy -= weight * window.logs[label][column];
          if (stage == 0) sums.weight += weight;
        });
        if (call_.smoothing != 0) sums.smoothing += sum_smoothing(window, run);
      });
      sums_[task] = sums;
    });
    Sums total{};
    for (int64_t task = 0; task < split_.tasks; ++task) {
      total.cross_entropy += sums_[task].cross_entropy;
      total.weight += sums_[task].weight;
      total.smoothing += sums_[task].smoothing;
    }
    const double pairs = max(rows_ - call_.batch.size, 1);
    const double per_label = total.weight == 0 ? 1 : 1 / total.weight;
    const double per_pair = call_.smoothing / pairs / (call_.kl ? 1 : call_.classes);
    call_.scales[0] = per_label;
    call_.scales[1] = per_pair;
    *call_.loss = total.cross_entropy * per_label + total.smoothing * per_pair;
  }

  void backward() {
    const float per_label = call_.scales[0] * *call_.loss, per_pair = call_.scales[1] * *call_.loss;
    parallel(call_.threads, split_, [&](int64_t task, Range rows) {
      for_windows(task, rows, [&](const Window& window, const Run& run, int64_t stage) {
        const Matrix gradient = window.gradient.from(0, 1), probabilities = window.probabilities.from(0, 1);
        if (call_.smoothing != 0) {
          smoothing_gradient(window, run, per_pair);
        } else {
          fill_zero(gradient, call_.classes, run.count);
        }
        for_labels(run, [&](int64_t column, int64_t label, float weight) {
          window.gradient[label][column] -= weight * per_label;
        });
        log_softmax_backward(gradient, probabilities, call_.classes, run.count);
        write_run(sequence_of(call_.gradient, run.sequence, stage), gradient, {0, call_.classes}, call_.batch,
                  run);
      });
    });
  }

 private:
  // Calls body(window, run, stage) with the window's logs, probabilities and pair weights filled.
  template <class Body>
  void for_windows(int64_t task, Range rows, const Body& body) const {
    const Matrices own = matrices_.from(4 * task);
    const Window window{own[0], own[1], own[2], own[2][call_.classes]};
    for (int64_t stage = 0; stage < call_.stages; ++stage) {
      for_spans(call_.batch, rows, kRunFrames, [&](const Span& span) {
        span.for_runs([&](const Run& run) {
          fill_window(window, run, stage);
          body(window, run, stage);
        });
      });
    }
  }

  // The columns that end a pair of frames, and whose earlier frame is in the window too.
  Range pairs_of(const Run& run) const {
    const bool ends = run.frame + run.count == length_of(call_.batch, run.sequence);
    return {run.frame == 0 ? 2 : 1, run.count + (ends ? 1 : 2)};
  }

  void fill_window(const Window& window, const Run& run, int64_t stage) const {
    const Range pairs = pairs_of(run);
    const int64_t first = pairs.begin - 1;
    const View logits = sequence_of(call_.logits, run.sequence, stage).from(0, run.frame - 1 + first);
    copy(window.logs.from(0, first), logits, call_.classes, pairs.end - first);
    softmax(window.probabilities, window.logs, window.logs, call_.classes, pairs.end);
    const int64_t origin = run.sequence * call_.batch.frames + run.frame - 1;
    for (int64_t column = pairs.begin; column < pairs.end; ++column) {
      window.pair_weights[column] = call_.batch.mask ? call_.batch.mask[origin + column] : 1;
    }
  }

  // Calls body(column, label, its weight) for the labelled frames.
  template <class Body>
  void for_labels(const Run& run, const Body& body) const {
    if (!call_.target) return;
    const int64_t* labels = call_.target + run.sequence * call_.batch.frames + run.frame;
    for (int64_t i = 0; i < run.count; ++i) {
      const int64_t label = labels[i];
      if (label == call_.ignore_index || label < 0 || label >= call_.classes) continue;
      body(i + 1, label, call_.weight ? call_.weight[label] : 1.f);
    }
  }

  // `value` in the lanes, from `column` on, that are among `columns`. A selection, as the rest may be NaN.
  static FASTDIL_INLINE Vec within(Range columns, int64_t column, Vec value) {
    const Ints index = lane_indices() + static_cast<int32_t>(column);
    const Ints inside =
        (index >= static_cast<int32_t>(columns.begin)) & (index < static_cast<int32_t>(columns.end));
    return inside ? value : Vec{};
  }

  // Over the pairs that end in the run.
  float sum_smoothing(const Window& window, const Run& run) const {
    const Range pairs{pairs_of(run).begin, run.count + 1};
    const Vec limit = splat(call_.tau * call_.tau);
    Vec total{};
    for (int64_t column = pairs.begin; column < pairs.end; column += kLanes) {
      Vec sum{};
      for (int64_t k = 0; k < call_.classes; ++k) {
        const Vec step = load(window.logs[k] + column) - load(window.logs[k] + column - 1),
                  square = step * step;
        sum += call_.kl         ? -step * load(window.probabilities[k] + column - 1)
               : square > limit ? limit
                                : square;
      }
      total += within(pairs, column, sum * load(window.pair_weights + column));
    }
    return sum_lanes(total);
  }

  // Fills window.gradient with that of the logs.
  void smoothing_gradient(const Window& window, const Run& run, float scale) const {
    const Range pairs = pairs_of(run);
    const Vec limit = splat(call_.tau * call_.tau);
    const bool kl = call_.kl, detached = call_.detach_previous;
    // With respect to the later frame of the pair that ends at `column`.
    const auto pair_gradient = [&](int64_t k, int64_t column, Vec weight) {
      if (kl) return within(pairs, column, -weight * load(window.probabilities[k] + column - 1));
      const Vec step = load(window.logs[k] + column) - load(window.logs[k] + column - 1);
      return within(pairs, column, (step * step <= limit ? 2 * weight : Vec{}) * step);
    };
    for (int64_t column = 1; column <= run.count; column += kLanes) {
      const Vec weight = load(window.pair_weights + column) * scale;
      const Vec next_weight = load(window.pair_weights + column + 1) * scale;
      for (int64_t k = 0; k < call_.classes; ++k) {
        Vec gradient = pair_gradient(k, column, weight);
        if (!detached) gradient -= pair_gradient(k, column + 1, next_weight);
        store(window.gradient[k] + column, gradient);
      }
    }
  }

  const LossCall& call_;
  const int64_t rows_;
  const Split split_;
  const Matrices matrices_;
  Sums* const sums_;  // [task]
};

}  // namespace

int64_t run_loss(const LossCall& call, void* workspace) {
  Arena arena(workspace);
  Loss loss(call, arena);
  if (workspace) call.is_backward ? loss.backward() : loss.forward();
  return arena.bytes();
}

}  // namespace fastdil::FASTDIL_ISA
