// Sampling as PyG does it: each node is expanded once, and all hops share one list of edges.
#pragma once

#include <mutex>
#include <optional>

#include "sampling/draw.h"
#include "sampling/edge_list.h"
#include "sampling/relabel.h"

namespace ft {

struct SubgraphOptions {
  std::vector<int64_t> fanouts;
  bool replace = false;
  bool disjoint = false;  // each seed gets nodes of its own; edges with times require it
  bool induced = false;   // all edges between the nodes, in place of those drawn; never with `disjoint`
  bool latest = false;    // draw from the latest edges before the seed's time
};

struct Subgraph {
  Buffer nodes, edge_index, edge_ids;  // int64; edge_index is [2, edges]
  std::vector<int64_t> seed_of;        // for each node, if disjoint
  std::vector<int64_t> node_counts, edge_counts;
};

// Thread-safe.
class SubgraphSampler {
 public:
  SubgraphSampler(const EdgeList& edges, SubgraphOptions options, size_t max_idle_buffers);
  Subgraph sample(std::span<const int64_t> seeds, std::span<const int64_t> seed_times, uint64_t key);

 private:
  struct Work {
    explicit Work(int64_t num_nodes) : relabeler(num_nodes) {}
    Relabeler relabeler;
    // The edges so far. Destination i has those from indptr[i] to indptr[i + 1].
    std::vector<int64_t> indptr, sources, edge_ids;
    std::vector<std::vector<Range>> groups;
    std::vector<int64_t> position_of;  // for induced edges: -1 but while they are found
  };

  void draw(Work& work, std::span<const int64_t> nodes, const Subgraph& so_far, std::span<const int64_t> seed_times,
            Hop hop) const;
  void place(Work& work, NodeList& nodes, Subgraph& so_far, size_t first_edge) const;
  void induce(Work& work, std::span<const int64_t> nodes) const;

  const EdgeList& edges_;
  SubgraphOptions options_;
  BufferPool node_pool_, index_pool_, id_pool_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Work>> idle_;
};

}  // namespace ft
