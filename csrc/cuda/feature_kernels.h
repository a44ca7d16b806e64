// Gathers feature rows, and sums those of a fused hop.
#pragma once

#include "cuda/element.h"
#include "features/widening.h"

namespace ft::device {

// The table [own rows | cache slots | requested rows], with the own rows split between device and host.
struct Tiers {
  const void *resident, *pinned, *cache, *requested;
  const int64_t* place_of;  // of each own row: its row in `resident`, or ~ its row in `pinned`; absent, all are pinned
  int64_t num_own, capacity, width;
  Widening stored;

  FT_HOST_DEVICE float value(int64_t row, int64_t column) const {
    if (row >= num_own + capacity) return read(requested, row - num_own - capacity, column);
    if (row >= num_own) return read(cache, row - num_own, column);
    const int64_t place = place_of ? place_of[row] : ~row;
    return place >= 0 ? read(resident, place, column) : read(pinned, ~place, column);
  }
  FT_HOST_DEVICE float read(const void* rows, int64_t row, int64_t column) const {
    if (stored == Widening::kNone) return static_cast<const float*>(rows)[row * width + column];
    const uint16_t bits = static_cast<const uint16_t*>(rows)[row * width + column];
    return stored == Widening::kFloat16 ? from_float16(bits) : from_bfloat16(bits);
  }
};

// For each value of the output, so that neighbouring threads read neighbouring addresses.
struct GatherRows {
  Tiers tiers;
  const int64_t* rows;
  float* out;

  FT_HOST_DEVICE void operator()(int64_t i) const { out[i] = tiers.value(rows[i / tiers.width], i % tiers.width); }
};

// The same for the fused first hop. Negative rows are skipped.
struct ReduceRows {
  Tiers tiers;
  const int64_t *indptr, *rows;
  const float* weights;  // optional
  bool mean;
  float* out;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t begin = indptr[i / tiers.width], end = indptr[i / tiers.width + 1];
    const float share = mean && end > begin ? 1.0f / static_cast<float>(end - begin) : 1.0f;
    float total = 0;
    for (int64_t e = begin; e < end; ++e) {
      if (rows[e] >= 0) total += (weights ? share * weights[e] : share) * tiers.value(rows[e], i % tiers.width);
    }
    out[i] = total;
  }
};

#define FT_FEATURE_KERNELS(X) X(GatherRows) X(ReduceRows)

}  // namespace ft::device
