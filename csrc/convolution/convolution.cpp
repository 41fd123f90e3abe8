#include "convolution/convolution.h"

namespace fastdil::FASTDIL_ISA {
namespace {

// Preparing one term of the filter takes about as long as multiplying this many rows by it.
int64_t rows_per_term(const StageCall& call) {
  if (call.kept && call.width <= kWidestCached) return 4;  // it is only read
  return call.width <= kWidestCached || divides_channels(call) ? 16 : 40;
}

// Each stretch of outputs*dilation frames has a tile for each of its first `dilation` frames.
int64_t tiles_in(int64_t length, int64_t dilation, int64_t outputs) {
  const int64_t stretch = outputs * dilation;
  return length / stretch * dilation + min(length % stretch, dilation);
}

Convolution plan_with(Method method, const StageCall& call, int64_t dilation, Range live_taps) {
  return with_method(method, [&](auto description) {
    using M = decltype(description);
    const int64_t groups = ceil_div(live_taps.size(), M::kTaps), window = groups * M::kTaps;
    const int64_t first_tap = live_taps.end - window;  // spare taps go in the past, to stay causal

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
                       .skips_padding = method == Method::direct && !call.replicate && !call.past.rows &&
                                        !divides_channels(call) && has_long_sequences(call.batch),
                       .skips_anchor = false};
  });
}

// The tap at `position` of the window, or -1 if it is not live.
int64_t tap_at(const Convolution& convolution, int64_t position) {
  const int64_t tap =
      convolution.first_tap + (convolution.is_transposed ? convolution.window - 1 - position : position);
  return tap < convolution.live_taps.begin ? -1 : tap;
}

}  // namespace

// Sequences are taken to have the mean length.
double Convolution::products_per_row(const StageCall& call) const {
  const Batch& batch = call.batch;
  const int64_t length = ceil_div(batch.rows, batch.size), tiles = tiles_in(length, dilation, outputs);
  const int64_t preparing = rows_per_term(call);
  double products = 0;
  for (int64_t term = 0; term < terms(); ++term) {
    const bool skipped = skips_anchor && term == reach;
    const int64_t live = skipped ? 0 : frames_reaching(0, length, length, offset_of(term)).size();
    // Rows that are read in place save their transform.
    products += batch.size * (skips_padding ? 0.9 * live : tiles) + preparing;
  }
  return products / batch.rows;
}

Convolution Convolution::direct(const StageCall& call, int64_t layer, int64_t side) {
  const int64_t dilation = dilation_of(call, layer, side);
  const int64_t steps =
      call.replicate ? call.kernel_size : (call.past.frames + call.batch.longest - 1) / dilation;
  const Range live_taps{max(0, call.anchor - steps), min(call.kernel_size, call.anchor + steps + 1)};
  return plan_with(Method::direct, call, dilation, live_taps);
}

Convolution Convolution::plan(const StageCall& call, int64_t layer, int64_t side, bool may_skip_anchor) {
  Convolution best = direct(call, layer, side);
  const Range live_taps = best.live_taps;
  // Unless padding is skipped, the first term starts the sum, so the anchor can go only if it is alone.
  best.skips_anchor = may_skip_anchor && (best.skips_padding || live_taps.size() == 1);
  const auto consider = [&](Method method) {
    const Convolution other = plan_with(method, call, best.dilation, live_taps);
    if (other.products_per_row(call) < best.products_per_row(call)) best = other;
  };
  if (call.is_direct && !kIsBfloat16) return best;
  // A causal stage keeps each output clear of every frame that it does not read. So only F(2,3) will do, and
  // only if no spare tap reaches past the filter. In bfloat16 ordinary data can need the same care.
  const bool keeps_apart = call.causal || call.is_direct;
  if (!keeps_apart || round_up(live_taps.size(), 3) <= live_taps.end) consider(Method::f2_3);
  if (keeps_apart) return best;
  // In a short sequence a channel may barely pass its ReLU, and ASFormer's norm then magnifies its rounding.
  if (call.form == Form::attention && call.batch.longest < 256) return best;
  consider(Method::f4_3);
  if (kIsBfloat16) return best;  // larger tiles would round a lone layer over twice as much as autocast does
  consider(Method::f6_3);
  consider(Method::f4_5);
  return best;
}

Convolution Convolution::transposed() const {
  Convolution result = *this;
  result.reach = window - 1 - reach;
  result.replicate = false;
  result.is_transposed = true;
  return result;
}

