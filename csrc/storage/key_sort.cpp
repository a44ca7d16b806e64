// A radix sort from the highest digit down. Only its first pass leaves the cache.
#include "storage/key_sort.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <vector>

#include "common/errors.h"

namespace ft {
namespace {

constexpr size_t kMostForInsertion = 24;
constexpr int kFirstDigitBits = 9, kMostDigitBits = 16;

class Sorter {
 public:
  Sorter(std::span<const KeyedValues> pieces, uint64_t* keys, int64_t* values) : keys_(keys), values_(values) {
    uint64_t any = 0, least = UINT64_MAX, most = 0;
    for (const KeyedValues& piece : pieces) {
      for (const uint64_t key : piece.keys) {
        any |= key;
        least = std::min(least, key);
        most = std::max(most, key);
      }
    }
    first_target_ = least >> 32;
    source_bits_ = std::bit_width(any & UINT32_MAX);
    deal(pieces, 0, source_bits_ + std::bit_width((most >> 32) - first_target_), kFirstDigitBits);
  }

 private:
  // Deals the pieces out from `start` on, by the highest `digit_bits` of the lowest `bits`, and sorts each group.
  void deal(std::span<const KeyedValues> pieces, size_t start, int bits, int digit_bits) {
    digit_bits = std::min(digit_bits, bits);
    const int shift = bits - digit_bits;
    // The digits come from the key without its unused bits, so that the groups are of even size.
    const auto digit = [shift, mask = (uint64_t{1} << digit_bits) - 1, first = first_target_,
                        low = source_bits_](uint64_t key) {
      return ((((key >> 32) - first) << low | (key & UINT32_MAX)) >> shift) & mask;
    };
    std::vector<size_t> next(size_t{1} << digit_bits);
    for (const KeyedValues& piece : pieces) {
      for (const uint64_t key : piece.keys) ++next[digit(key)];
    }
    const size_t largest = std::ranges::max(next);
    std::exclusive_scan(next.begin(), next.end(), next.begin(), start);
    for (const KeyedValues& piece : pieces) {
      for (size_t i = 0; i < piece.keys.size(); ++i) {
        const size_t to = next[digit(piece.keys[i])]++;
        keys_[to] = piece.keys[i];
        values_[to] = piece.values[i];
      }
    }
    if (shift == 0) return;
    // Small groups that lie side by side are sorted by one call.
    size_t unsorted = start;
    for (size_t group = 0; largest > kMostForInsertion && group < next.size(); start = next[group++]) {
      if (next[group] - start <= kMostForInsertion) continue;
      insertion_sort(unsorted, start);
      sort_group(start, next[group], shift);
      unsorted = next[group];
    }
    insertion_sort(unsorted, next.back());
  }

  void sort_group(size_t start, size_t end, int bits) {
    if (std::is_sorted(keys_ + start, keys_ + end)) return;
    key_copy_.assign(keys_ + start, keys_ + end);
    value_copy_.assign(values_ + start, values_ + end);
    const KeyedValues copy{key_copy_, value_copy_};
    deal({&copy, 1}, start, bits, std::min<int>(std::bit_width(end - start), kMostDigitBits));
  }

  void insertion_sort(size_t start, size_t end) {
    uint64_t* const keys = keys_;
    int64_t* const values = values_;
    for (size_t i = start + 1; i < end; ++i) {
      const uint64_t key = keys[i];
      if (keys[i - 1] <= key) continue;
      const int64_t value = values[i];
      size_t to = i;
      for (; to > start && keys[to - 1] > key; --to) {
        keys[to] = keys[to - 1];
        values[to] = values[to - 1];
      }
      keys[to] = key;
      values[to] = value;
    }
  }

  uint64_t* keys_;
  int64_t* values_;
  uint64_t first_target_;
  int source_bits_;
  std::vector<uint64_t> key_copy_;
  std::vector<int64_t> value_copy_;
};

}  // namespace

void sort_by_key(std::span<const KeyedValues> pieces, std::span<uint64_t> keys, std::span<int64_t> values) {
  size_t total = 0;
  for (const KeyedValues& piece : pieces) {
    if (piece.keys.size() != piece.values.size()) reject("There must be a value for each key.");
    total += piece.keys.size();
  }
  if (keys.size() != total || values.size() != total) reject("The outputs must be as long as the pieces together.");
  if (total > 0) Sorter(pieces, keys.data(), values.data());
}

}  // namespace ft
