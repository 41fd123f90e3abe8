// Every form of layer is a sum of branches. A branch is a dilated convolution, then its part of the mix.
//
// The official dual form has no ReLU before its mix, so the mix can be folded into the filters. That leaves
// two bare convolutions, or one where the dilations coincide. Both have an anchor, the tap that reads a frame
// itself. In a forward pass the nearer may take over the farther's, which is all that a long dilation has
// left.
#pragma once

#include "convolution.h"
#include "layer.h"
#include "parameters.h"
#include "residual.h"

namespace fastdil::FASTDIL_ISA {

// The branches of one layer.
struct Branches {
  int64_t count;
  int64_t near = 0;  // the side with the smaller dilation, if folded
  Convolution convolutions[2];

  Branches(const StageCall& call, int64_t layer, bool folded) : count(convs_per_layer(call)) {
    if (folded) near = dilation_of(call, layer, 1) < dilation_of(call, layer, 0);
    for (int64_t side = 0; side < count; ++side) {
      convolutions[side] =
          Convolution::plan(call, layer, side, folded && !call.parameter_gradients && side != near);
    }
    if (!folded) return;
    const Convolution& far = convolutions[1 - near];
    if (far.dilation == convolutions[near].dilation || far.is_empty()) count = 1;
  }
};

inline int64_t count_branches(const StageCall& call, int64_t layer, bool folded) {
  return Branches(call, layer, folded).count;
}

struct Branch {
  int64_t layer, index;
  bool folded, is_last, is_alone;
  int64_t side;  // the one of the layer's dilated convolutions that gives it its dilation
  Range sides;   // those that it has any tap of
  Convolution convolution;
  Residual residual;

  Branch(const StageCall& call, int64_t layer, int64_t index, bool folded)
      : layer(layer), index(index), folded(folded), residual(call, layer) {
    const Branches branches(call, layer, folded);
    is_last = index + 1 == branches.count;
    is_alone = branches.count == 1;
    side = is_alone ? branches.near : index;
    convolution = branches.convolutions[side];
    const bool has_both = folded && (is_alone || branches.convolutions[1 - side].skips_anchor);
    sides = has_both ? Range{0, 2} : Range{side, side + 1};
  }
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
