// Matrices of float32 or bfloat16, which a thread reads and writes a few columns at a time.
#pragma once

#include <cstring>

#include "cuda/element.h"

// Arrays stay in registers only if the loops over them are unrolled.
#ifdef __CUDA_ARCH__
#define FT_UNROLL _Pragma("unroll")
#else
#define FT_UNROLL
#endif

namespace ft::device {

// The values of N neighbouring columns. N is 4 for float32 and 8 for bfloat16, which makes 16 bytes.
template <int N>
struct Pack {
  float at[N];

  FT_HOST_DEVICE void add(const Pack& other, float weight) {
    FT_UNROLL
    for (int k = 0; k < N; ++k) at[k] += weight * other.at[k];
  }
};

// The pack that element i works on, where each row has `heads` slices of `width` columns.
template <int N>
struct PackPlace {
  FT_HOST_DEVICE PackPlace(int64_t i, int64_t heads, int64_t width) {
    const int64_t packs = (width + N - 1) / N, slice = i / packs;
    row = heads == 1 ? slice : slice / heads;
    head = static_cast<int>(slice - row * heads);
    column = static_cast<int>(i - slice * packs) * N;
    count = static_cast<int>(lesser(N, width - column));
  }

  int64_t row;
  int head, column, count;  // the column counts from the head's first; a slice's last pack may hold fewer than N
};

template <class To, class From>
FT_HOST_DEVICE inline To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Rounds to the nearest bfloat16, and ties to even, as torch does.
FT_HOST_DEVICE inline uint32_t bfloat16_bits(float value) {
  const uint32_t bits = same_bits<uint32_t>(value);
  return value != value ? 0x7FC0u : (bits + 0x7FFFu + (bits >> 16 & 1)) >> 16;
}

// Aligned memory that the GPU moves with one instruction for each 16 bytes.
template <int kCount>
struct alignas(kCount < 4 ? 4 * kCount : 16) Words {
  uint32_t at[kCount];

  FT_HOST_DEVICE static bool can_start_at(const void* address) {
    return reinterpret_cast<uintptr_t>(address) % alignof(Words) == 0;
  }
};

// A matrix whose rows are contiguous. A pack that is short or not aligned is moved value by value.
struct Rows {
  void* data;  // null if the matrix is absent
  int64_t stride;
  bool is_narrow;  // bfloat16

  FT_HOST_DEVICE float get(int64_t row, int64_t column) const {
    const int64_t at = row * stride + column;
    return is_narrow ? same_bits<float>(uint32_t{narrow()[at]} << 16) : wide()[at];
  }

  FT_HOST_DEVICE void set(int64_t row, int64_t column, float value) const {
    if (is_narrow) {
      narrow()[row * stride + column] = static_cast<uint16_t>(bfloat16_bits(value));
    } else {
      wide()[row * stride + column] = value;
    }
  }

  // Values past `count` are 0.
  template <int N>
  FT_HOST_DEVICE Pack<N> load(int64_t row, int64_t column, int count) const {
    const int64_t at = row * stride + column;
    Pack<N> pack;
    if (count == N && is_narrow && Words<N / 2>::can_start_at(narrow() + at)) {
      const Words<N / 2> words = *reinterpret_cast<const Words<N / 2>*>(narrow() + at);
      FT_UNROLL
      for (int k = 0; k < N; ++k) {
        pack.at[k] = same_bits<float>(k % 2 ? words.at[k / 2] & 0xFFFF0000u : words.at[k / 2] << 16);
      }
    } else if (count == N && !is_narrow && Words<N>::can_start_at(wide() + at)) {
      const Words<N> words = *reinterpret_cast<const Words<N>*>(wide() + at);
      FT_UNROLL
      for (int k = 0; k < N; ++k) pack.at[k] = same_bits<float>(words.at[k]);
    } else {
      FT_UNROLL
      for (int k = 0; k < N; ++k) pack.at[k] = k < count ? get(row, column + k) : 0;
    }
    return pack;
  }

  template <int N>
  FT_HOST_DEVICE void store(int64_t row, int64_t column, int count, const Pack<N>& pack) const {
    const int64_t at = row * stride + column;
    if (count == N && is_narrow && Words<N / 2>::can_start_at(narrow() + at)) {
      Words<N / 2> words;
      FT_UNROLL
      for (int k = 0; k < N; k += 2) words.at[k / 2] = bfloat16_bits(pack.at[k]) | bfloat16_bits(pack.at[k + 1]) << 16;
      *reinterpret_cast<Words<N / 2>*>(narrow() + at) = words;
    } else if (count == N && !is_narrow && Words<N>::can_start_at(wide() + at)) {
      Words<N> words;
      FT_UNROLL
      for (int k = 0; k < N; ++k) words.at[k] = same_bits<uint32_t>(pack.at[k]);
      *reinterpret_cast<Words<N>*>(wide() + at) = words;
    } else {
      FT_UNROLL
      for (int k = 0; k < N; ++k) {
        if (k < count) set(row, column + k, pack.at[k]);
      }
    }
  }

  FT_HOST_DEVICE float* wide() const { return static_cast<float*>(data); }
  FT_HOST_DEVICE uint16_t* narrow() const { return static_cast<uint16_t*>(data); }
};

}  // namespace ft::device
