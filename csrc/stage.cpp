// A whole stage, forward or backward.
//
// Activation l is the input of layer l, and activation `depth` the features. One that is not saved lives in
// one of two spare buffers. For a later stage of MS-TCN with four layers, which saves three:
//
//     activation    0                   1          2          3          4
//     inference     spare 0             spare 1    spare 0    spare 1    spare 0
//     training      spare 0             saved 0    saved 1    saved 2    spare 0
//     backward      projected again     saved 0    saved 1    saved 2    rebuilt by layer 3's own pass
//
// Layers read and write only float32. Where activations are saved in bfloat16, the forward pass runs as in
// inference and rounds a copy of each, and the backward pass widens them into a third buffer.
#include "attention/layers.h"
#include "entries.h"
#include "layers/by_channels/layers.h"
#include "layers/by_frames/layers.h"
#include "layers/projections.h"

namespace fastdil::FASTDIL_ISA {
namespace {

template <class StageLayers>
class Stage {
 public:
  Stage(const StageCall& call, Arena& arena,
        Arena overlaid)  // the ends and the layers take turns on the same memory
      : call_(call),
        parameters_(parameters_of(call)),
        projections_(call, overlaid),
        layers_(call, arena, overlaid) {
    const auto take = [&](bool needed) { return take_activation(call, arena, needed); };
    // A result of the stage's width can hold an activation until it is written, from another buffer.
    const auto borrow = [&](const Tensor& result) {
      const bool fits =
          result.data && result.dtype == Dtype::float32 && call.width == activation_stride(call);
      return fits ? Matrix{static_cast<float*>(result.data), call.width} : take(true);
    };
    if (!call.is_backward && (call.saved.count == 0 || saves_copies())) {
      spare_[call.depth % 2] = take(true);
      spare_[1 - call.depth % 2] = borrow(call.features);
      return;
    }
    if (!call.is_backward) {
      spare_[0] = take(!is_saved(0) || !is_saved(call.depth));
      spare_[1] = take(rebuilds_last_input());
      return;
    }
    gradient_ = take(true);
    widened_ = take(saves_copies() && call.saved.count > 0);
    spare_[0] = call.project_in ? take(!is_saved(0) || rebuilds_features()) : borrow(call.x_gradient);
    spare_[1] = take(rebuilds_last_input() || (!is_saved(0) && rebuilds_features() && call.depth == 1));
  }

  // Both return false, with no result written, if the call needs the direct method instead.

  bool forward() {
    Matrix x = compute_first_activation();
    if (needs_direct()) return false;
    if (call_.saved.was_direct) *call_.saved.was_direct = call_.is_direct;
    for (int64_t layer = 0; layer < call_.depth; ++layer) {
      const Matrix out = home_of(layer + 1, spare_[x.data == spare_[0].data]);
      save_copy(layer, x);
      layers_.forward(layer, x, out);
      History(call_, layer).remember(x);
      x = out;
    }
    save_copy(call_.depth, x);
    if (call_.features.data) projections_.write(call_.features, x);
    if (call_.logits.data) {
      const Conv1d projection = parameters_.output_projection();
      projections_.outward(logits(), x, projection.weight.transposed(), projection.bias);
    }
    return true;
  }

  bool backward() {
    const Parameters wanted = gradients_of(call_);
    const auto wanted_before = [&](int64_t layer) {
      return call_.x_gradient.data || call_.attention.context_gradient.data ||
             is_any_wanted_before(call_, layer);
    };
    const bool has_logits = call_.logits.data != nullptr;
    if (has_logits) projections_.inward(gradient_, logits(), parameters_.output_projection().weight, kAbsent);
    if (call_.features.data) projections_.read(gradient_, call_.features, has_logits);
    if (needs_direct()) return false;

    for (int64_t layer = call_.depth - 1; layer >= 0; --layer) {
      const bool last = layer == call_.depth - 1, rebuild = last && rebuilds_features();
      const Matrix rebuilt = rebuild ? spare_[layer == 0 && !is_saved(0)] : Matrix{};
      if (rebuild || wanted_before(layer + 1)) {
        layers_.backward(
            layer,
            {.x = input_of(layer), .gradient = gradient_, .out = rebuilt, .propagate = wanted_before(layer)});
      }
      if (last && has_logits) {
        const Conv1d projection = wanted.output_projection();
        projections_.write_gradients({projection.weight, projection.bias, kAbsent}, logits(),
                                     is_saved(call_.depth) ? saved(call_.depth) : rebuilt);
      }
    }

    if (call_.project_in) {
      const Conv1d projection = wanted.input_projection();
      projections_.write_gradients({projection.weight.transposed(), kAbsent, projection.bias}, input(call_.x),
                                   gradient_);
    }
    if (call_.x_gradient.data && call_.project_in) {
      projections_.outward(input(call_.x_gradient), gradient_, parameters_.input_projection().weight,
                           kAbsent);
    } else if (call_.x_gradient.data) {
      projections_.write(call_.x_gradient, gradient_);
    }
    return true;
  }

