#pragma once

#include <cstdint>

#include "common/cpu.h"
#include "common/errors.h"

namespace ft {

struct EdgeRange {
  int64_t begin;
  int64_t degree;
};

// Each node's in-neighbours, borrowed from the caller.
//
// The contents are not trusted: a mapped file may be damaged, and checking all
// of it would make opening slow. Each value is checked as it is read.
struct Graph {
  const int64_t* indptr = nullptr;  // num_nodes + 1 entries
  const void* indices = nullptr;    // num_edges entries
  bool wide_indices = false;        // int64 in place of int32
  int64_t num_nodes = 0;
  int64_t num_edges = 0;
  const float* weights = nullptr;  // optional, one an edge

  bool has_node(int64_t node) const { return static_cast<uint64_t>(node) < static_cast<uint64_t>(num_nodes); }

  void check_node(int64_t node) const {
    if (!has_node(node)) reject("Node ", node, " is not in the graph, which has ", num_nodes, " nodes.");
  }

  // Requires has_node(node).
  EdgeRange edges_of(int64_t node) const {
    const int64_t begin = indptr[node], end = indptr[node + 1];
    if (begin < 0 || end < begin || end > num_edges) {
      reject("The graph is damaged: indptr gives node ", node, " the edges from ", begin, " to ", end, " of ",
             num_edges, ". Import it again.");
    }
    return {begin, end - begin};
  }

  template <class Id>
  int64_t source_of(int64_t edge) const {
    const int64_t source = static_cast<const Id*>(indices)[edge];
    if (!has_node(source)) {
      reject("The graph is damaged: indices[", edge, "] is ", source, ", but there are ", num_nodes,
             " nodes. Import it again.");
    }
    return source;
  }

  int64_t any_source_of(int64_t edge) const {
    return wide_indices ? source_of<int64_t>(edge) : source_of<int32_t>(edge);
  }

  const char* address_of(int64_t edge) const {
    return static_cast<const char*>(indices) + edge * (wide_indices ? 8 : 4);
  }
  void prefetch_edge(int64_t edge) const { prefetch(address_of(edge)); }
  void prefetch_edges_of(int64_t node) const { prefetch_bytes(address_of(edges_of(node).begin), 256); }
};

}  // namespace ft
