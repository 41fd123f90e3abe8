#include "layers/residual.h"

namespace fastdil::FASTDIL_ISA {
namespace {

template <bool Value>
struct Flag {
  constexpr operator bool() const { return Value; }
};

// Calls body with the flags as constants, so that its loops are compiled without them.
template <class Body>
FASTDIL_INLINE void with_flags(const Body& body) {
  body();
}
template <class Body, class... Rest>
FASTDIL_INLINE void with_flags(const Body& body, bool flag, Rest... rest) {
  if (flag) return with_flags([&](auto... flags) { body(Flag<true>{}, flags...); }, rest...);
  with_flags([&](auto... flags) { body(Flag<false>{}, flags...); }, rest...);
}

}  // namespace

Residual::Residual(const StageCall& call, int64_t layer)
    : width_(call.width),
      words_(ceil_div(call.width, kWordChannels)),
      gated_(call.form == Form::official),
      training_(call.saved.gates || call.dropout[layer] > 0),
      mask_(call.batch.mask),
      gates_(call.saved.gates ? call.saved.gates + layer * call.batch.size * call.batch.frames * words_
                              : nullptr),
      dropout_(call.seed, layer, call.dropout[layer]) {}

// Both work on a copy of the members, which no store can alias and which so stays in registers.

void Residual::forward(Matrix out, Matrix x, Matrix update, const float* bias, RowList rows,
                       bool resumes) const {
  const auto run = [=, *this](auto second, auto gated, auto training) {
    const Vec scale = splat(dropout_.scale());
    for (int64_t index = 0; index < rows.count; ++index) {
      const int64_t row = rows.row[index];
      const Vec factor = splat(mask_ ? mask_[row] : 1);
      for (int64_t word = 0, first = 0; word < words_; ++word, first += kWordChannels) {
        const float *updates = update[index] + first, *inputs = x[row] + first, *biases = bias + first;
        float* outputs = out[row] + first;
        const uint64_t kept = training ? dropout_.kept(row * words_ + word) : 0;
        uint64_t open = 0;
        for_vectors(width_ - first, [&](int64_t bit) FASTDIL_INLINE_LAMBDA {
          Vec value = load(updates + bit) + load(biases + bit);
          if (second) value += load(outputs + bit);
          if (gated && training) open |= lane_bits(~(value <= 0)) << bit;
          if (gated) value = at_least(Vec{}, value);
          if (training) value *= where_bits(kept, bit, scale);
          store(outputs + bit, (load(inputs + bit) + value) * factor);
        });
        if (gated && training && gates_) gates_[row * words_ + word] = open;
      }
    }
  };
  with_flags(run, resumes, gated_, training_);
}

void Residual::backward(Matrix update, Matrix gradient, RowList rows) const {
  const auto run = [=, *this](auto gated) {
    for (int64_t index = 0; index < rows.count; ++index) {
      const int64_t row = rows.row[index];
      const Vec scale = splat(dropout_.scale() * (mask_ ? mask_[row] : 1));
      for (int64_t word = 0, first = 0; word < words_; ++word, first += kWordChannels) {
        const float* incoming = gradient[row] + first;
        float* updates = update[index] + first;
        const uint64_t kept = dropout_.kept(row * words_ + word),
                       open = gated ? gates_[row * words_ + word] : 0;
        for_vectors(width_ - first, [&](int64_t bit) FASTDIL_INLINE_LAMBDA {
          const Vec value = load(incoming + bit) * where_bits(kept, bit, scale);
          store(updates + bit, gated ? where_bits(open, bit, value) : value);
        });
      }
    }
  };
  with_flags(run, gated_);
}

}  // namespace fastdil::FASTDIL_ISA
