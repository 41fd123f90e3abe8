// A program of small steps, forward or backward. fastdil/backends/cpu/schedule.py has cut it into passes.
//
// A pass takes a block of frames through all its steps, so most values never leave the cache. If it has a
// dilated convolution, its blocks are that one's tiles. Otherwise they are consecutive frames.
#include "attention/norm.h"
#include "entries.h"
#include "layers/magnitudes.h"
#include "program/filter.h"

namespace fastdil::FASTDIL_ISA {
namespace {

constexpr int64_t kMostFilters = 8;  // in a pass

struct Counting {
  int64_t at[kMaxBlockFrames] = {};
  constexpr Counting() {
    for (int64_t index = 0; index < kMaxBlockFrames; ++index) at[index] = index;
  }
};
constexpr Counting kCounting;

// The memory of every value.
class Homes {
 public:
  Homes(const ProgramCall& call, Arena& arena) : call_(call) {
    Arena saved(call.saved);
    saved.floats(1);
    take(Home::rows, arena, call.batch.rows);
    take(Home::sequences, arena, 2 * call.batch.size);
    take(Home::saved_rows, saved, call.batch.size * call.batch.frames);
    take(Home::saved_sequences, saved, 2 * call.batch.size);
  }

  void take(Home home, Arena& arena, int64_t rows) {
    const int index = static_cast<int>(home);
    rows_[index] = round_up(rows, kLineFloats);  // so that every value starts a cache line
    data_[index] = arena.floats(rows_[index] * call_.strides[index]);
  }

  Matrix operator[](const Place& place) const {
    const int index = static_cast<int>(place.home);
    return {place.home == Home::nowhere ? nullptr : data_[index] + place.offset * rows_[index], place.stride};
  }

  Rows rows(const Place& place, const Block& block) const {
    return {(*this)[place], place.home == Home::block ? kCounting.at : block.row, place.width};
  }

 private:
  const ProgramCall& call_;
  float* data_[kHomes];
  int64_t rows_[kHomes];
};

bool is_convolution(const Step& step) {
  return step.kind == StepKind::convolve || step.kind == StepKind::convolve_back;
}

class Pass {
 public:
  Pass(const ProgramCall& call, const Homes& homes, const Step* begin, const Step* end, bool is_direct,
       Arena& arena)
      : call_(call), homes_(homes), begin_(begin), end_(end), has_memory_(arena.has_memory()) {
    tiling_.dilation = tiling_.outputs = 1;
    int64_t widest = 0;
    for (const Step* step = begin; step < end; ++step) {
      work_ += step->result.width * kWorkPerCopy / 2;
      if (!is_convolution(*step)) continue;
      const Filter& filter = filters_[count_++] = Filter(call, *step, is_direct, arena);
      tiling_ = filter.convolution();
      tiles_ = min(tiles_, filter.block_tiles());
      work_ += filter.work_per_tile() / tiling_.outputs;
      widest = max(widest, min(step->result.width, tiling_.width));
    }
    tiles_ = min(tiles_, call.batch.rows);
    // Each task sums whole filters, which should not take more memory than its rows do.
    threads_.count =
        min(threads_.count, ceil_div(call.batch.rows, max(kTileRows, call.is_backward * widest / 4)));
    Arena own(nullptr), shared(nullptr);
    lay_out_task(own, shared);
    own_ = TaskArenas(arena, threads_.count, own);
    shared_ = TaskArenas(arena, count_ > 0 ? call.threads.count : 0, shared);
  }

  // False if the pass has to be run again with the direct method. It overwrites nothing that it reads.
  // With no workspace it returns false at once, so that both methods are measured.
  bool run() {
    if (!has_memory_) return false;
    for (int64_t i = 0; call_.kept && i < count_; ++i) filters_[i].find_kept(task_at(0).scratch[i]);
    for_shares([&](int64_t i, const auto& scratch, auto share) { filters_[i].pack(scratch, share); });
    const Split split(threads_, tiling_.count_tiles(call_.batch), kTileRows, work_ * tiling_.outputs);
    Dealer dealer(split, tiles_, call_.is_backward && count_ > 0 ? Sharing::fixed : Sharing::helped);
    parallel(threads_, split, [&](int64_t task, Range) { run_task(dealer, task); });
    if (magnitudes_.are_extreme(call_.is_backward)) return false;
    if (!call_.is_backward) return true;
    const Task first = task_at(0);
    for_shares([&](int64_t i, const auto& scratch, auto share) {
      filters_[i].write_gradients(first.scratch[i], own_.spacing(), split.tasks, scratch, share);
    });
    return true;
  }

 private:
  struct Task {
    Homes homes;
    Filter::Scratch scratch[kMostFilters];
  };

  Task lay_out_task(Arena& own, Arena& shared) const {
    Task task{homes_, {}};
    task.homes.take(Home::block, own, tiles_ * tiling_.outputs);
    const Arena start = shared;
    for (int64_t i = 0; i < count_; ++i) {
      Arena turn = start;
      task.scratch[i] = filters_[i].lay_out(own, turn, tiles_);
      shared.skip_past(turn);
    }
    return task;
  }

  // More tasks may pack weights than take frames. Those use only the shared memory.
  Task task_at(int64_t index) const {
    Arena own = own_[min(index, threads_.count - 1)], shared = shared_[index];
    return lay_out_task(own, shared);
  }

