#pragma once

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "features/gather.h"
#include "sampling/subgraph.h"

namespace ft {

// A table with a row for each node of one set, or for each edge of one relation.
struct Attribute {
  std::string name;  // unique in the whole graph
  Table table;
  bool of_edges;
  size_t owner = 0;  // the number of the set or the relation
};

// What one of the PyG drop-in's batches is drawn from, and which attributes are gathered for it.
struct SubgraphRequest {
  SubgraphSeeds seeds;
  uint64_t key = 0;
  std::vector<Attribute> attributes = {};
};

// A subgraph with its rows of each requested attribute.
struct PreparedSubgraph {
  Subgraph subgraph;
  std::vector<Buffer> rows;
};

// Samples and gathers the PyG drop-in's batches. Thread-safe. Like BatchMaker, it outlasts each pass's threads.
class SubgraphMaker {
 public:
  SubgraphMaker(const Topology& topology, SubgraphOptions options, size_t max_idle_buffers);
  PreparedSubgraph make(const SubgraphRequest& request, const StopFlag& stop);

  // The pool that an attribute's rows are gathered into. Copies of a pool share its buffers.
  BufferPool pool_of(const std::string& attribute);

 private:
  SubgraphOptions options_;
  SamplerPool samplers_;
  SubgraphPools pools_;
  size_t max_idle_buffers_;
  std::mutex mutex_;  // guards attribute_pools_
  std::map<std::string, BufferPool> attribute_pools_;
};

}  // namespace ft
