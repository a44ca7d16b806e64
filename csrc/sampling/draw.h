// Chooses which of one node's edges a hop takes. Nothing here allocates or throws,
// so that device code can share it.
#pragma once

#include <cstdint>

#include "common/random.h"

namespace ft {

// The settings of one hop, and the key that decides its random draws.
struct Hop {
  int64_t fanout;  // negative: all neighbours
  bool replace;
  uint64_t key;
  bool labor = false;     // never with `replace`
  bool weighted = false;  // never with `labor`, and only on the host
};

FT_HOST_DEVICE inline int64_t draw_count(const Hop& hop, int64_t degree) {
  if (hop.fanout < 0 || degree == 0) return degree;
  return hop.replace || hop.fanout < degree ? hop.fanout : degree;
}

// Floyd's algorithm needs the set of offsets that it has taken. MaskTaken holds that set for degrees
// up to 64, and ScanTaken for up to 64 draws. The choice of set does not change the draws.
struct MaskTaken {
  uint64_t mask = 0;
  FT_HOST_DEVICE void add(int64_t offset) { mask |= uint64_t{1} << (offset & 63); }
  FT_HOST_DEVICE bool contains(int64_t offset) const { return (mask >> (offset & 63)) & 1; }
};

struct ScanTaken {
  static constexpr int64_t kCapacity = 64;
  int64_t* drawn;
  int64_t count = 0;
  MaskTaken filter = {};

  FT_HOST_DEVICE void add(int64_t offset) {
    filter.add(offset);
    drawn[count++] = offset;
  }
  FT_HOST_DEVICE bool contains(int64_t offset) const {
    if (!filter.contains(offset)) return false;
    for (int64_t i = 0; i < count; ++i) {
      if (drawn[i] == offset) return true;
    }
    return false;
  }
};

// Up to this degree one random word serves five draws: each uses the fraction that
// the one before left over. They take 40 of its 64 bits, so the bias stays below 2^-24.
constexpr int64_t kLargestSharingDegree = 256;
constexpr int kDrawsPerSharedWord = 5;

// Floyd's algorithm: every subset of `count` offsets below `degree` is equally likely.
template <int kDrawsPerWord, class Taken, class Emit>
FT_HOST_DEVICE inline void floyd(uint64_t key, int64_t degree, int64_t count, Taken& taken, Emit emit) {
  int64_t last = degree - count;
  for (uint64_t word = key, index = 0;; word = derive(key, index++)) {
    for (int i = 0; i < kDrawsPerWord; ++i) {
      const int64_t candidate = take_below(word, last + 1);
      const int64_t offset = candidate + ((last - candidate) & -int64_t{taken.contains(candidate)});
      taken.add(offset);
      emit(offset);
      if (++last == degree) return;
    }
  }
}

template <class Taken, class Emit>
FT_HOST_DEVICE inline void draw_distinct(uint64_t key, int64_t degree, int64_t count, Taken taken, Emit emit) {
  if (degree <= kLargestSharingDegree) return floyd<kDrawsPerSharedWord>(key, degree, count, taken, emit);
  floyd<1>(key, degree, count, taken, emit);
}

// Calls emit(offset) draw_count(hop, degree) times, with offsets below `degree` that
// depend only on (hop, node, degree), and are distinct unless hop.replace is set.
// many_taken(count) makes the set for more draws than fit on the stack.
template <class ManyTaken, class Emit>
FT_HOST_DEVICE inline void draw_edges(const Hop& hop, int64_t node, int64_t degree, ManyTaken many_taken, Emit emit) {
  const int64_t count = draw_count(hop, degree);
  const uint64_t key = derive(hop.key, node);
  if (hop.replace && hop.fanout >= 0) {
    for (int64_t i = 0; i < count; ++i) emit(below(derive(key, i), degree));
  } else if (count == degree || count == 0) {
    for (int64_t i = 0; i < count; ++i) emit(i);
  } else if (degree <= 64) {
    draw_distinct(key, degree, count, MaskTaken{}, emit);
  } else if (count <= ScanTaken::kCapacity) {
    int64_t drawn[ScanTaken::kCapacity];
    draw_distinct(key, degree, count, ScanTaken{drawn}, emit);
  } else {
    draw_distinct(key, degree, count, many_taken(count), emit);
  }
}

// LABOR-0 (Balin and Catalyurek, 2023), with a fixed count: each source has one random number
// for the hop, and a destination takes the neighbours with the lowest.
FT_HOST_DEVICE inline bool shares_numbers(const Hop& hop, int64_t degree) {
  return hop.labor && hop.fanout > 0 && hop.fanout < degree;
}

// Leaves the `count` offsets of lowest priority in `offsets`, lowest first; equal ones keep their order.
template <class Priority>
FT_HOST_DEVICE inline void keep_lowest(int64_t degree, int64_t count, Priority priority, int64_t* offsets,
                                       uint64_t* priorities) {
  for (int64_t offset = 0; offset < degree; ++offset) {
    const uint64_t value = priority(offset);
    if (offset >= count && value >= priorities[count - 1]) continue;
    int64_t at = offset < count ? offset : count - 1;
    for (; at > 0 && priorities[at - 1] > value; --at) {
      priorities[at] = priorities[at - 1];
      offsets[at] = offsets[at - 1];
    }
    priorities[at] = value;
    offsets[at] = offset;
  }
}

}  // namespace ft
