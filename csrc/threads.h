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
};

// About 5 microseconds of multiply-adds, which is a few times the cost of waking the threads.
constexpr int64_t kWorkPerSlot = 1 << 18;
// Moving a float from one layout to another takes about as long as this many multiply-adds.
constexpr int64_t kWorkPerCopy = 16;

// A division of `items` among as many slots as the work is worth. No slot is empty.
struct Split {
  int64_t items, granule, slots;

  Split(const Threads& threads, int64_t items, int64_t granule, int64_t work_per_item)
      : items(items),
        granule(granule),
        slots(clamp(items / ceil_div(kWorkPerSlot, work_per_item), 1,
                    min(threads.count, ceil_div(items, granule)))) {}

  Range operator[](int64_t slot) const {
    const int64_t granules = ceil_div(items, granule);
    return {granules * slot / slots * granule, min(items, granules * (slot + 1) / slots * granule)};
  }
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
