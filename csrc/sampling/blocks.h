// Sampling as Loader does it: every hop draws afresh for all nodes so far, and becomes one layer's block.
#pragma once

#include "sampling/sampler.h"
#include "sampling/weighting.h"

namespace ft {

// A batch's nodes and the edges of its blocks.
struct Sample {
  Buffer nodes;                  // int64: the seeds as given, then each hop's new nodes
  std::vector<SampledHop> hops;  // the hop next to the seeds first

  Sample copy_into(SamplePools& pools) const;
};

// Sampler::start describes `seeds` and `groups`. If `fused` is given, the last hop is drawn by draw_fused_hop.
Sample sample_blocks(Sampler& sampler, std::span<const int64_t> seeds, std::span<const int64_t> groups,
                     std::span<const Hop> hops, const Weighting* fused, SamplePools& pools, const StopFlag& stop);

// Draws a hop that keeps global node ids (see SampledHop), because its sources' rows are
// summed where they are stored. Requires that `nodes` are in the graph.
SampledHop draw_fused_hop(const EdgeSet& edges, std::span<const int64_t> nodes, const Hop& hop,
                          const Weighting& weighting, HopPools& pools, const StopFlag& stop);

// The positions of the edges that `hop` draws for `nodes`, in the order of SampledHop::indices.
// The same arguments always give the same draws, so batches need not carry the positions.
Buffer drawn_edges(const EdgeSet& edges, std::span<const int64_t> nodes, const Hop& hop);

}  // namespace ft
