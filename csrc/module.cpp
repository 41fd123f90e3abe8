// The Python module fastdil.backends._cpu. It takes raw addresses and checks nothing: see cpu.py beside it.
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <sys/mman.h>

#include "dispatch.h"

namespace fastdil {
namespace {

// Converters for PyArg_ParseTuple's "O&".

int to_address(PyObject* object, void* out) {
  void* address = PyLong_AsVoidPtr(object);
  memcpy(out, &address, sizeof address);
  return address || !PyErr_Occurred();
}

// Bytes that hold an array, or None.
int to_array(PyObject* object, void* out) {
  const char* data = object == Py_None ? nullptr : PyBytes_AsString(object);
  memcpy(out, &data, sizeof data);
  return data || object == Py_None;
}

int to_bool(PyObject* object, void* out) {
  const int truth = PyObject_IsTrue(object);
  *static_cast<bool*>(out) = truth > 0;
  return truth >= 0;
}

// (address, dtype, (stage, batch, channel and frame strides)), or None.
int to_tensor(PyObject* object, void* out) {
  Tensor& tensor = *static_cast<Tensor*>(out) = {};
  return object == Py_None ||
         PyArg_ParseTuple(object, "O&i(LLLL)", to_address, &tensor.data, &tensor.dtype, &tensor.stage_stride,
                          &tensor.batch_stride, &tensor.channel_stride, &tensor.frame_stride);
}

int to_batch(PyObject* object, void* out) {
  Batch& batch = *static_cast<Batch*>(out);
  if (!PyArg_ParseTuple(object, "LLO&O&", &batch.size, &batch.frames, to_address, &batch.lengths, to_address,
                        &batch.mask))
    return 0;
  batch.rows = batch.lengths ? 0 : batch.size * batch.frames;
  batch.longest = batch.lengths ? 0 : batch.frames;
  for (int64_t sequence = 0; batch.lengths && sequence < batch.size; ++sequence) {
    batch.rows += batch.lengths[sequence];
    if (batch.lengths[sequence] > batch.longest) batch.longest = batch.lengths[sequence];
  }
  return 1;
}

struct Runtime {
  int rank;  // of the instruction set
  Threads threads;
  PyObject* allocate;  // takes a number of bytes, and returns a tensor
};

int to_runtime(PyObject* object, void* out) {
  Runtime& runtime = *static_cast<Runtime*>(out);
  return PyArg_ParseTuple(object, "iO&LO", &runtime.rank, to_address, &runtime.threads.parallel_for,
                          &runtime.threads.count, &runtime.allocate);
}

// A large buffer is often fresh from the system, and takes 512 times fewer faults in huge pages.
void prefer_huge_pages([[maybe_unused]] void* buffer, [[maybe_unused]] int64_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t address = reinterpret_cast<uintptr_t>(buffer);
  const uintptr_t begin = (address + kHugePage - 1) & -kHugePage, end = (address + bytes) & -kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

template <class Call>
void run_without_gil(int64_t (*kernel)(const Call&, void*), const Call& call, void* workspace) {
  PyThreadState* state = PyEval_SaveThread();
  kernel(call, workspace);
  PyEval_RestoreThread(state);
}

// The workspace comes from torch, so that its profiler and its allocator's limits see it. That takes as long
// as a tiny call itself, whose workspace is therefore on the stack.
template <class Call>
PyObject* run(int64_t (*Kernels::*entry)(const Call&, void*), Call& call, const Runtime& runtime) {
  const auto kernel = usable_instruction_set(runtime.rank).kernels->*entry;
  call.threads = runtime.threads;
  const long long bytes = kernel(call, nullptr);
  alignas(64) char tiny[1 << 15];
  if (bytes <= static_cast<long long>(sizeof tiny)) {
    // At the end, where a sanitizer sees an overrun, and as NaN, so that a test sees a stray read.
    run_without_gil(kernel, call, memset(tiny + sizeof tiny - bytes, 0xff, bytes));
    return Py_NewRef(Py_None);
  }
  PyObject* tensor = PyObject_CallFunction(runtime.allocate, "L", bytes);
  PyObject* address = tensor ? PyObject_CallMethod(tensor, "data_ptr", nullptr) : nullptr;
  void* workspace = nullptr;
  const bool allocated = address && to_address(address, &workspace);
  if (allocated) {
    prefer_huge_pages(workspace, bytes);
    run_without_gil(kernel, call, workspace);
  }
  Py_XDECREF(address);
  Py_XDECREF(tensor);
  return allocated ? Py_NewRef(Py_None) : nullptr;
}

PyObject* stage(PyObject*, PyObject* arguments) {
  Runtime runtime;
  StageCall call;
  // clang-format off
  if (!PyArg_ParseTuple(arguments, "O&" "(iLLL)" "(O&O&O&O&O&)" "(LLL)" "(O&O&K)" "(O&i)" "O&" "O&O&O&" "(O&LLO&)" "(O&L)" "O&O&",
      to_runtime, &runtime,
      &call.form, &call.depth, &call.kernel_size, &call.anchor,
      to_bool, &call.causal, to_bool, &call.replicate, to_bool, &call.softmax,
      to_bool, &call.project_in, to_bool, &call.project_out,
      &call.inputs, &call.width, &call.classes,
      to_array, &call.dilations, to_array, &call.dropout, &call.seed,
      to_array, &call.parameters, &call.parameter_dtype,
      to_batch, &call.batch,
      to_tensor, &call.x, to_tensor, &call.logits, to_tensor, &call.features,
      to_address, &call.saved.activations, &call.saved.first, &call.saved.count, to_address, &call.saved.gates,
      to_address, &call.past.rows, &call.past.frames,
      to_array, &call.parameter_gradients, to_tensor, &call.x_gradient)) return nullptr;
  // clang-format on
  return run(&Kernels::stage, call, runtime);
}

PyObject* loss(PyObject*, PyObject* arguments) {
  Runtime runtime;
  LossCall call;
  // clang-format off
  if (!PyArg_ParseTuple(arguments, "O&" "(ddO&O&L)" "(LL)" "O&" "O&O&O&" "O&O&O&",
      to_runtime, &runtime,
      &call.smoothing, &call.tau, to_bool, &call.kl, to_bool, &call.detach_previous, &call.ignore_index,
      &call.stages, &call.classes,
      to_batch, &call.batch,
      to_tensor, &call.logits, to_address, &call.target, to_address, &call.weight,
      to_address, &call.scales, to_address, &call.loss, to_tensor, &call.gradient)) return nullptr;
  // clang-format on
  return run(&Kernels::loss, call, runtime);
}

PyObject* advise(PyObject*, PyObject* arguments) {
  void* buffer;
  long long bytes;
  if (!PyArg_ParseTuple(arguments, "O&L", to_address, &buffer, &bytes)) return nullptr;
  prefer_huge_pages(buffer, bytes);
  return Py_NewRef(Py_None);
}

PyObject* instruction_sets(PyObject*, PyObject*) {
  int count = 0;
  while (usable_instruction_set(count).name) ++count;
  PyObject* names = PyTuple_New(count);
  for (int rank = 0; names && rank < count; ++rank) {
    PyObject* name = PyUnicode_FromString(usable_instruction_set(rank).name);
    if (!name || PyTuple_SetItem(names, rank, name) < 0) Py_CLEAR(names);
  }
  return names;
}

PyMethodDef methods[] = {
    {"stage", stage, METH_VARARGS, "Runs a stage, forward or backward."},
    {"loss", loss, METH_VARARGS, "Runs the loss, forward or backward."},
    {"prefer_huge_pages", advise, METH_VARARGS,
     "Advises the system about a buffer that is about to be filled."},
    {"instruction_sets", instruction_sets, METH_NOARGS, "The names of those that run here, best first."},
    {},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_cpu", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace fastdil

PyMODINIT_FUNC PyInit__cpu() { return PyModuleDef_Init(&fastdil::definition); }
