// Softmax down the columns of a (classes, frames) matrix, a vector of frames at a time.
#pragma once

#include "base/matrix.h"

namespace fastdil::FASTDIL_ISA {

// Fills `probabilities`, and `logs` if present. Either may be `logits` itself.
inline void softmax(Matrix probabilities, Matrix logs, Matrix logits, int64_t classes, int64_t frames) {
  for (int64_t frame = 0; frame < frames; frame += kLanes) {
    Vec largest = load(logits[0] + frame), total{};
    for (int64_t k = 1; k < classes; ++k) {
      const Vec logit = load(logits[k] + frame);
      largest = logit > largest ? logit : largest;  // a NaN that this skips still reaches the total
    }
    for (int64_t k = 0; k < classes; ++k) {
      const Vec shifted = load(logits[k] + frame) - largest, power = exp_nonpositive(shifted);
      if (logs) store(logs[k] + frame, shifted);
      store(probabilities[k] + frame, power);
      total += power;
    }
    const Vec inverse = 1 / total, log_total = logs ? log_at_least_one(total) : Vec{};
    for (int64_t k = 0; k < classes; ++k) {
      store(probabilities[k] + frame, load(probabilities[k] + frame) * inverse);
      if (logs) add_to(logs[k] + frame, -log_total);
    }
  }
}

// Turns the gradient of the probabilities into that of the logits.
inline void softmax_backward(Matrix gradient, Matrix probabilities, int64_t classes, int64_t frames) {
  for (int64_t frame = 0; frame < frames; frame += kLanes) {
    Vec mean{};
    for (int64_t k = 0; k < classes; ++k) mean += load(gradient[k] + frame) * load(probabilities[k] + frame);
    for (int64_t k = 0; k < classes; ++k) {
      store(gradient[k] + frame, (load(gradient[k] + frame) - mean) * load(probabilities[k] + frame));
    }
  }
}

// Turns the gradient of the logs into that of the logits.
inline void log_softmax_backward(Matrix gradient, Matrix probabilities, int64_t classes, int64_t frames) {
  for (int64_t frame = 0; frame < frames; frame += kLanes) {
    Vec total{};
    for (int64_t k = 0; k < classes; ++k) total += load(gradient[k] + frame);
    for (int64_t k = 0; k < classes; ++k) {
      add_to(gradient[k] + frame, -total * load(probabilities[k] + frame));
    }
  }
}

}  // namespace fastdil::FASTDIL_ISA
