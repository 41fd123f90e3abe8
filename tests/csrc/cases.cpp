// Runs seeded cases on the best instruction set, with no Python, for slow_processors.py to compare.
// Prints the set's name, then a line for each result: its name and its values.
#include <cmath>
#include <cstdio>
#include <random>
#include <string>
#include <vector>

#include "python/dispatch.h"

namespace fastdil {
namespace {

using Floats = std::vector<float>;

constexpr int64_t kBatch = 2, kInputs = 70, kClasses = 19;

std::mt19937 generator(1);

Floats draw(int64_t count, float scale) {
  Floats values(count);
  for (float& value : values) value = scale * (static_cast<float>(generator() % 4096) / 2048 - 1);
  return values;
}

void print(const std::string& name, const Floats& values) {
  printf("%s", name.c_str());
  for (float value : values) printf(" %.9g", value);
  printf("\n");
}

Tensor tensor(Floats& values, int64_t channels, int64_t frames) {
  return {values.data(), Dtype::float32, 0, channels * frames, frames, 1};
}

int32_t in_turn(int64_t begin, int64_t end, int64_t, void (*body)(int64_t, int64_t, void*), void* context) {
  body(begin, end, context);
  return 0;
}

template <class Call>
void run(int64_t (*kernel)(const Call&, void*), Call call) {
  call.threads = {in_turn, 3};
  Floats workspace(kernel(call, nullptr) / sizeof(float), NAN);
  kernel(call, workspace.data());
}

// A stage of two layers and its loss, forward and backward.
void run_case(const Kernels& kernels, const std::string& name, StageCall stage, int64_t frames) {
  const int64_t width = stage.width, rows = kBatch * frames;
  const int64_t sides = stage.form == Form::official || stage.form == Form::paper ? 2 : 1;
  const int64_t dilations[] = {1, frames / 4, frames / 2, 2}, lengths[] = {frames, frames - 3};
  const double dropout[] = {0.5, 0.3};

  std::vector<Floats> parameters;
  std::vector<TableRow> input, dilated, mix, output, query, key, value, merge;
  int64_t size = 0;
  const auto add_conv = [&](std::vector<TableRow>& role, int64_t outputs, int64_t inputs, int64_t taps = 1) {
    const int64_t place = parameters.size();
    role.push_back({outputs, inputs, taps, place, place + 1, size});
    parameters.push_back(draw(outputs * inputs * taps, 1 / std::sqrt(static_cast<float>(inputs * taps))));
    parameters.push_back(draw(outputs, 1));
    size += outputs * (inputs * taps + 1);
  };
  add_conv(input, width, kInputs);
  for (int layer = 0; layer < 2; ++layer) {
    for (int side = 0; side < sides; ++side) add_conv(dilated, width, width, stage.kernel_size);
    if (const AttentionFields& attention = stage.attention; stage.form == Form::attention) {
      add_conv(query, attention.key_width, width);
      add_conv(key, attention.key_width, width);
      add_conv(value, attention.value_width, width);
      add_conv(merge, width, attention.value_width);
    }
    add_conv(mix, width, sides * width);
  }
  add_conv(output, kClasses, width);
  Floats gradients(size);
  const std::vector<char> wanted(parameters.size(), true);
  std::vector<void*> parameter_list;
  for (Floats& values : parameters) parameter_list.push_back(values.data());

  Floats x = draw(rows * kInputs, 3), x_gradient = x, logits(rows * kClasses), logit_gradient = logits;
  Floats activations(2 * rows * (width + 15));
  std::vector<uint64_t> gates(2 * rows * (width + 63) / 64);
  stage.depth = 2;
  stage.anchor = stage.causal ? stage.kernel_size - 1 : stage.kernel_size / 2;
  stage.project_in = stage.project_out = true;
  stage.inputs = kInputs;
  stage.classes = kClasses;
  stage.dilations = dilations;
  stage.dropout = dropout;
  stage.table = {input.data(), dilated.data(), mix.data(),   output.data(),
                 query.data(), key.data(),     value.data(), merge.data()};
  stage.parameters = parameter_list.data();
  stage.batch = {kBatch, frames, lengths, nullptr, rows - 3, frames};
  stage.x = tensor(x, kInputs, frames);
  stage.logits = tensor(logits, kClasses, frames);
  float was_direct;
  stage.saved = {&was_direct,
                 activations.data(),
                 Dtype::float32,
                 1,
                 sides,
                 stage.form == Form::official ? gates.data() : nullptr,
                 {},
                 {},
                 {}};
  Floats attended = activations, statistics = activations, normalisers = activations;
  if (stage.form == Form::attention) {
    stage.saved = {&was_direct,     activations.data(), Dtype::float32,    1, 2, nullptr,
                   attended.data(), statistics.data(),  normalisers.data()};
  }
  run(kernels.stage, stage);

  std::vector<int64_t> target(rows);
  for (int64_t& label : target) label = generator() % kClasses;
  float scales[2], total;
  LossCall loss{false,        0.15,          4,       stage.causal, true,   -100, 1, kClasses, stage.batch,
                stage.logits, target.data(), nullptr, scales,       &total, {},   {}};
  run(kernels.loss, loss);
  stage.is_backward = loss.is_backward = true;
  stage.logits = loss.gradient = tensor(logit_gradient, kClasses, frames);
  run(kernels.loss, loss);

  stage.flat_gradient = gradients.data();
  stage.wanted = reinterpret_cast<const bool*>(wanted.data());
  stage.x_gradient = tensor(x_gradient, kInputs, frames);
  run(kernels.stage, stage);

  print(name + "/logits", logits);
  print(name + "/loss", {total});
  print(name + "/x", x_gradient);
  for (size_t index = 0, first = 0; index < parameters.size(); index += 2) {
    const size_t count =
        parameters[index].size() + parameters[index + 1].size();  // a key's bias alone is all noise
    print(name + "/" + std::to_string(index), {&gradients[first], &gradients[first] + count});
    first += count;
  }
}

}  // namespace
}  // namespace fastdil

int main() {
  using namespace fastdil;
  const InstructionSet best = usable_instruction_set(0);
  puts(best.name);
  const struct {
    int64_t width, frames, kernel_size;
    bool causal, replicate, softmax;
  } shapes[] = {{32, 300, 3, false, false, false}, {21, 200, 5, false, true, true},
                {16, 150, 3, true, false, true},   {100, 160, 3, false, false, false},
                {64, 200, 3, false, false, false}, {160, 40, 3, false, false, false},
                {67, 8, 3, false, true, false}};
  for (Form form : {Form::residual, Form::official, Form::paper}) {
    for (const auto& shape : shapes) {
      StageCall stage{};
      stage.form = form;
      stage.width = shape.width;
      stage.kernel_size = shape.kernel_size;
      stage.causal = shape.causal;
      stage.replicate = shape.replicate;
      stage.softmax = shape.softmax;
      const std::string name = std::to_string(static_cast<int>(form)) + "/" + std::to_string(shape.width);
      run_case(*best.kernels, name, stage, shape.frames);
    }
  }
  for (WindowForm form : {WindowForm::official, WindowForm::paper, WindowForm::block, WindowForm::whole}) {
    StageCall stage{};
    stage.form = Form::attention;
    stage.width = 37;
    stage.kernel_size = 3;
    stage.attention = {form, 18, 21, 0.7, {}, {}};
    run_case(*best.kernels, "attention/" + std::to_string(static_cast<int>(form)), stage, 260);
  }
}
