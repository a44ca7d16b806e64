#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "common/errors.h"

namespace ft {

// How stored values become output values.
enum class Widening { kNone, kFloat16, kBfloat16 };

// Contiguous rows, borrowed from the caller.
struct Table {
  const std::byte* data = nullptr;
  int64_t num_rows = 0;
  int64_t row_bytes = 0;
  Widening widening = Widening::kNone;  // anything else gives float32

  int64_t output_row_bytes() const { return widening == Widening::kNone ? row_bytes : 2 * row_bytes; }
};

// Writes row rows[i] of the table at out + i * out_stride.
// Requires out_stride >= table.output_row_bytes(). Throws BadInput for a row
// that the table lacks.
void gather(const Table& table, std::span<const int64_t> rows, std::byte* out, int64_t out_stride,
            const StopFlag& stop);

}  // namespace ft
