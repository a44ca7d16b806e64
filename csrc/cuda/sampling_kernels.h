// The sampler. It writes into buffers of fixed room and reads every count from device memory, so no launch
// depends on a batch. A count may exceed its room: the kernels then stay inside the buffers, and the host,
// which sees the count later, samples that batch again with more room.
#pragma once

#include "cuda/element.h"
#include "sampling/draw.h"
#include "sampling/weighting.h"

namespace ft::device {

constexpr uint32_t kUnplaced = UINT32_MAX;

struct Topology {
  const int64_t* indptr;
  const void* indices;
  bool wide_indices;

  FT_HOST_DEVICE int64_t source_of(int64_t edge) const {
    return wide_indices ? static_cast<const int64_t*>(indices)[edge] : static_cast<const int32_t*>(indices)[edge];
  }
};

// A list of nodes in a buffer with `room` slots.
struct Nodes {
  int64_t* ids;
  int64_t* wanted;  // the length, were there room; without it, the buffer is full
  int64_t room;

  FT_HOST_DEVICE int64_t size() const { return wanted ? lesser(*wanted, room) : room; }
};

// Gives each node of a sample its position. Between samples, no node is placed and no bit is set.
struct Positions {
  uint32_t* of_node;
  uint32_t* marks;  // a bit for each node that the current hop found new
};

// For each slot of the seeds. A repeated seed keeps its first position.
struct PlaceSeeds {
  const int64_t *num_seeds, *seeds;
  Nodes nodes;
  Positions positions;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    if (i == 0) *nodes.wanted = *num_seeds;
    if (i < *num_seeds) atomic_min(positions.of_node + (nodes.ids[i] = seeds[i]), static_cast<uint32_t>(i));
  }
};

// For each entry of a hop's indptr, which is the running sum of `counts`.
struct CountDraws {
  Topology graph;
  Hop hop;
  Nodes nodes;
  int64_t* counts;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t* const ends = i > 0 && i <= nodes.size() ? graph.indptr + nodes.ids[i - 1] : nullptr;
    counts[i] = ends ? draw_count(hop, ends[1] - ends[0]) : 0;
  }
};

// For each slot of the destinations. If the hop takes all neighbours, it is for each slot of the destinations
// or of the edges, whichever are more, so that no thread walks a hub alone.
struct DrawSources {
  Topology graph;
  Hop hop;
  const int64_t* key;  // if given, it replaces hop.key
  Nodes nodes;
  const int64_t* indptr;
  int64_t edge_room;
  int64_t* num_edges;    // optional
  int64_t* out;          // each edge's source
  uint64_t* priorities;  // scratch for LABOR, one an edge
  Positions positions;   // if given, new sources are marked
  bool is_fused;         // `out` starts with the destinations
  bool gives_edge_ids;   // `out` gets the edges' stored positions in place of their sources
  Weighting weighting;
  float* weights;  // where the weighting has any

  FT_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t size = nodes.size(), total = indptr[nodes.room];
    if (i == 0 && num_edges) *num_edges = total;
    if (total > edge_room) return;
    int64_t* const slots = is_fused ? out + size : out;
    if (is_fused && i < size) out[i] = nodes.ids[i];
    if (hop.fanout >= 0) {
      if (i < size) draw(nodes.ids[i], indptr[i], indptr[i + 1] - indptr[i], slots);
    } else if (i < total) {
      const int64_t destination = row_of(indptr, size, i), node = nodes.ids[destination];
      take(graph.indptr[node] + i - indptr[destination], node, i, slots);
    }
  }

  // The node's slots first hold the offsets drawn.
  FT_HOST_DEVICE void draw(int64_t node, int64_t first, int64_t count, int64_t* slots) const {
    Hop keyed = hop;
    if (key) keyed.key = static_cast<uint64_t>(*key);
    const int64_t begin = graph.indptr[node], degree = graph.indptr[node + 1] - begin;
    int64_t* const offsets = slots + first;
    if (shares_numbers(keyed, degree)) {
      const auto priority = [&](int64_t offset) { return derive(keyed.key, graph.source_of(begin + offset)); };
      keep_lowest(degree, count, priority, offsets, priorities + first);
    } else {
      int64_t* next = offsets;
      const auto in_place = [&](int64_t) { return ScanTaken{offsets}; };
      draw_edges(keyed, node, degree, in_place, [&](int64_t offset) { *next++ = offset; });
    }
    for (int64_t k = 0; k < count; ++k) take(begin + offsets[k], node, first + k, slots);
  }

  FT_HOST_DEVICE void take(int64_t edge, int64_t node, int64_t slot, int64_t* slots) const {
    const int64_t source = graph.source_of(edge);
    slots[slot] = gives_edge_ids ? edge : source;
    if (weighting.any()) weights[slot] = weighting.of(edge, source, node);
    if (positions.marks && positions.of_node[source] == kUnplaced) {
      atomic_or(positions.marks + (source >> 5), 1u << (source & 31));
    }
  }
};

FT_HOST_DEVICE inline int64_t count_bits(uint32_t bits) {
  int64_t count = 0;
  for (; bits; bits &= bits - 1) ++count;
  return count;
}

// For each word of marks.
struct CountMarks {
  const uint32_t* marks;
  int64_t* counts;

  FT_HOST_DEVICE void operator()(int64_t i) const { counts[i] = count_bits(marks[i]); }
};

// For each word of marks, which it clears. New nodes come out ascending, as on the host.
struct AppendNew {
  Positions positions;
  const int64_t* marks_through;  // the running sum of CountMarks
  int64_t num_words;
  Nodes before, after;  // two lengths of one list

  FT_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t end = before.size() + marks_through[i];
    int64_t position = end - count_bits(positions.marks[i]), node = 32 * i;
    for (uint32_t bits = positions.marks[i]; bits && position < after.room; bits >>= 1, ++node) {
      if (bits & 1) {
        after.ids[position] = node;
        positions.of_node[node] = static_cast<uint32_t>(position++);
      }
    }
    positions.marks[i] = 0;
    if (i == num_words - 1) *after.wanted = end;
  }
};

// For each slot of the edges. It turns sources into positions.
struct Relabel {
  int64_t* sources;
  const int64_t* num_edges;
  int64_t edge_room;
  const uint32_t* position_of;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    if (*num_edges <= edge_room && i < *num_edges) sources[i] = position_of[sources[i]];
  }
};

// For each slot of the nodes, after the last hop.
struct Unplace {
  Nodes nodes;
  uint32_t* position_of;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    if (i < nodes.size()) position_of[nodes.ids[i]] = kUnplaced;
  }
};

#define FT_SAMPLING_KERNELS(X) X(PlaceSeeds) X(CountDraws) X(DrawSources) X(CountMarks) X(AppendNew) X(Relabel) X(Unplace)

}  // namespace ft::device
