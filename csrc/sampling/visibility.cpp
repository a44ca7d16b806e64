#include "sampling/visibility.h"

#include <algorithm>

namespace ft {
namespace {

constexpr size_t kSearchedTogether = 128;

// A binary search for the end of a node's visible edges, which lies from `first` to first + length.
struct Search {
  const int64_t* first;
  int64_t length;
  int64_t time;
  EdgeRange* range;
};

// Cuts each search's range down to the edges that are no later than its time. All searches take
// one step in turn, so that their cache misses overlap.
void finish_searches(const int64_t* times, Search* searches, size_t count) {
  while (count > 0) {
    size_t unfinished = 0;
    for (size_t i = 0; i < count; ++i) {
      Search search = searches[i];
      const int64_t half = search.length / 2, is_visible = -int64_t{search.first[half] <= search.time};
      search.first += (half + 1) & is_visible;
      search.length = half - (~search.length & 1 & is_visible);
      search.range->degree = search.first - times - search.range->begin;
      prefetch(search.first + search.length / 2);
      searches[unfinished] = search;
      unfinished += search.length > 0;
    }
    count = unfinished;
  }
}

}  // namespace

void find_visible(const EdgeSet& edges, const Hop& hop, std::span<const int64_t> nodes, std::span<const int64_t> groups,
                  const GroupViews& views, const int64_t* draw_keys, Visible* out, const StopFlag& stop) {
  Search searches[kSearchedTogether];
  for (size_t begin = 0; begin < nodes.size(); begin += kSearchedTogether) {
    stop.check();
    const size_t end = std::min(begin + kSearchedTogether, nodes.size());
    size_t num_searches = 0;
    for (size_t i = begin; i < end; ++i) {
      if (i + kSearchedTogether / 4 < nodes.size()) prefetch(edges.indptr + nodes[i + kSearchedTogether / 4]);
      EdgeRange& range = out[i].range = edges.edges_of(nodes[i]);
      if (draw_keys) prefetch(draw_keys + nodes[i]);
      if (!edges.times) continue;
      prefetch(edges.times + range.begin + range.degree / 2);
      searches[num_searches] = {edges.times + range.begin, range.degree, views.times[groups[i]], &range};
      num_searches += range.degree > 0;
    }
    finish_searches(edges.times, searches, num_searches);
    for (size_t i = begin; i < end; ++i) {
      EdgeRange& range = out[i].range;
      out[i].degree = range.degree;
      if (views.latest && edges.times && hop.fanout >= 0 && range.degree > hop.fanout) {
        range = {range.begin + range.degree - hop.fanout, hop.fanout};
      }
      out[i].key = derive(hop.key, views.keyed_by_time ? views.times[groups[i]] : groups[i]);
      out[i].name = draw_keys ? draw_keys[nodes[i]] : nodes[i];
    }
  }
}

void count_visible(const EdgeSet& edges, std::span<const int64_t> nodes, std::span<const int64_t> times,
                   std::span<int64_t> degrees) {
  if (times.size() != nodes.size() || degrees.size() != nodes.size()) reject("Each node needs one time.");
  for (size_t i = 0; i < nodes.size(); ++i) {
    edges.check_target(nodes[i]);
    degrees[i] = (edges.times ? edges.edges_until(nodes[i], times[i]) : edges.edges_of(nodes[i])).degree;
  }
}

}  // namespace ft
