#include "layers/dense.h"

#include "common/memory.h"
#include "common/team.h"

namespace ft {
namespace {

// A tile's sums fill the vector registers: 12 of 16, or 24 of AVX-512's 32.
constexpr int kTileRows = 6;
constexpr int tile_vectors(int lanes) { return lanes == 16 ? 4 : 2; }
constexpr int64_t kInputBytesPerTask = 96 << 10;

// For each panel of output columns: the bias, then the weights of each input column.
void pack(Matrix weight, Matrix bias, int64_t panel_width, float* packed, int num_threads) {
  const int64_t panel_size = (weight.columns + 1) * panel_width;
  run_tasks(divide_up(weight.rows, panel_width), panel_size > 4096 ? num_threads : 1, [&](int64_t number) {
    float* const panel = packed + number * panel_size;
    std::fill_n(panel, panel_size, 0.0f);
    for (int64_t lane = 0, column = number * panel_width; lane < panel_width && column < weight.rows;
         ++lane, ++column) {
      if (bias) panel[lane] = bias.data[column];
      for (int64_t k = 0; k < weight.columns; ++k) panel[(k + 1) * panel_width + lane] = weight[column][k];
    }
  });
}

// A tile that overhangs the last row repeats it, and does not store it again.
template <int kLanes>
FT_INLINE void multiply_tile(std::span<const Matrix> inputs, const float* panel, const Activation& activation,
                             OutMatrix out, int64_t first_row, int64_t first_column) {
  using L = Lanes<kLanes>;
  constexpr int kVectors = tile_vectors(kLanes);
  typename L::Floats sums[kTileRows][kVectors];
#pragma GCC unroll 24
  for (int i = 0; i < kTileRows * kVectors; ++i)
    sums[i / kVectors][i % kVectors] = L::load(panel + i % kVectors * kLanes);
  for (const Matrix& input : inputs) {
    const float* rows[kTileRows];
#pragma GCC unroll 6
    for (int r = 0; r < kTileRows; ++r) rows[r] = input[std::min(first_row + r, out.rows - 1)];
#pragma GCC unroll 2
    for (int64_t k = 0; k < input.columns; ++k) {
      panel += kVectors * kLanes;
#pragma GCC unroll 24
      for (int i = 0; i < kTileRows * kVectors; ++i) {
        sums[i / kVectors][i % kVectors] += rows[i / kVectors][k] * L::load(panel + i % kVectors * kLanes);
      }
    }
  }
  float tile[kTileRows][kVectors * kLanes];
#pragma GCC unroll 24
  for (int i = 0; i < kTileRows * kVectors; ++i) {
    L::store(tile[i / kVectors] + i % kVectors * kLanes, sums[i / kVectors][i % kVectors]);
  }
  for (int64_t row = first_row; row < std::min(first_row + kTileRows, out.rows); ++row) {
#pragma GCC unroll 4
    for (int at = 0; at < kVectors * kLanes; at += kLanes) {
      const int64_t column = first_column + at;
      if (column >= out.columns) break;
      const auto values = activation.apply<kLanes>(L::load(tile[row - first_row] + at), row, column);
      L::store(out[row] + column, values, out.columns - column);
    }
  }
}

}  // namespace

void dense(std::span<const Matrix> inputs, Matrix weight, Matrix bias, const Activation& activation, OutMatrix out,
           int num_threads) {
  const int64_t width = joint_width(inputs, out.rows);
  weight.expect(out.columns, width, "The weight");
  bias.expect_if_given(1, out.columns, "The bias");
  const Instructions chosen = instructions();
  const int64_t panel_width = tile_vectors(lanes_of(chosen)) * lanes_of(chosen);
  thread_local Scratch<float> memory;
  float* const packed = memory.reserve(divide_up(out.columns, panel_width) * panel_width * (width + 1));
  pack(weight, bias, panel_width, packed, num_threads);

  const int64_t tiles = std::clamp<int64_t>(kInputBytesPerTask / (4 * kTileRows * (width + 1)), 4, 16);
  run_ranges(out.rows, tiles * kTileRows, num_threads, [&](int64_t begin, int64_t end) {
    dispatch_lanes(chosen, [=]<int kLanes>() {
      for (int64_t column = 0; column < out.columns; column += panel_width) {
        for (int64_t row = begin; row < end; row += kTileRows) {
          multiply_tile<kLanes>(inputs, packed + column * (width + 1), activation, out, row, column);
        }
      }
    });
  });
}

}  // namespace ft
