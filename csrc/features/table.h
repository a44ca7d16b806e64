#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "common/errors.h"
#include "features/widening.h"

namespace ft {

// A table of equally long rows. It is made of runs of rows, which are borrowed from
// the caller and numbered one after the other.
class Table {
 public:
  // Unless `widening` is kNone, the rows hold 16-bit values and are gathered as float32.
  explicit Table(int64_t row_bytes, Widening widening = Widening::kNone) : row_bytes(row_bytes), widening(widening) {}

  Table& append(const void* data, int64_t count) {
    if (count > 0) runs_.push_back({num_rows_, static_cast<const std::byte*>(data)});
    num_rows_ += count;
    return *this;
  }

  int64_t num_rows() const { return num_rows_; }
  int64_t output_row_bytes() const { return widening == Widening::kNone ? row_bytes : 2 * row_bytes; }

  // The search has no branch to mispredict where rows alternate between runs.
  const std::byte* row(int64_t index) const {
    if (index < 0 || index >= num_rows_) reject("Row ", index, " is not in a table of ", num_rows_, " rows.");
    const Run* run = runs_.data();
    for (size_t count = runs_.size(); count > 1; count -= count / 2) {
      run += (count / 2) & -size_t{run[count / 2].first_row <= index};
    }
    return run->data + (index - run->first_row) * row_bytes;
  }

  bool is_on_device(int64_t index) const {
    const size_t byte = static_cast<size_t>(index) / 8;
    return byte < on_device.size() && (on_device[byte] >> (index & 7) & 1);
  }

  int64_t row_bytes;
  Widening widening;
  // A bit for each of the first rows, lowest bit first. Those that are set are left for a device to gather and sum.
  std::span<const uint8_t> on_device;

 private:
  struct Run {
    int64_t first_row;
    const std::byte* data;
  };
  std::vector<Run> runs_;
  int64_t num_rows_ = 0;
};

}  // namespace ft
