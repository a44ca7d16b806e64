#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "common/memory.h"

namespace ft {

// Text i is bytes[offsets[i], offsets[i + 1]), as in Arrow.
struct Texts {
  std::vector<int64_t> offsets{0};
  std::vector<char> bytes;

  int64_t size() const { return std::ssize(offsets) - 1; }
  std::string_view operator[](int64_t i) const { return {bytes.data() + offsets[i], bytes.data() + offsets[i + 1]}; }
};

// Numbers distinct texts in the order in which they first appear, for about
// 25 bytes each beside the text. Not thread-safe.
class TextTable {
 public:
  static constexpr int64_t kAbsent = -1;
  static constexpr int64_t kMostTexts = INT32_MAX;

  TextTable();

  // Writes each text's number to `out`. Unknown texts are added, or give kAbsent.
  // Throws BadInput unless `offsets` has one entry more than `out` and ascends within `bytes`.
  void number(std::span<const int64_t> offsets, std::span<const char> bytes, bool add, std::span<int64_t> out);

  const Texts& texts() const { return texts_; }
  // Hands over the texts and leaves the table empty.
  Texts release();

 private:
  uint64_t* slots() const { return static_cast<uint64_t*>(memory_->data()); }
  uint64_t home_of(uint32_t hash) const { return hash >> (32 - slot_bits_); }
  uint64_t* find_slot(uint32_t hash, std::string_view text) const;
  int64_t likely_number(uint32_t hash) const;
  void resize(int slot_bits);

  Texts texts_;
  int slot_bits_ = 0;
  // A slot is 0, or hash << 32 | number + 1. At most half are in use.
  std::unique_ptr<Allocation> memory_;
};

}  // namespace ft
