// fast_trainer._cuda: launches the kernels. It has its own static CUDA runtime, which
// shares each device's primary context, and so its memory and streams, with torch's.
#include <Python.h>
#include <cuda_runtime.h>

#include <algorithm>

#include "cuda/kernels.h"

namespace ft::device {
namespace {

constexpr int kBlockThreads = 256;
constexpr int64_t kMostBlocks = 1 << 20;

template <class Element>
__global__ void for_each(Element element, int64_t count) {
  const int64_t stride = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += stride) element(i);
}

struct Launcher {
  int64_t count;
  cudaStream_t stream;

  template <class Element>
  void operator()(const Element& element) const {
    const auto blocks = static_cast<unsigned>(std::min((count + kBlockThreads - 1) / kBlockThreads, kMostBlocks));
    for_each<<<blocks, kBlockThreads, 0, stream>>>(element, count);
  }
};

const char* text_of(cudaError_t error) { return error == cudaSuccess ? nullptr : cudaGetErrorString(error); }

const char* launch(KernelId id, const void* kernel, int64_t count, int device, void* stream) {
  if (const char* error = text_of(cudaSetDevice(device))) return error;
  // An empty grid is an error.
  if (count > 0) visit_kernel(id, kernel, Launcher{count, static_cast<cudaStream_t>(stream)});
  return text_of(cudaGetLastError());
}

const char* allocate_pinned(void** memory, size_t bytes, int device) {
  if (const char* error = text_of(cudaSetDevice(device))) return error;
  return text_of(cudaHostAlloc(memory, std::max<size_t>(bytes, 1), cudaHostAllocPortable | cudaHostAllocMapped));
}

void free_pinned(void* memory) { cudaFreeHost(memory); }

Runtime runtime{launch, allocate_pinned, free_pinned};
PyModuleDef definition{PyModuleDef_HEAD_INIT, "fast_trainer._cuda", nullptr, -1};

}  // namespace
}  // namespace ft::device

PyMODINIT_FUNC PyInit__cuda() {
  PyObject* module = PyModule_Create(&ft::device::definition);
  PyObject* capsule = PyCapsule_New(&ft::device::runtime, ft::device::kRuntimeName, nullptr);
  if (module && PyModule_AddObjectRef(module, "runtime", capsule) < 0) Py_CLEAR(module);
  Py_XDECREF(capsule);
  return module;
}
