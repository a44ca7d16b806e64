// Vectors of any width, which the compiler maps to the target's registers.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "common/cpu.h"

// Every function that passes a vector is inlined, so their calling convention does not matter.
#pragma GCC diagnostic ignored "-Wpsabi"

namespace ft {

template <int kLanes>
struct VectorTypes {
  typedef float Floats __attribute__((vector_size(4 * kLanes)));
  typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
  typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
};

// Inside the template that declares them, GCC takes the types for scalars.
template <int kLanes>
struct Lanes {
  using Floats = typename VectorTypes<kLanes>::Floats;
  using Words = typename VectorTypes<kLanes>::Words;

  static FT_INLINE Floats load(const float* from) {
    return *reinterpret_cast<const typename VectorTypes<kLanes>::Unaligned*>(from);
  }
  static FT_INLINE void store(float* to, const Floats& values) {
    *reinterpret_cast<typename VectorTypes<kLanes>::Unaligned*>(to) = values;
  }

  // These two touch only the first `available` floats. The other lanes load as zero.
  static FT_INLINE Floats load(const float* from, int64_t available) {
    if (available >= kLanes) [[likely]]
      return load(from);
    float padded[kLanes] = {};
    for (int i = 0; i < kLanes; ++i) {
      if (i < available) padded[i] = from[i];
    }
    return load(padded);
  }
  static FT_INLINE void store(float* to, const Floats& values, int64_t available) {
    if (available >= kLanes) [[likely]]
      return store(to, values);
    float all[kLanes];
    store(all, values);
    for (int i = 0; i < kLanes; ++i) {
      if (i < available) to[i] = all[i];
    }
  }

  static FT_INLINE Words counting_from(uint32_t first) {
    static constexpr uint32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    Words numbers;
    std::memcpy(&numbers, kNumbers, sizeof numbers);
    return numbers + first;
  }

  // to += weight * from
  static FT_INLINE void add_scaled(float* __restrict to, const float* __restrict from, float weight, int64_t count) {
    int64_t at = 0;
    for (; at + kLanes <= count; at += kLanes) store(to + at, load(to + at) + weight * load(from + at));
    if constexpr (kLanes > 4) {
      Lanes<kLanes / 2>::add_scaled(to + at, from + at, weight, count - at);
    } else {
      for (; at < count; ++at) to[at] += weight * from[at];
    }
  }

  static FT_INLINE float dot(const float* left, const float* right, int64_t count) {
    Floats sums = {};
    int64_t at = 0;
    for (; at + kLanes <= count; at += kLanes) sums += load(left + at) * load(right + at);
    float total = 0;
    for (int i = 0; i < kLanes; ++i) total += sums[i];
    for (; at < count; ++at) total += left[at] * right[at];
    return total;
  }
};

inline int64_t divide_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }

}  // namespace ft
