// The calls that the Python module makes on the kernels. This is plain data, with no functions, because
// it is the one header that code for different instruction sets has in common.
// fastdil/backends/cpu/structs.py has the same fields in the same order.
#pragma once

#include <stdint.h>

namespace fastdil {

enum class Dtype : int { float32, bfloat16, float16 };
// The kind of a stage's layers: MS-TCN's, the two forms of MS-TCN++'s dual layer, and ASFormer's.
enum class Form : int { residual, official, paper, attention };
enum class WindowForm : int { official, paper, block, whole };

// A (B,C,T) or (S,B,C,T) tensor, with strides in elements. `data` is null for one that is absent.
struct Tensor {
  void* data;
  Dtype dtype;
  int64_t stage_stride, batch_stride, channel_stride, frame_stride;
};

struct Batch {
  int64_t size, frames;
  const int64_t* lengths;  // (B,) or null
  const float* mask;       // (B,T) or null; never together with lengths
  int64_t rows, longest;   // the sum and the largest of the lengths, which module.cpp fills in
};

struct Threads {
  // torch_parallel_for
  int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, void (*body)(int64_t, int64_t, void*),
                          void* context);
  int64_t count;
};

// What a forward pass keeps for its backward pass. Activation l is the input of layer l.
struct Saved {
  float* was_direct;  // 1 or 0
  void* activations;  // (count, B*T, width rounded up to 16)
  Dtype dtype;        // of those
  int64_t first, count;
  uint64_t* gates;  // (depth, B*T, one bit a channel): what the official form's ReLU let through, or null
  // An attention stage has these too, for each layer.
  float* attended;     // (B*T, value width rounded up to 16): attention's result, after its ReLU
  float* statistics;   // (B, 2, width rounded up to 16): the norm's mean and scale
  float* normalisers;  // (B*T, 2): see attention/window.h
};

// What a causal stage that is fed in chunks keeps between them. Forward passes with zero padding only.
struct Past {
  float* rows;     // see history.h; null for a stage that sees whole sequences
  int64_t frames;  // in all the earlier chunks
};

// What calls have derived from a stage's parameters: see base/kept.h. Each block is from aligned_alloc.
struct Kept {
  struct alignas(64) Block {
    Block* next;
    uint64_t key;
  };
  Block* lists[61];
};

// A row of fastdil.spec.ParameterTable.
struct TableRow {
  int64_t outputs, inputs, taps;
  int64_t weight, bias;  // places in the list of parameters
  int64_t offset;        // in the flat gradient
};

// The rows of each role, layer after layer. A projection that the stage lacks has none.
struct ParameterTable {
  const TableRow *input, *dilated, *mix, *output;
  const TableRow *query, *key, *value, *merge;
};

// What fastdil.spec.AttentionStage adds to a stage of residual layers.
struct AttentionFields {
  WindowForm form;
  int64_t key_width, value_width;
  double alpha;
  Tensor context, context_gradient;
};

// The fields of fastdil.spec.Stage and StageCall.
struct StageCall {
  bool is_backward;
  bool is_direct;  // no method that mixes frames: see layers/magnitudes.h
  Form form;
  int64_t depth, kernel_size, anchor;
  bool causal, replicate, softmax, project_in, project_out;
  int64_t inputs, width, classes;
  const int64_t* dilations;
  const double* dropout;
  uint64_t seed;
  ParameterTable table;
  void* const* parameters;
  Dtype parameter_dtype;
  Batch batch;
  Tensor x;
  Tensor logits, features;  // the results in a forward pass, their gradients in a backward pass
  Saved saved;
  Past past;
  Kept* kept;           // null unless the parameters never change
  void* flat_gradient;  // of all parameters
  const bool* wanted;   // whether each parameter's is
  Tensor x_gradient;
  AttentionFields attention;
  Threads threads;
};

// The fields of fastdil.spec.Window and WindowCall.
struct WindowCall {
  bool is_backward;
  WindowForm form;
  int64_t size, reach, key_width, value_width;
  Batch batch;
  Tensor query, key, value, result;
  float* normalisers;
  Tensor incoming, query_gradient, key_gradient, value_gradient;
  Threads threads;
};

