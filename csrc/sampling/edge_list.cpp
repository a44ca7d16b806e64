#include "sampling/edge_list.h"

#include <algorithm>
#include <numeric>

#include "common/cpu.h"
#include "common/errors.h"

namespace ft {
namespace {

constexpr size_t kEdgesAhead = 24;

int64_t checked_node_count(const EdgeColumns& columns, int64_t num_nodes) {
  const size_t count = columns.sources.size();
  if (num_nodes < 0 || num_nodes > int64_t{1} << 40 || columns.targets.size() != count ||
      (!columns.times.empty() && columns.times.size() != count) ||
      (!columns.weights.empty() && columns.weights.size() != count)) {
    reject("There must be a source, a target and any time or weight for each of the ", count, " edges.");
  }
  for (const auto nodes : {columns.sources, columns.targets}) {
    for (const int64_t node : nodes) {
      if (node < 0 || node >= num_nodes) reject("An edge names node ", node, ", but there are ", num_nodes, " nodes.");
    }
  }
  return num_nodes;
}

}  // namespace

// A counting sort, which needs no memory beyond its result.
EdgeList::EdgeList(const EdgeColumns& columns, int64_t count, bool force_wide)
    : num_nodes(checked_node_count(columns, count)),
      wide_(force_wide || std::max<int64_t>(num_nodes, columns.sources.size()) > UINT32_MAX),
      indptr_((num_nodes + 2) * sizeof(int64_t)),
      entries_(columns.sources.size() * (wide_ ? sizeof(Entry<int64_t>) : sizeof(Entry<uint32_t>))) {
  const std::span<const int64_t> targets = columns.targets;
  const auto later = [&](size_t edge, size_t distance) {
    return targets[std::min(edge + distance, targets.size() - 1)];
  };
  int64_t* const starts = static_cast<int64_t*>(indptr_.data());
  for (size_t edge = 0; edge < targets.size(); ++edge) {
    prefetch(starts + later(edge, kEdgesAhead) + 2);
    ++starts[targets[edge] + 2];
  }
  std::partial_sum(starts, starts + num_nodes + 2, starts);
  with_entries([&]<class Id>(Entry<Id>* entries) {
    for (size_t edge = 0; edge < targets.size(); ++edge) {
      prefetch(starts + later(edge, 2 * kEdgesAhead) + 1);
      prefetch(entries + starts[later(edge, kEdgesAhead) + 1]);
      entries[starts[targets[edge] + 1]++] = {static_cast<Id>(columns.sources[edge]), static_cast<Id>(edge)};
    }
    for (int64_t node = 0; !columns.times.empty() && node < num_nodes; ++node) {
      std::sort(entries + starts[node], entries + starts[node + 1], [&](Entry<Id> a, Entry<Id> b) {
        return std::pair(columns.times[a.edge], a.edge) < std::pair(columns.times[b.edge], b.edge);
      });
    }
    times.resize(columns.times.size());
    weights.resize(columns.weights.size());
    for (size_t at = 0; at < times.size(); ++at) times[at] = columns.times[entries[at].edge];
    for (size_t at = 0; at < weights.size(); ++at) weights[at] = columns.weights[entries[at].edge];
  });
}

}  // namespace ft
