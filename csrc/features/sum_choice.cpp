#include "features/sum_choice.h"

namespace ft {
namespace {

constexpr int kRounds = 2;

}  // namespace

void SumChoice::start(size_t num_requests) {
  pairs_.clear();
  requests_.clear();
  needs_.assign(num_requests, 0);
}

void SumChoice::add_edge(int64_t destination, int32_t owner, uint32_t request) {
  const uint32_t at = requests_.size();
  if (pairs_.empty() || pairs_.back().destination != destination || pairs_.back().owner != owner) {
    pairs_.push_back({destination, owner, at, at, false});
  }
  requests_.push_back(request);
  ++pairs_.back().end;
  ++needs_[request];
}

int64_t SumChoice::sum(Pair& pair) {
  int64_t freed = 0;
  for (const uint32_t request : requests_of(pair)) freed += --needs_[request] == 0;
  pair.summed = true;
  return freed;
}

int64_t SumChoice::unsum(Pair& pair) {
  int64_t needed = 0;
  for (const uint32_t request : requests_of(pair)) needed += needs_[request]++ == 0;
  pair.summed = false;
  return needed;
}

// Each row's cost is shared equally among the edges that need it. A pair starts as a sum if its
// shares cost more than a sum does. A tie goes to the rows, because they can be cached.
void SumChoice::choose(double sum_cost) {
  for (Pair& pair : pairs_) {
    float shares = 0;
    for (const uint32_t request : requests_of(pair)) shares += 1.0f / static_cast<float>(needs_[request]);
    pair.summed = shares > sum_cost + 1e-3;
  }
  double saved = 0;
  for (Pair& pair : pairs_) {
    if (pair.summed) saved += sum(pair) - sum_cost;
  }
  for (int round = 0; round < kRounds; ++round) {
    for (Pair& pair : pairs_) {
      if (pair.end - pair.begin <= sum_cost) continue;
      if (pair.summed) saved -= unsum(pair) - sum_cost;
      if (const double gain = sum(pair) - sum_cost; gain > 0) {
        saved += gain;
      } else {
        unsum(pair);
      }
    }
  }
  for (Pair& pair : pairs_) {
    if (saved <= 0 && pair.summed) unsum(pair);
  }
}

}  // namespace ft
