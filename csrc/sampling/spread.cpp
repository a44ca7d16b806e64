#include "sampling/spread.h"

#include "common/cpu.h"

namespace ft {
namespace {

constexpr int64_t kEdgesAhead = 32;

template <class Id>
void spread_with(const Graph graph, const float* values, float* totals) {
  const Id* const sources = static_cast<const Id*>(graph.indices);
  for (int64_t node = 0; node < graph.num_nodes; ++node) {
    const float value = values[node];
    if (value == 0) continue;
    const EdgeRange edges = graph.edges_of(node);
    for (int64_t edge = edges.begin; edge < edges.begin + edges.degree; ++edge) {
      if (edge + kEdgesAhead < graph.num_edges && graph.has_node(sources[edge + kEdgesAhead])) {
        prefetch(totals + sources[edge + kEdgesAhead]);
      }
      totals[graph.source_of<Id>(edge)] += value;
    }
  }
}

}  // namespace

void spread(const Graph& graph, std::span<const float> values, std::span<float> totals) {
  if (std::ssize(values) != graph.num_nodes || totals.size() != values.size()) reject("Each node needs one value.");
  (graph.wide_indices ? spread_with<int64_t> : spread_with<int32_t>)(graph, values.data(), totals.data());
}

}  // namespace ft
