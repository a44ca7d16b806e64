#include "sampling/subgraph.h"

#include <numeric>

#include "common/cpu.h"
#include "common/errors.h"
#include "sampling/draw_host.h"

namespace ft {
namespace {

constexpr size_t kNodesAhead = 8;
constexpr size_t kEdgesAhead = 40;

}  // namespace

SubgraphSampler::SubgraphSampler(const EdgeList& edges, SubgraphOptions options, size_t max_idle_buffers)
    : edges_(edges),
      options_(std::move(options)),
      node_pool_(max_idle_buffers),
      index_pool_(max_idle_buffers),
      id_pool_(max_idle_buffers) {
  if (options_.disjoint && options_.induced) reject("An induced subgraph can be neither disjoint nor temporal.");
  if (!edges.times.empty() && !options_.disjoint) reject("Temporal sampling must be disjoint.");
}

// Appends the edges of the nodes that have none yet. Their sources are still node ids.
void SubgraphSampler::draw(Work& work, std::span<const int64_t> nodes, const Subgraph& so_far,
                           std::span<const int64_t> seed_times, Hop hop) const {
  const int64_t* const indptr = edges_.indptr();
  const uint64_t hop_key = hop.key;
  std::vector<int64_t>& slots = work.sources;
  const size_t first_edge = slots.size();
  size_t used = first_edge;
  for (size_t i = work.indptr.size() - 1; i < nodes.size(); ++i) {
    if (i + kNodesAhead < nodes.size()) prefetch(indptr + nodes[i + kNodesAhead]);
    int64_t begin = indptr[nodes[i]], end = indptr[nodes[i] + 1];
    if (options_.disjoint) hop.key = derive(hop_key, so_far.seed_of[i]);
    if (const int64_t* const times = edges_.times.data()) {
      end = std::upper_bound(times + begin, times + end, seed_times[so_far.seed_of[i]]) - times;
      if (options_.latest && hop.fanout >= 0) begin = std::max(begin, end - hop.fanout);
    }
    const size_t most = used + draw_count(hop, end - begin);
    if (most > slots.size()) slots.resize(most + 4096);
    int64_t* next = slots.data() + used;
    if (edges_.weights.empty()) {
      draw_uniform(hop, nodes[i], end - begin, [&](int64_t offset) { *next++ = begin + offset; });
    } else {
      const auto weights = std::span(edges_.weights).subspan(begin, end - begin);
      for (int64_t count = draw_weighted(hop, nodes[i], weights, next); count > 0; --count) *next++ += begin;
    }
    work.indptr.push_back(used = next - slots.data());
  }
  slots.resize(used);
  work.edge_ids.resize(used);
  edges_.with_entries([&](const auto* entries) {
    for (size_t e = first_edge; e < used; ++e) {
      if (e + kEdgesAhead < used) prefetch(entries + slots[e + kEdgesAhead]);
      work.edge_ids[e] = entries[slots[e]].edge;
      slots[e] = entries[slots[e]].source;
    }
  });
}

// Turns the newest sources into positions, and lists the new nodes.
void SubgraphSampler::place(Work& work, NodeList& nodes, Subgraph& so_far, size_t first_edge) const {
  // The relabeler takes all edges of the known nodes, so the earlier hops' are hidden from it.
  std::vector<int64_t> newest(work.indptr.size());
  std::ranges::transform(work.indptr, newest.begin(), [&](int64_t at) { return std::max<int64_t>(at, first_edge); });
  for (size_t seed = 0; seed < work.groups.size(); ++seed) {
    std::vector<Range>& known = work.groups[seed];
    const Range frontier = known.back();
    const int64_t first_new = nodes.size();
    work.relabeler.mark({work.sources.data() + newest[frontier.begin], work.sources.data() + newest[frontier.end]});
    work.relabeler.relabel(nodes, known, newest.data(), work.sources.data());
    known.push_back({first_new, nodes.size()});
    if (options_.disjoint) so_far.seed_of.resize(nodes.size(), seed);
  }
}

void SubgraphSampler::induce(Work& work, std::span<const int64_t> nodes) const {
  work.position_of.resize(edges_.num_nodes, -1);
  for (size_t i = nodes.size(); i-- > 0;) work.position_of[nodes[i]] = i;
  work.indptr = {0};
  work.sources.clear();
  work.edge_ids.clear();
  edges_.with_entries([&](const auto* entries) {
    for (const int64_t node : nodes) {
      for (int64_t at = edges_.indptr()[node]; at < edges_.indptr()[node + 1]; ++at) {
        if (const int64_t position = work.position_of[entries[at].source]; position >= 0) {
          work.sources.push_back(position);
          work.edge_ids.push_back(entries[at].edge);
        }
      }
      work.indptr.push_back(work.sources.size());
    }
  });
  for (const int64_t node : nodes) work.position_of[node] = -1;
}

// Working state that has thrown is dropped, half-made as it is.
Subgraph SubgraphSampler::sample(std::span<const int64_t> seeds, std::span<const int64_t> seed_times, uint64_t key) {
  for (const int64_t seed : seeds) {
    if (seed < 0 || seed >= edges_.num_nodes)
      reject("Node ", seed, " is not in the graph, which has ", edges_.num_nodes, " nodes.");
  }
  if (!edges_.times.empty() && seed_times.size() != seeds.size()) reject("Each seed needs a time.");
  std::unique_ptr<Work> work;
  if (std::lock_guard lock(mutex_); !idle_.empty()) {
    work = std::move(idle_.back());
    idle_.pop_back();
  }
  if (!work) work = std::make_unique<Work>(edges_.num_nodes);
  work->indptr = {0};
  work->sources.clear();
  work->edge_ids.clear();
  work->groups.clear();

  Subgraph result;
  NodeList nodes(node_pool_, seeds);
  if (!options_.disjoint) work->groups.push_back({{0, nodes.size()}});
  for (int64_t seed = 0; options_.disjoint && seed < nodes.size(); ++seed) {
    work->groups.push_back({{seed, seed + 1}});
    result.seed_of.push_back(seed);
  }
  result.node_counts.push_back(nodes.size());
  for (size_t h = 0; h < options_.fanouts.size(); ++h) {
    const int64_t first_edge = work->sources.size(), first_new = nodes.size();
    dispatch([&] {
      draw(*work, nodes.span(), result, seed_times, {options_.fanouts[h], options_.replace, derive(key, h)});
    });
    place(*work, nodes, result, first_edge);
    result.node_counts.push_back(nodes.size() - first_new);
    result.edge_counts.push_back(std::ssize(work->sources) - first_edge);
  }
  if (options_.induced) induce(*work, nodes.span());

  const size_t num_edges = work->sources.size();
  result.nodes = nodes.buffer();
  result.edge_ids = id_pool_.copy_of(work->edge_ids.data(), num_edges * sizeof(int64_t));
  result.edge_index = index_pool_.acquire(2 * num_edges * sizeof(int64_t));
  int64_t* const targets = std::ranges::copy(work->sources, result.edge_index.as<int64_t>()).out;
  for (size_t i = 0; i + 1 < work->indptr.size(); ++i)
    std::fill(targets + work->indptr[i], targets + work->indptr[i + 1], i);
  std::lock_guard lock(mutex_);
  idle_.push_back(std::move(work));
  return result;
}

}  // namespace ft
