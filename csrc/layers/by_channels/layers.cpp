#include "layers/by_channels/layers.h"

namespace fastdil::FASTDIL_ISA {
namespace {

// A chunk of a weight is 64 KB, and has runs of at least four cache lines whichever way it is read.
constexpr int64_t kChunkShort = 64, kChunkLong = 256;

}  // namespace

LayersByChannels::LayersByChannels(const StageCall& call, Arena& arena, const Arena& lent)
    : call_(call),
      parameters_(parameters_of(call)),
      rows_(call.batch.rows),
      sides_(convs_per_layer(call)),
      window_(call.width * call.kernel_size),
      transforms_(WideConvolution::suits(call)),
      convolution_(call, arena) {
  const int64_t hidden_columns = sides_ * call.width + kLanes;  // the second side may start mid-vector
  windows_ = arena.matrices(transforms_ ? 0 : sides_, rows_, window_);
  hidden_ = arena.matrix(rows_, hidden_columns);
  hidden_gradient_ = arena.matrix(call.is_backward ? rows_ : 0, hidden_columns);
  update_ = arena.matrix(rows_, call.width + kLanes);  // a sparse square may start mid-vector too
  bias_ = arena.floats(call.width);
  const int64_t longest = max(window_, hidden_columns);  // side of a weight
  chunks_ = arena.matrices(min(call.threads.count, ceil_div(longest, kTileRows)), 1,
                           min(odd_lines(kChunkShort) * kChunkLong, odd_lines(longest) * longest));
  arena.skip_past(lent);
}

// Calls body(first row, rows) on lists of consecutive rows.
template <class Body>
void LayersByChannels::for_rows(const Body& body) const {
  parallel(call_.threads, Split(call_.threads, rows_, 1, call_.width * kWorkPerCopy),
           [&](int64_t, Range rows) {
             for_pieces(rows, ConsecutiveRows::kMost, [&](Range piece) {
               body(piece.begin, ConsecutiveRows(piece.begin, piece.size()).list());
             });
           });
}

// Calls body(row, tap, the row of `x` that it reads or null for zero padding, channels) for all of them.
// Threads divide the channels, so they never meet.
template <class Body>
void LayersByChannels::for_taps(int64_t layer, int64_t side, Matrix x, const Body& body) const {
  const int64_t dilation = dilation_of(call_, layer, side);
  const History history(call_, layer);
  const Split split(call_.threads, call_.width, kLineFloats, rows_ * call_.kernel_size * kWorkPerCopy);
  parallel(call_.threads, split, [&](int64_t, Range channels) {
    for (int64_t sequence = 0, first = 0; first < rows_; first += length_of(call_.batch, sequence++)) {
      const int64_t length = length_of(call_.batch, sequence);
      for (int64_t frame = 0; frame < length; ++frame) {
        for (int64_t tap = 0; tap < call_.kernel_size; ++tap) {
          const int64_t read = frame + (tap - call_.anchor) * dilation, nearest = clamp(read, 0, length - 1);
          body(first + frame, tap,
               read == nearest || call_.replicate ? x[first + nearest] : history.row(sequence, read),
               channels);
        }
      }
    }
  });
}

// out = in weight, packing the weight a chunk at a time. Then finish(row, column) sees each vector of `out`.
template <class Finish>
void LayersByChannels::linear(Matrix out, Matrix in, double density, View weight, int64_t depth,
                              int64_t columns, const Finish& finish) const {
  const Split split(call_.threads, columns, kPanelColumns, depth * (rows_ + kWorkPerCopy));
  const bool unpacked = prefers_unpacked(weight, rows_);
  // A sparse product searches `in` again for each chunk of columns.
  const bool along_rows = weight.column_stride == 1 || (density < 1 && rows_ >= kFewRows);
  const int64_t chunk_depth = along_rows ? kChunkShort : kChunkLong;
  parallel(call_.threads, split, [&](int64_t task, Range share) {
    Prefetcher idle;
    for_pieces(share, along_rows ? kChunkLong : kChunkShort, [&](Range part) {
      if (unpacked) {
        multiply_unpacked(out.from(0, part.begin), in, weight.from(0, part.begin),
                          {rows_, part.size(), depth});
      }
      for_pieces({0, unpacked ? 0 : depth}, chunk_depth, [&](Range inner) {
        const Matrix chunk{chunks_[task].data, odd_lines(part.size())};
        copy(chunk, weight.from(inner.begin, part.begin), inner.size(), part.size());
        multiply_thinned(out.from(0, part.begin), in.from(0, inner.begin),
                         density_against(density, chunk, inner.size(), part.size()), chunk,
                         {rows_, part.size(), inner.size()}, inner.begin > 0, idle);
      });
      for (int64_t row = 0; row < rows_; ++row) {
        for (int64_t column = part.begin; column < part.end; column += kLanes) finish(row, column);
      }
    });
  });
}

void LayersByChannels::write_bias_gradient(View wanted, Matrix gradient) const {
  if (!wanted) return;
  const int64_t width = call_.width;
  fill_zero({bias_, 0}, 1, width);
  add_rows(bias_, gradient, rows_, width);
  copy(wanted, Matrix{bias_, 0}, 1, width);
}

// Of a convolution that took `in`, and whose output has this gradient.
void LayersByChannels::write_weight_gradient(View wanted, Matrix gradient, double density, Matrix in,
                                             int64_t columns) const {
  if (!wanted) return;
  const int64_t width = call_.width;
  const Split split(call_.threads, width, kTileRows, columns * (rows_ + kWorkPerCopy));
  parallel(call_.threads, split, [&](int64_t task, Range share) {
    const Matrix chunk{chunks_[task].data, odd_lines(min(kChunkLong, columns))};
    Prefetcher idle;
    for_pieces(share, kChunkShort / kTileRows * kTileRows, [&](Range outputs) {
      for_pieces({0, columns}, kChunkLong, [&](Range part) {
        multiply_thinned(chunk, transposed(gradient.from(0, outputs.begin)), density, in.from(0, part.begin),
                         {outputs.size(), part.size(), rows_}, false, idle);
        copy(wanted.from(outputs.begin, part.begin), chunk, outputs.size(), part.size());
      });
    });
  });
}

// windows_ and hidden_ from x.
void LayersByChannels::compute_hidden(int64_t layer, Matrix x) const {
  const int64_t width = call_.width, taps = call_.kernel_size;
  const Vec floor = hidden_floor(call_);
  note(Path::by_channels);
  for (int64_t side = 0; side < sides_; ++side) {
    const Matrix windows = windows_[side], hidden = hidden_.from(0, side * width);
    const Conv1d conv = parameters_.dilated(layer, side);
    copy(Matrix{bias_, 0}, conv.bias, 1, width);
    if (transforms_) {
      convolution_.forward(layer, side, x, bias_, hidden);
      continue;
    }
    for_taps(layer, side, x, [=](int64_t row, int64_t tap, const float* read, Range channels) {
      for (int64_t channel = channels.begin; channel < channels.end; ++channel) {
        windows[row][channel * taps + tap] = read ? read[channel] : 0;
      }
    });
    linear(hidden, windows, 1, conv.weight.transposed(), window_, width,
           [=, bias = bias_](int64_t row, int64_t column) {
             hidden_writer(hidden.from(row), bias, floor)(column, load(hidden[row] + column));
           });
  }
}

// The rest of the layer, from hidden_.
void LayersByChannels::compute_output(int64_t layer, Matrix x, Matrix out) const {
  const Conv1d mix = parameters_.mix(layer);
  copy(Matrix{bias_, 0}, mix.bias, 1, call_.width);
  linear(update_, hidden_, hidden_density(call_), mix.weight.transposed(), sides_ * call_.width, call_.width,
         [](int64_t, int64_t) {});
  const Residual residual(call_, layer);
  for_rows([&](int64_t first, RowList rows) {
    residual.forward(out, x, update_.from(first), bias_, rows, false);
  });
}

void LayersByChannels::forward(int64_t layer, Matrix x, Matrix out) {
  compute_hidden(layer, x);
  compute_output(layer, x, out);
}

void LayersByChannels::backward(int64_t layer, const LayerBackward& pass) {
  const int64_t width = call_.width;
  const Parameters wanted = gradients_of(call_);
  compute_hidden(layer, pass.x);
  if (pass.out) compute_output(layer, pass.x, pass.out);

  const Residual residual(call_, layer);
  for_rows([&](int64_t first, RowList rows) { residual.backward(update_.from(first), pass.gradient, rows); });
  write_bias_gradient(wanted.mix(layer).bias, update_);
  write_weight_gradient(wanted.mix(layer).weight, update_, update_density(call_, layer), hidden_,
                        sides_ * width);
  const auto gate = [hidden = hidden_, gradient = hidden_gradient_, rectified = call_.form != Form::official](
                        int64_t row, int64_t column) {
    float* target = gradient[row] + column;
    if (rectified) store(target, relu_gradient(load(hidden[row] + column), load(target)));
  };
  linear(hidden_gradient_, update_, update_density(call_, layer), parameters_.mix(layer).weight, width,
         sides_ * width, gate);

  if (pass.propagate && call_.batch.mask) scale_rows(pass.gradient, call_.batch.mask, rows_, width);
  for (int64_t side = 0; side < sides_; ++side) {
    const Matrix hidden_gradient = hidden_gradient_.from(0, side * width);
    const Conv1d conv = wanted.dilated(layer, side);
    write_bias_gradient(conv.bias, hidden_gradient);
    if (!transforms_) {
      write_weight_gradient(conv.weight, hidden_gradient, hidden_density(call_), windows_[side], window_);
    } else if (conv.weight) {
      convolution_.write_gradient(layer, side, hidden_gradient, conv.weight);
    }
    if (pass.propagate) propagate(layer, side, pass.gradient);
  }
}

// Replaces a side's windows with their gradient, and adds that to the frames that they came from.
void LayersByChannels::propagate(int64_t layer, int64_t side, Matrix gradient) const {
  const int64_t width = call_.width, taps = call_.kernel_size;
  const Matrix windows = windows_[side], hidden_gradient = hidden_gradient_.from(0, side * width);
  if (transforms_) return convolution_.propagate(layer, side, hidden_gradient, gradient);
  linear(windows, hidden_gradient, hidden_density(call_), parameters_.dilated(layer, side).weight, width,
         window_, [](int64_t, int64_t) {});
  for_taps(layer, side, gradient, [=](int64_t row, int64_t tap, float* read, Range channels) {
    for (int64_t channel = channels.begin; read && channel < channels.end; ++channel) {
      read[channel] += windows[row][channel * taps + tap];
    }
  });
}

}  // namespace fastdil::FASTDIL_ISA
