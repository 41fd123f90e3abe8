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

struct Branch {
  int64_t layer, index;
  bool folded, is_last, is_alone;
  int64_t side;  // the one of the layer's dilated convolutions that gives it its dilation
  Range sides;   // those that it has any tap of
  Convolution convolution;
  Residual residual;
};

// The branches of one layer. Their number is known only once both convolutions are planned.
class Branches {
 public:
  Branches(const StageCall& call, int64_t layer, bool folded)
      : call_(call),
        layer_(layer),
        folded_(folded),
        near_(folded && dilation_of(call, layer, 1) < dilation_of(call, layer, 0)),
        count_(convs_per_layer(call)) {
    for (int64_t side = 0; side < count_; ++side) {
      convolutions_[side] =
          Convolution::plan(call, layer, side, folded && !call.parameter_gradients && side != near_);
    }
    if (!folded) return;
    const Convolution& far = convolutions_[1 - near_];
    if (far.dilation == convolutions_[near_].dilation || far.is_empty()) count_ = 1;
  }

  int64_t layer() const { return layer_; }
  int64_t size() const { return count_; }

  Branch operator[](int64_t index) const {
    const bool is_alone = count_ == 1;
    const int64_t side = is_alone ? near_ : index;
    const bool has_both = folded_ && (is_alone || convolutions_[1 - side].skips_anchor);
    return {.layer = layer_,
            .index = index,
            .folded = folded_,
            .is_last = index + 1 == count_,
            .is_alone = is_alone,
            .side = side,
            .sides = has_both ? Range{0, 2} : Range{side, side + 1},
            .convolution = convolutions_[side],
            .residual = Residual(call_, layer_)};
  }

 private:
  const StageCall& call_;
  const int64_t layer_;
  const bool folded_;
  const int64_t near_;  // the side with the smaller dilation, if folded
  int64_t count_;
  Convolution convolutions_[2];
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
