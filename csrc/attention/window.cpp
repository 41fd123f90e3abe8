#include "attention/window.h"

namespace fastdil::FASTDIL_ISA {
namespace {

constexpr float kLog2E = 1.44269504f, kNoScore = -3e38f;

// The scores of this many keys fill most of the L1 cache.
constexpr int64_t kChunkKeys = 96;
// The softmax works on a cache line of queries at a time. Shorter blocks are grouped into tiles of that many.
constexpr int kLineVectors = kLineFloats / kLanes;

// The keys that a query includes, then one that it may see but exclude. Some may lie outside the sequence.
struct Places {
  int64_t begin, included_end, end;
  int64_t next_query;  // the first whose places differ
};

Places places_of(Window window, int64_t frame, int64_t length) {
  const int64_t size = window.size, half = window.form == WindowForm::block ? window.reach : size / 2;
  if (window.form == WindowForm::whole) return {0, length, length, length};
  if (window.form == WindowForm::paper)
    return {frame - half, frame - half + size, frame - half + size, frame + 1};
  const int64_t block = frame - frame % size, begin = block - half, end = block + size + half;
  return {begin, window.form == WindowForm::block ? end : min(end, begin + 2 * size - 1), end, block + size};
}

// A tile multiplies every query by every key of any of them, so where windows differ it must be short.
int64_t tile_queries(Window window, const Places& places, int64_t frame) {
  if (window.form == WindowForm::paper) return window.size >= 256 ? 64 : window.size >= 64 ? 32 : kLineFloats;
  return window.size < kLineFloats && window.form != WindowForm::whole ? kLineFloats
                                                                       : places.next_query - frame;
}

// Calls body(keys) on chunks of about equal size.
template <class Body>
void for_chunks(Range keys, const Body& body) {
  for_pieces(keys, round_up(ceil_div(keys.size(), ceil_div(keys.size(), kChunkKeys)), kTileRows), body);
}

FASTDIL_INLINE Ints load_ints(const int32_t* from) {
  return reinterpret_cast<Ints>(load(reinterpret_cast<const float*>(from)));
}

// What one key is to a vector of queries. Weights are relative to that of an included key with no mask.
struct PlainKey {
  FASTDIL_INLINE Vec score(Vec value) const { return value; }
  FASTDIL_INLINE Vec weighted(Vec value) const { return value; }
  FASTDIL_INLINE Vec included(Vec value) const { return value; }
};

struct EdgeKey {
  Vec mask, weight;

