#include "sampling/sampler.h"

#include <algorithm>

#include "common/cpu.h"

namespace ft {
namespace {

constexpr size_t kNodesAhead = 4;

}  // namespace

SamplePools::SamplePools(size_t num_hops, size_t max_idle) : nodes(max_idle) {
  while (hops.size() < num_hops) hops.emplace_back(max_idle);
}

Sampler::Sampler(const EdgeSet& edges) : edges_(edges), relabeler_(edges.num_sources) {
  if (edges.num_sources != edges.num_targets) reject("Sampling needs edges that stay within one set of nodes.");
}

void Sampler::start(std::span<const int64_t> seeds, std::span<const int64_t> groups, const SamplingRules& rules) {
  for (const int64_t seed : seeds) edges_.check_target(seed);
  const int64_t one_group[] = {0, std::ssize(seeds)};
  if (groups.empty()) groups = one_group;
  if (groups.front() != 0 || groups.back() != std::ssize(seeds) || !std::ranges::is_sorted(groups)) {
    reject("Seed groups must ascend from 0 to the number of seeds, ", seeds.size(), ".");
  }
  if (edges_.times && (!rules.independent_groups || rules.group_times.size() + 1 != groups.size())) {
    reject("The edges have times, so each seed or group of seeds needs a time.");
  }
  rules_ = rules;
  frontier_begin_ = 0;
  group_nodes_.clear();
  node_groups_.clear();
  for (size_t group = 0; group + 1 < groups.size(); ++group) {
    group_nodes_.push_back({{groups[group], groups[group + 1]}});
    if (rules.independent_groups) node_groups_.resize(groups[group + 1], group);
  }
}

SampledHop Sampler::expand(NodeList& nodes, const Hop& hop, HopPools& pools, const StopFlag& stop) {
  const int64_t first = frontier_begin_, num_destinations = nodes.size() - first;
  const Destinations destinations{nodes.span().subspan(first),
                                  node_groups().subspan(rules_.independent_groups ? first : 0), rules_.group_times,
                                  rules_.latest};
  SampledHop result{pools.indptr.acquire((num_destinations + 1) * sizeof(int64_t)),
                    pools.indices.acquire(most_draws(edges_, destinations, hop) * sizeof(int64_t))};
  if (edges_.numbered) result.edge_ids = pools.edge_ids.acquire(result.indices.bytes);
  const HopOutput out{result.indptr.as<int64_t>(), result.indices.span<int64_t>(),
                      result.edge_ids ? result.edge_ids->as<int64_t>() : nullptr};

  // The relabeler holds one group's marks at a time, so only a single group can be marked during the draw.
  const bool one_group = group_nodes_.size() == 1, all_nodes = rules_.frontier == Frontier::kAllNodes;
  draw_sources(edges_, destinations, hop, out, one_group ? &relabeler_ : nullptr, stop);
  result.indices.bytes = out.indptr[num_destinations] * sizeof(int64_t);
  if (result.edge_ids) result.edge_ids->bytes = result.indices.bytes;
  if (!all_nodes) frontier_begin_ = nodes.size();

  for (size_t group = 0; group < group_nodes_.size(); ++group) {
    stop.check();
    std::vector<Range>& known = group_nodes_[group];
    group_sources_.clear();
    for (const Range range : std::span(known).last(all_nodes ? known.size() : 1)) {
      const int64_t begin = out.indptr[range.begin - first], end = out.indptr[range.end - first];
      group_sources_.push_back(out.edges.subspan(begin, end - begin));
      if (!one_group) relabeler_.mark(group_sources_.back());
    }
    const int64_t first_new = nodes.size();
    relabeler_.relabel(nodes, known, group_sources_);
    known.push_back({first_new, nodes.size()});
    if (rules_.independent_groups) node_groups_.resize(nodes.size(), group);
  }
  result.num_sources = nodes.size();
  return result;
}

SampledHop Sampler::induce(NodeList& list, HopPools& pools, const StopFlag& stop) {
  const std::span<const int64_t> nodes = list.span();
  const size_t most_bytes = most_draws(edges_, {nodes}, {-1, false, 0}) * sizeof(int64_t);
  SampledHop result{pools.indptr.acquire(nodes.size_bytes() + sizeof(int64_t)), pools.indices.acquire(most_bytes),
                    list.size(), std::nullopt, pools.edge_ids.acquire(most_bytes)};
  int64_t* const indptr = result.indptr.as<int64_t>();
  int64_t *const sources = result.indices.as<int64_t>(), *const ids = result.edge_ids->as<int64_t>();
  relabeler_.mark(nodes);
  indptr[0] = 0;
  edges_.with_stored([&, edges = edges_, marks = relabeler_.marks()](const auto* stored) {
    int64_t count = 0;
    for (size_t i = 0; i < nodes.size(); indptr[++i] = count) {
      stop.check();
      if (i + kNodesAhead < nodes.size()) edges.prefetch_edges_of(nodes[i + kNodesAhead]);
      const auto [begin, degree] = edges.edges_of(nodes[i]);
      // Every edge is written, and the next one overwrites it unless it is kept. That saves a branch.
      for (int64_t position = begin; position < begin + degree; ++position) {
        ids[count] = EdgeSet::id_of(stored, position);
        sources[count] = edges.source_of(stored, position);
        count += marks.contains(sources[count]);
      }
    }
  });
  result.edge_ids->bytes = result.indices.bytes = indptr[nodes.size()] * sizeof(int64_t);
  group_sources_ = {result.indices.span<int64_t>()};
  relabeler_.relabel(list, group_nodes_.at(0), group_sources_);
  return result;
}

std::unique_ptr<Sampler> SamplerPool::take() {
  if (std::lock_guard lock(mutex_); !idle_.empty()) {
    std::unique_ptr<Sampler> sampler = std::move(idle_.back());
    idle_.pop_back();
    return sampler;
  }
  return std::make_unique<Sampler>(edges_);
}

}  // namespace ft