 private:
  const View kAbsent{Matrix{}};

  // A causal stage mixes no frames to begin with, and must not let a later one change its rounding.
  bool needs_direct() const {
    if (call_.is_direct || call_.causal) return false;
    return (call_.is_backward && *call_.saved.was_direct != 0) ||
           projections_.magnitudes().are_extreme(call_.is_backward);
  }

  bool is_saved(int64_t activation) const {
    return activation >= call_.saved.first && activation < call_.saved.first + call_.saved.count;
  }

  bool saves_copies() const { return call_.saved.dtype != Dtype::float32; }

  View saved_at(int64_t activation) const {
    const View first{call_.saved.activations, call_.saved.dtype, activation_stride(call_)};
    return first.from((activation - call_.saved.first) * call_.batch.size * call_.batch.frames);
  }

  // Where a forward pass computes an activation.
  Matrix home_of(int64_t activation, Matrix spare) const {
    return is_saved(activation) && !saves_copies() ? as_matrix(saved_at(activation)) : spare;
  }

  void save_copy(int64_t activation, Matrix x) const {
    if (is_saved(activation) && saves_copies())
      convert_rows(call_.threads, saved_at(activation), x, call_.batch.rows);
  }

  // In a backward pass. It lasts until the next one is asked for.
  Matrix saved(int64_t activation) const {
    if (saves_copies()) convert_rows(call_.threads, widened_, saved_at(activation), call_.batch.rows);
    return home_of(activation, widened_);
  }

  bool rebuilds_last_input() const { return call_.depth > 1 && !is_saved(call_.depth - 1); }

  // In a backward pass.
  Matrix input_of(int64_t layer) {
    if (is_saved(layer)) return saved(layer);
    if (layer == 0) return compute_first_activation();
    layers_.forward(layer - 1, saved(layer - 1), spare_[1]);
    return spare_[1];
  }

  bool rebuilds_features() const {
    return call_.logits.data && !is_saved(call_.depth) && gradients_of(call_).output_projection().weight;
  }

  Outside input(const Tensor& tensor) const {
    return {tensor, call_.inputs, call_.softmax, call_.softmax ? &call_.x : nullptr};
  }
  Outside logits() const { return {call_.logits, call_.classes, true, nullptr}; }

  Matrix compute_first_activation() {
    const Matrix x = home_of(0, spare_[0]);
    if (call_.project_in) {
      const Conv1d projection = parameters_.input_projection();
      projections_.inward(x, input(call_.x), projection.weight.transposed(), projection.bias);
    } else {
      projections_.read(x, call_.x);
    }
    return x;
  }

  const StageCall& call_;
  const Parameters parameters_;
  Projections projections_;
  StageLayers layers_;
  Matrix spare_[2];  // for activations that are not saved
  Matrix gradient_, widened_;
};

template <class StageLayers>
int64_t run_with(const StageCall& call, void* workspace) {
  Arena arena(workspace);
  Stage<StageLayers> stage(call, arena, arena);
  if (workspace && !(call.is_backward ? stage.backward() : stage.forward())) return kNeedsDirect;
  return arena.bytes();
}

}  // namespace

int64_t run_stage(const StageCall& call, void* workspace) {
  if (call.form == Form::attention) return run_with<AttentionLayers>(call, workspace);
  return divides_channels(call) ? run_with<LayersByChannels>(call, workspace)
                                : run_with<LayersByFrames>(call, workspace);
}

const Kernels kKernels{run_stage, run_window, run_loss, run_program};

}  // namespace fastdil::FASTDIL_ISA
