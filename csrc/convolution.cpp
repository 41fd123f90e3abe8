#include "convolution.h"

namespace fastdil::FASTDIL_ISA {
namespace {

// Transforming one term of the filter takes about as long as multiplying this many rows by it.
constexpr int64_t kRowsPerFilterTerm = 16;

// Each stretch of outputs*dilation frames has a tile for each of its first `dilation` frames.
int64_t count_tiles(int64_t length, int64_t dilation, int64_t outputs) {
  const int64_t stretch = outputs * dilation;
  return length / stretch * dilation + min(length % stretch, dilation);
}

Convolution plan_with(Method method, const StageCall& call, int64_t dilation, Range live_taps) {
  return with_method(method, [&](auto description) {
    using M = decltype(description);
    const int64_t groups = ceil_div(live_taps.size(), M::kTaps), window = groups * M::kTaps;
    const int64_t first_tap = live_taps.end - window;  // spare taps go in the past, to stay causal
    const auto tiles_in = [&](int64_t length) { return count_tiles(length, dilation, M::kOutputs); };
    return Convolution{.method = method,
                       .outputs = M::kOutputs,
                       .points = M::kPoints,
                       .groups = groups,
                       .width = call.width,
                       .kernel_size = call.kernel_size,
                       .dilation = dilation,
                       .live_taps = live_taps,
                       .first_tap = first_tap,
                       .window = window,
                       .reach = call.anchor - first_tap,
                       .replicate = call.replicate,
                       .is_transposed = false,
                       .tiles = sum_over_lengths(call.batch, tiles_in)};
  });
}

int64_t cost(const Convolution& convolution) {
  return convolution.terms() * (convolution.tiles + kRowsPerFilterTerm);
}

// The tap at `position` of the window, or -1 if it is not live.
int64_t tap_at(const Convolution& convolution, int64_t position) {
  const int64_t tap =
      convolution.first_tap + (convolution.is_transposed ? convolution.window - 1 - position : position);
  return tap < convolution.live_taps.begin ? -1 : tap;
}

}  // namespace

Convolution Convolution::plan(const StageCall& call, int64_t dilation) {
  const int64_t steps = call.replicate ? call.kernel_size : (longest_length(call.batch) - 1) / dilation;
  const Range live_taps{max(0, call.anchor - steps), min(call.kernel_size, call.anchor + steps + 1)};
  Convolution best = plan_with(Method::direct, call, dilation, live_taps);
  const auto consider = [&](Method method) {
    const Convolution other = plan_with(method, call, dilation, live_taps);
    if (cost(other) < cost(best)) best = other;
  };
  consider(Method::winograd2);
  if (!call.causal) consider(Method::winograd4);  // it lets later frames into the rounding of earlier ones
  return best;
}

Convolution Convolution::transposed() const {
  Convolution result = *this;
  result.reach = window - 1 - reach;
  result.replicate = false;
  result.is_transposed = true;
  return result;
}

TileCursor::TileCursor(const Convolution& convolution, const Batch& batch, Range tiles)
    : convolution_(convolution), batch_(batch), remaining_(tiles.size()) {
  int64_t skip = tiles.begin;
  for (;; first_row_ += length_of(batch, sequence_++)) {
    const int64_t count = count_tiles(length_of(batch, sequence_), convolution.dilation, convolution.outputs);
    if (skip < count) break;
    skip -= count;
  }
  phase_ = skip % convolution.dilation;
  frame_ = (skip - phase_) * convolution.outputs + phase_;
}

bool TileCursor::next(Block& block, int64_t frames) {
  const int64_t dilation = convolution_.dilation, outputs = convolution_.outputs;
  const int64_t tiles = min(remaining_, frames / outputs);
  int64_t count = 0;
  for (int64_t tile = 0; tile < tiles; ++tile) {
    if (frame_ >= length_of(batch_, sequence_)) {
      first_row_ += length_of(batch_, sequence_++);
      frame_ = phase_ = 0;
    }
    const int64_t length = length_of(batch_, sequence_), row = first_row_ + frame_;
    int64_t valid = 0;
    for (; valid < outputs && frame_ + valid * dilation < length; ++valid) {
      block.row[count++] = row + valid * dilation;
    }
    block.tile[tile] = {row, frame_, length, valid};
    ++frame_;
    if (++phase_ == dilation) {
      frame_ += (outputs - 1) * dilation;
      phase_ = 0;
    }
  }
  block.tiles = tiles;
  block.frames = count;
  remaining_ -= tiles;
  return tiles > 0;
}

void transform_inputs(Matrices terms, Matrix x, const float* zeros, const Convolution& convolution,
                      const Block& block) {
  with_method(convolution.method, [&](auto method) {
    using M = decltype(method);
    const int64_t width = convolution.width, dilation = convolution.dilation;
    for (int64_t group = 0; group < convolution.groups; ++group) {
      const Matrices points = terms.from(group * M::kPoints);
      const int64_t offset = (group * M::kTaps - convolution.reach) * dilation;
      for (int64_t index = 0; index < block.tiles; ++index) {
        const Block::Tile& tile = block.tile[index];
        const float* rows[M::kPoints];
        FASTDIL_UNROLL
        for (int i = 0; i < M::kPoints; ++i) {
          const int64_t frame = tile.frame + offset + i * dilation,
                        nearest = clamp(frame, 0, tile.length - 1);
          rows[i] = frame == nearest || convolution.replicate ? x[tile.row - tile.frame + nearest] : zeros;
        }
        for (int64_t column = 0; column < width; column += kLanes) {
          Vec in[M::kPoints], out[M::kPoints];
          FASTDIL_UNROLL
          for (int i = 0; i < M::kPoints; ++i) in[i] = load(rows[i] + column);
          transform(out, M::kInput, in);
          FASTDIL_UNROLL
          for (int point = 0; point < M::kPoints; ++point) store(points[point][index] + column, out[point]);
        }
      }
    }
  });
}

void multiply_terms(Matrices points, Matrices terms, const Packed& filter, const Convolution& convolution,
                    const Block& block) {
  const Shape shape{block.tiles, convolution.width, convolution.width};
  for (int64_t point = 0; point < convolution.points; ++point) {
    for (int64_t term = point; term < convolution.terms(); term += convolution.points) {
      multiply(points[point], terms[term], filter[term], shape, term != point);
    }
  }
}

void transform_output_gradients(Matrices points, Matrix gradient, const float* zeros,
                                const Convolution& convolution, const Block& block) {
  with_method(convolution.method, [&](auto method) {
    using M = decltype(method);
    const int64_t width = convolution.width;
    for (int64_t tile = 0, first = 0; tile < block.tiles; first += block.tile[tile++].outputs) {
      const float* rows[M::kOutputs];
      FASTDIL_UNROLL
      for (int i = 0; i < M::kOutputs; ++i)
        rows[i] = i < block.tile[tile].outputs ? gradient[first + i] : zeros;
      for (int64_t column = 0; column < width; column += kLanes) {
        Vec in[M::kOutputs], out[M::kPoints];
        FASTDIL_UNROLL
        for (int i = 0; i < M::kOutputs; ++i) in[i] = load(rows[i] + column);
        transform<true>(out, M::kOutput, in);
        FASTDIL_UNROLL
        for (int point = 0; point < M::kPoints; ++point) store(points[point][tile] + column, out[point]);
      }
    }
  });
}

void transform_filter(const Packed& filter, Taps taps, Range rows, Range columns,
                      const Convolution& convolution) {
  with_method(convolution.method, [&](auto method) {
    using M = decltype(method);
    for (int64_t group = 0; group < convolution.groups; ++group) {
      int64_t tap[M::kTaps];
      for (int i = 0; i < M::kTaps; ++i) tap[i] = tap_at(convolution, group * M::kTaps + i);
      for (int64_t column = 0; column < columns.size(); column += kLanes) {
        float* targets[M::kPoints];
        for (int point = 0; point < M::kPoints; ++point) {
          targets[point] = filter[group * M::kPoints + point].at(rows.begin, columns.begin + column);
        }
        for (int64_t row = 0; row < rows.size(); ++row) {
          Vec in[M::kTaps], out[M::kPoints];
          FASTDIL_UNROLL
          for (int i = 0; i < M::kTaps; ++i) in[i] = tap[i] < 0 ? Vec{} : load(taps[tap[i]][row] + column);
          transform(out, M::kFilter, in);
          FASTDIL_UNROLL
          for (int point = 0; point < M::kPoints; ++point)
            store(targets[point] + row * kPanelColumns, out[point]);
        }
      }
    }
  });
}

void transform_filter_gradient(Taps taps, Matrices terms, int64_t rows, const Convolution& convolution) {
  const int64_t width = convolution.width;
  for (int64_t tap = 0; tap < convolution.kernel_size; ++tap) {
    if (tap < convolution.live_taps.begin || tap >= convolution.live_taps.end)
      fill_zero(taps[tap], rows, width);
  }
  with_method(convolution.method, [&](auto method) {
    using M = decltype(method);
    for (int64_t group = 0; group < convolution.groups; ++group) {
      const Matrices points = terms.from(group * M::kPoints);
      int64_t tap[M::kTaps];
      for (int i = 0; i < M::kTaps; ++i) tap[i] = tap_at(convolution, group * M::kTaps + i);
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t column = 0; column < width; column += kLanes) {
          Vec in[M::kPoints], out[M::kTaps];
          FASTDIL_UNROLL
          for (int point = 0; point < M::kPoints; ++point) in[point] = load(points[point][row] + column);
          transform<true>(out, M::kFilter, in);
          FASTDIL_UNROLL
          for (int i = 0; i < M::kTaps; ++i) {
            if (tap[i] >= 0) store(taps[tap[i]][row] + column, out[i]);
          }
        }
      }
    }
  });
}

}  // namespace fastdil::FASTDIL_ISA
