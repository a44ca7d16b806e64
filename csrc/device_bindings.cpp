// Builds a kernel from a flat list of Python values, and hands it to a runtime.
#include <nanobind/stl/string.h>

#include <map>
#include <string>

#include "binding_support.h"
#include "cuda/kernels.h"

namespace ft {
namespace {

using namespace device;

// Becomes any one scalar field of a kernel. A pointer is None or (address, bytes of an item).
struct Field {
  nb::handle value;

  template <class T>
    requires std::is_scalar_v<T>
  operator T() const {
    if constexpr (std::is_pointer_v<T>) {
      if (value.is_none()) return nullptr;
      const auto [address, item_size] = nb::cast<std::tuple<uintptr_t, size_t>>(value);
      if constexpr (!std::is_void_v<std::remove_pointer_t<T>>) {
        if (item_size != sizeof(std::remove_pointer_t<T>)) throw nb::type_error("A kernel got a tensor of another type.");
      }
      return reinterpret_cast<T>(address);
    } else {
      return nb::cast<T>(value);
    }
  }
};

#pragma GCC diagnostic ignored "-Wmissing-braces"
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

template <class Kernel, class... Fields>
constexpr size_t count_fields() {
  if constexpr (requires { Kernel{Fields{}..., Field{}}; }) {
    return count_fields<Kernel, Fields..., Field>();
  } else {
    return sizeof...(Fields);
  }
}

const Runtime& runtime_of(const nb::capsule& capsule) {
  const void* const runtime = PyCapsule_GetPointer(capsule.ptr(), kRuntimeName);
  if (!runtime) throw nb::python_error();
  return *static_cast<const Runtime*>(runtime);
}

void check(const char* error) {
  if (error) throw std::runtime_error(std::string("CUDA: ") + error);
}

template <class Kernel, KernelId kId>
void launch(const Runtime& runtime, int64_t count, int device, void* stream, const nb::list& fields) {
  constexpr size_t kNumFields = count_fields<Kernel>();
  if (fields.size() != kNumFields) throw nb::type_error("A kernel got the wrong number of fields.");
  const Kernel kernel = [&]<size_t... kAt>(std::index_sequence<kAt...>) {
    return Kernel{Field{PyList_GET_ITEM(fields.ptr(), kAt)}...};
  }(std::make_index_sequence<kNumFields>());
  nb::gil_scoped_release unlocked;
  check(runtime.launch(kId, &kernel, count, device, stream));
}

#define FT_LAUNCHER(Name) {#Name, launch<Name, KernelId::k##Name>},
const std::map<std::string, decltype(&launch<Relabel, KernelId::kRelabel>)> kLaunchers{FT_KERNELS(FT_LAUNCHER)};

nb::ndarray<nb::numpy, uint8_t> pinned(const nb::capsule& capsule, size_t bytes, int device) {
  const Runtime& runtime = runtime_of(capsule);
  void* memory = nullptr;
  check(runtime.allocate_pinned(&memory, bytes, device));
  using Owner = std::shared_ptr<void>;
  const nb::capsule owner(new Owner(memory, runtime.free_pinned),
                          [](void* held) noexcept { delete static_cast<Owner*>(held); });
  return {memory, {bytes}, owner};
}

}  // namespace

void bind_device(nb::module_& m) {
  m.def(
      "host_runtime",
      [](uintptr_t address) {
        void* const runtime = address ? reinterpret_cast<void*>(address) : const_cast<Runtime*>(&kHostRuntime);
        return nb::steal(PyCapsule_New(runtime, kRuntimeName, nullptr));
      },
      "address"_a = 0);
  m.def("pinned", &pinned, "runtime"_a, "size"_a, "device"_a);
  m.def(
      "launch",
      [](const nb::capsule& runtime, const std::string& name, int64_t count, int device, uintptr_t stream,
         const nb::list& fields) {
        kLaunchers.at(name)(runtime_of(runtime), count, device, reinterpret_cast<void*>(stream), fields);
      },
      "runtime"_a, "name"_a, "count"_a, "device"_a, "stream"_a, "fields"_a);
}

}  // namespace ft