int64_t Convolution::count_tiles(const Batch& batch) const {
  if (!batch.lengths) return batch.size * tiles_in(batch.frames, dilation, outputs);
  int64_t tiles = 0;
  for (int64_t sequence = 0; sequence < batch.size; ++sequence) {
    tiles += tiles_in(batch.lengths[sequence], dilation, outputs);
  }
  return tiles;
}

void TileCursor::seek(int64_t tile) {
  const int64_t dilation = convolution_.dilation, outputs = convolution_.outputs;
  int64_t skip = tile_ = tile;
  sequence_ = batch_.lengths ? 0 : skip / tiles_in(batch_.frames, dilation, outputs);
  skip -= sequence_ * tiles_in(batch_.frames, dilation, outputs);
  for (first_row_ = sequence_ * batch_.frames;; first_row_ += length_of(batch_, sequence_++)) {
    const int64_t count = tiles_in(length_of(batch_, sequence_), dilation, outputs);
    if (skip < count) break;
    skip -= count;
  }
  phase_ = skip % dilation;
  frame_ = (skip - phase_) * outputs + phase_;
}

void TileCursor::fill(Block& block, Range range) {
  const int64_t dilation = convolution_.dilation, outputs = convolution_.outputs, tiles = range.size();
  if (tiles > 0 && range.begin != tile_) seek(range.begin);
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
    block.tile[tile] = {row, frame_, sequence_, length, valid};
    ++frame_;
    if (++phase_ == dilation) {
      frame_ += (outputs - 1) * dilation;
      phase_ = 0;
    }
  }
  block.tiles = tiles;
  block.frames = count;
  tile_ += tiles;
}

void transform_inputs(Matrices terms, Matrix x, const History& history, const float* zeros,
                      const Convolution& convolution, const Block& block) {
  with_method(convolution.method, [&](auto method) {
    using M = decltype(method);
    const int64_t width = convolution.width, dilation = convolution.dilation;
    for (int64_t group = 0; group < convolution.groups; ++group) {
      const Matrices points = terms.from(group * M::kPoints);
      const int64_t offset = (group * M::kTaps - convolution.reach) * dilation;
      for (int64_t index = 0; index < block.tiles; ++index) {
        const Block::Tile& tile = block.tile[index];
        const auto transform_tile = [&](const auto& row_at) FASTDIL_INLINE_LAMBDA {
          for (int64_t column = 0; column < width; column += kLanes) {
            Vec in[M::kPoints], out[M::kPoints];
            FASTDIL_UNROLL
            for (int i = 0; i < M::kPoints; ++i) in[i] = load_once(row_at(i) + column);
            evaluate(out, M::kInput, in);
            FASTDIL_UNROLL
            for (int point = 0; point < M::kPoints; ++point)
              store_rounded(points[point][index], column, out[point]);
          }
        };
        const int64_t first = tile.frame + offset;
        if (first >= 0 && first + (M::kPoints - 1) * dilation < tile.length) {
          transform_tile(
              [rows = Matrix{x[tile.row + offset], dilation * x.stride}](int i) { return rows[i]; });
          continue;
        }
        const float* rows[M::kPoints];
        for (int i = 0; i < M::kPoints; ++i) {
          const int64_t frame = first + i * dilation, nearest = clamp(frame, 0, tile.length - 1);
          rows[i] = frame == nearest || convolution.replicate ? x[tile.row - tile.frame + nearest]
                                                              : history.row(tile.sequence, frame);
          if (!rows[i]) rows[i] = zeros;
        }
        transform_tile([&](int i) { return rows[i]; });
      }
    }
  });
}

void prefetch_outputs(Prefetcher& prefetcher, Matrix out, const Convolution& convolution,
                      const Block& block) {
  prefetcher.add_rows(out, block.row, block.frames, convolution.width, true);
}

void prefetch_inputs(Prefetcher& prefetcher, Matrix x, const Convolution& convolution, const Block& block) {
  prefetcher.add_rows(x, block.row, block.frames, convolution.width, false);
  if (convolution.dilation < block.tiles) return;  // most rows beside a tile belong to another of the block
  const int64_t after = convolution.window - 1 - convolution.reach;
  for (int64_t index = 0; index < block.tiles; ++index) {
    const Block::Tile& tile = block.tile[index];
    const auto add = [&](int64_t steps) {
      const int64_t frame = tile.frame + steps * convolution.dilation;
      if (frame >= 0 && frame < tile.length) {
        prefetcher.add(x[tile.row - tile.frame + frame], convolution.width * sizeof(float));
      }
    };
    for (int64_t step = 1; step <= convolution.reach; ++step) add(-step);
    for (int64_t step = 0; step < after; ++step) add(convolution.outputs + step);
  }
}

