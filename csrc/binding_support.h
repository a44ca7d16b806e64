// What the binding files share: array types, and views that keep their arrays alive.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "common/memory.h"
#include "features/first_hop.h"
#include "loading/batch_queue.h"
#include "sampling/edge_set.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace ft {

template <class T>
using Vector = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using AnyVector = nb::ndarray<nb::ro, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using ByteRows = nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Ids = Vector<const int64_t>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

template <class Array>
void check_aligned(const Array& array) {
  if (array.size() > 0 && reinterpret_cast<uintptr_t>(array.data()) % array.itemsize() != 0) {
    reject("An array is not aligned to its item size; copy it first.");
  }
}

template <class T>
std::span<T> span_of(const Vector<T>& array) {
  check_aligned(array);
  return {array.data(), array.size()};
}

inline std::vector<int64_t> copy_of(const Ids& array) {
  const auto values = span_of(array);
  return {values.begin(), values.end()};
}

template <class T>
nb::ndarray<nb::numpy, T> to_numpy(const Buffer& buffer) {
  nb::capsule owner(new Buffer(buffer), [](void* held) noexcept { delete static_cast<Buffer*>(held); });
  return {buffer.as<T>(), {buffer.bytes / sizeof(T)}, owner};
}

struct HeldGraph {
  HeldGraph(Ids indptr_array, AnyVector indices_array, std::optional<Vector<const float>> weight_array)
      : indptr(indptr_array), indices(indices_array), weights(weight_array) {
    const bool wide = indices.dtype() == nb::dtype<int64_t>();
    if (!wide && indices.dtype() != nb::dtype<int32_t>()) reject("indices must be int32 or int64.");
    if (indptr.size() == 0) reject("indptr must have one entry more than there are nodes.");
    check_aligned(indices);
    const int64_t num_nodes = indptr.size() - 1;
    view = {span_of(indptr).data(), indices.data(), wide, num_nodes, num_nodes, static_cast<int64_t>(indices.size())};
    if (weights && span_of(*weights).size() != indices.size()) reject("There must be a weight for each edge.");
    if (weights) view.weights = weights->data();
  }
  Ids indptr;
  AnyVector indices;
  std::optional<Vector<const float>> weights;
  EdgeSet view;
};

struct HeldTable {
  using Bits = std::optional<Vector<const uint8_t>>;

  HeldTable(std::vector<ByteRows> arrays, Widening widening, Bits bits)
      : runs(std::move(arrays)), on_device(bits), view(0, widening) {
    if (on_device) view.on_device = {on_device->data(), on_device->size()};
    if (runs.empty()) reject("A table needs at least one array.");
    view.row_bytes = runs[0].shape(1);
    if (widening != Widening::kNone && view.row_bytes % 2 != 0) reject("16-bit rows need an even size.");
    for (const ByteRows& run : runs) {
      if (run.shape(1) != runs[0].shape(1)) reject("A table's rows must all have one size.");
      view.append(run.data(), run.shape(0));
    }
  }
  std::vector<ByteRows> runs;
  Bits on_device;
  Table view;
};

struct HeldFirstHop {
  using Floats = std::optional<Vector<const float>>;

  HeldFirstHop(HeldGraph held_graph, Floats edge_array, Floats source_array, bool mean, Widening stored)
      : graph(held_graph), edge_weights(edge_array), source_scale(source_array) {
    const auto checked = [](const Floats& array, int64_t length) -> const float* {
      if (array && std::ssize(span_of(*array)) != length) reject("A first hop's weights do not fit the graph.");
      return array ? array->data() : nullptr;
    };
    view = {{checked(edge_weights, graph.view.num_edges), checked(source_scale, graph.view.num_sources)}, mean, stored};
  }
  HeldGraph graph;
  Floats edge_weights, source_scale;
  FirstHop view;
  HopPools scratch{1};
};

// A job whose captures keep Python's arrays alive. Only Python destroys it, because that needs the GIL.
struct HeldJob {
  Job run;
};

void bind_device(nb::module_& m);
void bind_features(nb::module_& m);
void bind_layers(nb::module_& m);
void bind_storage(nb::module_& m);
void bind_subgraphs(nb::module_& m);

}  // namespace ft