  // Selections, because a key that a query does not see may be NaN.
  FASTDIL_INLINE Vec score(Vec value) const { return weight == 0 ? splat(kNoScore) : value; }
  FASTDIL_INLINE Vec weighted(Vec value) const { return weight == 0 ? Vec{} : value * weight; }
  FASTDIL_INLINE Vec included(Vec value) const { return weight == 0 ? Vec{} : value * mask; }
};

}  // namespace

KeyGradients::KeyGradients(const Batch& batch, const Split& split, AttentionWidths widths,
                           int64_t longest_reach, Arena& arena)
    : split_(&split), widths_(widths) {
  const int64_t rows =
      min(batch.rows, ceil_div(batch.rows, split.tasks) + 2 * split.granule + 2 * longest_reach);
  keys_ = arena.matrices(split.tasks, rows, widths.key);
  values_ = arena.matrices(split.tasks, rows, widths.value);
}

Range KeyGradients::rows_of(int64_t task, int64_t reach) const {
  const Range queries = (*split_)[task];
  return {max(0, queries.begin - reach), min(split_->items, queries.end + reach)};
}

KeyGradients::Own KeyGradients::cleared(int64_t task, int64_t reach) const {
  const Range rows = rows_of(task, reach);
  fill_zero(keys_[task], rows.size(), widths_.key);
  fill_zero(values_[task], rows.size(), widths_.value);
  return {keys_[task], values_[task], rows.begin};
}

void KeyGradients::collect(Matrix keys, Matrix values, Range rows, int64_t reach) const {
  fill_zero(keys, rows.size(), widths_.key);
  fill_zero(values, rows.size(), widths_.value);
  for (int64_t task = 0; task < split_->tasks; ++task) {
    const Range own = rows_of(task, reach), both{max(own.begin, rows.begin), min(own.end, rows.end)};
    if (both.size() <= 0) continue;
    const int64_t to = both.begin - rows.begin, from = both.begin - own.begin;
    add_matrix(keys.from(to), keys_[task].from(from), both.size(), widths_.key);
    add_matrix(values.from(to), values_[task].from(from), both.size(), widths_.value);
  }
}

WindowAttention::WindowAttention(const Batch& batch, Window window, AttentionWidths widths,
                                 const AttentionInputs& inputs, bool is_backward, Arena& arena)
    : batch_(batch),
      window_(window),
      widths_(widths),
      inputs_(inputs),
      scale_(1 / __builtin_sqrt(widths.key)),
      epsilon_(window.form == WindowForm::paper ? 0 : kExcludedWeight),
      // One more line in each row spreads a column over the sets of the cache.
      queries_(arena.matrix(widths.key, kQueries + 1)),
      incoming_(arena.matrix(is_backward * widths.value, kQueries + 1)),
      results_(arena.matrix(is_backward * widths.value, kQueries + 1)),
      scores_(arena.matrix(kChunkKeys, kQueries + 1)),
      gradients_(arena.matrix(is_backward * kChunkKeys, kQueries + 1)) {}

WindowAttention::Tile WindowAttention::plan_tile(const Piece& piece, int64_t offset, int64_t queries) {
  const int64_t frame = piece.span.frame + offset, first_row = piece.span.row - piece.span.frame;
  const auto inside = [&](int64_t place) { return clamp(place, 0, piece.length); };
  Places places = places_of(window_, frame, piece.length);
  const int64_t origin = inside(places.begin), plain_end = inside(places.included_end);
  // Spare lanes repeat the last query.
  for (int64_t query = 0, end; query < round_up(queries, kLineFloats); query = end) {
    if (query > 0) places = places_of(window_, frame + query, piece.length);
    end = places.next_query - frame < queries ? places.next_query - frame : round_up(queries, kLineFloats);
    for (int64_t lane = query; lane < end; ++lane) {
      begin_[lane] = inside(places.begin) - origin;
      included_end_[lane] = inside(places.included_end) - origin;
      end_[lane] = inside(places.end) - origin;
      outside_[lane] = (places.end - places.begin) - (inside(places.end) - inside(places.begin));
    }
  }
  Range plain{first_row + inside(places.begin), first_row + max(plain_end, inside(places.begin))};
  int32_t masked = 0;
  for (int64_t row = plain.begin; batch_.mask && row < plain.end; ++row) masked |= batch_.mask[row] != 1;
  if (masked) plain.end = plain.begin;
  return {
      offset, piece.span.row + offset, queries, {first_row + origin, first_row + inside(places.end)}, plain};
}

// Calls body(tile) on all of a piece's queries. A product takes zero times a row that a query does not see,
// so queries with different windows share a tile only if is_finite(tile) vouches for those rows.
template <class IsFinite, class Body>
void WindowAttention::for_tiles(const Piece& piece, const IsFinite& is_finite, const Body& body) {
  for (int64_t offset = 0; offset < piece.span.count;) {
    const int64_t frame = piece.span.frame + offset, rest = piece.span.count - offset;
    const Places places = places_of(window_, frame, piece.length);
    const int64_t alike = min(rest, places.next_query - frame);
    Tile tile = plan_tile(piece, offset, min(rest, tile_queries(window_, places, frame)));
    if (tile.queries > alike && !is_finite(tile)) tile = plan_tile(piece, offset, alike);
    body(tile);
    offset += tile.queries;
  }
}

// Calls body(its row of the chunk, v, a PlainKey or an EdgeKey) for vector v of the line of queries at
// `column`.
template <class Body>
FASTDIL_INLINE void WindowAttention::for_keys(const Tile& tile, Range keys, int64_t column,
                                              const Body& body) const {
  const float* const mask = batch_.mask;
  const float epsilon = epsilon_, unit = 1 / (1 + epsilon);
  const auto edges = [&](int64_t begin, int64_t end) FASTDIL_INLINE_LAMBDA {
    for (int64_t row = begin; row < end; ++row) {
      const Ints place = Ints{} + static_cast<int32_t>(row - tile.keys.begin);
      const Vec factor = splat(mask ? mask[row] : 1);
      FASTDIL_UNROLL
      for (int v = 0; v < kLineVectors; ++v) {
        const int64_t first = column + v * kLanes;
        const Ints seen = (place >= load_ints(begin_ + first)) & (place < load_ints(end_ + first));
        const Vec included = place < load_ints(included_end_ + first) ? factor : Vec{};
        body(row - keys.begin, v, EdgeKey{included, seen ? (included + epsilon) * unit : Vec{}});
      }
    }
  };
  const int64_t begin = clamp(tile.plain.begin, keys.begin, keys.end),
                end = clamp(tile.plain.end, begin, keys.end);
  edges(keys.begin, begin);
#pragma GCC unroll 2
  for (int64_t row = begin - keys.begin; row < end - keys.begin; ++row) {
    FASTDIL_UNROLL
    for (int v = 0; v < kLineVectors; ++v) body(row, v, PlainKey{});
  }
  edges(end, keys.end);
}

void WindowAttention::load_columns(Matrix to, Matrix rows, int64_t count, int64_t width, float factor) const {
  copy(to, View(rows).transposed(), width, count);
  scale_matrix(to, factor, width, count);
}

// One step of the running softmax: turns a chunk of scores into the factors on its values.
void WindowAttention::exponentiate(const Tile& tile, Range keys) {
  for (int64_t column = 0; column < tile.queries; column += kLineFloats) {
    const Matrix scores = scores_.from(0, column);
    Vec peak[kLineVectors], total[kLineVectors] = {};
    FASTDIL_UNROLL
    for (int v = 0; v < kLineVectors; ++v) peak[v] = load(peak_ + column + v * kLanes);
    // A NaN that this loses still reaches the total.
    for_keys(tile, keys, column, [&](int64_t row, int v, auto key) FASTDIL_INLINE_LAMBDA {
      peak[v] = at_least(key.score(load(scores[row] + v * kLanes)), peak[v]);
    });
    for_keys(tile, keys, column, [&](int64_t row, int v, auto key) FASTDIL_INLINE_LAMBDA {
      const Vec power = key.weighted(exp2_nonpositive(load(scores[row] + v * kLanes) - peak[v]));
      total[v] += power;
      store(scores[row] + v * kLanes, key.included(power));
    });
    FASTDIL_UNROLL
    for (int v = 0; v < kLineVectors; ++v) {
      const int64_t first = column + v * kLanes;
      const Vec factor = exp2_nonpositive(load(peak_ + first) - peak[v]);
      store(factor_ + first, factor);
      store(peak_ + first, peak[v]);
      store(total_ + first, load(total_ + first) * factor + total[v]);
    }
  }
}

void WindowAttention::pass_through(Matrix to, Matrix from, const Piece& piece) const {
  copy(to, from, piece.span.count, widths_.value);
  if (batch_.mask) scale_rows(to, batch_.mask + piece.span.row, piece.span.count, widths_.value);
}

void WindowAttention::forward(const Piece& piece, Matrix result, float* normalisers, Prefetcher& prefetcher) {
  if (window_.sees_only_itself()) return pass_through(result, inputs_.values.from(piece.span.row), piece);
  const auto has_finite_values = [&](const Tile& tile) {
    return is_finite(inputs_.values.from(tile.keys.begin), tile.keys.size(), widths_.value);
  };
  for_tiles(piece, has_finite_values, [&](const Tile& tile) {
    const Matrix out = result.from(tile.offset);
    load_columns(queries_, inputs_.queries.from(tile.row), tile.queries, widths_.key, scale_ * kLog2E);
    for (int64_t column = 0; column < round_up(tile.queries, kLineFloats); column += kLanes) {
      const Vec outside = load(outside_ + column) * (epsilon_ / (1 + epsilon_));  // their scores are 0
      store(total_ + column, outside);
      store(peak_ + column, outside > 0 ? Vec{} : splat(kNoScore));
    }
    for_chunks(tile.keys, [&](Range keys) {
      const bool resumes = keys.begin > tile.keys.begin;
      multiply(scores_, inputs_.keys.from(keys.begin), queries_, {keys.size(), tile.queries, widths_.key},
               false, prefetcher);
      exponentiate(tile, keys);
      if (resumes) scale_rows(out, factor_, tile.queries, widths_.value);
      multiply(out, transposed(scores_), inputs_.values.from(keys.begin),
               {tile.queries, widths_.value, keys.size()}, resumes, prefetcher);
    });
    for (int64_t column = 0; column < tile.queries; column += kLanes) {
      const Vec total = load(total_ + column);
      store(total_ + column, total == 0 ? Vec{} : 1 / total);
    }
    scale_rows(out, total_, tile.queries, widths_.value);
    for (int64_t query = 0; normalisers && query < tile.queries; ++query) {
      normalisers[2 * (tile.row + query)] = peak_[query];
      normalisers[2 * (tile.row + query) + 1] = total_[query];
    }
  });
}

// Turns a chunk of scores into the factors on its values, and those factors' gradients into the scores'.
void WindowAttention::differentiate(const Tile& tile, Range keys) {
  for (int64_t column = 0; column < tile.queries; column += kLineFloats) {
    const Matrix scores = scores_.from(0, column), gradients = gradients_.from(0, column);
    Vec peak[kLineVectors], inverse[kLineVectors], mean[kLineVectors];
    FASTDIL_UNROLL
    for (int v = 0; v < kLineVectors; ++v) {
      const int64_t first = column + v * kLanes;
      peak[v] = load(peak_ + first), inverse[v] = load(total_ + first), mean[v] = load(factor_ + first);
    }
    for_keys(tile, keys, column, [&](int64_t row, int v, auto key) FASTDIL_INLINE_LAMBDA {
      float *score = scores[row] + v * kLanes, *gradient = gradients[row] + v * kLanes;
      const Vec share = exp2_nonpositive(load(score) - peak[v]) * inverse[v];
      store(score, key.included(key.weighted(share)));
      store(gradient, key.weighted(share * (key.included(load(gradient)) - mean[v])));
    });
  }
}

void WindowAttention::backward(const Piece& piece, const Backward& pass, Prefetcher& prefetcher) {
  const auto sums_from = [&](Matrix sums, int64_t row) { return sums.from(row - pass.sums.first); };
  if (window_.sees_only_itself()) {
    fill_zero(pass.query_gradient, piece.span.count, widths_.key);
    return pass_through(sums_from(pass.sums.values, piece.span.row), pass.incoming, piece);
  }
  const auto has_finite_rows = [&](const Tile& tile) {
    return is_finite(inputs_.keys.from(tile.keys.begin), tile.keys.size(), widths_.key) &&
           is_finite(inputs_.queries.from(tile.row), tile.queries, widths_.key) &&
           is_finite(pass.incoming.from(tile.offset), tile.queries, widths_.value);
  };
  for_tiles(piece, has_finite_rows, [&](const Tile& tile) {
    const int64_t count = tile.queries;
    const Matrix queries = inputs_.queries.from(tile.row), incoming = pass.incoming.from(tile.offset);
    // The scale goes into the incoming gradient's columns, and so into the scores' gradients.
    load_columns(incoming_, incoming, count, widths_.value, scale_);
    load_columns(queries_, queries, count, widths_.key, scale_ * kLog2E);
    for (int64_t query = 0; query < count; ++query) {
      peak_[query] = pass.normalisers[2 * (tile.row + query)];
      total_[query] = pass.normalisers[2 * (tile.row + query) + 1];
    }
    // Summed in the products' order, so that it cancels exactly for a query that sees one key.
    copy(results_, View(pass.result.from(tile.offset)).transposed(), widths_.value, count);
    for (int64_t column = 0; column < count; column += kLanes) {
      Vec sum{};
      for (int64_t row = 0; row < widths_.value; ++row)
        sum += load(results_[row] + column) * as_operand(load(incoming_[row] + column));
      store(factor_ + column, sum);
    }
    for_chunks(tile.keys, [&](Range keys) {
      const int64_t seen = keys.size();
      multiply(scores_, inputs_.keys.from(keys.begin), queries_, {seen, count, widths_.key}, false,
               prefetcher);
      multiply(gradients_, inputs_.values.from(keys.begin), incoming_, {seen, count, widths_.value}, false,
               prefetcher);
      differentiate(tile, keys);
      multiply(sums_from(pass.sums.values, keys.begin), scores_, incoming, {seen, widths_.value, count}, true,
               prefetcher);
      multiply(sums_from(pass.sums.keys, keys.begin), gradients_, queries, {seen, widths_.key, count}, true,
               prefetcher);
      multiply(pass.query_gradient.from(tile.offset), transposed(gradients_), inputs_.keys.from(keys.begin),
               {count, widths_.key, seen}, keys.begin > tile.keys.begin, prefetcher);
    });
  });
}

}  // namespace fastdil::FASTDIL_ISA
