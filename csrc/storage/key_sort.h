#pragma once

#include <cstdint>
#include <span>

namespace ft {

// Edges as keys (target << 32 | source), with a value for each.
struct KeyedValues {
  std::span<const uint64_t> keys;
  std::span<const int64_t> values;
};

// Writes the edges of all pieces in the order of their keys. The sort is stable.
// Throws BadInput unless there is a value for each key, and the outputs are as long as the pieces together.
void sort_by_key(std::span<const KeyedValues> pieces, std::span<uint64_t> keys, std::span<int64_t> values);

}  // namespace ft
