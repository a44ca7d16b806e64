// A block's edges, by destination and by source, and the weights that follow from its degrees.
#pragma once

#include "cuda/element.h"

namespace ft::device {

// A padded block has more slots than edges. No kernel walks the slots from size() on.
struct BlockEdges {
  const int64_t *indptr, *indices;
  int64_t num_dst, slots;

  FT_HOST_DEVICE int64_t size() const { return indptr[num_dst]; }
  FT_HOST_DEVICE int64_t destination_of(int64_t edge) const { return row_of(indptr, num_dst, edge); }
  // A destination's number of edges, or 1 if it has none.
  FT_HOST_DEVICE float divisor(int64_t d) const {
    const int64_t count = indptr[d + 1] - indptr[d];
    return static_cast<float>(count ? count : 1);
  }
};

// The edges of source s are order[offsets[s]] to order[offsets[s + 1] - 1], in the block's order.
struct EdgesBySource {
  int64_t* offsets;
  const int64_t* order;
  int32_t* destinations;  // of the edges in `order`
};

// For each entry of `offsets` or each slot, whichever are more. It completes a stable sort of the sources.
struct IndexBySource {
  BlockEdges edges;
  const int32_t* sorted;
  int64_t num_src;
  EdgesBySource out;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    // The padding has the last source and the last slots, so the sort has left it at the end.
    int64_t low = 0, high = edges.size();
    if (i < high) out.destinations[i] = static_cast<int32_t>(edges.destination_of(out.order[i]));
    if (i > num_src) return;
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      if (sorted[middle] < i) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    out.offsets[i] = low;
  }
};

// For each destination or each slot, whichever are more: the weights of GCN's sum or, without `norms`, of GIN's.
struct WeighByDegree {
  BlockEdges edges;
  const int64_t *degrees, *ids;
  const float *norms, *loop_weights, *given;  // `given` holds the graph's own edge weights, if it has any
  float *edge_weights, *scale, *own_weights;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    if (i < edges.num_dst) {
      const float norm = norms ? norms[i] : 1;
      scale[i] = static_cast<float>(degrees[i]) / edges.divisor(i) * norm;
      own_weights[i] = norms ? loop_weights[i] * (norm * norm) : 1;
    }
    if (i >= edges.slots) return;
    // A node's own term is added exactly, so a drawn loop must not count again.
    const bool counts = i < edges.size() && ids[edges.indices[i]] != ids[edges.destination_of(i)];
    edge_weights[i] = counts ? norms[edges.indices[i]] * (given ? given[i] : 1) : 0;
  }
};

#define FT_BLOCK_KERNELS(X) X(IndexBySource) X(WeighByDegree)

}  // namespace ft::device
