// A branch's weights in the layouts that the products want.
//
// Unless the call keeps them, they are prepared every time: nothing tells us of a weight edited in place.
#pragma once

#include "layers/by_frames/branch.h"

namespace fastdil::FASTDIL_ISA {

// Weights are handled this many channels at a time: a cache line of a transposed matrix.
constexpr int64_t kWeightChunk = kLineFloats;

// Calls body(channels, task) on chunks of the stage's width.
template <class Body>
void for_weight_chunks(const Threads& threads, int64_t width, int64_t work_per_channel, const Body& body) {
  parallel(threads, Split(threads, width, kWeightChunk, work_per_channel), [&](int64_t task, Range range) {
    for_pieces(range, kWeightChunk, [&](Range channels) { body(channels, task); });
  });
}

// Whether the mix is folded into the filters. That is done as each is loaded, or ahead for all layers.
struct Folding {
  bool folded, is_ahead;
  Matrices ahead;  // [2 * layer + branch]
};

class Weights {
 public:
  // The work of preparing them is shared among `threads`. All that a forward pass reads comes from `lasting`.
  Weights(const StageCall& call, const Threads& threads, const Folding& folding, int64_t most_terms,
          Arena& lasting, Arena& arena);

  // Fills the branch's place in Folding::ahead.
  void fold_ahead(const Branch& branch);

  // Reads the parameters. With `with_filter` it also does transform(branch, branch.convolution).
  void load(const Branch& branch, bool with_filter);

  // Sets filter() from the loaded branch, for its convolution or the transposed one.
  void transform(const Branch& branch, const Convolution& convolution);

  // Queues what load() reads for a layer.
  void prefetch(Prefetcher& prefetcher, int64_t layer) const;

  const Packed& filter() const { return filter_; }
  Matrix plain(int64_t side) const { return plain_[side]; }
  // Of the convolution as it is run, so folded if the branch is. Only the live taps are set.
  Taps taps(const Branch& branch) const { return layout_.taps(effective(branch)); }
  const float* bias() const { return bias_; }
  Right mix(int64_t side) const { return paired(mix_[side]); }                        // (hidden, output)
  Right transposed_mix(int64_t side) const { return paired(transposed_mix_[side]); }  // (output, hidden)
  const float* mix_bias() const { return mix_bias_; }

 private:
  Matrix effective(const Branch& branch) const {
    return ahead_.data ? ahead_[2 * branch.layer + branch.index] : effective_[branch.index];
  }
  void load_mix(const Branch& branch, Range channels);
  void load_filter(const Branch& branch, Range channels, bool folds);
  void fold_side(const Branch& branch, int64_t side, Range channels);
  void transform_chunk(const Branch& branch, const Convolution& convolution, Range channels, int64_t task);

  const StageCall& call_;
  const Threads threads_;
  const FilterLayout layout_;
  const Matrices ahead_;
  Matrices plain_, effective_;  // [side], [branch]
  Packed filter_;
  Matrices mix_, transposed_mix_;  // [side]
  float *bias_, *mix_bias_;
  Matrices scratch_;  // [task]
};

}  // namespace fastdil::FASTDIL_ISA
