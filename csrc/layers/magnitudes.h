// Whether some frames of a batch dwarf the others.
//
// Winograd's algorithm mixes frames that the convolution itself keeps apart, and their terms cancel only up
// to rounding. A huge value would so leave its rounding error, and a NaN itself, on frames that it should not
// reach. A stage therefore measures the rows that enter it, and takes the direct method if they are extreme.
// In bfloat16 that happens much sooner, so it may also take F(2,3), which mixes no frames either.
#pragma once

#include "products/words.h"

namespace fastdil::FASTDIL_ISA {

class Magnitudes {
 public:
  // Several threads may add rows at once.
  template <class Rows>
  void add(const Rows& matrix, int64_t rows, int64_t columns) {
    const int64_t last = (columns - 1) / kLanes * kLanes;
    const Ints last_lanes = (lane_indices() < static_cast<int32_t>(columns - last)) & kAllButSign;
    int32_t least = kAllButSign, greatest = 0;
    for (int64_t row = 0; row < rows; ++row) {
      Ints peaks = reinterpret_cast<Ints>(load(matrix[row] + last)) & last_lanes;
      for (int64_t column = 0; column < last; column += kLanes) {
        const Ints bits = reinterpret_cast<Ints>(load(matrix[row] + column)) & kAllButSign;
        peaks = bits > peaks ? bits : peaks;
      }
      const int32_t peak = max_lanes(peaks), size = peak ? peak : kOne;  // a row of zeros still meets biases
      least = size < least ? size : least;
      greatest = peak > greatest ? peak : greatest;
    }
    move_toward(least_, least, -1);
    move_toward(greatest_, greatest, 1);
  }

  // Most of a trained model's gradients are all but zero, so among gradients nothing under 1 counts as small.
  bool are_extreme(bool are_gradients) const {
    const int64_t least = max(__atomic_load_n(&least_, __ATOMIC_RELAXED), are_gradients ? kOne : 0),
                  greatest = __atomic_load_n(&greatest_, __ATOMIC_RELAXED);
    return greatest >= kInfinity || greatest - least > kMostDoublings << 23;
  }

 private:
  // Without their signs, floats compare as their bits do, and NaN is the greatest.
  static constexpr int32_t kAllButSign = 0x7fffffff, kOne = 0x3f800000, kInfinity = 0x7f800000;
  // A frame this far above its neighbour moves it by about 1e-5 of that one's own size. In bfloat16
  // it moves it by about 1e-2, as a few layers of autocast do.
  static constexpr int32_t kMostDoublings = kIsBfloat16 ? 3 : 8;

  static void move_toward(int32_t& shared, int32_t value, int64_t direction) {
    int32_t seen = __atomic_load_n(&shared, __ATOMIC_RELAXED);
    while ((int64_t{value} - seen) * direction > 0 &&
           !__atomic_compare_exchange_n(&shared, &seen, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
  }

  int32_t least_ = kAllButSign, greatest_ = 0;  // of the rows' largest elements
};

}  // namespace fastdil::FASTDIL_ISA
