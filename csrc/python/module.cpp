// The Python module fastdil.backends._cpu. It takes raw addresses and checks nothing: see
// fastdil/backends/cpu.
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <sys/mman.h>

#include "python/dispatch.h"

namespace fastdil {
namespace {

void count_rows(Batch& batch) {
  batch.rows = batch.lengths ? 0 : batch.size * batch.frames;
  batch.longest = batch.lengths ? 0 : batch.frames;
  for (int64_t sequence = 0; batch.lengths && sequence < batch.size; ++sequence) {
    batch.rows += batch.lengths[sequence];
    if (batch.lengths[sequence] > batch.longest) batch.longest = batch.lengths[sequence];
  }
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
PyObject* run_without_gil(int64_t (*kernel)(const Call&, void*), const Call& call, void* workspace) {
  PyThreadState* state = PyEval_SaveThread();
  const bool finished = kernel(call, workspace) != kNeedsDirect;
  PyEval_RestoreThread(state);
  return PyBool_FromLong(finished);
}

// The workspace comes from torch, so that its profiler and its allocator's limits see it. That takes as long
// as a tiny call itself, whose workspace is therefore on the stack.
template <class Call>
PyObject* run_in_workspace(int64_t (*kernel)(const Call&, void*), const Call& call, PyObject* allocate) {
  const long long bytes = kernel(call, nullptr);
  alignas(64) char tiny[1 << 15];
  if (bytes <= static_cast<long long>(sizeof tiny)) {
    // At the end, where a sanitizer sees an overrun, and as NaN, so that a test sees a stray read.
    return run_without_gil(kernel, call, memset(tiny + sizeof tiny - bytes, 0xff, bytes));
  }
  PyObject* tensor = PyObject_CallFunction(allocate, "L", bytes);
  PyObject* address = tensor ? PyObject_CallMethod(tensor, "data_ptr", nullptr) : nullptr;
  void* workspace = address ? PyLong_AsVoidPtr(address) : nullptr;
  if (workspace) prefer_huge_pages(workspace, bytes);
  PyObject* finished = workspace ? run_without_gil(kernel, call, workspace) : nullptr;
  Py_XDECREF(address);
  Py_XDECREF(tensor);
  return finished;
}

// Takes the bytes of a Call, the rank of an instruction set, and a function from bytes to a new tensor.
// Returns False for kNeedsDirect.
template <class Call, int64_t (*Kernels::*entry)(const Call&, void*)>
PyObject* run(PyObject*, PyObject* arguments) {
  const char* fields;
  Py_ssize_t size;
  int rank;
  PyObject* allocate;
  if (!PyArg_ParseTuple(arguments, "y#iO", &fields, &size, &rank, &allocate)) return nullptr;
  if (size != sizeof(Call)) return PyErr_Format(PyExc_RuntimeError, "the C++ extension is out of date");
  Call call;
  memcpy(&call, fields, size);
  count_rows(call.batch);
  const auto kernel = usable_instruction_set(rank).kernels->*entry;
  return run_in_workspace(kernel, call, allocate);
}

PyObject* advise(PyObject*, PyObject* arguments) {
  unsigned long long address, bytes;
  if (!PyArg_ParseTuple(arguments, "KK", &address, &bytes)) return nullptr;
  prefer_huge_pages(reinterpret_cast<void*>(address), bytes);
  return Py_NewRef(Py_None);
}

PyObject* take_paths(PyObject*, PyObject*) {
  return PyLong_FromUnsignedLong(__atomic_exchange_n(&paths_taken, 0, __ATOMIC_RELAXED));
}

void free_kept(PyObject* capsule) {
  Kept* kept = static_cast<Kept*>(PyCapsule_GetPointer(capsule, nullptr));
  for (Kept::Block* next : kept->lists) {
    while (Kept::Block* block = next) {
      next = block->next;
      free(block);
    }
  }
  free(kept);
}

PyObject* new_kept(PyObject*, PyObject*) {
  void* kept = calloc(1, sizeof(Kept));
  if (!kept) return PyErr_NoMemory();
  return Py_BuildValue("NN", PyLong_FromVoidPtr(kept), PyCapsule_New(kept, nullptr, free_kept));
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
    {"stage", run<StageCall, &Kernels::stage>, METH_VARARGS, "Runs a stage, forward or backward."},
    {"window", run<WindowCall, &Kernels::window>, METH_VARARGS,
     "Runs windowed attention, forward or backward."},
    {"loss", run<LossCall, &Kernels::loss>, METH_VARARGS, "Runs the loss, forward or backward."},
    {"program", run<ProgramCall, &Kernels::program>, METH_VARARGS, "Runs a program, forward or backward."},
    {"prefer_huge_pages", advise, METH_VARARGS,
     "Advises the system about a buffer that is about to be filled."},
    {"take_paths", take_paths, METH_NOARGS, "The bits of the paths that have run since it was last called."},
    {"new_kept", new_kept, METH_NOARGS, "The address of an empty Kept, and the object that owns it."},
    {"instruction_sets", instruction_sets, METH_NOARGS, "The names of those that run here, best first."},
    {},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_cpu", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace fastdil

PyMODINIT_FUNC PyInit__cpu() { return PyModuleDef_Init(&fastdil::definition); }
