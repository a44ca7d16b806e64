#include "loading/subgraph_maker.h"

namespace ft {

SubgraphMaker::SubgraphMaker(const EdgeSet& edges, SubgraphOptions options, size_t max_idle_buffers)
    : options_(std::move(options)),
      samplers_(edges),
      pools_(samplers_.topology(), options_.fanouts.size(), max_idle_buffers),
      max_idle_buffers_(max_idle_buffers) {
  if (options_.disjoint && options_.induced) reject("An induced subgraph can be neither disjoint nor temporal.");
  if (edges.times && !options_.disjoint) reject("Temporal sampling must be disjoint.");
}

PreparedSubgraph SubgraphMaker::make(const SubgraphRequest& request, const StopFlag& stop) {
  PreparedSubgraph result;
  result.subgraph = samplers_.with_sampler([&](Sampler& sampler) {
    return sample_subgraph(sampler, request.seeds, request.seed_times, request.key, options_, pools_, stop);
  });
  for (const Attribute& attribute : request.attributes) {
    const Buffer& ids = attribute.of_edges ? result.subgraph.edge_ids : result.subgraph.nodes;
    BufferPool pool = pool_of(attribute.name);
    result.rows.push_back(gather(attribute.table, ids.span<int64_t>(), std::nullopt, pool, stop));
  }
  return result;
}

BufferPool SubgraphMaker::pool_of(const std::string& attribute) {
  std::lock_guard lock(mutex_);
  return attribute_pools_.try_emplace(attribute, max_idle_buffers_).first->second;
}

}  // namespace ft
