// What the two ways of running a layer have in common. Activations are (rows, width).
#pragma once

#include "api.h"
#include "matrix.h"

namespace fastdil::FASTDIL_ISA {

inline int64_t activation_stride(const StageCall& call) { return round_up(call.width, kLineFloats); }

inline Matrix take_activation(const StageCall& call, Arena& arena, bool needed = true) {
  return {needed ? arena.floats(call.batch.rows * activation_stride(call)) : nullptr,
          activation_stride(call)};
}

// The hidden activation is at least this: a ReLU, in all forms but the official one.
inline Vec hidden_floor(const StageCall& call) {
  return splat(call.form == Form::official ? -__builtin_inff() : 0);
}

struct LayerBackward {
  Matrix x;
  Matrix gradient;  // of the layer's output on entry, and of its input on return if `propagate`
  Matrix out;       // if present, gets the layer's output again; residual form only
  bool propagate;
};

}  // namespace fastdil::FASTDIL_ISA
