// A queue of memory that is about to be needed. The matrix product leaves the memory system idle, so it
// works through the queue as it goes; the passes around it then find their rows in the L2 cache.
#pragma once

#include "base/copy.h"

namespace fastdil::FASTDIL_ISA {

class Prefetcher {
 public:
  static constexpr int64_t kPieceBytes = 256;

  // Forgets what has not been fetched yet.
  void restart() { next_ = end_ = 0; }

  // What does not fit in the queue is left to the hardware.
  FASTDIL_INLINE void add(const void* start, int64_t bytes) {
    for (int64_t offset = 0; offset < bytes && end_ < kCapacity; offset += kPieceBytes) {
      pieces_[end_++] = reinterpret_cast<uintptr_t>(start) + offset;
    }
  }

  void add_rows(Matrix matrix, const int64_t* rows, int64_t count, int64_t columns, bool writes) {
    const int64_t pieces = ceil_div(columns * sizeof(float), kPieceBytes);
    uintptr_t* end = pieces_ + end_;
    count = min(count, (kCapacity - end_) / pieces);
    for (int64_t piece = 0; piece < pieces; ++piece) {
      const uintptr_t start = (reinterpret_cast<uintptr_t>(matrix.data) | writes) + piece * kPieceBytes;
      for (int64_t index = 0; index < count; ++index) {
        end[index * pieces + piece] = start + rows[index] * matrix.stride * sizeof(float);
      }
    }
    end_ += count * pieces;
  }

  void add(View view, int64_t rows, int64_t columns) {
    if (view.row_stride == 1 && view.column_stride != 1) return add(view.transposed(), columns, rows);
    const int64_t step = view.column_stride * size_of(view.dtype);
    for (int64_t row = 0; step <= 64 && row < rows && end_ < kCapacity; ++row) {
      const char* start = static_cast<char*>(view.from(row).data);
      add(start, reinterpret_cast<uintptr_t>(start) % 64 + columns * step);
    }
  }

  FASTDIL_INLINE void fetch_piece() {
    if (next_ == end_) return;
    const uintptr_t piece = pieces_[next_++];
    FASTDIL_UNROLL
    for (int64_t line = 0; line < kPieceBytes; line += 64) {
      const void* address = reinterpret_cast<const void*>(piece + line);
      piece & 1 ? __builtin_prefetch(address, 1) : __builtin_prefetch(address, 0, 2);
    }
  }

 private:
  static constexpr int64_t kCapacity = 1024;  // half of the smallest L2 cache
  int64_t next_ = 0, end_ = 0;
  uintptr_t pieces_[kCapacity];
};

}  // namespace fastdil::FASTDIL_ISA
