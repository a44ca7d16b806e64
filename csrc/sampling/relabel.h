// Turns the node ids of drawn edges into positions in the batch.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "common/memory.h"

namespace ft {

// A run of positions in a batch's list of nodes.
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
  void truncate(int64_t size) { buffer_.bytes = size * sizeof(int64_t); }

 private:
  BufferPool& pool_;
  Buffer buffer_;
};

// A set of nodes as a bitmap. It points into a Relabeler, and is cheap to copy into a loop.
struct Marks {
  uint64_t* bits;
  uint64_t* used_words;  // a bit for each word of `bits` that may hold marks

  // These require 0 <= node < num_nodes.
  bool contains(int64_t node) const { return (bits[node >> 6] >> (node & 63)) & 1; }
  void add_to_used_word(int64_t node) const { bits[node >> 6] |= uint64_t{1} << (node & 63); }
  void add(int64_t node) const {
    add_to_used_word(node);
    used_words[node >> 12] |= uint64_t{1} << ((node >> 6) & 63);
  }
};

// Gives the nodes of one node set their positions in a batch: first mark them, then call relabel.
//
// Positions come from counting bits in a bitmap over all nodes. At 1.5 bits a node
// it stays in cache where a table of positions would not, and it yields new
// nodes in ascending order, which makes the reads that follow cheaper.
// The work is proportional to the marks, plus one word for every 4096 nodes.
class Relabeler {
 public:
  explicit Relabeler(int64_t num_nodes);

  Marks marks() const { return marks_; }

  void mark(std::span<const int64_t> nodes);

  // If `num_marks` marks would reach most words anyway, this counts every word as used
  // and returns true. The caller may then mark with the cheaper add_to_used_word.
  bool expect_dense(int64_t num_marks);

  // `known` are the ascending ranges of `nodes` that a source may turn out to be.
  // `sources` are runs of node ids, all of which are marked.
  // Appends the sources that are not known to `nodes`, in ascending order, and
  // replaces each source by its first position there. Clears the marks.
  void relabel(NodeList& nodes, std::span<const Range> known, std::span<const std::span<int64_t>> sources);

 private:
  int64_t count_marks();
  void drain_marks(int64_t* out, int64_t count);

  int64_t num_summary_words_;
  Allocation memory_;
  Marks marks_;
  uint32_t* marks_before_;  // for each used word, the number of marks in the words before it
  std::vector<int64_t> used_groups_;
  Scratch<uint64_t> known_bits_;
  Scratch<uint32_t> known_before_;
  Scratch<uint32_t> known_positions_;
};

// Does Relabeler's job with a hash table as large as one group, and needs no marks. That is faster
// for many small groups. New nodes come in the order in which they were drawn, whatever their numbers.
class DrawOrderRelabeler {
 public:
  void relabel(NodeList& nodes, std::span<const Range> known, std::span<const std::span<int64_t>> sources);

 private:
  Scratch<uint32_t> slots_;
};

}  // namespace ft
