#include "sampling/subgraph.h"

#include <algorithm>
#include <numeric>

namespace ft {
namespace {

// Lists the hops' edges one after the other. Each hop's rows continue where the last hop's ended.
void join_hops(std::span<const SampledHop> hops, Subgraph& subgraph, SubgraphPools& pools) {
  size_t num_edges = 0;
  for (const SampledHop& hop : hops) num_edges += hop.indices.span<int64_t>().size();
  subgraph.edge_index = pools.edge_index.acquire(2 * num_edges * sizeof(int64_t));
  subgraph.edge_ids = pools.edge_ids.acquire(num_edges * sizeof(int64_t));
  int64_t* sources = subgraph.edge_index.as<int64_t>();
  int64_t* targets = sources + num_edges;
  int64_t* ids = subgraph.edge_ids.as<int64_t>();
  int64_t target = 0;
  for (const SampledHop& hop : hops) {
    sources = std::ranges::copy(hop.indices.span<int64_t>(), sources).out;
    ids = std::ranges::copy(hop.edge_ids.value().span<int64_t>(), ids).out;
    const auto indptr = hop.indptr.span<int64_t>();
    for (size_t row = 0; row + 1 < indptr.size(); ++row) {
      targets = std::fill_n(targets, indptr[row + 1] - indptr[row], target++);
    }
  }
}

}  // namespace

Subgraph sample_subgraph(Sampler& sampler, std::span<const int64_t> seeds, std::span<const int64_t> seed_times,
                         uint64_t key, const SubgraphOptions& options, SubgraphPools& pools, const StopFlag& stop) {
  std::vector<int64_t> groups(options.disjoint ? seeds.size() + 1 : 0);
  std::iota(groups.begin(), groups.end(), 0);
  SamplingRules rules{Frontier::kNewNodes};
  if (options.disjoint) rules.views = GroupViews{seed_times, false, options.latest};
  const SetSeeds given{{seeds.begin(), seeds.end()}, groups};
  std::vector<NodeList> lists = sampler.start({&given, 1}, rules, pools.sample);
  const NodeList& nodes = lists[0];
  Subgraph result;
  result.node_counts.push_back(nodes.size());
  std::vector<SampledHop> hops;
  const bool weighted = sampler.topology().relations[0].edges.weights != nullptr;
  for (size_t h = 0; h < options.fanouts.size(); ++h) {
    const Hop hop{options.fanouts[h], options.replace, derive(key, h), false, weighted};
    const int64_t first_new = nodes.size();
    hops.push_back(sampler.expand(lists, {&hop, 1}, pools.sample.hops.at(h), stop)[0]);
    result.node_counts.push_back(nodes.size() - first_new);
    result.edge_counts.push_back(std::ssize(hops.back().indices.span<int64_t>()));
  }
  if (options.induced) hops = {sampler.induce(lists, 0, pools.induced, stop)};
  result.nodes = nodes.buffer();
  if (options.disjoint) {
    const std::span<const int64_t> seed_of = sampler.node_groups(0);
    result.seed_of = pools.sample.sets[0].groups.copy_of(seed_of.data(), seed_of.size_bytes());
  }
  join_hops(hops, result, pools);
  return result;
}

}  // namespace ft
