// Each loop here is short, and works on a block that is in the cache. Lambdas copy what they use, so that no
// store can alias it.
#include "attention/norm.h"
#include "base/bfloat16.h"
#include "base/dropout.h"
#include "program/operands.h"

namespace fastdil::FASTDIL_ISA {
namespace {

constexpr float kLog2E = 1.44269504f;

struct Frame {
  int64_t index;  // in the block
  int64_t sequence, frame, length;

  // The taps that lie inside the sequence.
  Range inside(int64_t taps, int64_t dilation) const {
    Range live{0, taps};
    while (frame + (live.begin - taps / 2) * dilation < 0) ++live.begin;
    while (frame + (live.end - 1 - taps / 2) * dilation >= length) --live.end;
    return live;
  }
};

template <class Body>
__attribute__((noinline)) void for_frames(const Operands& o, const Body body) {
  for (int64_t number = 0, index = 0; number < o.block.tiles; ++number) {
    const Block::Tile tile = o.block.tile[number];
    for (int64_t i = 0; i < tile.outputs; ++i)
      body(Frame{index++, tile.sequence, tile.frame + i * o.spacing, tile.length});
  }
}

// result = function(a, b)
template <class Function>
__attribute__((noinline)) void map(const Operands& o, const Function function) {
  const Rows result = o.result, a = o.a, b = o.b ? o.b : o.a;
  for (int64_t index = 0, count = o.block.frames; index < count; ++index) {
    float *to = result[index], *first = a[index], *second = b[index];
    for (int64_t word = 0; word < a.width; word += kWordChannels) {
      for_vectors(a.width - word, [&](int64_t bit) FASTDIL_INLINE_LAMBDA {
        store(to + word + bit, function(load(first + word + bit), load(second + word + bit)));
      });
    }
  }
}

FASTDIL_INLINE uint64_t* words_at(float* row) { return reinterpret_cast<uint64_t*>(row); }

// result = function(a, a word of b, the first of its bits)
template <class Function>
__attribute__((noinline)) void map_with_bits(const Operands& o, const Function function) {
  const Rows result = o.result, a = o.a, b = o.b;
  for (int64_t index = 0, count = o.block.frames; index < count; ++index) {
    float *to = result[index], *from = a[index];
    for (int64_t first = 0; first < a.width; first += kWordChannels) {
      const uint64_t word = words_at(b[index])[first / kWordChannels];
      for_vectors(a.width - first, [&](int64_t bit) FASTDIL_INLINE_LAMBDA {
        store(to + first + bit, function(load(from + first + bit), word, bit));
      });
    }
  }
}

void write_signs(const Operands& o) {
  const Rows result = o.result, a = o.a;
  for (int64_t index = 0; index < o.block.frames; ++index) {
    for (int64_t first = 0; first < a.width; first += kWordChannels) {
      uint64_t word = 0;
      for_vectors(a.width - first, [&](int64_t bit) FASTDIL_INLINE_LAMBDA {
        word |= lane_bits(~(load(a[index] + first + bit) <= 0)) << bit;
      });
      words_at(result[index])[first / kWordChannels] = word & low_bits(a.width - first);
    }
  }
}

struct Normal {
  Vec density, below;  // the standard normal distribution at x, and its integral up to x
};

// Abramowitz and Stegun's formula 26.2.17, whose error is under 7.5e-8.
FASTDIL_INLINE Normal normal_at(Vec x) {
  const Vec size = reinterpret_cast<Vec>(reinterpret_cast<Ints>(x) & 0x7fffffff);
  const Vec density = exp2_nonpositive(x * x * (-kLog2E / 2)) * 0.39894228f, t = 1 / (size * 0.2316419f + 1);
  const Vec series = (((t * 1.330274429f - 1.821255978f) * t + 1.781477937f) * t - 0.356563782f) * t;
  const Vec tail = (series + 0.31938153f) * t * density;
  return {density, x < 0 ? tail : 1 - tail};
}

// The padding of a row may hold anything.
FASTDIL_INLINE float dot(const float* a, const float* b, int64_t width) {
  const int64_t last = (width - 1) / kLanes * kLanes;
  Vec sum = lane_indices() < static_cast<int32_t>(width - last) ? load(a + last) * load(b + last) : Vec{};
  for (int64_t column = 0; column < last; column += kLanes) sum += load(a + column) * load(b + column);
  return sum_lanes(sum);
}

// A tap outside the sequence has a score of 0, and only a tiny share of the denominator: see Window in
// fastdil/spec.py.
FASTDIL_INLINE void softmax_of_taps(float* to, const float* scores, int64_t taps, Range inside, float scale) {
  float peak = scores[0], total = 0;
  for (int64_t tap = 1; tap < taps; ++tap) peak = scores[tap] > peak ? scores[tap] : peak;
  for (int64_t first = 0; first < taps; first += kLanes) {
    const Ints tap = lane_indices() + static_cast<int32_t>(first);
    const Ints is_inside =
        (tap >= static_cast<int32_t>(inside.begin)) & (tap < static_cast<int32_t>(inside.end));
    const Vec power = exp2_nonpositive((load(scores + first) - peak) * (scale * kLog2E));
    const Vec outside = tap < static_cast<int32_t>(taps) ? power * kExcludedWeight : Vec{};
    total += sum_lanes((is_inside ? power : Vec{}) + outside);
    store(to + first, is_inside ? power * (1 + kExcludedWeight) : Vec{});
  }
  for (int64_t first = 0; first < taps; first += kLanes) store(to + first, load(to + first) * (1 / total));
}

// to = the sum over `taps` of weights[tap * weight_step] * rows[tap]
FASTDIL_INLINE void sum_taps(float* to, const float* weights, int64_t weight_step, Matrix rows, Range taps,
                             int64_t width) {
  for (int64_t column = 0; column < width; column += kLineFloats) {
    Vec sums[kLineFloats / kLanes] = {};
    for (int64_t tap = taps.begin; tap < taps.end; ++tap) {
      for (int v = 0; v < kLineFloats / kLanes; ++v)
        sums[v] += weights[tap * weight_step] * load(rows[tap] + column + v * kLanes);
    }
    for (int v = 0; v < kLineFloats / kLanes; ++v) store(to + column + v * kLanes, sums[v]);
  }
}

}  // namespace

void run_step(const ProgramCall& call, const Step& step, const Operands& o) {
  const Rows result = o.result, a = o.a, b = o.b, c = o.c, d = o.d;
  const int64_t width = result.width, taps = step.taps, dilation = min(step.dilation, call.batch.frames);
  const float factor = step.factor;
  const Dropout dropout(call.seed, step.number, step.factor);
  const Span span{&call.batch, o.block.row[0], o.block.frames, o.block.tile[0].sequence,
                  o.block.tile[0].frame};
  const auto at_taps = [=](const Rows& rows, Frame at) {
    return Matrix{rows.from(at.index, -(taps / 2) * dilation).data, dilation * rows.matrix.stride};
  };
  switch (step.kind) {
    case StepKind::read:
      return read_rows(result.from(0), call.inputs[step.tensor], width, span);
    case StepKind::write:
      return write_rows(call.outputs[step.tensor], a.from(0), width, span);
    case StepKind::add:
      return map(o, [](Vec x, Vec y) { return x + y; });
    case StepKind::narrow:
      return for_frames(o, [=](Frame at) {
        float *to = result[at.index], *from = a[at.index];
        for (int64_t column = 0; column < width; column += kLanes)
          store_bfloat16(to, column, load(from + column));
      });
    case StepKind::widen:
      return for_frames(o, [=](Frame at) {
        float *to = result[at.index], *from = a[at.index];
        for (int64_t column = 0; column < width; column += kLanes)
          store(to + column, load_bfloat16(from, column));
      });
    case StepKind::signs:
      return write_signs(o);
    case StepKind::rectify:
      if (factor == 0) return map(o, [](Vec x, Vec) { return at_least(Vec{}, x); });
      return map(o, [=](Vec x, Vec) { return x > 0 ? x : x * factor; });
    case StepKind::rectify_gradient:
      if (factor == 0)
        return map_with_bits(o, [](Vec x, uint64_t word, int64_t bit) { return where_bits(word, bit, x); });
      return map_with_bits(o, [=](Vec x, uint64_t word, int64_t bit) {
        return where_bits(word, bit, x) + where_bits(~word, bit, x * factor);
      });
    case StepKind::gelu:
      return map(o, [](Vec x, Vec) { return x * normal_at(x).below; });
    case StepKind::gelu_gradient:
      return map(o, [](Vec incoming, Vec x) {
        const Normal normal = normal_at(x);
        return incoming * (normal.below + x * normal.density);
      });
    case StepKind::draw:
    case StepKind::draw_channels:
      return for_frames(o, [=, &o, by_frame = step.kind == StepKind::draw](Frame at) {
        const int64_t words = ceil_div(width, kWordChannels),
                      row = by_frame ? o.block.row[at.index] : at.sequence;
        for (int64_t word = 0; word < words; ++word)
          words_at(result[at.index])[word] = dropout.kept(row * words + word);
      });
    case StepKind::drop:
      return map_with_bits(o, [scale = splat(dropout.scale())](Vec x, uint64_t word, int64_t bit) {
        return x * where_bits(word, bit, scale);
      });
    case StepKind::normalise:
      return for_frames(o, [=](Frame at) {
        const SequenceRows statistics{b.matrix};
        const float *x = a[at.index], *mean = statistics.first(at.sequence),
                    *scale = statistics.second(at.sequence);
        float* to = result[at.index];
        for (int64_t i = 0; i < width; i += kLanes)
          store(to + i, (load(x + i) - load(mean + i)) * load(scale + i));
      });
    case StepKind::normalise_gradient:
      return for_frames(o, [=](Frame at) {
        const SequenceRows statistics{c.matrix}, means{d.matrix};
        const float *offset = means.first(at.sequence), *slope = means.second(at.sequence);
        const float *incoming = a[at.index], *normed = b[at.index], *scale = statistics.second(at.sequence);
        float* to = result[at.index];
        for (int64_t i = 0; i < width; i += kLanes) {
          const Vec centred = load(incoming + i) - load(offset + i) - load(normed + i) * load(slope + i);
          store(to + i, centred * load(scale + i));
        }
      });
    case StepKind::dots:
      return for_frames(o, [=](Frame at) {
        const Range inside = at.inside(taps, dilation);
        for (int64_t tap = 0; tap < taps; ++tap)
          result[at.index][tap] = inside.holds(tap) ? dot(a[at.index], at_taps(b, at)[tap], a.width) : 0;
      });
    case StepKind::softmax:
      return for_frames(o, [=](Frame at) {
        softmax_of_taps(result[at.index], a[at.index], taps, at.inside(taps, dilation), factor);
      });
    case StepKind::softmax_gradient:
      return for_frames(o, [=](Frame at) {
        const float *incoming = a[at.index], *shares = b[at.index], mean = dot(incoming, shares, taps);
        for (int64_t i = 0; i < taps; i += kLanes)
          store(result[at.index] + i, (load(incoming + i) - mean) * load(shares + i) * factor);
      });
    case StepKind::blend:
      return for_frames(o, [=](Frame at) {
        sum_taps(result[at.index], a[at.index], 1, at_taps(b, at), at.inside(taps, dilation), width);
      });
    case StepKind::spread:  // the frame at tap j sees this one at tap taps-1-j
      return for_frames(o, [=](Frame at) {
        const Matrix weights = at_taps(a, at).from(0, taps - 1);
        sum_taps(result[at.index], weights.data, weights.stride - 1, at_taps(b, at),
                 at.inside(taps, dilation), width);
      });
    default:
      return;
  }
}

}  // namespace fastdil::FASTDIL_ISA
