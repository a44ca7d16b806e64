#include "features/row_cache.h"

#include <algorithm>
#include <numeric>

#include "common/cpu.h"
#include "common/errors.h"

namespace ft {
namespace {

constexpr int64_t kMostRows = (int64_t{1} << 31) - 3;
constexpr size_t kNodesAhead = 16;

}  // namespace

RowCache::RowCache(std::span<const int64_t> owners, int64_t rank, std::span<const int64_t> held)
    : owners_(owners.begin(), owners.end()), capacity_(std::ssize(held)) {
  if (rank < 0 || rank + 1 >= std::ssize(owners_) || owners_[0] != 0 || !std::ranges::is_sorted(owners_)) {
    reject("The owners' offsets must ascend from 0, and include rank ", rank, ".");
  }
  first_own_ = owners_[rank];
  num_own_ = owners_[rank + 1] - first_own_;
  check_nodes(held);
  slot_of_ = slot_memory_.reserve(owners_.back());
  std::fill_n(slot_of_, owners_.back(), kAbsent);
  for (int32_t slot = 0; slot < capacity_; ++slot) {
    const int64_t node = held[slot];
    if (is_own(node) || slot_of_[node] != kAbsent) reject("Node ", node, " is local, or is cached twice.");
    slot_of_[node] = slot;
  }
}

void RowCache::check_nodes(std::span<const int64_t> nodes) const {
  if (std::ssize(nodes) > kMostRows) reject("A batch or a cache holds at most ", kMostRows, " rows.");
  const uint64_t num_nodes = owners_.back();
  for (const int64_t node : nodes) {
    if (static_cast<uint64_t>(node) >= num_nodes) reject("Node ", node, " has no owner.");
  }
}

FetchPlan RowCache::locate(std::span<const int64_t> nodes) {
  check_nodes(nodes);
  FetchPlan plan;
  plan.rows = row_pool_.acquire(nodes.size_bytes());
  int64_t* const rows = plan.rows.as<int64_t>();
  remote_.resize(std::max(remote_.size(), nodes.size()));
  size_t num_remote = 0;
  for (size_t i = 0; i < nodes.size(); ++i) {
    rows[i] = nodes[i] - first_own_;
    remote_[num_remote] = i;
    num_remote += !is_own(nodes[i]);
  }
  missed_.clear();
  for (size_t k = 0; k < num_remote; ++k) {
    if (k + kNodesAhead < num_remote) prefetch(slot_of_ + nodes[remote_[k + kNodesAhead]]);
    const int64_t i = remote_[k];
    int32_t& slot = slot_of_[nodes[i]];
    rows[i] = num_own_ + slot;
    if (slot >= 0) continue;
    missed_.push_back(i);
    if (slot == kAbsent) {
      slot = requested(0);
      plan.requests.push_back(nodes[i]);
    }
  }
  group_by_owner(plan);
  for (const int64_t i : missed_) rows[i] = num_own_ + capacity_ + requested(slot_of_[nodes[i]]);
  plan.num_local = nodes.size() - num_remote;
  plan.num_cached = num_remote - missed_.size();
  return plan;
}

// A batch lists its nodes in ascending runs, so the owner seldom changes from one to the next.
void RowCache::group_by_owner(FetchPlan& plan) {
  size_t owner = 0;
  const auto owner_of = [&](int64_t node) {
    if (node < owners_[owner] || node >= owners_[owner + 1]) {
      owner = std::ranges::upper_bound(owners_, node) - owners_.begin() - 1;
    }
    return owner;
  };
  plan.counts.assign(owners_.size() - 1, 0);
  for (const int64_t node : plan.requests) ++plan.counts[owner_of(node)];
  std::vector<int64_t> next(plan.counts.size()), grouped(plan.requests.size());
  std::exclusive_scan(plan.counts.begin(), plan.counts.end(), next.begin(), int64_t{0});
  for (const int64_t node : plan.requests) {
    const int64_t index = next[owner_of(node)]++;
    grouped[index] = node;
    slot_of_[node] = requested(index);
  }
  plan.requests = std::move(grouped);
}

FetchPlan RowCache::plan(std::span<const int64_t> nodes) {
  FetchPlan plan = locate(nodes);
  for (const int64_t node : plan.requests) slot_of_[node] = kAbsent;
  return plan;
}

}  // namespace ft