  // Calls body(a filter's index, a task's scratch for it, the task's share) for every filter and share.
  template <class Body>
  void for_shares(const Body& body) const {
    int64_t work = 0;
    for (int64_t i = 0; i < count_; ++i) work += filters_[i].work_to_pack();
    if (work == 0) return;
    const Split split(call_.threads, call_.threads.count, 1, ceil_div(work, call_.threads.count));
    parallel(call_.threads, split, [&](int64_t index, Range) {
      const Task task = task_at(index);
      for (int64_t i = 0; i < count_; ++i) body(i, task.scratch[i], Filter::Share{index, split.tasks});
    });
  }

  // Queues the rows that this block's steps write or will read, and those that the next one's filter reads.
  void prefetch(Prefetcher& prefetcher, const Block& block, const Block& next) const {
    const auto add = [&](const Place& place, bool writes) {
      if ((place.home == Home::rows || place.home == Home::saved_rows) && place.stride >= kLineFloats)
        prefetcher.add_rows(homes_[place], block.row, block.frames, min(place.width, place.stride), writes);
    };
    prefetcher.restart();
    for (const Step* step = begin_; step < end_; ++step) {
      add(step->result, true);
      add(step->sources[1], false);
    }
    for (const Step* step = begin_; step < end_; ++step) {
      if (!is_convolution(*step) || step->taps == 1) continue;
      prefetch_inputs(prefetcher, homes_[step->sources[0]], tiling_, next);
      if (const Matrix x = homes_[step->sources[2]])
        prefetcher.add_rows(x, next.row, next.frames, step->result.width, false);
    }
  }

  void run_task(Dealer& dealer, int64_t index) {
    const Task task = task_at(index);
    for (int64_t i = 0; i < count_; ++i) filters_[i].start(task.scratch[i]);
    TileCursor cursor(tiling_, call_.batch);
    Prefetcher prefetcher;
    Block blocks[2];
    Range guess{};
    for (int64_t turn = 0;; turn = 1 - turn) {
      Block &block = blocks[turn], &next = blocks[1 - turn];
      const Range taken = dealer.take(index);
      if (taken.size() == 0 || magnitudes_.are_extreme(call_.is_backward))
        return;  // the run fails whatever the other rows hold
      if (guess.size() == 0 || taken.begin != guess.begin) cursor.fill(block, taken);
      cursor.fill(next, guess = dealer.peek(index));
      if (count_ > 0) prefetch(prefetcher, block, next);
      const auto rows = [&](const Place& place) { return task.homes.rows(place, block); };
      int64_t i = 0;
      for (const Step* step = begin_; step < end_; ++step) {
        const Place* from = step->sources;
        const Operands operands{block,         tiling_.dilation, rows(step->result), rows(from[0]),
                                rows(from[1]), rows(from[2]),    rows(from[3])};
        if (!is_convolution(*step)) {
          run_step(call_, *step, operands);
          continue;
        }
        filters_[i].run(operands, task.scratch[i], prefetcher);
        if (filters_[i++].mixes_frames()) magnitudes_.add(operands.a, block.frames, operands.a.width);
      }
    }
  }

  const ProgramCall& call_;
  const Homes& homes_;
  const Step *const begin_, *const end_;
  const bool has_memory_;
  Filter filters_[kMostFilters];
  int64_t count_ = 0, work_ = 0;  // filters, and multiply-adds for each frame
  Convolution tiling_{};
  int64_t tiles_ = kMaxBlockFrames;  // in a block
  Threads threads_ = call_.threads;
  TaskArenas own_, shared_;  // a task's filters take turns on the second
  Magnitudes magnitudes_;
};

// A pass of one step, `statistics` or `means`.
void sum_sequences(const ProgramCall& call, const Homes& homes, const Step& step, Arena& arena) {
  const Split split(call.threads, call.batch.rows, kLineFloats, step.result.width * kWorkPerCopy);
  const SequenceSums sums(call.batch, split, step.result.width, arena);
  if (!arena.has_memory()) return;
  const bool is_means = step.kind == StepKind::means;
  const Matrix a = homes[step.sources[0]], b = homes[step.sources[is_means]];
  parallel(call.threads, split, [&](int64_t task, Range rows) {
    for_attention_pieces(call.batch, rows, [&](const Piece& piece) {
      sums.add(task, piece, a.from(piece.span.row), b.from(piece.span.row));
    });
  });
  is_means ? sums.write_means({homes[step.result]}) : sums.write_statistics({homes[step.result]});
}

}  // namespace

// Once one pass has needed the direct method, all later ones take it, and so does the backward pass.
int64_t run_program(const ProgramCall& call, void* workspace) {
  Arena arena(workspace);
  const Homes homes(call, arena);
  Arena largest = arena;
  bool is_direct = workspace && call.is_backward && *call.saved != 0;
  for (const Step *begin = call.steps, *last = begin + call.count, *end; begin < last; begin = end) {
    for (end = begin + 1; end < last && !end->starts_pass;) ++end;
    const auto finishes = [&](bool directly) {
      Arena own = arena;
      const bool sums = begin->kind == StepKind::statistics || begin->kind == StepKind::means;
      if (sums) sum_sequences(call, homes, *begin, own);
      const bool finished = sums || Pass(call, homes, begin, end, directly, own).run();
      largest.skip_past(own);
      return finished;
    };
    if (finishes(is_direct)) continue;
    finishes(true);
    is_direct = workspace != nullptr;
  }
  if (workspace && call.saved && !call.is_backward) *call.saved = is_direct;
  return largest.bytes();
}

}  // namespace fastdil::FASTDIL_ISA
