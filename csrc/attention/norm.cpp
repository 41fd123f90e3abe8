#include "attention/norm.h"

namespace fastdil::FASTDIL_ISA {
namespace {

constexpr double kEpsilon = 1e-5;

}  // namespace

SequenceSums::SequenceSums(const Batch& batch, const Split& split, int64_t width, Arena& arena)
    : batch_(batch),
      split_(split),
      width_(width),
      stride_(round_up(width, kLineFloats)),
      sums_(reinterpret_cast<double*>(arena.floats((split.tasks + batch.size) * 4 * stride_))) {}

void SequenceSums::add(int64_t task, const Piece& piece, Matrix a, Matrix b) const {
  constexpr int kDoubles = kLanes / 2, kVectors = kLineFloats / kDoubles;
  typedef float Narrow __attribute__((vector_size(4 * kDoubles), aligned(4)));
  typedef double Wide __attribute__((vector_size(8 * kDoubles), aligned(8)));
  const auto widened = [](const float* from) {
    return __builtin_convertvector(*reinterpret_cast<const Narrow*>(from), Wide);
  };
  const bool resumes = !piece.is_first && piece.span.frame > 0;
  for (int64_t column = 0; column < width_; column += kLineFloats) {
    Wide sums[kVectors] = {}, products[kVectors] = {};
    for (int64_t row = 0; row < piece.span.count; ++row) {
      FASTDIL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Wide value = widened(a[row] + column + v * kDoubles);
        sums[v] += value;
        products[v] += value * widened(b[row] + column + v * kDoubles);
      }
    }
    Wide* const own = reinterpret_cast<Wide*>(sums_of(task, piece.span.sequence) + column);
    FASTDIL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      Wide &sum = own[v], &product = own[stride_ / kDoubles + v];
      sum = resumes ? sum + sums[v] : sums[v];
      product = resumes ? product + products[v] : products[v];
    }
  }
}

// Calls body(sequence, channel, the mean of a, the mean of a*b). It overwrites the sums.
template <class Body>
void SequenceSums::for_means(const Body& body) const {
  for (int64_t task = 0; task < split_.tasks; ++task) {
    for_spans(batch_, split_[task], batch_.rows, [&](const Span& span) {
      span.for_runs([&](const Run& run) {
        double* sums = sums_of(task, run.sequence);
        for (int64_t index = 0; run.frame > 0 && index < 2 * stride_; ++index)
          sums[index] += sums_of(task - 1, run.sequence)[index];
        const int64_t length = length_of(batch_, run.sequence);
        for (int64_t channel = 0; run.frame + run.count == length && channel < width_; ++channel) {
          body(run.sequence, channel, sums[channel] / length, sums[stride_ + channel] / length);
        }
      });
    });
  }
}

void SequenceSums::write_means(SequenceRows means) const {
  for_means([&](int64_t sequence, int64_t channel, double first, double second) {
    means.first(sequence)[channel] = first;
    means.second(sequence)[channel] = second;
  });
}

void SequenceSums::write_statistics(SequenceRows statistics) const {
  for_means([&](int64_t sequence, int64_t channel, double mean, double mean_square) {
    const double variance = mean_square - mean * mean;
    statistics.first(sequence)[channel] = mean;
    statistics.second(sequence)[channel] = 1 / __builtin_sqrt((variance < 0 ? 0 : variance) + kEpsilon);
  });
}

void normalise(Operand to, Matrix hidden, SequenceRows statistics, const Piece& piece, int64_t width) {
  const float *mean = statistics.first(piece.span.sequence), *scale = statistics.second(piece.span.sequence);
  for (int64_t row = 0; row < piece.span.count; ++row) {
    for (int64_t column = 0; column < width; column += kLanes) {
      to.from(row).write(column, (load(hidden[row] + column) - load(mean + column)) * load(scale + column));
    }
  }
}

void normalise_backward(Matrix gradient, Matrix bypass, Matrix hidden, SequenceRows statistics,
                        SequenceRows means, const Piece& piece, int64_t width) {
  const int64_t sequence = piece.span.sequence;
  const float *mean = statistics.first(sequence), *scale = statistics.second(sequence);
  const float *offset = means.first(sequence), *slope = means.second(sequence);
  for (int64_t row = 0; row < piece.span.count; ++row) {
    for (int64_t column = 0; column < width; column += kLanes) {
      const Vec value = load(hidden[row] + column), factor = load(scale + column);
      const Vec normed = (value - load(mean + column)) * factor;
      const Vec centred =
          load(gradient[row] + column) - load(offset + column) - normed * load(slope + column);
      store(gradient[row] + column, relu_gradient(value, centred * factor + load(bypass[row] + column)));
    }
  }
}

}  // namespace fastdil::FASTDIL_ISA
