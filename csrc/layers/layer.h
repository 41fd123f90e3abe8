// What layers have in common, whether threads divide them by frames or by channels.
// Activations are (rows, width).
#pragma once

#include "api.h"
#include "products/matmul.h"

namespace fastdil::FASTDIL_ISA {

inline int64_t activation_stride(const StageCall& call) { return round_up(call.width, kLineFloats); }

inline Matrix take_activation(const StageCall& call, Arena& arena, bool needed = true) {
  return {needed ? arena.floats(call.batch.rows * activation_stride(call)) : nullptr,
          activation_stride(call)};
}

// Up to this width a filter's terms fit an L2 cache.
constexpr int64_t kWidestCached = 96;

// Whether the mix follows the ReLU at once. In ASFormer's layer, attention comes between them.
inline bool has_mix(const StageCall& call) { return call.form != Form::attention; }

// Whether threads should divide the channels rather than the frames. With few frames, moving a whole
// transformed filter into each core costs more than multiplying by it. The first limit is where the two ways
// were measured to break even at small widths. The second counts once the weights outgrow the caches.
inline bool divides_channels(const StageCall& call) {
  if (call.form == Form::attention) return false;
  // Inference prepares small weights sooner than it could share them, unless the frames are very few.
  if (call.width <= kWidestCached && !call.saved.activations && (call.kept || call.batch.rows > 12))
    return false;
  // Kept weights need no preparing at any width, which outweighs leaving some threads without frames.
  if (call.kept && call.threads.count <= max(4, call.batch.rows / 2)) return false;
  const int64_t width = call.width, threads = clamp(min(call.threads.count, width / 64), 2, 8);
  return call.batch.rows <= max(width * threads / 6, min(width * width / 256, 2 * width));
}

// The lower bound on a convolution's output: zero for a ReLU, and none in the official form.
inline Vec hidden_floor(const StageCall& call) {
  return splat(call.form == Form::official ? -__builtin_inff() : 0);
}

// Stores the vectors of a convolution's output as a row of the hidden activation.
FASTDIL_INLINE auto hidden_writer(Operand row, const float* bias, Vec floor) {
  return [=](int64_t column, Vec value) { row.write(column, at_least(floor, value + load(bias + column))); };
}

// The expected share of nonzeros in the hidden activation, and in the gradient of the layer's update. Half
// pass a fresh ReLU, and about a third a trained one.
inline double hidden_density(const StageCall& call) { return call.form == Form::official ? 1 : 0.5; }
inline double update_density(const StageCall& call, int64_t layer) {
  return (1 - call.dropout[layer]) * (call.form == Form::official ? 0.5 : 1);
}

struct LayerBackward {
  Matrix x;
  Matrix gradient;  // of the layer's output on entry, and of its input on return if `propagate`
  Matrix out;       // if present, gets the layer's output again; residual form only
  bool propagate;
};

}  // namespace fastdil::FASTDIL_ISA
