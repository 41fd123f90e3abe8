// Where each convolution's weight and bias, or their gradients, are in a stage's list.
#pragma once

#include "copy.h"

namespace fastdil::FASTDIL_ISA {

struct Conv1d {
  View weight;  // (outputs, inputs*taps)
  View bias;    // (1, outputs)

  explicit operator bool() const { return weight || bias; }
};

inline int64_t convs_per_layer(const StageCall& call) { return call.form == Form::residual ? 1 : 2; }

inline int64_t dilation_of(const StageCall& call, int64_t layer, int64_t side) {
  return call.dilations[layer * convs_per_layer(call) + side];
}

class Parameters {
 public:
  Parameters(const StageCall& call, void* const* list) : call_(call), list_(list) {}

  Conv1d input_projection() const { return at(0, call_.inputs); }
  Conv1d dilated(int64_t layer, int64_t side) const {
    return at(first_of(layer) + side, call_.width * call_.kernel_size);
  }
  Conv1d mix(int64_t layer) const {
    return at(first_of(layer + 1) - 1, call_.width * convs_per_layer(call_));
  }
  Conv1d output_projection() const { return at(first_of(call_.depth), call_.width); }

  // Whether the list has an entry for anything that comes before `layer`.
  bool any_before(int64_t layer) const {
    for (int64_t index = 0; index < 2 * first_of(layer); ++index) {
      if (list_[index]) return true;
    }
    return false;
  }

 private:
  int64_t first_of(int64_t layer) const { return call_.project_in + layer * (convs_per_layer(call_) + 1); }
  Conv1d at(int64_t index, int64_t columns) const {
    return {{list_[2 * index], call_.parameter_dtype, columns},
            {list_[2 * index + 1], call_.parameter_dtype, 0}};
  }

  const StageCall& call_;
  void* const* list_;
};

}  // namespace fastdil::FASTDIL_ISA
