#include "loading/subgraph_maker.h"

namespace ft {

SubgraphMaker::SubgraphMaker(const Topology& topology, SubgraphOptions options, size_t max_idle_buffers)
    : options_(std::move(options)),
      samplers_(topology),
      pools_(topology, options_.fanouts.size(), max_idle_buffers),
      max_idle_buffers_(max_idle_buffers) {
  if (options_.disjoint && options_.induced) reject("An induced subgraph can be neither disjoint nor temporal.");
  for (const Relation& relation : topology.relations) {
    if (relation.edges.times && !options_.disjoint) reject("Temporal sampling must be disjoint.");
  }
  for (const std::vector<int64_t>& hop : options_.fanouts) {
    if (hop.size() != topology.relations.size()) reject("A hop needs a fanout for each relation.");
  }
}

PreparedSubgraph SubgraphMaker::make(const SubgraphRequest& request, const StopFlag& stop) {
  PreparedSubgraph result;
  result.subgraph = samplers_.with_sampler(
      [&](Sampler& sampler) { return sample_subgraph(sampler, request.seeds, request.key, options_, pools_, stop); });
  for (const auto& [name, table, of_edges, owner] : request.attributes) {
    const Buffer& ids = of_edges ? result.subgraph.relations.at(owner).ids : result.subgraph.sets.at(owner).ids;
    BufferPool pool = pool_of(name);
    result.rows.push_back(gather(table, ids.span<int64_t>(), std::nullopt, pool, stop));
  }
  return result;
}

BufferPool SubgraphMaker::pool_of(const std::string& attribute) {
  std::lock_guard lock(mutex_);
  return attribute_pools_.try_emplace(attribute, max_idle_buffers_).first->second;
}

}  // namespace ft
