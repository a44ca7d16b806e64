// A user's edge list, sorted by target for sampling.
#pragma once

#include <span>
#include <vector>

#include "common/memory.h"

namespace ft {

struct EdgeColumns {
  std::span<const int64_t> sources, targets;
  std::span<const int64_t> times;  // each edge's, or empty
  std::span<const float> weights;  // each edge's, or empty
};

// A node's edges keep their order, or with times, come earliest first.
class EdgeList {
 public:
  // Side by side, so that one cache miss brings both.
  template <class Id>
  struct Entry {
    Id source, edge;
  };

  EdgeList(const EdgeColumns& columns, int64_t num_nodes, bool force_wide = false);

  // Calls visit(a pointer to the entries), whose ids are as narrow as the graph allows.
  template <class Visit>
  auto with_entries(Visit visit) const {
    if (wide_) return visit(static_cast<Entry<int64_t>*>(entries_.data()));
    return visit(static_cast<Entry<uint32_t>*>(entries_.data()));
  }
  const int64_t* indptr() const { return static_cast<const int64_t*>(indptr_.data()); }

  const int64_t num_nodes;
  std::vector<int64_t> times;  // these two follow the entries
  std::vector<float> weights;

 private:
  bool wide_;
  Allocation indptr_, entries_;
};

}  // namespace ft
