#include "sampling/edge_list.h"

#include <algorithm>
#include <numeric>

#include "common/cpu.h"
#include "common/errors.h"

namespace ft {
namespace {

constexpr size_t kEdgesAhead = 24;

void check_nodes(std::span<const int64_t> nodes, int64_t num_nodes) {
  if (num_nodes < 0 || num_nodes > int64_t{1} << 40) reject("A graph cannot have ", num_nodes, " nodes.");
  for (const int64_t node : nodes) {
    if (node < 0 || node >= num_nodes) reject("An edge names node ", node, ", but there are ", num_nodes, " nodes.");
  }
}

// Checks the columns, and returns a view that has its sizes but no arrays yet.
EdgeSet checked_sizes(const EdgeColumns& columns, int64_t num_sources, int64_t num_targets, bool force_wide) {
  const size_t count = columns.sources.size();
  if (columns.targets.size() != count || (!columns.times.empty() && columns.times.size() != count) ||
      (!columns.weights.empty() && columns.weights.size() != count)) {
    reject("There must be a source, a target and any time or weight for each of the ", count, " edges.");
  }
  check_nodes(columns.sources, num_sources);
  check_nodes(columns.targets, num_targets);
  return {.wide = force_wide || std::max<int64_t>(num_sources, count) > UINT32_MAX,
          .num_sources = num_sources,
          .num_targets = num_targets,
          .num_edges = static_cast<int64_t>(count),
          .numbered = true};
}

}  // namespace

EdgeList::EdgeList(const EdgeColumns& columns, int64_t num_sources, int64_t num_targets, bool force_wide)
    : view_(checked_sizes(columns, num_sources, num_targets, force_wide)),
      indptr_((num_targets + 2) * sizeof(int64_t)),
      stored_(view_.num_edges * (view_.wide ? sizeof(NumberedEdge<int64_t>) : sizeof(NumberedEdge<uint32_t>))) {
  view_.wide ? sort<int64_t>(columns) : sort<uint32_t>(columns);
  view_.indptr = static_cast<const int64_t*>(indptr_.data());
  view_.stored = stored_.data();
  if (!times_.empty()) view_.times = times_.data();
  if (!weights_.empty()) view_.weights = weights_.data();
}

// A counting sort, which needs no memory beyond its result. Node v is counted in starts[v + 2], so
// that starts[v + 1] first serves as its next free position and ends up as the end of its edges.
template <class Id>
void EdgeList::sort(const EdgeColumns& columns) {
  using Edge = NumberedEdge<Id>;
  const std::span<const int64_t> targets = columns.targets;
  const auto later = [&](size_t edge, size_t distance) {
    return targets[std::min(edge + distance, targets.size() - 1)];
  };
  int64_t* const starts = static_cast<int64_t*>(indptr_.data());
  Edge* const stored = static_cast<Edge*>(stored_.data());
  for (size_t edge = 0; edge < targets.size(); ++edge) {
    prefetch(starts + later(edge, kEdgesAhead) + 2);
    ++starts[targets[edge] + 2];
  }
  std::partial_sum(starts, starts + view_.num_targets + 2, starts);
  for (size_t edge = 0; edge < targets.size(); ++edge) {
    prefetch(starts + later(edge, 2 * kEdgesAhead) + 1);
    prefetch(stored + starts[later(edge, kEdgesAhead) + 1]);
    stored[starts[targets[edge] + 1]++] = {static_cast<Id>(columns.sources[edge]), static_cast<Id>(edge)};
  }
  for (int64_t node = 0; !columns.times.empty() && node < view_.num_targets; ++node) {
    std::sort(stored + starts[node], stored + starts[node + 1], [&](Edge a, Edge b) {
      return std::pair(columns.times[a.id], a.id) < std::pair(columns.times[b.id], b.id);
    });
  }
  times_.resize(columns.times.size());
  weights_.resize(columns.weights.size());
  for (size_t at = 0; at < times_.size(); ++at) times_[at] = columns.times[stored[at].id];
  for (size_t at = 0; at < weights_.size(); ++at) weights_[at] = columns.weights[stored[at].id];
}

}  // namespace ft
