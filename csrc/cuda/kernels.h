// The device's work, as one call for each element. The host can run the same calls
// in a loop, which is how tests without a GPU cover them.
//
// Nothing here checks its input: the caller has checked the graph and the seeds.
#pragma once

#include <variant>

#include "features/widening.h"
#include "sampling/draw.h"
#include "sampling/weighting.h"

namespace ft::device {

constexpr uint32_t kUnplaced = UINT32_MAX;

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

struct Topology {
  const int64_t* indptr;
  const void* indices;
  bool wide_indices;

  FT_HOST_DEVICE int64_t source_of(int64_t edge) const {
    return wide_indices ? static_cast<const int64_t*>(indices)[edge] : static_cast<const int32_t*>(indices)[edge];
  }
};

// For each destination.
struct CountDraws {
  Topology graph;
  Hop hop;
  const int64_t* nodes;
  int64_t* counts;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    counts[i] = draw_count(hop, graph.indptr[nodes[i] + 1] - graph.indptr[nodes[i]]);
  }
};

// For each destination. Its slots of `sources` first hold the offsets drawn.
struct DrawSources {
  Topology graph;
  Hop hop;
  Weighting weighting;
  const int64_t *nodes, *indptr;
  int64_t* sources;
  uint64_t* priorities;  // scratch, one an edge, for LABOR
  float* weights;        // where the weighting has any

  FT_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t node = nodes[i], begin = graph.indptr[node], degree = graph.indptr[node + 1] - begin;
    const int64_t count = indptr[i + 1] - indptr[i];
    int64_t* const slots = sources + indptr[i];
    if (shares_numbers(hop, degree)) {
      const auto priority = [&](int64_t offset) { return derive(hop.key, graph.source_of(begin + offset)); };
      keep_lowest(degree, count, priority, slots, priorities + indptr[i]);
    } else {
      int64_t* next = slots;
      const auto in_place = [&](int64_t) { return ScanTaken{slots}; };
      draw_edges(hop, node, degree, in_place, [&](int64_t offset) { *next++ = offset; });
    }
    for (int64_t k = 0; k < count; ++k) {
      const int64_t edge = begin + slots[k];
      slots[k] = graph.source_of(edge);
      if (weighting.any()) weights[indptr[i] + k] = weighting.of(edge, slots[k], node);
    }
  }
};

// For each seed. A repeated one keeps its first position.
struct PlaceSeeds {
  const int64_t* seeds;
  uint32_t* position_of;

  FT_HOST_DEVICE void operator()(int64_t i) const { atomic_min(position_of + seeds[i], static_cast<uint32_t>(i)); }
};

// For each edge.
struct MarkNew {
  const int64_t* sources;
  const uint32_t* position_of;
  uint32_t* marks;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    if (position_of[sources[i]] == kUnplaced) atomic_or(marks + (sources[i] >> 5), 1u << (sources[i] & 31));
  }
};

// For each word of marks.
struct CountMarks {
  const uint32_t* marks;
  int64_t* counts;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    int64_t count = 0;
    for (uint32_t bits = marks[i]; bits; bits &= bits - 1) ++count;
    counts[i] = count;
  }
};

// For each word of marks, which it clears. New nodes come out ascending, as on the CPU.
struct AppendNew {
  uint32_t* marks;
  const int64_t* marks_before;
  int64_t first_new;
  int64_t* nodes;
  uint32_t* position_of;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    int64_t position = first_new + marks_before[i], node = 32 * i;
    for (uint32_t bits = marks[i]; bits; bits >>= 1, ++node) {
      if (bits & 1) {
        nodes[position] = node;
        position_of[node] = static_cast<uint32_t>(position++);
      }
    }
    marks[i] = 0;
  }
};

// For each edge.
struct Relabel {
  int64_t* sources;
  const uint32_t* position_of;

  FT_HOST_DEVICE void operator()(int64_t i) const { sources[i] = position_of[sources[i]]; }
};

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

using Kernel =
    std::variant<CountDraws, DrawSources, PlaceSeeds, MarkNew, CountMarks, AppendNew, Relabel, GatherRows, ReduceRows>;

// What the CUDA module offers. Each returns an error's text, or null.
struct Runtime {
  const char* (*launch)(const Kernel& kernel, int64_t count, int device, void* stream);
  // Page-locked memory that every GPU can read at the same address.
  const char* (*allocate_pinned)(void** memory, size_t bytes, int device);
  void (*free_pinned)(void* memory);
};

constexpr const char* kRuntimeName = "fast_trainer._cuda.runtime";

}  // namespace ft::device
