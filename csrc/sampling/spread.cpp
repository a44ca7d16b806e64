#include "sampling/spread.h"

#include "common/cpu.h"

namespace ft {
namespace {

constexpr int64_t kEdgesAhead = 32;

template <class Edge>
void spread_with(const EdgeSet edges, const Edge* stored, const float* values, float* totals) {
  for (int64_t node = 0; node < edges.num_targets; ++node) {
    const float value = values[node];
    if (value == 0) continue;
    const EdgeRange range = edges.edges_of(node);
    for (int64_t edge = range.begin; edge < range.begin + range.degree; ++edge) {
      if (edge + kEdgesAhead < edges.num_edges && edges.has_source(stored[edge + kEdgesAhead].source)) {
        prefetch(totals + stored[edge + kEdgesAhead].source);
      }
      totals[edges.source_of(stored, edge)] += value;
    }
  }
}

}  // namespace

void spread(const EdgeSet& edges, std::span<const float> values, std::span<float> totals) {
  if (std::ssize(values) != edges.num_targets || std::ssize(totals) != edges.num_sources) {
    reject("Each node needs one value.");
  }
  edges.with_stored([&](const auto* stored) { spread_with(edges, stored, values.data(), totals.data()); });
}

}  // namespace ft
