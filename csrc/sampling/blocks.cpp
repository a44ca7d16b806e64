#include "sampling/blocks.h"

#include <algorithm>

#include "common/cpu.h"

namespace ft {
namespace {

constexpr int64_t kEdgesAhead = 32;

// Writes each edge's weight, and replaces its position in `slots` by its source.
template <class Edge>
void weigh(const EdgeSet edges, const Edge* stored, std::span<const int64_t> nodes, const int64_t* indptr,
           const Weighting weighting, int64_t* slots, float* weights) {
  const int64_t num_edges = indptr[nodes.size()];
  for (size_t i = 0; i < nodes.size(); ++i) {
    for (int64_t e = indptr[i]; e < indptr[i + 1]; ++e) {
      if (e + 2 * kEdgesAhead < num_edges) {
        prefetch(stored + slots[e + 2 * kEdgesAhead]);
        if (weighting.edge_weights) prefetch(weighting.edge_weights + slots[e + kEdgesAhead]);
        if (weighting.source_scale) prefetch(weighting.source_scale + edges.source_of(stored, slots[e + kEdgesAhead]));
      }
      const int64_t position = slots[e];
      weights[e] = weighting.of(position, slots[e] = edges.source_of(stored, position), nodes[i]);
    }
  }
}

}  // namespace

Sample Sample::copy_into(SamplePools& pools) const {
  const auto copy = [](BufferPool& pool, const Buffer& from) { return pool.copy_of(from.as<void>(), from.bytes); };
  Sample result{copy(pools.nodes, nodes), {}};
  for (size_t h = 0; h < hops.size(); ++h) {
    const SampledHop& hop = hops[h];
    HopPools& into = pools.hops.at(h);
    result.hops.push_back({copy(into.indptr, hop.indptr), copy(into.indices, hop.indices), hop.num_sources});
    if (hop.weights) result.hops.back().weights = copy(into.weights, *hop.weights);
    if (hop.edge_ids) result.hops.back().edge_ids = copy(into.edge_ids, *hop.edge_ids);
  }
  return result;
}

Sample sample_blocks(Sampler& sampler, std::span<const int64_t> seeds, std::span<const int64_t> groups,
                     std::span<const Hop> hops, const Weighting* fused, SamplePools& pools, const StopFlag& stop) {
  sampler.start(seeds, groups, {Frontier::kAllNodes});
  NodeList nodes(pools.nodes, seeds);
  Sample result;
  for (size_t h = 0; h < hops.size(); ++h) {
    result.hops.push_back(fused && h + 1 == hops.size()
                              ? draw_fused_hop(sampler.edges(), nodes.span(), hops[h], *fused, pools.hops.at(h), stop)
                              : sampler.expand(nodes, hops[h], pools.hops.at(h), stop));
  }
  result.nodes = nodes.buffer();
  return result;
}

SampledHop draw_fused_hop(const EdgeSet& edges, std::span<const int64_t> nodes, const Hop& hop,
                          const Weighting& weighting, HopPools& pools, const StopFlag& stop) {
  SampledHop result{pools.indptr.acquire(nodes.size_bytes() + sizeof(int64_t)),
                    pools.indices.acquire((nodes.size() + most_draws(edges, {nodes}, hop)) * sizeof(int64_t)),
                    std::ssize(nodes)};
  std::ranges::copy(nodes, result.indices.as<int64_t>());
  const HopOutput out{result.indptr.as<int64_t>(), result.indices.span<int64_t>().subspan(nodes.size())};
  if (weighting.any()) {
    draw_positions(edges, {nodes}, hop, out, stop);
    result.weights = pools.weights.acquire(out.indptr[nodes.size()] * sizeof(float));
    edges.with_stored([&](const auto* stored) {
      weigh(edges, stored, nodes, out.indptr, weighting, out.edges.data(), result.weights->as<float>());
    });
  } else {
    draw_sources(edges, {nodes}, hop, out, nullptr, stop);
  }
  result.indices.bytes = (nodes.size() + out.indptr[nodes.size()]) * sizeof(int64_t);
  return result;
}

Buffer drawn_edges(const EdgeSet& edges, std::span<const int64_t> nodes, const Hop& hop) {
  const std::vector<int64_t> checked(nodes.begin(), nodes.end());
  for (const int64_t node : checked) edges.check_target(node);
  std::vector<int64_t> indptr(checked.size() + 1);
  Buffer positions = BufferPool(0).acquire(most_draws(edges, {checked}, hop) * sizeof(int64_t));
  draw_positions(edges, {checked}, hop, {indptr.data(), positions.span<int64_t>()}, StopFlag());
  positions.bytes = indptr.back() * sizeof(int64_t);
  return positions;
}

}  // namespace ft
