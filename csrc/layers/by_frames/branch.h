// A layer as a sum of branches. A branch is one dilated convolution, followed by its columns of the 1x1
// convolution, the "mix". A residual layer has one branch and a dual layer two.
//
// The official dual layer has no ReLU before its mix, so the mix can be multiplied into both filters: it is
// "folded". That leaves two bare convolutions, or one if their dilations are equal. Both read the frame
// itself, through the tap called the anchor, so in a forward pass the one with the shorter dilation may
// compute that tap for both. A dilation of T or more has no other tap that reads a frame, and then costs
// nothing.
#pragma once

#include "base/parameters.h"
#include "convolution/convolution.h"
#include "layers/layer.h"
#include "layers/residual.h"

namespace fastdil::FASTDIL_ISA {

struct Branch {
  int64_t layer, index;
  bool folded, is_last, is_alone;
  int64_t side;  // which of the layer's dilated convolutions it takes its dilation from
  Range sides;   // the dilated convolutions of which it computes at least one tap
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
          Convolution::plan(call, layer, side, folded && !call.is_backward && side != near_);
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
    const Parameters gradients = gradients_of(call);
    mix = has_mix(call) && gradients.mix(branch.layer).weight;
    mix_bias = has_mix(call) && gradients.mix(branch.layer).bias && branch.index == 0;
    filter = bias = branch.folded && mix;
    for (int64_t side = branch.sides.begin; side < branch.sides.end; ++side) {
      filter |= bool(gradients.dilated(branch.layer, side).weight);
      bias |= bool(gradients.dilated(branch.layer, side).bias);
    }
  }

  bool any() const { return filter || bias || mix || mix_bias; }
};

}  // namespace fastdil::FASTDIL_ISA
