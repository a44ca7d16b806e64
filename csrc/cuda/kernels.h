// The list of all kernels, and the interface of a runtime that runs them.
#pragma once

#include <cstddef>

#include "cuda/feature_kernels.h"
#include "cuda/layer_kernels.h"
#include "cuda/padding_kernels.h"
#include "cuda/sampling_kernels.h"

#define FT_KERNELS(X) FT_SAMPLING_KERNELS(X) FT_FEATURE_KERNELS(X) FT_LAYER_KERNELS(X) FT_PADDING_KERNELS(X)

namespace ft::device {

#define FT_KERNEL_ID(Name) k##Name,
enum class KernelId { FT_KERNELS(FT_KERNEL_ID) };
#undef FT_KERNEL_ID

// Calls visitor(kernel), with the kernel as the struct that `id` names.
template <class Visitor>
void visit_kernel(KernelId id, const void* kernel, const Visitor& visitor) {
#define FT_KERNEL_CASE(Name) \
  case KernelId::k##Name:    \
    return visitor(*static_cast<const Name*>(kernel));
  switch (id) { FT_KERNELS(FT_KERNEL_CASE) }
#undef FT_KERNEL_CASE
}

// The CUDA module offers one, and so does the host. Each function returns an error's text, or null.
struct Runtime {
  const char* (*launch)(KernelId id, const void* kernel, int64_t count, int device, void* stream);
  // Page-locked memory that every GPU can read at the same address.
  const char* (*allocate_pinned)(void** memory, size_t bytes, int device);
  void (*free_pinned)(void* memory);
};

constexpr const char* kRuntimeName = "fast_trainer._cuda.runtime";

// Runs the elements in a loop, in another shuffled order at each launch. Tests use it in place of a GPU.
extern const Runtime kHostRuntime;

}  // namespace ft::device
