// A missed row can be fetched, or left to its owner, which then sends one sum for
// each destination that needs it. The cheapest mix is a weighted vertex cover of
// rows and (destination, owner) pairs; a few local moves come close to it.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace ft {

// Chooses, for one batch, which rows are fetched and which are summed by their owners.
class SumChoice {
 public:
  // The missed sources of one destination that belong to one owner.
  struct Pair {
    int64_t destination;
    int32_t owner;
    uint32_t begin, end;  // its entries in requests_
    bool summed;
  };

  void start(size_t num_requests);
  // The row must be fetched whatever is summed.
  void pin(uint32_t request) { needs_[request] += kPinned; }
  // Requires that a pair's edges are added one after the other.
  void add_edge(int64_t destination, int32_t owner, uint32_t request);
  // `sum_cost` is the size of a sum divided by the size of a row.
  void choose(double sum_cost);

  std::span<const Pair> pairs() const { return pairs_; }
  bool is_needed(uint32_t request) const { return needs_[request] > 0; }

 private:
  static constexpr int64_t kPinned = int64_t{1} << 40;

  std::span<const uint32_t> requests_of(const Pair& pair) const {
    return std::span(requests_).subspan(pair.begin, pair.end - pair.begin);
  }
  // These switch a pair to a sum or back, and return by how many the rows to fetch fall or rise.
  int64_t sum(Pair& pair);
  int64_t unsum(Pair& pair);

  std::vector<Pair> pairs_;
  std::vector<uint32_t> requests_;
  std::vector<int64_t> needs_;  // for each request, its edges in pairs that are not summed
};

}  // namespace ft
