// Binds what the drop-in for PyG's NeighborLoader needs.
#include <nanobind/stl/string.h>

#include "binding_support.h"
#include "loading/subgraph_maker.h"
#include "sampling/edge_list.h"

namespace ft {
namespace {

template <class T>
std::span<const T> span_or_empty(const std::optional<Vector<const T>>& array) {
  return array ? span_of(*array) : std::span<const T>();
}

// An attribute's name, its table, and whether its rows belong to edges.
using HeldAttribute = std::tuple<std::string, HeldTable, bool>;

HeldJob subgraph_job(SubgraphMaker& maker, const Ids& seeds, const std::optional<Ids>& times, uint64_t key,
                     std::vector<HeldAttribute> attributes) {
  SubgraphRequest request{copy_of(seeds), times ? copy_of(*times) : std::vector<int64_t>(), key};
  for (const auto& [name, table, of_edges] : attributes) request.attributes.push_back({name, table.view, of_edges});
  return {[&maker, request = std::move(request), kept_alive = std::move(attributes)](const StopFlag& stop) {
    return maker.make(request, stop);
  }};
}

}  // namespace

void bind_subgraphs(nb::module_& m) {
  nb::class_<EdgeList>(m, "EdgeList")
      .def(
          "__init__",
          [](EdgeList* edges, const Ids& sources, const Ids& targets, const std::optional<Ids>& times,
             const std::optional<Vector<const float>>& weights, int64_t num_nodes) {
            const EdgeColumns columns{span_of(sources), span_of(targets), span_or_empty(times), span_or_empty(weights)};
            new (edges) EdgeList(columns, num_nodes, num_nodes);
          },
          "sources"_a.noconvert(), "targets"_a.noconvert(), "times"_a.noconvert().none(),
          "weights"_a.noconvert().none(), "num_nodes"_a);

  nb::class_<PreparedSubgraph>(m, "PreparedSubgraph")
      .def("nodes", [](const PreparedSubgraph& made) { return to_numpy<int64_t>(made.subgraph.nodes); })
      .def("edge_index", [](const PreparedSubgraph& made) { return to_numpy<int64_t>(made.subgraph.edge_index); })
      .def("edge_ids", [](const PreparedSubgraph& made) { return to_numpy<int64_t>(made.subgraph.edge_ids); })
      .def("seed_of",
           [](const PreparedSubgraph& made) {
             const std::optional<Buffer>& seed_of = made.subgraph.seed_of;
             return seed_of ? std::optional(to_numpy<int64_t>(*seed_of)) : std::nullopt;
           })
      .def("node_counts", [](const PreparedSubgraph& made) { return made.subgraph.node_counts; })
      .def("edge_counts", [](const PreparedSubgraph& made) { return made.subgraph.edge_counts; })
      .def("rows", [](const PreparedSubgraph& made) { return made.rows; });

  nb::class_<SubgraphMaker>(m, "SubgraphMaker")
      .def(
          "__init__",
          [](SubgraphMaker* maker, const EdgeList& edges, std::vector<int64_t> fanouts, bool induced, bool replace,
             bool disjoint, bool latest, size_t max_idle) {
            new (maker) SubgraphMaker(edges.view(), {std::move(fanouts), induced, replace, disjoint, latest}, max_idle);
          },
          "edges"_a, "fanouts"_a, "induced"_a, "replace"_a, "disjoint"_a, "latest"_a, "max_idle_buffers"_a,
          nb::keep_alive<1, 2>())
      .def("pool_of", &SubgraphMaker::pool_of, "attribute"_a)
      .def("job", &subgraph_job, "seeds"_a.noconvert(), "times"_a.noconvert().none(), "key"_a, "attributes"_a,
           nb::keep_alive<0, 1>());
}

}  // namespace ft
