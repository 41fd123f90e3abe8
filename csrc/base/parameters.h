// Each convolution's weight and bias, or their gradients, where the call's table says that they are.
#pragma once

#include "base/copy.h"

namespace fastdil::FASTDIL_ISA {

struct Conv1d {
  View weight;  // (outputs, inputs*taps)
  View bias;    // (1, outputs)

  explicit operator bool() const { return weight || bias; }
};

inline int64_t convs_per_layer(const StageCall& call) {
  return call.form == Form::official || call.form == Form::paper ? 2 : 1;
}

// From the sequences' length on, every dilation reads the same padding.
inline int64_t dilation_of(const StageCall& call, int64_t layer, int64_t side) {
  const int64_t dilation = call.dilations[layer * convs_per_layer(call) + side];
  return call.past.rows ? dilation : min(dilation, call.batch.frames);
}

// A gradient that is not wanted is absent.
struct Parameters {
  const StageCall& call;
  bool are_gradients;

  Conv1d input_projection() const { return at(*call.table.input); }
  Conv1d dilated(int64_t layer, int64_t side) const {
    return at(call.table.dilated[layer * convs_per_layer(call) + side]);
  }
  Conv1d mix(int64_t layer) const { return at(call.table.mix[layer]); }
  Conv1d output_projection() const { return at(*call.table.output); }

  Conv1d at(const TableRow& row) const {
    const int64_t columns = row.inputs * row.taps;
    const auto address = [&](int64_t place, int64_t offset) -> void* {
      if (!are_gradients) return call.parameters[place];
      if (!call.wanted[place]) return nullptr;
      return static_cast<char*>(call.flat_gradient) + offset * size_of(call.parameter_dtype);
    };
    return {{address(row.weight, row.offset), call.parameter_dtype, columns},
            {address(row.bias, row.offset + row.outputs * columns), call.parameter_dtype, 0}};
  }
};

inline Parameters parameters_of(const StageCall& call) { return {call, false}; }
inline Parameters gradients_of(const StageCall& call) { return {call, true}; }

// Whether the gradient of any parameter is wanted that a stage uses before `layer`.
inline bool is_any_wanted_before(const StageCall& call, int64_t layer) {
  const TableRow* last = layer > 0 ? &call.table.mix[layer - 1] : call.table.input;
  for (int64_t place = 0; last && place <= last->bias; ++place) {
    if (call.wanted[place]) return true;
  }
  return false;
}

}  // namespace fastdil::FASTDIL_ISA
