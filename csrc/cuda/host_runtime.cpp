#include <atomic>
#include <cstdlib>
#include <numeric>

#include "cuda/kernels.h"

namespace ft::device {
namespace {

// A random start and a random stride that is coprime to the count visit each element once.
const char* launch(KernelId id, const void* kernel, int64_t count, int, void*) {
  static std::atomic<uint64_t> launches;
  const uint64_t key = derive(0, launches++);
  int64_t stride = 1 + below(key, count);
  while (count > 0 && std::gcd(stride, count) != 1) --stride;
  visit_kernel(id, kernel, [&](const auto& element) {
    for (int64_t done = 0, i = below(derive(key, 0), count); done < count; ++done) {
      element(i);
      if ((i += stride) >= count) i -= count;
    }
  });
  return nullptr;
}

const char* allocate(void** memory, size_t bytes, int) {
  return posix_memalign(memory, 256, bytes ? bytes : 1) == 0 ? nullptr : "out of memory";
}

}  // namespace

const Runtime kHostRuntime{launch, allocate, std::free};

}  // namespace ft::device

// For a build of this file alone, which tests load under the sanitizers.
extern "C" const void* ft_host_runtime() { return &ft::device::kHostRuntime; }
