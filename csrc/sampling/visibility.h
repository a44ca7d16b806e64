// Finds the edges that each destination of a hop may see, where examples are sampled apart or have times.
#pragma once

#include <cstdint>
#include <span>

#include "sampling/draw.h"
#include "sampling/edge_set.h"

namespace ft {

// The edges that one destination may draw from, and what decides its draws.
struct Visible {
  EdgeRange range;
  int64_t degree;  // the number of visible edges, which GroupViews::latest leaves as it is
  uint64_t key;    // takes the place of Hop::key
  int64_t name;    // takes the place of the node's number
};

// What tells the groups of a batch apart. Each array has an entry for each group.
struct GroupViews {
  std::span<const int64_t> times;  // a group sees no edge that is later; needed if the edges have times
  // If set, a group's draws follow its time and not its number, so they do not depend on the rest of the batch.
  bool keyed_by_time = false;
  bool latest = false;  // narrows the visible edges that have times to the latest `fanout` of them
};

// Writes what each of `nodes`, which belongs to the group at its place in `groups`, may see.
// The nodes have passed EdgeSet::check_target. `draw_keys` is optional, as in NodeSet.
void find_visible(const EdgeSet& edges, const Hop& hop, std::span<const int64_t> nodes, std::span<const int64_t> groups,
                  const GroupViews& views, const int64_t* draw_keys, Visible* out, const StopFlag& stop);

// Writes how many edges each node has up to its own entry in `times`. Checks its arguments.
void count_visible(const EdgeSet& edges, std::span<const int64_t> nodes, std::span<const int64_t> times,
                   std::span<int64_t> degrees);

}  // namespace ft
