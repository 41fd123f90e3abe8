#include "layers/by_channels/wide_convolution.h"

namespace fastdil::FASTDIL_ISA {
namespace {

// A chunk's terms are 256 KB with F(6,3), and those of a chunk of the gradient fill whole register tiles.
constexpr int64_t kChunkRows = 128, kChunkColumns = 64, kGradientRows = 96;
static_assert(kChunkColumns <= kChunkRows && kGradientRows <= kChunkRows);

// `rows` as one matrix for each term or point, from the tile `first` on.
Matrices by_term(Matrix rows, int64_t tiles, int64_t first = 0) {
  return {rows[first], rows.stride, (tiles | 1) * rows.stride};  // odd, to spread the terms over the cache
}

}  // namespace

bool WideConvolution::suits(const StageCall& call) { return call.batch.rows >= 32 && !call.replicate; }

WideConvolution::WideConvolution(const StageCall& call, Arena& arena) : call_(call) {
  const int64_t sides = convs_per_layer(call), backward = call.is_backward;
  if (!suits(call)) return;
  for (int64_t index = 0; index < call.depth * sides; ++index) {
    const Convolution convolution = Convolution::plan(call, index / sides, index % sides);
    const int64_t tiles = convolution.count_tiles(call.batch);
    most_terms_ = max(most_terms_, convolution.terms());
    most_rows_ = max(most_rows_, convolution.terms() * (tiles | 1));
  }
  terms_[0] = arena.matrix(most_rows_, words_in(call.width));
  terms_[1] = backward && sides == 2 ? arena.matrix(most_rows_, words_in(call.width)) : terms_[0];
  points_ = arena.matrix(backward * most_rows_, words_in(call.width));
  Arena measured(nullptr);
  lay_out_scratch(measured);
  tasks_ = TaskArenas(arena, min(call.threads.count, ceil_div(call.width, kPanelColumns)), measured);
  zeros_ = arena.floats(call.width);
}

WideConvolution::Scratch WideConvolution::lay_out_scratch(Arena& arena) const {
  const int64_t taps = call_.kernel_size, rows = min(call_.width, kChunkRows);
  return {.plain = arena.matrix(rows * taps, rows),
          .flipped = arena.matrix(rows * taps, kChunkColumns),
          .filter = Packed(arena, most_terms_, rows, kChunkColumns),
          .sums = arena.matrix(max(most_rows_, most_terms_ * (kGradientRows | 1)), kChunkColumns)};
}

// Calls body(block, its first tile) on blocks of these tiles.
template <class Body>
void WideConvolution::for_blocks(const Convolution& convolution, Range tiles, const Body& body) const {
  TileCursor cursor(convolution, call_.batch);
  Block block;
  for_pieces(tiles, kMaxBlockFrames / convolution.outputs, [&](Range piece) {
    cursor.fill(block, piece);
    body(block, piece.begin);
  });
}

template <class Body>
void WideConvolution::for_blocks_in_parallel(const Convolution& convolution, const Body& body) const {
  fill_zero({zeros_, 0}, 1, call_.width);
  const int64_t work = convolution.terms() * call_.width * kWorkPerCopy;
  parallel(call_.threads, Split(call_.threads, convolution.count_tiles(call_.batch), 1, work),
           [&](int64_t, Range tiles) { for_blocks(convolution, tiles, body); });
}

// Calls body(scratch, columns) on chunks of the width, in parallel.
template <class Body>
void WideConvolution::for_column_chunks(const Body& body) const {
  const Split split(call_.threads, call_.width, kPanelColumns, call_.batch.rows * call_.width);
  Dealer dealer(split, kChunkColumns, Sharing::helped);
  parallel(call_.threads, split, [&](int64_t task, Range) {
    Arena arena = tasks_[task];
    const Scratch scratch = lay_out_scratch(arena);
    for (Range columns; (columns = dealer.take(task)).size() > 0;) body(scratch, columns);
  });
}

// Fills scratch.filter with the chunk that takes these rows, or channels read, to these columns.
void WideConvolution::load_filter(const Scratch& scratch, const Convolution& convolution, View weight,
                                  Range rows, Range columns) const {
  const FilterLayout layout{call_.width, call_.kernel_size};
  const Range inputs = convolution.is_transposed ? columns : rows,
              outputs = convolution.is_transposed ? rows : columns;
  copy(scratch.plain, weight.from(outputs.begin, inputs.begin * call_.kernel_size).transposed(),
       inputs.size() * call_.kernel_size, outputs.size());
  Taps taps = layout.taps(scratch.plain);
  if (convolution.is_transposed) {
    taps = transpose_taps(layout.taps(scratch.flipped), taps, rows.size(), columns.size(), convolution);
  }
  transform_filter(scratch.filter, taps, {0, rows.size()}, {0, columns.size()}, convolution);
}

// Calls writer_for(row)(column, value) for every vector of the convolution of `x`.
template <class WriterFor>
void WideConvolution::convolve(const Convolution& convolution, int64_t layer, int64_t side, Matrix x,
                               const WriterFor& writer_for) const {
  const int64_t tiles = convolution.count_tiles(call_.batch);
  const History history(call_, layer);
  note(Path::wide);
  for_blocks_in_parallel(convolution, [&](const Block& block, int64_t first) {
    transform_inputs(by_term(terms_[side], tiles, first), x, history, zeros_, convolution, block);
  });

  const View weight = parameters_of(call_).dilated(layer, side).weight;
  const Matrices terms = by_term(terms_[side], tiles);
  for_column_chunks([&](const Scratch& scratch, Range columns) {
    const Matrices points = by_term(scratch.sums, tiles);
    Prefetcher prefetcher;
    for_pieces({0, call_.width}, kChunkRows, [&](Range rows) {
      load_filter(scratch, convolution, weight, rows, columns);
      for (int64_t term = 0; term < convolution.terms(); ++term) {
        prefetcher.restart();
        const bool last = term + 1 == convolution.terms();
        const Operand next =
            rounded(terms[last ? 0 : term + 1]).from(0, last ? rows.end % call_.width : rows.begin);
        prefetcher.add(next.stored, tiles, words_in(rows.size()));
        multiply(points[term % convolution.points], rounded(terms[term]).from(0, rows.begin),
                 scratch.filter[term], {tiles, columns.size(), rows.size()},
                 rows.begin > 0 || term >= convolution.points, prefetcher);
      }
    });
    for_blocks(convolution, {0, tiles}, [&](const Block& block, int64_t first) {
      transform_outputs(by_term(scratch.sums, tiles, first), columns.size(), convolution, block,
                        {0, block.tiles}, [&](int64_t output) {
                          return [write = writer_for(block.row[output]), offset = columns.begin](
                                     int64_t column, Vec value) { write(offset + column, value); };
                        });
    });
  });
}

void WideConvolution::forward(int64_t layer, int64_t side, Matrix x, const float* bias, Matrix hidden) const {
  convolve(
      Convolution::plan(call_, layer, side), layer, side, x,
      [=, floor = hidden_floor(call_)](int64_t row) { return hidden_writer(hidden.from(row), bias, floor); });
}

void WideConvolution::propagate(int64_t layer, int64_t side, Matrix hidden_gradient, Matrix gradient) const {
  convolve(Convolution::plan(call_, layer, side).transposed(), layer, side, hidden_gradient,
           [=](int64_t row) {
             return [target = gradient[row]](int64_t column, Vec value) { add_to(target + column, value); };
           });
}

void WideConvolution::write_gradient(int64_t layer, int64_t side, Matrix hidden_gradient,
                                     View weight_gradient) const {
  const Convolution convolution = Convolution::plan(call_, layer, side);
  const int64_t tiles = convolution.count_tiles(call_.batch), taps = call_.kernel_size;
  for_blocks_in_parallel(convolution, [&](const Block& block, int64_t first) {
    transform_output_gradients(by_term(points_, tiles, first), hidden_gradient, block.row, zeros_,
                               convolution, block);
  });

  const Matrices terms = by_term(terms_[side], tiles), points = by_term(points_, tiles);
  for_column_chunks([&](const Scratch& scratch, Range outputs) {
    const Matrices sums = by_term(scratch.sums, kGradientRows);
    for_pieces({0, call_.width}, kGradientRows, [&](Range inputs) {
      for (int64_t term = 0; term < convolution.terms(); ++term) {
        multiply(sums[term], transposed(rounded(terms[term]).from(0, inputs.begin)),
                 rounded(points[term % convolution.points]).from(0, outputs.begin),
                 {inputs.size(), outputs.size(), tiles});
      }
      transform_filter_gradient(FilterLayout{call_.width, taps}.taps(scratch.plain), sums, inputs.size(),
                                outputs.size(), convolution);
      copy(weight_gradient.from(outputs.begin, inputs.begin * taps), View(scratch.plain).transposed(),
           outputs.size(), inputs.size() * taps);
    });
  });
}

}  // namespace fastdil::FASTDIL_ISA
