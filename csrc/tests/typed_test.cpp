// Samples random graphs with several node sets, and checks every edge against the lists that they were made from.
#include <deque>
#include <set>

#include "loading/batch_maker.h"
#include "sampling/edge_list.h"
#include "tests/check.h"

namespace ft {
namespace {

struct ListedRelation {
  std::vector<int64_t> sources, targets, times;
};

// Requires that the hop took all visible edges.
void check_hop(const ListedRelation& listed, const SampledHop& hop, const SampledNodes& sources,
               const SampledNodes& targets, const Timing& timing) {
  const auto indptr = hop.indptr.span<int64_t>(), ids = hop.edge_ids->span<int64_t>();
  for (size_t i = 0; i + 1 < indptr.size(); ++i) {
    const int64_t group = targets.groups->as<int64_t>()[i], until = timing.horizons[group];
    std::multiset<int64_t> expected;
    for (size_t id = 0; id < listed.targets.size(); ++id) {
      const bool is_visible = listed.times.empty() || listed.times[id] <= until;
      if (is_visible && listed.targets[id] == targets.ids.as<int64_t>()[i]) expected.insert(id);
    }
    CHECK(expected == std::multiset<int64_t>(ids.begin() + indptr[i], ids.begin() + indptr[i + 1]));
    for (int64_t e = indptr[i]; e < indptr[i + 1]; ++e) {
      const int64_t position = hop.indices.as<int64_t>()[e];
      CHECK(position < hop.num_sources && sources.ids.as<int64_t>()[position] == listed.sources[ids[e]]);
      CHECK(sources.groups->as<int64_t>()[position] == group);
    }
  }
}

}  // namespace

void typed_samples_see_only_their_own_past() {
  for (int round = 0; round < 100; ++round) {
    const std::vector<NodeSet> sets{{between(1, 40)}, {between(1, 40)}, {between(1, 5000)}};
    std::deque<ListedRelation> listed;
    std::deque<EdgeList> stored;
    std::vector<Relation> relations;
    while (relations.size() < 5) {
      const size_t source = between(0, 2), target = between(0, 2);
      const bool is_timed = between(0, 3);
      auto& [sources, targets, times] = listed.emplace_back();
      for (int64_t k = between(0, 200); k > 0; --k) {
        sources.push_back(between(0, sets[source].count - 1));
        targets.push_back(between(0, sets[target].count - 1));
        if (is_timed) times.push_back(between(0, 9));
      }
      stored.emplace_back(EdgeColumns{sources, targets, times, {}}, sets[source].count, sets[target].count, round % 2);
      relations.push_back({stored.back().view(), source, target});
    }
    // Two sets have seeds, which either share one time or are cut into two groups.
    const std::vector<int64_t> groups = round % 3 ? std::vector<int64_t>{0, 1, 2} : std::vector<int64_t>();
    const SetSeeds first{{0, 0}, groups}, second{{sets[1].count - 1, 0}, groups};
    Timing timing{{between(0, 9), between(0, 9)}, {}};
    timing.times.resize(groups.empty() ? 1 : 2);
    for (const int64_t time : timing.times) timing.horizons.push_back(std::min<int64_t>(time, between(5, 12)));
    const std::vector<Hop> all(relations.size(), {-1, false, 0});
    const BatchRequest request{{{first, second, {}}, {all, all, all}, timing}};
    const Sample sample = BatchMaker({sets, relations}, {}, 3, 0).make(request, StopFlag()).sample;
    for (const std::vector<SampledHop>& hops : sample.hops) {
      for (size_t r = 0; r < relations.size(); ++r) {
        check_hop(listed[r], hops[r], sample.sets[relations[r].source], sample.sets[relations[r].target], timing);
      }
    }
  }
}

}  // namespace ft
