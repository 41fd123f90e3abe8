// Every form of layer as a sum of branches. A branch is a dilated convolution, then its part of the mix.
//
// The official dual form has no ReLU before its mix, so the mix can be folded into the filters. That leaves
// two bare convolutions, or one where the dilations coincide.
#pragma once

#include "convolution.h"
#include "parameters.h"

namespace fastdil::FASTDIL_ISA {

struct LayerPlan {
  int64_t index;
  int64_t sides;  // dilated convolutions among the parameters
  bool folded;
  int64_t branches;
  Convolution convolution[2];

  LayerPlan(const StageCall& call, int64_t index)
      : index(index), sides(convs_per_layer(call)), folded(folds(call)) {
    const int64_t* dilations = call.dilations + index * sides;
    branches = folded && dilations[0] == dilations[1] ? 1 : sides;
    for (int64_t branch = 0; branch < branches; ++branch) {
      convolution[branch] = Convolution::plan(call, dilations[branch]);
    }
  }

  Range sides_of(int64_t branch) const { return {branch, branch + sides / branches}; }

  // Folding multiplies each row of the filter by the mix, instead of each frame.
  static bool folds(const StageCall& call) {
    return call.form == Form::official && count_rows(call.batch) >= call.kernel_size * call.width;
  }

  // The most terms that a convolution of the stage has.
  static int64_t most_terms(const StageCall& call) {
    int64_t most = 0;
    for (int64_t index = 0; index < call.depth * convs_per_layer(call); ++index) {
      most = max(most, Convolution::plan(call, call.dilations[index]).terms());
    }
    return most;
  }
};

}  // namespace fastdil::FASTDIL_ISA
