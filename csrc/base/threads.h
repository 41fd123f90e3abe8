// Parallel loops on torch's threads. Work is cut into numbered tasks, at most one a thread, each with its own
// scratch and its own partial sums, so a result depends on the number of tasks and never on which thread ran
// one.
#pragma once

#include "api.h"
#include "base/simd.h"

namespace fastdil::FASTDIL_ISA {

// Flushes denormals to zero while it lives: trained models produce them, and many processors take a
// hundred cycles over each.
class FlushDenormals {
 public:
  FlushDenormals() : previous_(read()) { write(previous_ | kFlushBits); }
  ~FlushDenormals() { write(previous_); }
  FlushDenormals(const FlushDenormals&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlushBits = 0x8040;
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t state) { _mm_setcsr(static_cast<uint32_t>(state)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlushBits = 1 << 24;
  static uint64_t read() {
    uint64_t state;
    asm volatile("mrs %0, fpcr" : "=r"(state));
    return state;
  }
  static void write(uint64_t state) { asm volatile("msr fpcr, %0" : : "r"(state) : "memory"); }
#else
  static constexpr uint64_t kFlushBits = 0;
  static uint64_t read() { return 0; }
  static void write(uint64_t) {}
#endif
  uint64_t previous_;
};

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
  bool holds(int64_t item) const { return begin <= item && item < end; }
};

// About 5 microseconds of multiply-adds, which is a few times the cost of waking the threads.
constexpr int64_t kWorkPerTask = 1 << 18;
// Moving a float from one layout to another takes about as long as this many multiply-adds.
constexpr int64_t kWorkPerCopy = 16;

constexpr int64_t kMaxTasks = 256;

// A division of `items` among as many tasks as the work is worth. No task is empty.
struct Split {
  int64_t items, granule, tasks;

  Split(const Threads& threads, int64_t items, int64_t granule, int64_t work_per_item)
      : items(items),
        granule(granule),
        tasks(clamp(items / ceil_div(kWorkPerTask, work_per_item), 1,
                    min(min(threads.count, kMaxTasks), ceil_div(items, granule)))) {}

  Range operator[](int64_t task) const {
    const int64_t granules = ceil_div(items, granule);
    return {granules * task / tasks * granule, min(items, granules * (task + 1) / tasks * granule)};
  }
};

// Whether a task that has finished may take its neighbours' items: only where no sum depends on who did.
enum class Sharing { fixed, helped };

// Deals out each task's items in pieces. Helping evens out page faults, slower cores and other processes.
class Dealer {
 public:
  Dealer(const Split& split, int64_t piece, Sharing sharing)
      : split_(split), piece_(piece), reach_(sharing == Sharing::helped ? min(split.tasks, kReach) : 1) {
    for (int64_t task = 0; task < split.tasks; ++task) shares_[task].rest = split[task];
  }

  // Empty when none is left for this task.
  Range take(int64_t task) {
    for (int64_t step = 0; step < reach_; ++step) {
      const int64_t owner = (task + step) % split_.tasks;
      if (peek(owner).size() == 0) continue;
      const Range piece =
          piece_at(owner, __atomic_fetch_add(&shares_[owner].rest.begin, piece_, __ATOMIC_RELAXED));
      if (piece.size() > 0) return piece;
    }
    return {};
  }

  // The task's own next piece, unless a neighbour takes it first.
  Range peek(int64_t task) const {
    return piece_at(task, __atomic_load_n(&shares_[task].rest.begin, __ATOMIC_RELAXED));
  }

 private:
  // Each look at another core's share is a cache miss.
  static constexpr int64_t kReach = 4;

  Range piece_at(int64_t task, int64_t begin) const {
    return {begin, clamp(shares_[task].rest.end, begin, begin + piece_)};
  }

  const Split& split_;
  const int64_t piece_, reach_;
  struct alignas(64) {
    Range rest;
  } shares_[kMaxTasks];
};

// Calls body(task, its range) for every task, and returns when all have finished.
template <class Body>
void parallel(const Threads& threads, const Split& split, const Body& body) {
  struct Loop {
    const Split& split;
    const Body& body;
  } loop{split, body};
  const auto run = [](int64_t begin, int64_t end, void* context) {
    const Loop& loop = *static_cast<Loop*>(context);
    const FlushDenormals flush;
    for (int64_t task = begin; task < end; ++task) loop.body(task, loop.split[task]);
  };
  if (split.tasks == 1) return run(0, 1, &loop);
  threads.parallel_for(0, split.tasks, 1, run, &loop);
}

// Calls body(piece) on consecutive pieces of `range`, none longer than `size`.
template <class Body>
FASTDIL_INLINE void for_pieces(Range range, int64_t size, const Body& body) {
  for (int64_t begin = range.begin; begin < range.end; begin += size) {
    body(Range{begin, min(begin + size, range.end)});
  }
}

}  // namespace fastdil::FASTDIL_ISA
