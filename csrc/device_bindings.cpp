// Builds the device's kernels from raw addresses, and runs them on a GPU or in a loop on the host.
#include "binding_support.h"
#include "cuda/kernels.h"

namespace ft {
namespace {

using namespace device;

void check(const char* error) {
  if (error) throw std::runtime_error(std::string("CUDA: ") + error);
}

struct Kernels {
  const Runtime* runtime;  // absent, the host does the work
  int device;
  void* stream;

  void run(int64_t count, const Kernel& kernel) const {
    if (runtime) return check(runtime->launch(kernel, count, device, stream));
    // Backwards, so that a kernel which relied on the order of its elements would fail here too.
    std::visit(
        [count](const auto& element) {
          for (int64_t i = count; i-- > 0;) element(i);
        },
        kernel);
  }

  nb::ndarray<nb::numpy, uint8_t> pinned(size_t bytes) const {
    if (!runtime) return to_numpy<uint8_t>(BufferPool(0).acquire(bytes));
    void* memory = nullptr;
    check(runtime->allocate_pinned(&memory, bytes, device));
    using Owner = std::shared_ptr<void>;
    const nb::capsule owner(new Owner(memory, runtime->free_pinned),
                            [](void* held) noexcept { delete static_cast<Owner*>(held); });
    return {memory, {bytes}, owner};
  }
};

template <class Field>
using Argument = std::conditional_t<std::is_pointer_v<Field>, uintptr_t, Field>;

template <class Field>
Field field_from(const Argument<Field>& argument) {
  if constexpr (std::is_pointer_v<Field>) {
    return reinterpret_cast<Field>(argument);
  } else {
    return argument;
  }
}

template <class Record, class... Fields>
void bind_record(nb::module_& m, const char* name) {
  nb::class_<Record>(m, name).def("__init__", [](Record* record, Argument<Fields>... fields) {
    new (record) Record{field_from<Fields>(fields)...};
  });
}

template <class Element, class... Fields>
void bind_kernel(nb::class_<Kernels>& kernels, const char* name) {
  kernels.def(
      name,
      [](const Kernels& self, int64_t count, Argument<Fields>... fields) {
        self.run(count, Element{field_from<Fields>(fields)...});
      },
      Unlocked());
}

}  // namespace

void bind_device(nb::module_& m) {
  using Longs = int64_t*;
  using Words = uint32_t*;
  bind_record<Topology, Longs, void*, bool>(m, "DeviceTopology");
  bind_record<Weighting, float*, float*>(m, "DeviceWeighting");
  bind_record<Tiers, void*, void*, void*, void*, Longs, int64_t, int64_t, int64_t, Widening>(m, "DeviceTiers");

  nb::class_<Kernels> kernels(m, "Kernels");
  kernels.def(
      "__init__",
      [](Kernels* self, std::optional<nb::capsule> runtime, int device, uintptr_t stream) {
        void* const table = runtime ? PyCapsule_GetPointer(runtime->ptr(), kRuntimeName) : nullptr;
        if (runtime && !table) throw nb::python_error();
        new (self) Kernels{static_cast<const Runtime*>(table), device, reinterpret_cast<void*>(stream)};
      },
      "runtime"_a.none(), "device"_a, "stream"_a);
  kernels.def("pinned", &Kernels::pinned, "size"_a);
  bind_kernel<CountDraws, Topology, Hop, Longs, Longs>(kernels, "count_draws");
  bind_kernel<DrawSources, Topology, Hop, Weighting, Longs, Longs, Longs, uint64_t*, float*>(kernels, "draw_sources");
  bind_kernel<PlaceSeeds, Longs, Words>(kernels, "place_seeds");
  bind_kernel<MarkNew, Longs, Words, Words>(kernels, "mark_new");
  bind_kernel<CountMarks, Words, Longs>(kernels, "count_marks");
  bind_kernel<AppendNew, Words, Longs, int64_t, Longs, Words>(kernels, "append_new");
  bind_kernel<Relabel, Longs, Words>(kernels, "relabel");
  bind_kernel<GatherRows, Tiers, Longs, float*>(kernels, "gather_rows");
  bind_kernel<ReduceRows, Tiers, Longs, Longs, float*, bool, float*>(kernels, "reduce_rows");
}

}  // namespace ft
