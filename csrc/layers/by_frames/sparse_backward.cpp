#include "layers/by_frames/sparse_backward.h"

namespace fastdil::FASTDIL_ISA {
namespace {

// The rows of a run, counted from the start of its span, whose frame plus `offset` is in their sequence.
Range rows_reaching(const Batch& batch, const Run& run, int64_t offset) {
  const Range frames = frames_reaching(run.frame, run.count, length_of(batch, run.sequence), offset);
  return {run.offset + frames.begin, run.offset + frames.end};
}

}  // namespace

bool SparseBackward::suits(const StageCall& call, const Branches& branches) {
  Arena counted(nullptr);
  const SparseBackward sparse(call, branches, counted);
  double dense_cost = 0;
  for (int64_t index = 0; index < branches.size(); ++index) {
    dense_cost += branches[index].convolution.products_per_row(call);
  }
  const int64_t length = ceil_div(call.batch.rows, call.batch.size);
  double taps = 0;
  sparse.for_terms(
      [&](int64_t, int64_t offset) { taps += frames_reaching(0, length, length, offset).size(); });
  return !call.replicate &&
         taps / length * sparse_cost(call.width, call.width, update_density(call, branches.layer())) <
             dense_cost;
}

SparseBackward::SparseBackward(const StageCall& call, const Branches& branches, Arena& arena)
    : call_(call),
      branches_(branches),
      wants_filters_(Wanted(call, branches[0]).filter || Wanted(call, branches[branches.size() - 1]).filter),
      terms_(arena.matrices(branches.size() * call.kernel_size, call.width, call.width)),
      bias_(arena.matrix(1, call.width)) {}

// In a backward pass branch i has the dilation of side i. The two share the term of the tap that reads a
// frame itself.
int64_t SparseBackward::term_of(int64_t branch, int64_t tap) const {
  return tap == call_.anchor ? tap : branch * call_.kernel_size + tap;
}

// Calls body(term, how many frames ahead it reads) on those that read more than padding.
template <class Body>
void SparseBackward::for_terms(const Body& body) const {
  for (int64_t branch = 0; branch < branches_.size(); ++branch) {
    for (int64_t tap = 0; tap < call_.kernel_size; ++tap) {
      const int64_t offset = (tap - call_.anchor) * dilation_of(call_, branches_.layer(), branch);
      if ((branch == 0 || offset != 0) && max(offset, -offset) < call_.batch.longest) {
        body(term_of(branch, tap), offset);
      }
    }
  }
}

int64_t SparseBackward::count_terms() const {
  int64_t count = 0;
  for_terms([&](int64_t, int64_t) { ++count; });
  return count;
}

// Queues what the taps of these rows read, but for the near taps, which share most of their rows.
void SparseBackward::prefetch_taps(Matrix matrix, Range rows, int64_t direction) {
  for_terms([&](int64_t, int64_t offset) {
    if (offset != 0 && max(offset, -offset) < kSparseSide / 2) return;
    const auto moved = [&](int64_t row) { return clamp(row + direction * offset, 0, call_.batch.rows); };
    prefetcher_.add(matrix[moved(rows.begin)],
                    (moved(rows.end) - moved(rows.begin)) * matrix.stride * sizeof(float));
  });
}

void SparseBackward::sum_gradients(Range rows, const LayerBackward& pass, Matrix update) {
  const int64_t width = call_.width;
  const Residual residual(call_, branches_.layer());
  note(Path::sparse_backward);
  fill_zero(bias_, 1, width);
  for_spans(call_.batch, rows, kSparseSide, [&](const Span& span) {
    static_assert(kSparseSide <= ConsecutiveRows::kMost);
    const Matrix own = update.from(span.row);
    residual.backward(own, pass.gradient, ConsecutiveRows(span.row, span.count).list());
    add_rows(bias_[0], own, span.count, width);
    if (!wants_filters_) return;

    const Range next{span.row + span.count, min(span.row + span.count + kSparseSide, rows.end)};
    prefetcher_.restart();
    prefetcher_.add(pass.gradient.from(next.begin), next.size(), width);
    prefetch_taps(pass.x, next, 1);
    prefetcher_.add(update.from(next.begin), next.size(), width);
    for_pieces({0, width}, kSparseSide, [&](Range channels) {
      const SparseSquare square(own.from(0, channels.begin), channels.size(), span.count);
      for_terms([&](int64_t term, int64_t offset) {
        uint64_t readers = 0;
        span.for_runs([&](const Run& run) {
          const Range reaching = rows_reaching(call_.batch, run, offset);
          readers |= low_bits(reaching.end) & ~low_bits(reaching.begin);
        });
        const bool first = span.row == rows.begin;
        if (!readers && !first) return;
        square.multiply(terms_[term].from(channels.begin), pass.x, span.row + offset, width, readers, !first,
                        prefetcher_);
      });
    });
  });
}

void SparseBackward::add_tasks(Range channels, int64_t spacing, int64_t tasks) const {
  const int64_t width = call_.width;
  if (channels.begin == 0) sum_tasks(bias_, spacing, tasks, 1, width);
  if (!wants_filters_) return;
  for_terms([&](int64_t term, int64_t) {
    sum_tasks(terms_[term].from(channels.begin), spacing, tasks, channels.size(), width);
  });
}

void SparseBackward::collect(const Branch& branch, const Sums& sums, Range channels) const {
  const int64_t width = call_.width, count = channels.size();
  copy(sums.bias.from(0, channels.begin), bias_.from(0, channels.begin), 1, count);
  copy(sums.mix_bias.from(0, channels.begin), bias_.from(0, channels.begin), 1, count);
  if (!wants_filters_) return;
  const Taps taps = FilterLayout{width, call_.kernel_size}.taps(sums.filter.from(0, channels.begin));
  for (int64_t tap = 0; tap < call_.kernel_size; ++tap) {
    if (branch.convolution.live_taps.holds(tap)) {
      copy(taps[tap], View(terms_[term_of(branch.index, tap)].from(channels.begin)).transposed(), width,
           count);
    } else {
      fill_zero(taps[tap], width, count);
    }
  }
}

void SparseBackward::load_filters(const Weights& weights, Range channels) {
  const int64_t width = call_.width, count = channels.size();
  for (int64_t index = 0; index < branches_.size(); ++index) {
    const Branch branch = branches_[index];
    for (int64_t tap = branch.convolution.live_taps.begin; tap < branch.convolution.live_taps.end; ++tap) {
      const View filter = View(weights.taps(branch)[tap]).transposed().from(channels.begin);
      const int64_t own = index * call_.kernel_size + tap, shared = term_of(index, tap);
      copy(terms_[own].from(channels.begin), filter, count, width);
      if (own != shared)
        add_matrix(terms_[shared].from(channels.begin), terms_[own].from(channels.begin), count, width);
    }
  }
}

void SparseBackward::propagate(Dealer& dealer, int64_t task, const SparseBackward& filters, Matrix update,
                               Matrix gradient) {
  const Batch& batch = call_.batch;
  const int64_t width = call_.width;
  Span span{&batch, 0, 0, 0, 0};
  for (Range rows; (rows = dealer.take(task)).size() > 0;) {
    span = span.moved_to(rows);
    const Range next = dealer.peek(task);
    prefetcher_.restart();
    prefetcher_.add(gradient.from(next.begin), next.size(), width);
    prefetch_taps(update, next, -1);
    if (batch.mask) scale_rows(gradient.from(rows.begin), batch.mask + rows.begin, rows.size(), width);
    for_terms([&](int64_t term, int64_t offset) {
      span.for_runs([&](const Run& run) {
        const Range read = rows_reaching(batch, run, -offset);
        const int64_t first = rows.begin + read.begin;
        multiply_sparse(gradient.from(first), update.from(first - offset), filters.terms_[term],
                        {read.size(), width, width}, true, prefetcher_);
      });
    });
  }
}

}  // namespace fastdil::FASTDIL_ISA
