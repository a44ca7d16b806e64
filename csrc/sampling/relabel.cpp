#include "sampling/relabel.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "common/cpu.h"
#include "common/errors.h"

namespace ft {
namespace {

// A bitmap with a running count for each word.
struct RankedSet {
  const uint64_t* bits;
  const uint32_t* before;

  bool contains(int64_t value) const { return (bits[value >> 6] >> (value & 63)) & 1; }
  // How many members are smaller than `value`.
  int64_t rank(int64_t value) const {
    return before[value >> 6] + std::popcount(bits[value >> 6] & ((uint64_t{1} << (value & 63)) - 1));
  }
};

template <class Visit>
void for_each_bit(uint64_t bits, int64_t word, Visit visit) {
  for (; bits; bits &= bits - 1) visit(word * 64 + std::countr_zero(bits));
}

// Calls visit(node, position) from last to first, so that a repeated seed ends up with its first position.
template <class Visit>
void for_each_known(const int64_t* nodes, std::span<const Range> known, Visit visit) {
  for (size_t r = known.size(); r-- > 0;) {
    const Range range = known[r];
    for (int64_t i = range.end; i-- > range.begin;) visit(nodes[i], i);
  }
}

void check_batch_size(int64_t num_nodes) {
  if (num_nodes >= UINT32_MAX) reject("A batch would hold over 4 billion nodes; lower the batch size or the fanouts.");
}

constexpr int64_t kEdgesPerBlock = 512;
constexpr int kNodesAtOnce = 6;
constexpr size_t kRanksAhead = 24;

// Replaces each source by its position in the batch.
// Three short loops without branches keep more cache misses in flight than one long one.
void place(std::span<int64_t> sources, const RankedSet marked, const RankedSet known_ranks,
           const uint32_t* known_positions, int64_t first_new) {
#pragma GCC unroll 4
  for (size_t i = 0; i < sources.size(); ++i) {
    const int64_t later = sources[std::min(i + kRanksAhead, sources.size() - 1)] >> 6;
    prefetch(marked.bits + later);
    prefetch(marked.before + later);
    sources[i] = marked.rank(sources[i]);
  }
  struct {
    int64_t* source;
    int64_t index;
  } known_slots[kEdgesPerBlock];
  int64_t num_known = 0;
#pragma GCC unroll 4
  for (int64_t& source : sources) {
    const int64_t rank = source;
    const bool is_known = known_ranks.contains(rank);
    const int64_t known_below = known_ranks.rank(rank);
    source = first_new + rank - known_below;
    known_slots[num_known] = {&source, known_below};
    num_known += is_known;
  }
  for (int64_t i = 0; i < num_known; ++i) *known_slots[i].source = known_positions[known_slots[i].index];
}

}  // namespace

int64_t* NodeList::extend(int64_t count) {
  const size_t used = buffer_.bytes, needed = used + count * sizeof(int64_t);
  if (needed > buffer_.capacity()) {
    Buffer larger = pool_.acquire(std::max(needed, used + used / 2));
    std::memcpy(larger.as<void>(), buffer_.as<void>(), used);
    buffer_ = std::move(larger);
  }
  buffer_.bytes = needed;
  return buffer_.as<int64_t>() + used / sizeof(int64_t);
}

Relabeler::Relabeler(int64_t num_nodes)
    : num_summary_words_(num_nodes / 4096 + 1),
      memory_(num_summary_words_ * (65 * sizeof(uint64_t) + 64 * sizeof(uint32_t))),
      marks_{static_cast<uint64_t*>(memory_.data()), static_cast<uint64_t*>(memory_.data()) + 64 * num_summary_words_},
      marks_before_(reinterpret_cast<uint32_t*>(marks_.used_words + num_summary_words_)) {}

bool Relabeler::expect_dense(int64_t num_marks) {
  if (num_marks < 2 * 64 * num_summary_words_) return false;
  std::fill_n(marks_.used_words, num_summary_words_, ~uint64_t{0});
  return true;
}

void Relabeler::mark(std::span<const int64_t> nodes) {
  const Marks marks = marks_;
  for (size_t i = 0; i < nodes.size(); ++i) {
    prefetch(marks.bits + (nodes[std::min(i + kRanksAhead, nodes.size() - 1)] >> 6));
    marks.add(nodes[i]);
  }
}

// Returns the number of marks, and fills marks_before_ and used_groups_.
inline int64_t Relabeler::count_marks() {
  const Marks marks = marks_;
  uint32_t* const before = marks_before_;
  used_groups_.clear();
  int64_t total = 0;
  for (int64_t group = 0, end = num_summary_words_; group < end; ++group) {
    if (marks.used_words[group] == 0) continue;
    used_groups_.push_back(group);
    for_each_bit(marks.used_words[group], group, [&](int64_t word) {
      before[word] = static_cast<uint32_t>(total);
      total += std::popcount(marks.bits[word]);
    });
  }
  return total;
}

// Writes the `count` marked nodes to `out` in ascending order, and clears the marks.
inline void Relabeler::drain_marks(int64_t* out, int64_t count) {
  const int64_t* const end = out + count;
  const Marks marks = marks_;
  for (const int64_t group : used_groups_) {
    for_each_bit(marks.used_words[group], group, [&](int64_t word) {
      uint64_t bits = marks.bits[word];
      int64_t* next = out;
      out += std::popcount(bits);
      // Writing a few too many is cheaper than a mispredicted end for every word.
      while (end - next >= kNodesAtOnce) {
#pragma GCC unroll 8
        for (int i = 0; i < kNodesAtOnce; ++i, bits &= bits - 1) *next++ = word * 64 + std::countr_zero(bits);
        if (!bits) break;
      }
      for_each_bit(bits, word, [&](int64_t node) { *next++ = node; });
      marks.bits[word] = 0;
    });
    marks.used_words[group] = 0;
  }
}

// A source's rank among the marked nodes, less the known ones below it, is its
// place among the new nodes. Only known nodes need a table.
void Relabeler::relabel(NodeList& list, std::span<const Range> known, std::span<const std::span<int64_t>> sources) {
  dispatch([&] {
    const Marks marks = marks_;
    const int64_t* const nodes = list.span().data();
    const int64_t first_new = list.size();
    for_each_known(nodes, known, [=](int64_t node, int64_t) { marks.add(node); });
    const int64_t num_marked = count_marks();
    check_batch_size(first_new + num_marked);
    const RankedSet marked{marks.bits, marks_before_};

    const int64_t num_words = num_marked / 64 + 1;
    uint64_t* const known_bits = known_bits_.reserve(num_words);
    uint32_t* const known_before = known_before_.reserve(num_words);
    std::fill_n(known_bits, num_words, 0);
    for_each_known(nodes, known, [=](int64_t node, int64_t) {
      const int64_t rank = marked.rank(node);
      known_bits[rank >> 6] |= uint64_t{1} << (rank & 63);
    });
    int64_t num_known = 0;
    for (int64_t word = 0; word < num_words; ++word) {
      known_before[word] = static_cast<uint32_t>(num_known);
      num_known += std::popcount(known_bits[word]);
    }
    const RankedSet known_ranks{known_bits, known_before};
    uint32_t* const known_positions = known_positions_.reserve(num_known + 1);
    for_each_known(nodes, known, [=](int64_t node, int64_t position) {
      known_positions[known_ranks.rank(marked.rank(node))] = static_cast<uint32_t>(position);
    });

    for (const std::span<int64_t> run : sources) {
      for (size_t begin = 0; begin < run.size(); begin += kEdgesPerBlock) {
        place(run.subspan(begin, std::min<size_t>(kEdgesPerBlock, run.size() - begin)), marked, known_ranks,
              known_positions, first_new);
      }
    }

    for_each_known(nodes, known,
                   [=](int64_t node, int64_t) { marks.bits[node >> 6] &= ~(uint64_t{1} << (node & 63)); });
    drain_marks(list.extend(num_marked - num_known), num_marked - num_known);
  });
}

void DrawOrderRelabeler::relabel(NodeList& list, std::span<const Range> known,
                                 std::span<const std::span<int64_t>> sources) {
  constexpr uint32_t kEmpty = UINT32_MAX;
  constexpr uint64_t kSlotsPerNode = 4;
  int64_t size = list.size(), num_known = 0, num_sources = 0;
  for (const Range range : known) num_known += range.end - range.begin;
  for (const std::span<int64_t> run : sources) num_sources += std::ssize(run);
  check_batch_size(size + num_sources);
  int64_t* const nodes = list.extend(num_sources) - size;

  const uint64_t num_slots = std::bit_ceil(kSlotsPerNode * (num_known + num_sources + 1));
  const int shift = std::countl_zero(num_slots) + 1;
  uint32_t* const slots = slots_.reserve(num_slots);
  std::fill_n(slots, num_slots, kEmpty);
  const auto slot_of = [=](int64_t node) -> uint32_t& {
    uint64_t slot = node * 0x9E3779B97F4A7C15ULL >> shift;
    while (slots[slot] != kEmpty && nodes[slots[slot]] != node) slot = (slot + 1) & (num_slots - 1);
    return slots[slot];
  };
  for_each_known(nodes, known, [=](int64_t node, int64_t position) { slot_of(node) = position; });
  for (const std::span<int64_t> run : sources) {
    for (int64_t& source : run) {
      // The node is written either way, and counts only if it is new. That saves a branch.
      uint32_t& slot = slot_of(nodes[size] = source);
      const bool is_new = slot == kEmpty;
      source = slot = is_new ? size : slot;
      size += is_new;
    }
  }
  list.truncate(size);
}

}  // namespace ft
