// Dropout masks as a function of the seed, the layer and the position, so that the backward pass draws
// them again and no tiling, thread count or instruction set changes them.
#pragma once

#include "base/simd.h"

namespace fastdil::FASTDIL_ISA {

constexpr int kWordChannels = 64;  // masks and ReLU gates have one bit a channel

class Dropout {
 public:
  Dropout(uint64_t seed, int64_t layer, double rate)
      : key_(scramble(scramble(seed) + layer * kGoldenRatio)),
        threshold_(rate < 1 ? static_cast<uint64_t>(rate * 0x1p64) : 0),
        scale_(rate < 1 ? static_cast<float>(1 / (1 - rate)) : 0) {}

  // The factor on what is kept. Dropped values are multiplied by zero, which keeps a NaN, as in torch.
  float scale() const { return scale_; }

  // Which of the 64 channels at `position` are kept. Each compares its own uniform number with the rate,
  // one binary digit a draw, until all have differed: one draw at a rate of 0.5, about seven at most others.
  FASTDIL_INLINE uint64_t kept(uint64_t position) const {
    uint64_t dropped = 0, tied = ~uint64_t{0};
    uint64_t state = key_ + position * 64 * kGoldenRatio;
    for (uint64_t digits = threshold_; digits && tied; digits <<= 1, state += kGoldenRatio) {
      const uint64_t draw = scramble(state), digit = -(digits >> 63);
      dropped |= tied & digit & ~draw;
      tied &= ~(digit ^ draw);
    }
    return ~dropped;
  }

 private:
  // SplitMix64 (Steele, Lea and Flood, 2014), whose nth output needs none of those before it.
  static constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  static FASTDIL_INLINE uint64_t scramble(uint64_t state) {
    state = (state ^ state >> 30) * 0xbf58476d1ce4e5b9;
    state = (state ^ state >> 27) * 0x94d049bb133111eb;
    return state ^ state >> 31;
  }

  uint64_t key_, threshold_;
  float scale_;
};

}  // namespace fastdil::FASTDIL_ISA
