// One convolution of a program, on one block at a time.
//
// Going backward it is the transposed convolution. That one's weight gradient is the same as the forward
// one's, with the roles of input and output exchanged, so one transform of the incoming gradient serves both.
#pragma once

#include "program/operands.h"

namespace fastdil::FASTDIL_ISA {

class Filter {
 public:
  Filter() = default;
  Filter(const ProgramCall& call, const Step& step, bool is_direct, Arena& arena);

  const Convolution& convolution() const { return convolution_; }
  int64_t block_tiles() const;
  int64_t work_per_tile() const {
    return (convolution_.terms() + 2 * rest_.groups) * inputs_ * round_up(outputs_, kLanes);
  }
  int64_t work_to_pack() const { return is_kept_ ? 0 : work_per_tile() * kWorkPerCopy; }
  // Whether a huge value or a NaN could reach frames that do not depend on it: see layers/magnitudes.h.
  bool mixes_frames() const {
    return convolution_.method != Method::direct && !stage_.causal && !stage_.is_direct;
  }

  // One task's memory.
  struct Scratch {
    Matrices sums;  // for the weight's gradient, [term] of (inputs, outputs)
    Matrix bias_sum;
    float* zeros;
    Matrices terms, points;  // a row for each tile; in bfloat16, rounded where products read them
    Matrix plain, flipped;   // a chunk of the weight
  };
  // Filters take turns on the memory of `shared`.
  Scratch lay_out(Arena& own, Arena& shared, int64_t tiles) const;

  // One of `count` parts of the weight.
  struct Share {
    int64_t index, count;
  };

  // In the order of use.
  void find_kept(const Scratch& scratch);
  void pack(const Scratch& scratch, Share share) const;
  void start(const Scratch& scratch) const;
  void run(const Operands& operands, const Scratch& scratch, Prefetcher& prefetcher) const;
  // The sums are the first task's. Those of the others follow `spacing` apart.
  void write_gradients(const Scratch& first, int64_t spacing, int64_t tasks, const Scratch& scratch,
                       Share share) const;

 private:
  int64_t terms() const { return convolution_.terms() + rest_.groups; }
  void split_off_rest();
  void take_memory(Arena& arena);
  View weight_in(void* const* tensors) const;
  View bias_in(void* const* tensors) const;
  template <class Body>
  void for_chunks(Share share, const Body& body) const;

  const ProgramCall* call_;
  const Step* step_;
  int64_t inputs_, outputs_;  // of the forward convolution
  int64_t shift_;    // frames that every tap reads ahead, where padding is no multiple of the dilation
  StageCall stage_;  // a stage of this one convolution, as which it is planned
  Convolution convolution_;
  Convolution rest_{};  // the first taps, if `convolution_` leaves them out
  Packed packed_, packed_rest_;
  float* bias_;
  bool is_kept_ = false;
};

}  // namespace fastdil::FASTDIL_ISA
