// The weighted neighbour sum and its gradients. One thread makes each sum in a fixed order, so reruns agree in bits.
#pragma once

#include "cuda/block_kernels.h"
#include "cuda/dense_kernels.h"

namespace ft::device {

// sum[d, h] = scale[d] * (sum of edge_weights[e, h] * a[indices[e]] over d's edges) + own_weights[d, h] * a[d],
// where a = gate(x). The three weights are optional.
//
// A head takes `span` columns of a row of the result: its sum, then a[d] if `copies_own` is set. If columns remain,
// the first is 1 and the others are 0, so that the product which follows adds a bias.
struct NeighbourSum {
  BlockEdges edges;
  const float *edge_weights, *scale, *own_weights;
  bool is_mean, copies_own;
  int64_t heads, width, span;
  Gate gate;
  Rows x;

  FT_HOST_DEVICE float scale_of(int64_t d) const { return is_mean ? 1 / edges.divisor(d) : scale ? scale[d] : 1; }
  FT_HOST_DEVICE float weight_of(int64_t e, int64_t head) const {
    return edge_weights ? edge_weights[e * heads + head] : 1;
  }
  template <int N>
  FT_HOST_DEVICE Pack<N> activated(uint64_t key, int64_t row, int column, int count) const {
    const Pack<N> values = x.load<N>(row, column, count);
    return gate.apply(values, values, key, row, column);
  }
};

// For each pack of each destination and head.
template <int N>
struct SumNeighbours {
  NeighbourSum how;
  Rows reduced;  // a fused block's sums over its edges, or absent
  Rows out;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    const PackPlace<N> at(i, how.heads, how.width);
    const int64_t d = at.row, first = at.head * how.span;
    const uint64_t key = how.gate.key_of(0);
    Pack<N> sum = {}, result = {};
    if (reduced.data) {
      sum = reduced.load<N>(d, at.column, at.count);
    } else {
      for (int64_t e = how.edges.indptr[d], end = how.edges.indptr[d + 1]; e < end; ++e) {
        sum.add(how.activated<N>(key, how.edges.indices[e], at.column, at.count), how.weight_of(e, at.head));
      }
    }
    result.add(sum, how.scale_of(d));
    if (how.own_weights || how.copies_own) {
      const Pack<N> own = how.activated<N>(key, d, at.column, at.count);
      if (how.own_weights) result.add(own, how.own_weights[d * how.heads + at.head]);
      if (how.copies_own) out.store(d, first + how.width + at.column, at.count, own);
    }
    out.store(d, first + at.column, at.count, result);

    // The row's first threads write the remaining columns.
    const int64_t used = how.copies_own ? 2 * how.width : how.width;
    for (int64_t c = used + at.column; c < how.span; c += (how.width + N - 1) / N * N) {
      out.store(d, first + c, static_cast<int>(lesser(N, how.span - c)), Pack<N>{{c == used ? 1.0f : 0.0f}});
    }
  }
};
using SumNeighbours4 = SumNeighbours<4>;
using SumNeighbours8 = SumNeighbours<8>;

// For each pack of each source: the gradient of x.
template <int N>
struct SpreadGradient {
  NeighbourSum how;
  EdgesBySource by_source;  // absent for a fused block
  Rows gradient, out;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    const PackPlace<N> at(i, 1, how.width);
    const int64_t s = at.row;
    const Pack<N> signs = how.gate.relu ? how.x.load<N>(s, at.column, at.count) : Pack<N>{};
    const int64_t begin = by_source.offsets ? by_source.offsets[s] : 0;
    const int64_t end = by_source.offsets ? by_source.offsets[s + 1] : 0;
    Pack<N> sum = {};
    for (int64_t head = 0; head < how.heads; ++head) {
      const int64_t column = head * how.span + at.column;
      if (s < how.edges.num_dst) {
        if (how.own_weights) sum.add(gradient.load<N>(s, column, at.count), how.own_weights[s * how.heads + head]);
        if (how.copies_own) sum.add(gradient.load<N>(s, column + how.width, at.count), 1);
      }
      for (int64_t k = begin; k < end; ++k) {
        const int64_t d = by_source.destinations[k];
        const float weight = how.edge_weights ? how.weight_of(by_source.order[k], head) : 1;
        sum.add(gradient.load<N>(d, column, at.count), weight * how.scale_of(d));
      }
    }
    out.store(s, at.column, at.count, how.gate.apply(sum, signs, how.gate.key_of(0), s, at.column));
  }
};
using SpreadGradient4 = SpreadGradient<4>;
using SpreadGradient8 = SpreadGradient<8>;

// For each head of each slot, and then of each destination: the gradient of its weight.
template <int N>
struct WeightGradients {
  NeighbourSum how;
  Rows gradient;
  float *of_edges, *of_own;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t e = i / how.heads, head = i % how.heads;
    if (const int64_t d = e - how.edges.slots; d >= 0) {
      of_own[d * how.heads + head] = how.own_weights ? dot(d, d, head) : 0;
    } else if (e < how.edges.size()) {
      const int64_t destination = how.edges.destination_of(e);
      of_edges[i] = how.scale_of(destination) * dot(how.edges.indices[e], destination, head);
    } else {
      of_edges[i] = 0;
    }
  }
  FT_HOST_DEVICE float dot(int64_t s, int64_t d, int64_t head) const {
    const uint64_t key = how.gate.key_of(0);
    float total = 0;
    for (int column = 0; column < how.width; column += N) {
      const int count = static_cast<int>(lesser(N, how.width - column));
      const Pack<N> a = how.activated<N>(key, s, column, count);
      const Pack<N> b = gradient.load<N>(d, head * how.span + column, count);
      FT_UNROLL
      for (int k = 0; k < N; ++k) total += a.at[k] * b.at[k];
    }
    return total;
  }
};
using WeightGradients4 = WeightGradients<4>;
using WeightGradients8 = WeightGradients<8>;

#define FT_AGGREGATE_KERNELS(X) \
  X(SumNeighbours4) X(SumNeighbours8) X(SpreadGradient4) X(SpreadGradient8) X(WeightGradients4) X(WeightGradients8)

}  // namespace ft::device
