// Sampling as PyG does it: each node is expanded once, and all hops share one list of edges.
#pragma once

#include "sampling/sampler.h"

namespace ft {

// The options of PyG's NeighborLoader that shape a subgraph.
struct SubgraphOptions {
  std::vector<int64_t> fanouts;
  bool induced = false;  // all edges between the nodes replace the drawn ones; never with `disjoint`
  bool replace = false;
  bool disjoint = false;  // each seed gets nodes of its own; edges with times require it
  bool latest = false;    // draw from the latest edges up to the seed's time
};

// A batch's nodes and edges, in the form of PyG's SamplerOutput. All buffers hold int64.
struct Subgraph {
  Buffer nodes, edge_ids;
  Buffer edge_index;                 // [2, edges]: positions in `nodes`
  std::optional<Buffer> seed_of;     // if disjoint, the number of each node's seed
  std::vector<int64_t> node_counts;  // the seeds, then each hop's new nodes
  std::vector<int64_t> edge_counts;  // each hop's drawn edges
};

// The pools behind a subgraph's arrays, and behind the hops that it is joined from.
struct SubgraphPools {
  SubgraphPools(const Topology& topology, size_t num_hops, size_t max_idle)
      : sample(topology, num_hops, max_idle), induced(max_idle), edge_index(max_idle), edge_ids(max_idle) {}
  SamplePools sample;
  HopPools induced;
  BufferPool edge_index, edge_ids;
};

// Requires a numbered edge set, such as EdgeList's. It draws by weight if the edges have
// weights. If they have times, each seed needs one too.
Subgraph sample_subgraph(Sampler& sampler, std::span<const int64_t> seeds, std::span<const int64_t> seed_times,
                         uint64_t key, const SubgraphOptions& options, SubgraphPools& pools, const StopFlag& stop);

}  // namespace ft
