// Parallel loops on torch's threads. Work is cut into numbered slots, each with its own scratch and its
// own partial sums, so a result depends on the number of slots and never on which thread ran one.
#pragma once

#include "api.h"
#include "simd.h"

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
constexpr int64_t kWorkPerSlot = 1 << 18;
// Moving a float from one layout to another takes about as long as this many multiply-adds.
constexpr int64_t kWorkPerCopy = 16;

constexpr int64_t kMaxSlots = 256;

// A division of `items` among as many slots as the work is worth. No slot is empty.
struct Split {
  int64_t items, granule, slots;

  Split(const Threads& threads, int64_t items, int64_t granule, int64_t work_per_item)
      : items(items),
        granule(granule),
        slots(clamp(items / ceil_div(kWorkPerSlot, work_per_item), 1,
                    min(min(threads.count, kMaxSlots), ceil_div(items, granule)))) {}

  Range operator[](int64_t slot) const {
    const int64_t granules = ceil_div(items, granule);
    return {granules * slot / slots * granule, min(items, granules * (slot + 1) / slots * granule)};
  }
};

// Whether a slot that has finished may take its neighbours' items: only where no sum depends on who did.
enum class Sharing { fixed, helped };

// Deals out each slot's items in pieces. Helping evens out page faults, slower cores and other processes.
class Dealer {
 public:
  Dealer(const Split& split, int64_t piece, Sharing sharing)
      : split_(split), piece_(piece), reach_(sharing == Sharing::helped ? min(split.slots, kReach) : 1) {
    for (int64_t slot = 0; slot < split.slots; ++slot) shares_[slot].rest = split[slot];
  }

  // Empty when none is left for this slot.
  Range take(int64_t slot) {
    for (int64_t step = 0; step < reach_; ++step) {
      const int64_t owner = (slot + step) % split_.slots;
      if (peek(owner).size() == 0) continue;
      const Range piece =
          piece_at(owner, __atomic_fetch_add(&shares_[owner].rest.begin, piece_, __ATOMIC_RELAXED));
      if (piece.size() > 0) return piece;
    }
    return {};
  }

  // The slot's own next piece, unless a neighbour takes it first.
  Range peek(int64_t slot) const {
    return piece_at(slot, __atomic_load_n(&shares_[slot].rest.begin, __ATOMIC_RELAXED));
  }

 private:
  // Each look at another core's share is a cache miss.
  static constexpr int64_t kReach = 4;

  Range piece_at(int64_t slot, int64_t begin) const {
    return {begin, clamp(shares_[slot].rest.end, begin, begin + piece_)};
  }

  const Split& split_;
  const int64_t piece_, reach_;
  struct alignas(64) {
    Range rest;
  } shares_[kMaxSlots];
};

// Calls body(slot, its range) for every slot, and returns when all have finished.
template <class Body>
void parallel(const Threads& threads, const Split& split, const Body& body) {
  struct Loop {
    const Split& split;
    const Body& body;
  } loop{split, body};
  const auto run = [](int64_t begin, int64_t end, void* context) {
    const Loop& loop = *static_cast<Loop*>(context);
    const FlushDenormals flush;
    for (int64_t slot = begin; slot < end; ++slot) loop.body(slot, loop.split[slot]);
  };
  if (split.slots == 1) return run(0, 1, &loop);
  threads.parallel_for(0, split.slots, 1, run, &loop);
}

// Calls body(piece) on consecutive pieces of `range`, none longer than `size`.
template <class Body>
FASTDIL_INLINE void for_pieces(Range range, int64_t size, const Body& body) {
  for (int64_t begin = range.begin; begin < range.end; begin += size) {
    body(Range{begin, min(begin + size, range.end)});
  }
}

}  // namespace fastdil::FASTDIL_ISA
