// Turns the node ids of drawn edges into positions in the batch.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "common/memory.h"

namespace ft {

struct Range {
  int64_t begin;
  int64_t end;
};

// A batch's nodes, growing inside the buffer that the consumer will get.
class NodeList {
 public:
  NodeList(BufferPool& pool, std::span<const int64_t> seeds)
      : pool_(pool), buffer_(pool.copy_of(seeds.data(), seeds.size_bytes())) {}

  const Buffer& buffer() const { return buffer_; }
  std::span<const int64_t> span() const { return buffer_.span<int64_t>(); }
  int64_t size() const { return std::ssize(span()); }

  // Returns the unwritten new entries. Earlier spans become invalid.
  int64_t* extend(int64_t count);

 private:
  BufferPool& pool_;
  Buffer buffer_;
};

struct Marks {
  uint64_t* bits;
  uint64_t* used_words;  // a bit for each word of `bits` that may hold marks

  // Both require 0 <= node < num_nodes.
  void add_to_used_word(int64_t node) const { bits[node >> 6] |= uint64_t{1} << (node & 63); }
  void add(int64_t node) const {
    add_to_used_word(node);
    used_words[node >> 12] |= uint64_t{1} << ((node >> 6) & 63);
  }
};

// Positions come from counting bits in a bitmap over all nodes. At 1.5 bits a node
// it stays in cache where a table of positions would not, and it yields new
// nodes in ascending order, which makes the reads that follow cheaper.
// The work is proportional to the marks, plus one word for every 4096 nodes.
class Relabeler {
 public:
  explicit Relabeler(int64_t num_nodes);

  Marks marks() const { return marks_; }

  void mark(std::span<const int64_t> nodes);

  // Where the coming marks will reach most words anyway, counts every word as used
  // and returns true.
  bool expect_dense(int64_t num_marks);

  // `known` are the ascending ranges of `nodes` that are destinations; the edges of
  // destination i are sources[indptr[i], indptr[i + 1]), and all are marked.
  // Appends the sources that are not known to `nodes`, in ascending order, and
  // replaces each source by its first position there. Clears the marks.
  void relabel(NodeList& nodes, std::span<const Range> known, const int64_t* indptr, int64_t* sources);

 private:
  int64_t count_marks();
  void drain_marks(int64_t* out, int64_t count);

  int64_t num_summary_words_;
  Allocation memory_;
  Marks marks_;
  uint32_t* marks_before_;  // for each used word
  std::vector<int64_t> used_groups_;
  Scratch<uint64_t> known_bits_;
  Scratch<uint32_t> known_before_;
  Scratch<uint32_t> known_positions_;
};

}  // namespace ft
