// When a causal stage is fed in chunks: the last inputs of one of its layers, which stand where the zero
// padding would. Each sequence has a ring of rows, and the layers' rings follow one another.
#pragma once

#include "base/parameters.h"
#include "layers/layer.h"

namespace fastdil::FASTDIL_ISA {

class History {
 public:
  History(const StageCall& call, int64_t layer)
      : call_(call), rings_{call.past.rows, activation_stride(call)}, capacity_(capacity_of(layer)) {
    for (int64_t earlier = 0; rings_ && earlier < layer; ++earlier) {
      rings_ = rings_.from(call.batch.size * capacity_of(earlier));
    }
  }

  // For a frame outside the chunk. Null unless it is one that an earlier chunk held and a tap can reach.
  float* row(int64_t sequence, int64_t frame) const {
    return frame < 0 && -frame <= min(call_.past.frames, capacity_) ? place(sequence, frame) : nullptr;
  }

  // Takes in the chunk, once the layer has finished with it.
  void remember(Matrix x) const {
    const int64_t frames = call_.batch.frames;
    for (int64_t sequence = 0; rings_ && sequence < call_.batch.size; ++sequence) {
      for (int64_t frame = max(0, frames - capacity_); frame < frames; ++frame) {
        __builtin_memcpy(place(sequence, frame), x[sequence * frames + frame], call_.width * sizeof(float));
      }
    }
  }

 private:
  int64_t capacity_of(int64_t layer) const {
    return call_.anchor *
           max(dilation_of(call_, layer, 0), dilation_of(call_, layer, convs_per_layer(call_) - 1));
  }

  float* place(int64_t sequence, int64_t frame) const {
    return rings_[sequence * capacity_ + (call_.past.frames + frame) % capacity_];
  }

  const StageCall& call_;
  Matrix rings_;
  int64_t capacity_;
};

}  // namespace fastdil::FASTDIL_ISA
