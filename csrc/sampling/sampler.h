// Grows a batch's nodes from its seeds, one hop at a time. blocks.h and subgraph.h
// arrange the hops as Loader and the PyG drop-in hand them out.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "common/memory.h"
#include "sampling/hop.h"

namespace ft {

// Which of the batch's nodes a hop draws edges for.
enum class Frontier {
  kAllNodes,  // every node so far, as blocks need
  kNewNodes,  // only the nodes that the last hop added, as PyG does
};

// How the hops of one batch are drawn.
struct SamplingRules {
  Frontier frontier = Frontier::kAllNodes;
  // If set, a node that two groups reach draws independently in each. Edges with times require it.
  bool independent_groups = false;
  std::span<const int64_t> group_times = {};  // these two are as in Destinations
  bool latest = false;
};

// One hop's edges as int64 CSR. `indptr` has a row for each node of the frontier, and
// `indices` holds each edge's source as a position among the batch's first num_sources nodes.
//
// A fused hop is not relabelled and adds no nodes. Its `indices` are the ids of the nodes
// whose feature rows the batch reads: the destinations, then each edge's source.
struct SampledHop {
  Buffer indptr;
  Buffer indices;
  int64_t num_sources = 0;
  std::optional<Buffer> weights = std::nullopt;   // float32; only a fused hop has them
  std::optional<Buffer> edge_ids = std::nullopt;  // int64; only a numbered edge set gives them

  std::span<const float> weight_span() const {
    return weights ? weights->span<const float>() : std::span<const float>();
  }
};

// The pools behind one hop's arrays. Each hop has its own, because hops differ much in size.
struct HopPools {
  explicit HopPools(size_t max_idle) : indptr(max_idle), indices(max_idle), weights(max_idle), edge_ids(max_idle) {}
  BufferPool indptr, indices, weights, edge_ids;
};

// The pools behind a batch's nodes and hops.
struct SamplePools {
  SamplePools(size_t num_hops, size_t max_idle);
  BufferPool nodes;
  std::vector<HopPools> hops;
};

// One thread's working state for sampling an edge set whose sources and targets are the same nodes.
// Its methods throw BadInput for a bad seed, offset or graph, and it must not be used after that.
class Sampler {
 public:
  explicit Sampler(const EdgeSet& edges);

  const EdgeSet& edges() const { return edges_; }

  // Begins a batch. Seeds may repeat. `groups` is empty, or cuts the seeds into groups by
  // ascending offsets from 0 to seeds.size(). Groups share no nodes: a node that two groups
  // reach is listed once for each. The rules' times must outlive the batch's hops.
  void start(std::span<const int64_t> seeds, std::span<const int64_t> groups, const SamplingRules& rules);

  // Draws edges for the frontier, and appends their new sources to `nodes`, which began as the seeds.
  SampledHop expand(NodeList& nodes, const Hop& hop, HopPools& pools, const StopFlag& stop);

  // Finds all edges between `nodes`, with their ids and a row for each node. Requires a single group.
  SampledHop induce(NodeList& nodes, HopPools& pools, const StopFlag& stop);

  // Each node's group. It is empty unless the groups are independent.
  std::span<const int64_t> node_groups() const { return node_groups_; }

 private:
  EdgeSet edges_;
  Relabeler relabeler_;
  SamplingRules rules_;
  int64_t frontier_begin_ = 0;                   // the frontier is the nodes from this position on
  std::vector<std::vector<Range>> group_nodes_;  // for each group, its seeds and then each hop's new nodes
  std::vector<int64_t> node_groups_;
  std::vector<std::span<int64_t>> group_sources_;  // the sources that the current group has drawn
};

// Lends samplers to threads, so that their working memory is reused between batches. Thread-safe.
class SamplerPool {
 public:
  explicit SamplerPool(const EdgeSet& edges) : edges_(edges) {}

  // Returns use(a sampler). If that throws, the sampler is dropped with its half-made state.
  template <class Use>
  auto with_sampler(Use use) {
    std::unique_ptr<Sampler> sampler = take();
    auto result = use(*sampler);
    std::lock_guard lock(mutex_);
    idle_.push_back(std::move(sampler));
    return result;
  }

 private:
  std::unique_ptr<Sampler> take();

  EdgeSet edges_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Sampler>> idle_;
};

}  // namespace ft
