// What all kernels share. A kernel is a plain struct whose operator()(i) does the work of element i.
// Elements may run in any order and at the same time, so the host can run them in a loop.
//
// Python gives a kernel's fields in their order, with nested structs and arrays written out flat.
// Nothing here checks its input: the caller has checked the graph and the seeds.
#pragma once

#include <cstdint>

#include "common/random.h"

namespace ft::device {

FT_HOST_DEVICE inline void atomic_or(uint32_t* word, uint32_t bits) {
#ifdef __CUDA_ARCH__
  atomicOr(word, bits);
#else
  *word |= bits;
#endif
}

FT_HOST_DEVICE inline void atomic_min(uint32_t* word, uint32_t value) {
#ifdef __CUDA_ARCH__
  atomicMin(word, value);
#else
  *word = value < *word ? value : *word;
#endif
}

FT_HOST_DEVICE inline int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }

// The row r below `num_rows` with offsets[r] <= position < offsets[r + 1], or the last row if there is none.
FT_HOST_DEVICE inline int64_t row_of(const int64_t* offsets, int64_t num_rows, int64_t position) {
  int64_t low = 0, high = num_rows - 1;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (offsets[middle + 1] <= position) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

}  // namespace ft::device
