// The node sets of a graph, and the relations that join them.
#pragma once

#include <cstdint>
#include <vector>

#include "sampling/edge_set.h"

namespace ft {

// The time of what has none. Every example sees it.
constexpr int64_t kNoTime = INT64_MIN;

// The nodes of one type. The arrays are optional, borrowed, and have an entry for each node.
struct NodeSet {
  int64_t count = 0;
  const int64_t* times = nullptr;
  const int64_t* draw_keys = nullptr;  // stands for the node's number in random draws
};

// An edge set, with the numbers of the node sets that it leads from and to.
struct Relation {
  EdgeSet edges;
  size_t source = 0;
  size_t target = 0;
};

struct Topology {
  Topology(std::vector<NodeSet> sets, std::vector<Relation> joins)
      : node_sets(std::move(sets)), relations(std::move(joins)) {
    for (const Relation& relation : relations) {
      if (std::max(relation.source, relation.target) >= node_sets.size() ||
          relation.edges.num_sources != node_sets[relation.source].count ||
          relation.edges.num_targets != node_sets[relation.target].count) {
        reject("A relation does not fit the node sets that it joins.");
      }
    }
  }

  // A plain graph: one node set and one relation.
  Topology(const EdgeSet& edges) : Topology({{edges.num_targets}}, {{edges}}) {}

  std::vector<NodeSet> node_sets;
  std::vector<Relation> relations;
};

}  // namespace ft
