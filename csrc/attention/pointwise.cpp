#include "attention/pointwise.h"

namespace fastdil::FASTDIL_ISA {
namespace {

// Calls body(one of `all`, its row of the table) on each that is a parameter.
template <class Body>
void for_parameters(const StageCall& call, int64_t layer, const Pointwises& all, const Body& body) {
  body(all.query, call.table.query[layer]);
  body(all.key, call.table.key[layer]);
  body(all.value, call.table.value[layer]);
  body(all.merge, call.table.merge[layer]);
  body(all.mix, call.table.mix[layer]);
}

// Calls body(one of `all`) on each that frames go through.
template <class Body>
void for_applied(const Pointwises& all, const Body& body) {
  body(all.query), body(all.key), body(all.value), body(all.mix), body(all.folded);
}

}  // namespace

void Pointwise::apply(Matrix to, Operand from, int64_t rows, Prefetcher& prefetcher) const {
  for (int64_t row = 0; row < rows; ++row) copy_row(to[row], bias(), outputs);
  multiply(to, from, paired(weight), {rows, outputs, inputs}, true, prefetcher);
}

void Pointwise::add_gradient(Matrix from, double density, Matrix incoming, int64_t rows,
                             Prefetcher& prefetcher) const {
  multiply_thinned(weight, Left(from, true), density, incoming, {inputs, outputs, rows}, true, prefetcher);
  add_rows(bias(), incoming, rows, outputs);
}

Pointwises::Pointwises(const StageCall& call, bool with_transposed, Arena& arena)
    : query(call.width, call.attention.key_width, with_transposed, arena),
      key(call.width, call.attention.key_width, with_transposed, arena),
      value(call.width, call.attention.value_width, with_transposed, arena),
      mix(call.width, call.width, with_transposed, arena),
      folded(call.attention.value_width, call.width, with_transposed, arena),
      merge(call.attention.value_width, call.width, with_transposed, arena) {}

void Pointwises::load(const StageCall& call, int64_t layer) const {
  for_parameters(call, layer, *this, [&](const Pointwise& one, const TableRow& row) {
    const Conv1d conv = parameters_of(call).at(row);
    copy(one.weight, conv.weight.transposed(), one.inputs, one.outputs);
    copy(one.weight.from(one.inputs), conv.bias, 1, one.outputs);
    if (call.is_backward) copy(one.transposed, conv.weight, one.outputs, one.inputs);
  });
  scale_matrix(merge.weight, call.attention.alpha, merge.inputs + 1, call.width);
  multiply(folded.weight, merge.weight, mix.weight, {merge.inputs + 1, call.width, call.width});
  if (call.is_backward) copy(folded.transposed, View(folded.weight).transposed(), call.width, folded.inputs);
  for_applied(*this, [&](const Pointwise& one) {
    pair_in_place(one.weight, one.inputs, one.outputs);
    if (call.is_backward) pair_in_place(one.transposed, one.outputs, one.inputs);
  });
}

void Pointwises::clear() const {
  for_applied(*this, [](const Pointwise& one) { fill_zero(one.weight, one.inputs + 1, one.outputs); });
}

void Pointwises::write_gradients(const StageCall& call, int64_t layer, const Pointwises& weights,
                                 int64_t spacing, int64_t tasks) const {
  const int64_t width = call.width, rows = merge.inputs + 1;
  parallel(call.threads, Split(call.threads, width + 1, 1, tasks * 3 * width * kWorkPerCopy),
           [&](int64_t, Range share) {
             for_applied(*this, [&](const Pointwise& one) {
               // The last task takes whatever rows there are beyond the width.
               const int64_t end = share.end > width ? one.inputs + 1 : min(share.end, one.inputs + 1);
               if (share.begin < end)
                 sum_tasks(one.weight.from(share.begin), spacing, tasks, end - share.begin, one.outputs);
             });
           });
  // The chain rule through folded = merge mix.
  parallel(call.threads, Split(call.threads, width, kPanelColumns, 2 * rows * width),
           [&](int64_t, Range columns) {
             const auto part = [&](Matrix matrix) { return matrix.from(0, columns.begin); };
             multiply(part(merge.weight), folded.weight, paired(part(weights.mix.transposed)),
                      {rows, columns.size(), width});
             scale_matrix(part(merge.weight), call.attention.alpha, rows, columns.size());
             multiply(part(mix.weight), Left(weights.merge.weight, true), part(folded.weight),
                      {width, columns.size(), rows}, true);
           });
  for_parameters(call, layer, *this, [&](const Pointwise& one, const TableRow& row) {
    const Conv1d wanted = gradients_of(call).at(row);
    if (wanted.weight) copy(wanted.weight, View(one.weight).transposed(), one.outputs, one.inputs);
    if (wanted.bias) copy(wanted.bias, one.weight.from(one.inputs), 1, one.outputs);
  });
}

}  // namespace fastdil::FASTDIL_ISA
