// The sampler behind the drop-in for PyG's NeighborLoader.
#include "binding_support.h"
#include "sampling/subgraph.h"

namespace ft {
namespace {

template <class T>
std::span<const T> span_or_empty(const std::optional<Vector<const T>>& array) {
  return array ? span_of(*array) : std::span<const T>();
}

}  // namespace

void bind_subgraphs(nb::module_& m) {
  nb::class_<EdgeList>(m, "EdgeList")
      .def(
          "__init__",
          [](EdgeList* edges, const Ids& sources, const Ids& targets, const std::optional<Ids>& times,
             const std::optional<Vector<const float>>& weights, int64_t num_nodes) {
            new (edges)
                EdgeList({span_of(sources), span_of(targets), span_or_empty(times), span_or_empty(weights)}, num_nodes);
          },
          "sources"_a.noconvert(), "targets"_a.noconvert(), "times"_a.noconvert().none(),
          "weights"_a.noconvert().none(), "num_nodes"_a);

  nb::class_<Subgraph>(m, "Subgraph")
      .def("nodes", [](const Subgraph& found) { return to_numpy<int64_t>(found.nodes); })
      .def("edge_index", [](const Subgraph& found) { return to_numpy<int64_t>(found.edge_index); })
      .def("edge_ids", [](const Subgraph& found) { return to_numpy<int64_t>(found.edge_ids); })
      .def("seed_of",
           [](const Subgraph& found) {
             return to_numpy<int64_t>(
                 BufferPool(0).copy_of(found.seed_of.data(), found.seed_of.size() * sizeof(int64_t)));
           })
      .def_ro("node_counts", &Subgraph::node_counts)
      .def_ro("edge_counts", &Subgraph::edge_counts);

  nb::class_<SubgraphSampler>(m, "SubgraphSampler")
      .def(
          "__init__",
          [](SubgraphSampler* sampler, const EdgeList& edges, std::vector<int64_t> fanouts, bool replace, bool disjoint,
             bool induced, bool latest, size_t max_idle) {
            new (sampler) SubgraphSampler(edges, {std::move(fanouts), replace, disjoint, induced, latest}, max_idle);
          },
          "edges"_a, "fanouts"_a, "replace"_a, "disjoint"_a, "induced"_a, "latest"_a, "max_idle_buffers"_a,
          nb::keep_alive<1, 2>())
      .def(
          "sample",
          [](SubgraphSampler& sampler, const Ids& seeds, const std::optional<Ids>& times, uint64_t key) {
            return sampler.sample(copy_of(seeds), span_or_empty(times), key);
          },
          "seeds"_a.noconvert(), "times"_a.noconvert().none(), "key"_a, Unlocked());
}

}  // namespace ft
