#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "common/errors.h"
#include "common/memory.h"
#include "sampling/draw.h"
#include "sampling/graph.h"
#include "sampling/relabel.h"
#include "sampling/weighting.h"

namespace ft {

// One hop as int64 CSR over positions in Sample::nodes. Its destinations are the
// first indptr.count() - 1 nodes, and its sources the first num_sources.
//
// A fused hop is not relabelled and adds no nodes. Its `indices` are the nodes whose
// rows the batch reads: the destinations, then each edge's source.
struct SampledHop {
  Buffer indptr;
  Buffer indices;
  int64_t num_sources = 0;
  std::optional<Buffer> weights = std::nullopt;  // float32, of a fused hop's edges

  std::span<const float> weight_span() const {
    return weights ? weights->span<const float>() : std::span<const float>();
  }
};

struct Sample {
  Buffer nodes;                  // int64: the seeds as given, then each hop's new nodes
  std::vector<SampledHop> hops;  // the hop next to the seeds first
};

struct SamplePools {
  SamplePools(size_t num_hops, size_t max_idle);
  Sample copy_of(const Sample& sample);

  BufferPool nodes, weights;
  std::vector<BufferPool> indptr;
  std::vector<BufferPool> indices;
};

// One thread's working state for multi-hop sampling.
class Sampler {
 public:
  explicit Sampler(const Graph& graph);

  // Every hop draws afresh for all nodes so far. Seeds may repeat.
  //
  // `groups` is empty, or cuts the seeds into groups by ascending offsets from 0
  // to seeds.size(). Groups share no nodes: one that two groups reach is listed
  // for each. Throws BadInput for a bad seed, offset or graph; a sampler that has
  // thrown must not be used again. With `fused`, the last hop is.
  Sample sample(std::span<const int64_t> seeds, std::span<const int64_t> groups, std::span<const Hop> hops,
                const Weighting* fused, SamplePools& pools, const StopFlag& stop);

 private:
  void start(std::span<const int64_t> seeds, std::span<const int64_t> groups);
  SampledHop expand(NodeList& nodes, const Hop& hop, BufferPool& indptr_pool, BufferPool& indices_pool,
                    const StopFlag& stop);

  Graph graph_;
  Relabeler relabeler_;
  std::vector<std::vector<Range>> group_nodes_;
};

// A fused hop. Requires that `nodes` are in the graph.
SampledHop draw_reads(const Graph& graph, std::span<const int64_t> nodes, const Hop& hop, const Weighting& weighting,
                      SamplePools& pools, size_t hop_number, const StopFlag& stop);

// The stored positions of the edges that `hop` draws for `nodes`, in the order of
// SampledHop::indices. Draws are pure, so batches need not carry them.
Buffer drawn_edges(const Graph& graph, std::span<const int64_t> nodes, const Hop& hop);

}  // namespace ft
