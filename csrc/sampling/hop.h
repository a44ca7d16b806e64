// The hop routine: for each destination, it draws from the edges that are visible to it.
#pragma once

#include <cstdint>
#include <span>

#include "common/errors.h"
#include "sampling/draw.h"
#include "sampling/edge_set.h"
#include "sampling/relabel.h"

namespace ft {

// The nodes that a hop draws edges for, and which of their edges it may see.
struct Destinations {
  std::span<const int64_t> nodes;  // each has passed EdgeSet::check_target
  // Optional: each node's group. A node that is in two groups then draws independently in each.
  std::span<const int64_t> groups = {};
  // Used if there are groups and the edges have times: a group sees no edge later than its time.
  std::span<const int64_t> group_times = {};
  // Narrows the edges that a time leaves visible to the latest `fanout` of them.
  bool latest = false;
};

// Where a hop writes its edges, as CSR. The caller provides the memory.
struct HopOutput {
  int64_t* indptr;              // one entry more than there are destinations
  std::span<int64_t> edges;     // most_draws entries, of which the hop fills the first indptr.back()
  int64_t* edge_ids = nullptr;  // optional, as long as `edges`
};

// An upper bound on the number of edges that the hop draws.
int64_t most_draws(const EdgeSet& edges, const Destinations& destinations, const Hop& hop);

// Draws a hop, and writes each edge's position in the edge set. It leaves out.edge_ids alone.
void draw_positions(const EdgeSet& edges, const Destinations& destinations, const Hop& hop, HopOutput out,
                    const StopFlag& stop);

// Draws the same edges, and writes each one's source node. If `relabeler` is given, it marks them there.
void draw_sources(const EdgeSet& edges, const Destinations& destinations, const Hop& hop, HopOutput out,
                  Relabeler* relabeler, const StopFlag& stop);

}  // namespace ft
