// Turns a user's list of edges into an EdgeSet.
#pragma once

#include <span>
#include <vector>

#include "common/memory.h"
#include "sampling/edge_set.h"

namespace ft {

// A list of edges in any order. An edge's id is its index in these arrays.
struct EdgeColumns {
  std::span<const int64_t> sources, targets;
  std::span<const int64_t> times;  // one for each edge, or empty
  std::span<const float> weights;  // one for each edge, or empty
};

// Owns a copy of the edges, sorted by target. A target's edges keep their order,
// or come earliest first if they have times.
class EdgeList {
 public:
  // Ids are stored in 32 bits where they fit, unless a test sets `force_wide`.
  EdgeList(const EdgeColumns& columns, int64_t num_sources, int64_t num_targets, bool force_wide = false);

  // The view is numbered, and is valid while this list lives.
  const EdgeSet& view() const { return view_; }

 private:
  template <class Id>
  void sort(const EdgeColumns& columns);

  EdgeSet view_;
  Allocation indptr_, stored_;
  std::vector<int64_t> times_;
  std::vector<float> weights_;
};

}  // namespace ft
