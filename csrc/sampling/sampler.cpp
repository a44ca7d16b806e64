#include "sampling/sampler.h"

#include <algorithm>

#include "common/cpu.h"
#include "sampling/draw_host.h"

namespace ft {
namespace {

constexpr int64_t kNodesAhead = 8;
constexpr int64_t kEdgesAhead = 32;
constexpr int64_t kEdgesLoadedTogether = 8;
constexpr int64_t kNodesBetweenStopChecks = 1024;
constexpr int64_t kLargestSmallFanout = 64;
constexpr int64_t kMostNodesMarkedInCache = 1 << 22;
constexpr int64_t kMostEdges = int64_t{1} << 40;

// Room for a hop's draws. Small fanouts give a bound without reading the graph.
int64_t most_draws(const Graph graph, std::span<const int64_t> nodes, const Hop hop) {
  const int64_t count = std::ssize(nodes);
  if (hop.fanout >= 0 && hop.fanout <= kLargestSmallFanout) return count * hop.fanout;
  int64_t total = 0;
  for (const int64_t node : nodes) {
    const int64_t drawn = draw_count(hop, graph.edges_of(node).degree);
    if (drawn > kMostEdges - total) reject("A hop would draw over 2^40 edges; lower the batch size or the fanouts.");
    total += drawn;
  }
  return total;
}

// The draws that read all of a node's edges, kept out of the uniform draw's loop. Returns their end.
[[gnu::noinline]] int64_t* draw_by_scanning(const Graph& graph, int64_t node, EdgeRange edges, const Hop& hop,
                                            int64_t* out) {
  int64_t count = hop.fanout;
  if (hop.weighted) {
    if (!graph.weights) reject("Weighted sampling needs edge weights.");
    count = draw_weighted(hop, node, {graph.weights + edges.begin, graph.weights + edges.begin + edges.degree}, out);
  } else {
    const auto priority = [&](int64_t offset) { return derive(hop.key, graph.any_source_of(edges.begin + offset)); };
    draw_lowest(edges.degree, count, priority, out);
  }
  for (; count > 0; --count) *out++ += edges.begin;
  return out;
}

// Writes the positions of each node's drawn edges to `out` and fills `indptr`.
// Calls on_edge(position) for each, and after_node(number of edges so far).
template <class OnEdge, class AfterNode>
void draw_hop(const Graph graph, std::span<const int64_t> nodes, const Hop hop, int64_t* indptr, std::span<int64_t> out,
              const StopFlag& stop, OnEdge on_edge, AfterNode after_node) {
  const int64_t num_nodes = std::ssize(nodes);
  int64_t* next = out.data();
  indptr[0] = 0;
  for (int64_t i = 0; i < num_nodes; ++i) {
    if (i % kNodesBetweenStopChecks == 0) stop.check();
    if (i + kNodesAhead < num_nodes) prefetch(graph.indptr + nodes[i + kNodesAhead]);
    const EdgeRange edges = graph.edges_of(nodes[i]);
    if (draw_count(hop, edges.degree) > out.data() + out.size() - next) {
      reject("The graph changed while it was being sampled.");
    }
    if (hop.weighted || shares_numbers(hop, edges.degree)) [[unlikely]] {
      if (i + 2 < num_nodes) graph.prefetch_edges_of(nodes[i + 2]);
      next = draw_by_scanning(graph, nodes[i], edges, hop, next);
    } else {
      draw_uniform(hop, nodes[i], edges.degree, [&](int64_t offset) { on_edge(*next++ = edges.begin + offset); });
    }
    after_node(indptr[i + 1] = next - out.data());
  }
}

// Each slot of `out` holds an edge's position while its source is being fetched
// from memory, and the source afterwards.
template <class Id, class Visit>
void draw_sources(const Graph graph, std::span<const int64_t> nodes, const Hop hop, int64_t* indptr,
                  std::span<int64_t> out, const StopFlag& stop, Visit visit) {
  int64_t loaded = 0;
  const auto load = [&](int64_t count) {
    int64_t* const slots = out.data() + loaded;
    for (int64_t i = 0; i < count; ++i) visit(slots[i] = graph.source_of<Id>(slots[i]));
    loaded += count;
  };
  draw_hop(
      graph, nodes, hop, indptr, out, stop,
      [=](int64_t position) { prefetch(static_cast<const Id*>(graph.indices) + position); },
      [&](int64_t drawn) {
        while (drawn - loaded >= kEdgesAhead + kEdgesLoadedTogether) load(kEdgesLoadedTogether);
      });
  load(indptr[nodes.size()] - loaded);
}

template <class Visit>
void draw_any_sources(const Graph& graph, std::span<const int64_t> nodes, const Hop& hop, int64_t* indptr,
                      std::span<int64_t> out, const StopFlag& stop, Visit visit) {
  if (graph.wide_indices) {
    dispatch([&] { draw_sources<int64_t>(graph, nodes, hop, indptr, out, stop, visit); });
  } else {
    dispatch([&] { draw_sources<int32_t>(graph, nodes, hop, indptr, out, stop, visit); });
  }
}

// Turns the edges' positions in `slots` into their sources.
void weigh(const Graph& graph, std::span<const int64_t> nodes, const int64_t* indptr, const Weighting& weighting,
           int64_t* slots, float* weights) {
  const int64_t num_edges = indptr[nodes.size()];
  for (size_t i = 0; i < nodes.size(); ++i) {
    for (int64_t e = indptr[i]; e < indptr[i + 1]; ++e) {
      if (e + 2 * kEdgesAhead < num_edges) {
        graph.prefetch_edge(slots[e + 2 * kEdgesAhead]);
        if (weighting.edge_weights) prefetch(weighting.edge_weights + slots[e + kEdgesAhead]);
        if (weighting.source_scale) prefetch(weighting.source_scale + graph.any_source_of(slots[e + kEdgesAhead]));
      }
      const int64_t edge = slots[e];
      weights[e] = weighting.of(edge, slots[e] = graph.any_source_of(edge), nodes[i]);
    }
  }
}

}  // namespace

SampledHop draw_reads(const Graph& graph, std::span<const int64_t> nodes, const Hop& hop, const Weighting& weighting,
                      SamplePools& pools, size_t hop_number, const StopFlag& stop) {
  SampledHop result{
      pools.indptr.at(hop_number).acquire(nodes.size_bytes() + sizeof(int64_t)),
      pools.indices.at(hop_number).acquire((nodes.size() + most_draws(graph, nodes, hop)) * sizeof(int64_t)),
      std::ssize(nodes)};
  int64_t* const indptr = result.indptr.as<int64_t>();
  std::ranges::copy(nodes, result.indices.as<int64_t>());
  const std::span<int64_t> sources = result.indices.span<int64_t>().subspan(nodes.size());
  const auto ignore = [](int64_t) {};
  if (weighting.any()) {
    draw_hop(graph, nodes, hop, indptr, sources, stop, ignore, ignore);
    result.weights = pools.weights.acquire(indptr[nodes.size()] * sizeof(float));
    weigh(graph, nodes, indptr, weighting, sources.data(), result.weights->as<float>());
  } else {
    draw_any_sources(graph, nodes, hop, indptr, sources, stop, ignore);
  }
  result.indices.bytes = (nodes.size() + indptr[nodes.size()]) * sizeof(int64_t);
  return result;
}

SamplePools::SamplePools(size_t num_hops, size_t max_idle) : nodes(max_idle), weights(max_idle) {
  for (size_t hop = 0; hop < num_hops; ++hop) {
    indptr.emplace_back(max_idle);
    indices.emplace_back(max_idle);
  }
}

Sample SamplePools::copy_of(const Sample& sample) {
  const auto copy = [](BufferPool& pool, const Buffer& from) { return pool.copy_of(from.as<void>(), from.bytes); };
  Sample result{copy(nodes, sample.nodes), {}};
  for (size_t h = 0; h < sample.hops.size(); ++h) {
    const SampledHop& hop = sample.hops[h];
    result.hops.push_back({copy(indptr.at(h), hop.indptr), copy(indices.at(h), hop.indices), hop.num_sources});
    if (hop.weights) result.hops.back().weights = copy(weights, *hop.weights);
  }
  return result;
}

Sampler::Sampler(const Graph& graph) : graph_(graph), relabeler_(graph.num_nodes) {}

void Sampler::start(std::span<const int64_t> seeds, std::span<const int64_t> groups) {
  for (const int64_t seed : seeds) graph_.check_node(seed);
  group_nodes_.clear();
  if (groups.empty()) return group_nodes_.push_back({{0, std::ssize(seeds)}});
  if (groups.front() != 0 || groups.back() != std::ssize(seeds) || !std::ranges::is_sorted(groups)) {
    reject("Seed groups must ascend from 0 to the number of seeds, ", seeds.size(), ".");
  }
  for (size_t g = 0; g + 1 < groups.size(); ++g) group_nodes_.push_back({{groups[g], groups[g + 1]}});
}

SampledHop Sampler::expand(NodeList& nodes, const Hop& hop, BufferPool& indptr_pool, BufferPool& indices_pool,
                           const StopFlag& stop) {
  const std::span<const int64_t> destinations = nodes.span();
  SampledHop result{indptr_pool.acquire((destinations.size() + 1) * sizeof(int64_t)),
                    indices_pool.acquire(most_draws(graph_, destinations, hop) * sizeof(int64_t))};
  int64_t* const indptr = result.indptr.as<int64_t>();
  const std::span<int64_t> sources = result.indices.span<int64_t>();

  // A lone group is marked while the draws wait for memory, which is free while the marks stay in cache.
  const bool one_group = group_nodes_.size() == 1;
  const Marks marks = relabeler_.marks();
  const auto draw = [&](auto visit) { draw_any_sources(graph_, destinations, hop, indptr, sources, stop, visit); };
  if (!one_group) {
    draw([](int64_t) {});
  } else if (graph_.num_nodes > kMostNodesMarkedInCache) {
    draw([](int64_t) {});
    relabeler_.mark(sources.first(indptr[destinations.size()]));
  } else if (relabeler_.expect_dense(std::ssize(sources))) {
    draw([marks](int64_t source) { marks.add_to_used_word(source); });
  } else {
    draw([marks](int64_t source) { marks.add(source); });
  }
  result.indices.bytes = indptr[destinations.size()] * sizeof(int64_t);

  for (std::vector<Range>& known : group_nodes_) {
    stop.check();
    if (!one_group) {
      for (const Range& range : known) {
        for (int64_t edge = indptr[range.begin]; edge < indptr[range.end]; ++edge) marks.add(sources[edge]);
      }
    }
    const int64_t first_new = nodes.size();
    relabeler_.relabel(nodes, known, indptr, sources.data());
    known.push_back({first_new, nodes.size()});
  }
  result.num_sources = nodes.size();
  return result;
}

Sample Sampler::sample(std::span<const int64_t> seeds, std::span<const int64_t> groups, std::span<const Hop> hops,
                       const Weighting* fused, SamplePools& pools, const StopFlag& stop) {
  start(seeds, groups);
  NodeList nodes(pools.nodes, seeds);
  Sample result;
  for (size_t h = 0; h < hops.size(); ++h) {
    result.hops.push_back(fused && h + 1 == hops.size()
                              ? draw_reads(graph_, nodes.span(), hops[h], *fused, pools, h, stop)
                              : expand(nodes, hops[h], pools.indptr.at(h), pools.indices.at(h), stop));
  }
  result.nodes = nodes.buffer();
  return result;
}

Buffer drawn_edges(const Graph& graph, std::span<const int64_t> nodes, const Hop& hop) {
  const std::vector<int64_t> checked(nodes.begin(), nodes.end());
  for (const int64_t node : checked) graph.check_node(node);
  std::vector<int64_t> indptr(checked.size() + 1);
  Buffer edges = BufferPool(0).acquire(most_draws(graph, checked, hop) * sizeof(int64_t));
  const auto ignore = [](int64_t) {};
  draw_hop(graph, checked, hop, indptr.data(), edges.span<int64_t>(), StopFlag(), ignore, ignore);
  edges.bytes = indptr.back() * sizeof(int64_t);
  return edges;
}

}  // namespace ft
