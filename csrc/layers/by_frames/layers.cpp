#include "layers/by_frames/layers.h"

#include "base/kept.h"

namespace fastdil::FASTDIL_ISA {
namespace {

// Folding multiplies each row of a filter by the mix, instead of each of the frames.
bool folding_pays(const StageCall& call) {
  return call.form == Form::official && (call.kept || call.batch.rows >= call.kernel_size * call.width);
}

// In a backward pass each task sums whole filters. With this many rows, they take about as much memory as the
// saved activations of those rows.
int64_t least_rows_per_task(const StageCall& call) {
  return max(kTileRows, call.is_backward ? call.width / 4 : 0);
}

int64_t count_most_terms(const StageCall& call) {
  int64_t most = 0;
  for (int64_t layer = 0; layer < call.depth; ++layer) {
    const Branches branches(call, layer, folding_pays(call));
    for (int64_t index = 0; index < branches.size(); ++index) {
      most = max(most, branches[index].convolution.terms());
    }
  }
  return most;
}

}  // namespace

LayersByFrames::LayersByFrames(const StageCall& call, Arena& arena, const Arena& lent)
    : call_(call),
      threads_{call.threads.parallel_for,
               min(call.threads.count, ceil_div(call.batch.rows, least_rows_per_task(call)))},
      // A core prepares its own copy of small weights sooner than it could fetch the parts that others
      // prepared.
      shares_weights_(call.width > kWidestCached),
      folding_{folding_pays(call), folding_pays(call) && !shares_weights_ && !call.kept, {}},
      most_terms_(count_most_terms(call)),
      weight_gradients_(call, arena),
      shared_(arena) {
  if (shares_weights_) Weights(call, call.threads, folding_, most_terms_, arena, arena);
  const Task measured = lay_out_task(Arena(nullptr));
  Arena largest(nullptr);
  for (int64_t layer = 0; layer < call.depth; ++layer) {
    const Branches branches(call, layer, folding_.folded);
    for (int64_t index = 0; index < branches.size(); ++index) {
      const Branch branch = branches[index];
      Arena rest = measured.rest;
      Worker(call, branch, branch.convolution, measured.weights, rest);
      largest.skip_past(rest);
    }
    Arena rest = measured.rest;
    if (folding_.folded && call.is_backward) SparseBackward(call, branches, rest);
    largest.skip_past(rest);
  }
  tasks_ = TaskArenas(arena, threads_.count, largest);
  const bool backward = call.is_backward;
  hidden_gradient_[0] = take_activation(call, arena, backward);
  hidden_gradient_[1] = folding_.folded
                            ? hidden_gradient_[0]
                            : take_activation(call, arena, backward && convs_per_layer(call) == 2);
  arena.skip_past(lent);
  if (folding_.is_ahead) {
    folding_.ahead = arena.matrices(2 * call.depth, call.width * call.kernel_size + 1, call.width);
  }
}

LayersByFrames::Task LayersByFrames::lay_out_task(Arena arena) const {
  Arena shared = shared_;
  const Threads threads{call_.threads.parallel_for, shares_weights_ ? call_.threads.count : 1};
  Arena& home = shares_weights_ ? shared : arena;
  return {Weights(call_, threads, folding_, most_terms_, home, home), Sums(call_, arena), arena};
}

LayersByFrames::Task LayersByFrames::task_at(int64_t task) const { return lay_out_task(tasks_[task]); }

// Preparing them goes through the memory where the first task's weights would be.
Weights LayersByFrames::lay_out_kept(const Branch& branch, Arena& lasting) const {
  Arena scratch = shares_weights_ ? shared_ : tasks_[0];
  return Weights(call_, call_.threads, folding_, branch.convolution.terms(), lasting, scratch);
}

float* LayersByFrames::kept_weights(const Branch& branch) const {
  // All that the weights of a forward pass depend on. The live taps are those within some reach of the
  // anchor.
  const Convolution& convolution = branch.convolution;
  uint64_t variant = (branch.layer * 2 + branch.side) * call_.kernel_size + convolution.live_taps.size() - 1;
  variant = ((variant * 8 + static_cast<int>(convolution.method)) * 2 + branch.is_alone) * 2 +
            branch.sides.size() - 1;
  const auto lay_out = [&](Arena& lasting) { return lay_out_kept(branch, lasting); };
  return kept_memory(call_, KeptKind::branch, variant, lay_out,
                     [&](Arena& lasting) { lay_out(lasting).load(branch, true); });
}

// Folding is too much work for each task to repeat on its own copy of the weights.
void LayersByFrames::fold_ahead() {
  if (!folding_.is_ahead || has_folded_) return;
  has_folded_ = true;
  const int64_t work = call_.kernel_size * call_.width * call_.width * call_.width;
  const Split split(threads_, 2 * call_.depth, 1, work);
  Dealer dealer(split, 1, Sharing::helped);
  parallel(threads_, split, [&](int64_t task, Range) {
    Weights weights = task_at(task).weights;
    for (Range item; (item = dealer.take(task)).size() > 0;) {
      const Branches branches(call_, item.begin / 2, true);
      if (item.begin % 2 < branches.size()) weights.fold_ahead(branches[item.begin % 2]);
    }
  });
}

// Calls prepare(weights) on each copy of them, and body(worker, tiles, sums) for each task. Returns the
// number of tasks, which is the same for every pass of a branch.
template <class Prepare, class Body>
int64_t LayersByFrames::run_pass(const Branch& branch, const Convolution& convolution, Sharing sharing,
                                 const Prepare& prepare, const Body& body) {
  const Arena kept(kept_weights(branch));
  const bool is_kept = kept.has_memory();
  if (shares_weights_ && !is_kept) {
    Task first = task_at(0);
    prepare(first.weights);
  }
  const int64_t work = (convolution.terms() + convolution.outputs) * call_.width * call_.width;
  const Split split(threads_, convolution.count_tiles(call_.batch), kTileRows, work);
  Dealer dealer(split, Worker::block_tiles(call_, convolution), sharing);
  parallel(threads_, split, [&](int64_t index, Range) {
    Task task = task_at(index);
    if (!shares_weights_ && !is_kept) prepare(task.weights);
    Arena lasting = kept;
    const Weights weights = is_kept ? lay_out_kept(branch, lasting) : task.weights;
    Worker worker(call_, branch, convolution, weights, task.rest);
    body(worker, Tiles{dealer, index}, task.sums);
  });
  return split.tasks;
}

void LayersByFrames::forward(int64_t layer, Matrix x, Matrix out) {
  fold_ahead();
  const Branches branches(call_, layer, folding_.folded);
  for (int64_t index = 0; index < branches.size(); ++index) {
    const Branch branch = branches[index];
    run_pass(
        branch, branch.convolution, Sharing::helped, [&](Weights& weights) { weights.load(branch, true); },
        [&](Worker& worker, Tiles tiles, const Sums&) { worker.forward(tiles, x, out); });
  }
}

void LayersByFrames::backward(int64_t layer, const LayerBackward& pass) {
  fold_ahead();
  const Branches branches(call_, layer, folding_.folded);
  if (folding_.folded && SparseBackward::suits(call_, branches)) return sparse_backward(branches, pass);
  for (int64_t index = 0; index < branches.size(); ++index) branch_backward(branches[index], pass);
  for (int64_t index = 0; pass.propagate && index < branches.size(); ++index) {
    propagate(branches[index], hidden_gradient_[index], pass.gradient);
  }
}

void LayersByFrames::sparse_backward(const Branches& branches, const LayerBackward& pass) {
  const int64_t width = call_.width;
  const int64_t copy_work = branches.size() * call_.kernel_size * width * kWorkPerCopy;
  const Matrix update = hidden_gradient_[0];
  Task first = task_at(0);
  SparseBackward total(call_, branches, first.rest);
  const auto load = [&](Weights& weights) {
    for (int64_t index = 0; index < branches.size(); ++index) weights.load(branches[index], false);
  };

  const Split split(threads_, call_.batch.rows, 1, total.work_per_row());
  if (shares_weights_) load(first.weights);
  parallel(threads_, split, [&](int64_t index, Range rows) {
    Task task = task_at(index);
    if (!shares_weights_) load(task.weights);
    SparseBackward(call_, branches, task.rest).sum_gradients(rows, pass, update);
  });
  for_weight_chunks(call_.threads, width, split.tasks * copy_work, [&](Range channels, int64_t) {
    total.add_tasks(channels, tasks_.spacing(), split.tasks);
  });
  for (int64_t index = 0; index < branches.size(); ++index) {
    const Branch branch = branches[index];
    for_weight_chunks(call_.threads, width, copy_work / branches.size(),
                      [&](Range channels, int64_t) { total.collect(branch, first.sums, channels); });
    weight_gradients_.write(branch, first.weights, first.sums, 0, 1);
  }
  if (!pass.propagate) return;

  if (shares_weights_) {
    for_weight_chunks(call_.threads, width, copy_work,
                      [&](Range channels, int64_t) { total.load_filters(first.weights, channels); });
  }
  Dealer dealer(split, SparseBackward::kPropagatedRows, Sharing::helped);
  parallel(threads_, split, [&](int64_t index, Range) {
    Task task = task_at(index);
    SparseBackward own(call_, branches, task.rest);
    if (!shares_weights_) own.load_filters(task.weights, {0, width});
    own.propagate(dealer, index, shares_weights_ ? total : own, update, pass.gradient);
  });
}

void LayersByFrames::branch_backward(const Branch& branch, const LayerBackward& pass) {
  const bool wanted = Wanted(call_, branch).any();
  if (!wanted && !pass.propagate && !pass.out) return;
  const bool keeps = !has_mix(call_) || (pass.propagate && !(folding_.folded && branch.index > 0));
  const BackwardRows rows{pass.x, pass.gradient, keeps ? hidden_gradient_[branch.index] : Matrix{}, pass.out};
  const int64_t tasks = run_pass(
      branch, branch.convolution, Sharing::fixed,
      [&](Weights& weights) { weights.load(branch, !folding_.folded); },
      [&](Worker& worker, Tiles tiles, const Sums& sums) { worker.backward(tiles, rows, sums); });
  const Task first = task_at(0);
  if (wanted) weight_gradients_.write(branch, first.weights, first.sums, tasks_.spacing(), tasks);
}

void LayersByFrames::propagate(const Branch& branch, Matrix hidden_gradient, Matrix gradient) {
  const Convolution convolution = branch.convolution.transposed();
  run_pass(
      branch, convolution, Sharing::helped, [&](Weights& weights) { weights.transform(branch, convolution); },
      [&](Worker& worker, Tiles tiles, const Sums&) { worker.propagate(tiles, hidden_gradient, gradient); });
  if (call_.replicate) propagate_padding(branch, hidden_gradient, gradient);
}

// Replicate padding is a sequence's first or last frame, which so gets the gradient of every tap that read
// it.
void LayersByFrames::propagate_padding(const Branch& branch, Matrix hidden_gradient, Matrix gradient) {
  const int64_t width = call_.width;
  const Taps taps = task_at(0).weights.taps(branch);
  const Split split(threads_, call_.batch.size, 1, call_.kernel_size * width * width * kWorkPerCopy);
  parallel(threads_, split, [&](int64_t task, Range sequences) {
    const Sums scratch = task_at(task).sums;
    const Matrix sum = scratch.bias, product = scratch.mix_bias;
    for (int64_t sequence = 0, first = 0; sequence < sequences.end;
         first += length_of(call_.batch, sequence++)) {
      const int64_t length = length_of(call_.batch, sequence);
      for (int64_t tap = 0; sequence >= sequences.begin && tap < call_.kernel_size; ++tap) {
        const int64_t offset = (tap - call_.anchor) * branch.convolution.dilation;
        if (offset == 0) continue;
        const int64_t readers = min(length, offset < 0 ? -offset : offset);
        fill_zero(sum, 1, width);
        add_rows(sum[0], hidden_gradient.from(offset < 0 ? first : first + length - readers), readers, width);
        multiply_unpacked(product, sum, View(taps[tap]).transposed(), {1, width, width});
        add_matrix(gradient.from(offset < 0 ? first : first + length - 1), product, 1, width);
      }
    }
  });
}

}  // namespace fastdil::FASTDIL_ISA
