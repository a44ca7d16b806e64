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
  sampler.start(seeds, groups, {Frontier::kNewNodes, options.disjoint, seed_times, options.latest});
  NodeList nodes(pools.sample.nodes, seeds);
  Subgraph result;
  result.node_counts.push_back(nodes.size());
  std::vector<SampledHop> hops;
  for (size_t h = 0; h < options.fanouts.size(); ++h) {
    const Hop hop{options.fanouts[h], options.replace, derive(key, h), false, sampler.edges().weights != nullptr};
    const int64_t first_new = nodes.size();
    hops.push_back(sampler.expand(nodes, hop, pools.sample.hops.at(h), stop));
    result.node_counts.push_back(nodes.size() - first_new);
    result.edge_counts.push_back(std::ssize(hops.back().indices.span<int64_t>()));
  }
  if (options.induced) hops = {sampler.induce(nodes, pools.induced, stop)};
  result.nodes = nodes.buffer();
  if (options.disjoint) {
    result.seed_of = pools.seed_of.copy_of(sampler.node_groups().data(), sampler.node_groups().size_bytes());
  }
  join_hops(hops, result, pools);
  return result;
}

}  // namespace ft
