// The draws that need the heap, which device code cannot share.
#pragma once

#include <algorithm>
#include <bit>
#include <span>
#include <vector>

#include "sampling/draw.h"

namespace ft {

// The set of taken offsets as a hash table, for more draws than ScanTaken holds.
class HashTaken {
 public:
  explicit HashTaken(int64_t count) : slots_(std::bit_ceil(static_cast<uint64_t>(2 * count)), kEmpty) {}
  void add(int64_t offset) { slots_[slot_of(offset)] = offset; }
  bool contains(int64_t offset) const { return slots_[slot_of(offset)] == offset; }

 private:
  static constexpr int64_t kEmpty = -1;

  size_t slot_of(int64_t offset) const {
    const size_t mask = slots_.size() - 1;
    size_t slot = derive(0, offset) & mask;
    while (slots_[slot] != kEmpty && slots_[slot] != offset) slot = (slot + 1) & mask;
    return slot;
  }

  std::vector<int64_t> slots_;
};

template <class Emit>
void draw_uniform(const Hop& hop, int64_t node, int64_t degree, Emit emit) {
  draw_edges(hop, node, degree, [](int64_t count) { return HashTaken(count); }, emit);
}

// Gives the same offsets as keep_lowest, but sorts where the count is too large for its insertions.
template <class Priority>
void draw_lowest(int64_t degree, int64_t count, Priority priority, int64_t* offsets) {
  if (count <= ScanTaken::kCapacity) {
    uint64_t priorities[ScanTaken::kCapacity];
    return keep_lowest(degree, count, priority, offsets, priorities);
  }
  std::vector<std::pair<uint64_t, int64_t>> ranked(degree);
  for (int64_t offset = 0; offset < degree; ++offset) ranked[offset] = {priority(offset), offset};
  std::partial_sort(ranked.begin(), ranked.begin() + count, ranked.end());
  for (int64_t i = 0; i < count; ++i) offsets[i] = ranked[i].second;
}

// Draws in proportion to the weights, and never an edge whose weight is not positive.
// Writes at most draw_count(hop, weights.size()) offsets, and returns how many.
int64_t draw_weighted(const Hop& hop, int64_t node, std::span<const float> weights, int64_t* offsets);

}  // namespace ft
