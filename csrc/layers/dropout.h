// The hash that decides what dropout drops. The CPU and the GPU share it.
#pragma once

#include "common/random.h"

namespace ft {

// Turns column numbers, one or a vector of them, into random words. `row_key` is derive(key, row).
// This is MurmurHash3's finaliser, without its last shift: only the high bits are compared.
template <class Words>
[[gnu::always_inline]] FT_HOST_DEVICE inline void hash_columns(Words& bits, uint64_t row_key) {
  bits = bits * 0x9E3779B9u + static_cast<uint32_t>(row_key);
  bits = (bits ^ (bits >> 16)) * 0x85EBCA6Bu;
  bits = (bits ^ (bits >> 13)) * 0xC2B2AE35u;
}

}  // namespace ft
