// GAT's softmax over each destination's edges and the destination itself, and its gradient.
#pragma once

#include <cmath>

#include "cuda/block_kernels.h"

namespace ft::device {

// A row of `values` holds a node's score for each head as a source, and then as a destination.
struct Scores {
  static constexpr float kSlope = 0.2f;

  const float* values;
  int64_t heads;

  FT_HOST_DEVICE float sum(int64_t s, int64_t d, int64_t head) const {
    return values[2 * s * heads + head] + values[(2 * d + 1) * heads + head];
  }
  // The leaky ReLU's slope, and its result, for an edge from s to d.
  FT_HOST_DEVICE float slope(int64_t s, int64_t d, int64_t head) const { return sum(s, d, head) > 0 ? 1 : kSlope; }
  FT_HOST_DEVICE float logit(int64_t s, int64_t d, int64_t head) const { return slope(s, d, head) * sum(s, d, head); }
};

// For each head of each destination or each slot, whichever are more. Loops and padding get a share of 0.
struct Attend {
  BlockEdges edges;
  Scores scores;
  const int64_t *degrees, *ids;
  float *edge_shares, *own_shares;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t heads = scores.heads, d = i / heads, head = i % heads;
    if (i >= edges.size() * heads && i < edges.slots * heads) edge_shares[i] = 0;
    if (d >= edges.num_dst) return;
    const int64_t begin = edges.indptr[d], end = edges.indptr[d + 1], id = ids[d];
    const float own_logit = scores.logit(d, d, head);
    float largest = own_logit;
    for (int64_t e = begin; e < end; ++e) {
      const int64_t s = edges.indices[e];
      largest = fmaxf(largest, edge_shares[e * heads + head] = ids[s] == id ? -INFINITY : scores.logit(s, d, head));
    }
    const float scale = static_cast<float>(degrees[d]) / edges.divisor(d), own = expf(own_logit - largest);
    float total = own;
    for (int64_t e = begin; e < end; ++e) {
      float& share = edge_shares[e * heads + head];
      total += share = expf(share - largest) * scale;
    }
    for (int64_t e = begin; e < end; ++e) edge_shares[e * heads + head] /= total;
    own_shares[i] = own / total;
  }
};

// For each head of each destination: the gradient of each edge's summed scores, and its own part of `of_scores`.
struct AttentionGradientByDestination {
  BlockEdges edges;
  Scores scores;
  const float *edge_shares, *own_shares, *of_edge_shares, *of_own_shares;
  float *of_edges, *of_scores;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t heads = scores.heads, d = i / heads, head = i % heads;
    const int64_t begin = edges.indptr[d], end = edges.indptr[d + 1];
    float mean = own_shares[i] * of_own_shares[i];
    for (int64_t e = begin; e < end; ++e) mean += edge_shares[e * heads + head] * of_edge_shares[e * heads + head];
    float total = own_shares[i] * (of_own_shares[i] - mean) * scores.slope(d, d, head);
    of_scores[2 * d * heads + head] = total;
    for (int64_t e = begin; e < end; ++e) {
      const int64_t at = e * heads + head;
      total += of_edges[at] = edge_shares[at] * (of_edge_shares[at] - mean) * scores.slope(edges.indices[e], d, head);
    }
    of_scores[(2 * d + 1) * heads + head] = total;
  }
};

// For each head of each source: completes `of_scores` with the edges that leave it.
struct AttentionGradientBySource {
  EdgesBySource by_source;
  int64_t num_dst, heads;
  const float* of_edges;
  float* of_scores;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t s = i / heads, head = i % heads, at = 2 * s * heads + head;
    float total = s < num_dst ? of_scores[at] : 0;
    for (int64_t k = by_source.offsets[s]; k < by_source.offsets[s + 1]; ++k) {
      total += of_edges[by_source.order[k] * heads + head];
    }
    of_scores[at] = total;
    if (s >= num_dst) of_scores[at + heads] = 0;
  }
};

#define FT_ATTENTION_KERNELS(X) X(Attend) X(AttentionGradientByDestination) X(AttentionGradientBySource)

}  // namespace ft::device