// The fields of fastdil.spec.Loss and LossCall.
struct LossCall {
  bool is_backward;
  double smoothing, tau;
  bool kl, detach_previous;
  int64_t ignore_index;
  int64_t stages, classes;
  Batch batch;
  Tensor logits;
  const int64_t* target;  // (B,T) or null
  const float* weight;    // (K,) or null
  float* scales;          // the factors on the cross-entropy's sum and on the smoothing term's
  float* loss;            // the result in a forward pass, its gradient in a backward pass
  Tensor gradient;
  Threads threads;
};

// What a step of a program computes, from its sources a, b, c and d. See fastdil/program.py.
// clang-format off
enum class StepKind : int {
  read, write,          // one of the call's inputs, or a to one of its outputs
  convolve,             // conv(a) + bias + b
  convolve_back,        // the transposed convolution of a, plus b. With the input c, the weight's gradient too
  add,                  // a + b
  narrow, widen,        // a, to bfloat16 and back
  signs,                // one bit a channel: whether a ReLU lets a through
  rectify,              // a where it is positive, and elsewhere a * factor
  rectify_gradient,     // the same, with the signs b
  gelu, gelu_gradient,  // of a; a times the derivative at b
  draw, draw_channels,  // one bit a channel: whether dropout keeps it, in this frame or in the whole sequence
  drop,                 // a / (1 - factor) where the bits b are set, and elsewhere a * 0
  statistics,           // for each sequence, the mean of a and the inverse of its deviation
  means,                // for each sequence, the means of a and of a*b
  normalise,            // a, by the statistics b
  normalise_gradient,   // of its input, from that of its output a, the output b, the statistics c and means d
  // Attention over the taps of a centred filter. Tap j of frame t is frame t + (j - taps/2) * dilation.
  dots,                 // for each tap, a times b at that tap
  softmax,              // of a * factor, over the taps
  softmax_gradient,     // of its input, from that of its output a and the output b
  blend,                // the sum over the taps of a's weight times b at that tap
  spread,               // the transpose of that
};
// clang-format on

// Where a value lives: in a task's cache, in the workspace, or in what is saved for the backward pass.
// It has a row for each frame of a block, for each frame of the batch, or two for each sequence.
enum class Home : int { block, rows, sequences, saved_rows, saved_sequences, nowhere };
constexpr int kHomes = 5;

struct Place {
  Home home;
  int64_t width, stride;
  int64_t offset;  // the sum of the strides of the values before it in its home
};

// A fastdil.program.Step, with the places that fastdil/backends/cpu/schedule.py has chosen.
struct Step {
  StepKind kind;
  bool starts_pass;
  Place result, sources[4];
  int64_t number;  // its place in the program
  int64_t tensor, bias, first_input, all_inputs, taps, dilation, padding;
  double factor;
};

// Either pass of a program.
struct ProgramCall {
  bool is_backward;
  int64_t count;
  const Step* steps;
  int64_t strides[kHomes];  // the sum for each home
  uint64_t seed;
  void* const* parameters;
  void* const* gradients;  // of each parameter; null where it is not wanted
  Dtype parameter_dtype;
  Batch batch;
  const Tensor *inputs, *outputs;
  float* saved;  // a cache line whose first float is Saved::was_direct, and then the saved homes; or null
  Kept* kept;
  Threads threads;
};

// The special ways of computing, so that a test can prove which one it checked. Each sets its bit as it runs.
enum class Path : int {
  direct,
  f2_3,
  f4_3,
  f6_3,
  f4_5,  // as in winograd.h
  by_channels,
  wide,
  folded,
  shared_anchor,
  sparse,
  sparse_backward,
  unpacked,
  in_place,
  kept,
  bfloat16
};
extern uint32_t paths_taken;

// What a stage returns, with nothing written, if it has to be called again with `is_direct`.
constexpr int64_t kNeedsDirect = -1;

// Each returns the bytes of workspace that the call needs, and does no more if `workspace` is null.
struct Kernels {
  int64_t (*stage)(const StageCall& call, void* workspace);
  int64_t (*window)(const WindowCall& call, void* workspace);
  int64_t (*loss)(const LossCall& call, void* workspace);
  int64_t (*program)(const ProgramCall& call, void* workspace);
};

}  // namespace fastdil