void transform_output_gradients(Matrices points, Matrix gradient, const int64_t* rows, const float* zeros,
                                const Convolution& convolution, const Block& block) {
  with_method(convolution.method, [&](auto method) {
    using M = decltype(method);
    const int64_t width = convolution.width;
    for (int64_t tile = 0, first = 0; tile < block.tiles; first += block.tile[tile++].outputs) {
      const float* sources[M::kOutputs];
      FASTDIL_UNROLL
      for (int i = 0; i < M::kOutputs; ++i) {
        sources[i] = i < block.tile[tile].outputs ? gradient[rows ? rows[first + i] : first + i] : zeros;
      }
      for (int64_t column = 0; column < width; column += kLanes) {
        Vec in[M::kOutputs], out[M::kPoints];
        FASTDIL_UNROLL
        for (int i = 0; i < M::kOutputs; ++i) in[i] = load(sources[i] + column);
        evaluate(out, M::kOutput, in);
        FASTDIL_UNROLL
        for (int point = 0; point < M::kPoints; ++point)
          store_rounded(points[point][tile], column, out[point]);
      }
    }
  });
}

Taps transpose_taps(Taps to, Taps from, int64_t rows, int64_t columns, const Convolution& convolution) {
  for (int64_t tap = convolution.live_taps.begin; tap < convolution.live_taps.end; ++tap) {
    copy(to[tap], View(from[tap]).transposed(), rows, columns);
  }
  return to;
}

void transform_filter(const Packed& filter, Taps taps, Range rows, Range columns,
                      const Convolution& convolution) {
  with_method(convolution.method, [&](auto method) {
    using M = decltype(method);
    const int64_t count = rows.size(), spacing = filter.spacing();
    float zeros[kLanes] = {};
    for (int64_t group = 0; group < convolution.groups; ++group) {
      for (int64_t column = 0; column < columns.size(); column += kLanes) {
        Matrix sources[M::kTaps];
        for (int i = 0; i < M::kTaps; ++i) {
          const int64_t tap = tap_at(convolution, group * M::kTaps + i);
          sources[i] = tap < 0 ? Matrix{zeros, 0} : taps[tap].from(0, column);
        }
        float* target = filter[group * M::kPoints].at(rows.begin, columns.begin + column);
        for (int64_t row = 0; row < count; row += kStepsPerWord, target += kPanelColumns) {
          Vec in[M::kTaps], out[kStepsPerWord][M::kPoints];
          FASTDIL_UNROLL
          for (int step = 0; step < kStepsPerWord; ++step) {
            FASTDIL_UNROLL
            for (int i = 0; i < M::kTaps; ++i)
              in[i] = row + step < count ? load(sources[i][row + step]) : Vec{};
            evaluate(out[step], M::kFilter, in);
          }
          FASTDIL_UNROLL
          for (int point = 0; point < M::kPoints; ++point) {
            store(target + point * spacing, words_of(out[0][point], out[kStepsPerWord - 1][point]));
          }
        }
      }
    }
  });
}

void transform_filter_gradient(Taps taps, Matrices terms, int64_t rows, int64_t columns,
                               const Convolution& convolution) {
  for (int64_t tap = 0; tap < convolution.kernel_size; ++tap) {
    if (!convolution.live_taps.holds(tap)) fill_zero(taps[tap], rows, columns);
  }
  with_method(convolution.method, [&](auto method) {
    using M = decltype(method);
    for (int64_t group = 0; group < convolution.groups; ++group) {
      const Matrices points = terms.from(group * M::kPoints);
      int64_t tap[M::kTaps];
      for (int i = 0; i < M::kTaps; ++i) tap[i] = tap_at(convolution, group * M::kTaps + i);
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t column = 0; column < columns; column += kLanes) {
          Vec in[M::kPoints], out[M::kTaps];
          FASTDIL_UNROLL
          for (int point = 0; point < M::kPoints; ++point) in[point] = load(points[point][row] + column);
          combine(out, M::kFilter, in);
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
