// Every form of layer is a sum of branches. A branch is a dilated convolution, then its part of the mix.
//
// The official dual form has no ReLU before its mix, so the mix can be folded into the filters. That leaves
// two bare convolutions, or one where the dilations coincide.
#pragma once

#include "convolution.h"
#include "layer.h"
#include "parameters.h"
#include "residual.h"

namespace fastdil::FASTDIL_ISA {

inline int64_t count_branches(const StageCall& call, int64_t layer, bool folded) {
  return folded && dilation_of(call, layer, 0) == dilation_of(call, layer, 1) ? 1 : convs_per_layer(call);
}

struct Branch {
  int64_t layer, index;
  bool folded, is_last;
  Range sides;  // which of the layer's dilated convolutions it stands for
  Convolution convolution;
  Residual residual;

  Branch(const StageCall& call, int64_t layer, int64_t index, bool folded)
      : layer(layer),
        index(index),
        folded(folded),
        is_last(index + 1 == count_branches(call, layer, folded)),
        sides{index, is_last ? convs_per_layer(call) : index + 1},
        convolution(Convolution::plan(call, layer, index)),
        residual(call, layer) {}
};

// Which of a branch's gradients a backward pass has to find.
struct Wanted {
  bool filter = false;  // of the dilated convolution as it is run, so folded if the branch is
  bool bias = false, mix = false, mix_bias = false;

  Wanted(const StageCall& call, const Branch& branch) {
    const Parameters gradients(call, call.parameter_gradients);
    mix = bool(gradients.mix(branch.layer).weight);
    mix_bias = gradients.mix(branch.layer).bias && branch.index == 0;
    filter = bias = branch.folded && mix;
    for (int64_t side = branch.sides.begin; side < branch.sides.end; ++side) {
      filter |= bool(gradients.dilated(branch.layer, side).weight);
      bias |= bool(gradients.dilated(branch.layer, side).bias);
    }
  }

  bool any() const { return filter || bias || mix || mix_bias; }
};

}  // namespace fastdil::FASTDIL_ISA
