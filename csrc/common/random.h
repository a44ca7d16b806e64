// Counter-based random numbers: every value is a pure function of a key.
// Changing any result here means raising SAMPLER_VERSION in sampling/_keys.py.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define FT_HOST_DEVICE __host__ __device__
#else
#define FT_HOST_DEVICE
#endif

namespace ft {

// The key one coordinate below `key`, which is also its random word number
// `coordinate`. This is SplitMix64 (Steele, Lea and Flood, 2014).
FT_HOST_DEVICE inline uint64_t derive(uint64_t key, uint64_t coordinate) {
  uint64_t z = key + (coordinate + 1) * 0x9E3779B97F4A7C15ULL;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ULL;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EBULL;
  return z ^ (z >> 31);
}

// Maps a random word to [0, bound), with a bias below bound / 2^64, and leaves
// the unused fraction in `word`.
FT_HOST_DEVICE inline int64_t take_below(uint64_t& word, int64_t bound) {
  const __uint128_t product = static_cast<__uint128_t>(word) * static_cast<uint64_t>(bound);
  word = static_cast<uint64_t>(product);
  return static_cast<int64_t>(product >> 64);
}

FT_HOST_DEVICE inline int64_t below(uint64_t word, int64_t bound) { return take_below(word, bound); }

inline void shuffle(int64_t* values, int64_t count, uint64_t key) {
  for (int64_t i = count - 1; i > 0; --i) {
    const int64_t j = below(derive(key, i), i + 1);
    const int64_t moved = values[i];
    values[i] = values[j];
    values[j] = moved;
  }
}

}  // namespace ft
