// What surrounds a linear layer's product: its weights as one matrix, and bias, ReLU and dropout.
#pragma once

#include "cuda/rows.h"
#include "layers/dropout.h"

namespace ft::device {

// ReLU and dropout. It drops the same values as the CPU's Activation.
struct Gate {
  bool relu;
  const int64_t* key;  // null without dropout
  bool keys_by_head;   // head h uses derive(key, h), as the CPU's dense operator does
  uint32_t threshold;
  float scale;

  FT_HOST_DEVICE uint64_t key_of(int head) const { return !key ? 0 : keys_by_head ? derive(*key, head) : *key; }

  // The ReLU looks at `signs`: the values themselves, or for a gradient the activation's input or result.
  template <int N>
  FT_HOST_DEVICE Pack<N> apply(Pack<N> values, const Pack<N>& signs, uint64_t head_key, int64_t row, int column) const {
    if (relu) {
      FT_UNROLL
      for (int k = 0; k < N; ++k) values.at[k] = signs.at[k] <= 0 ? 0 : values.at[k];
    }
    if (!key) return values;
    const uint64_t row_key = derive(head_key, row);
    FT_UNROLL
    for (int k = 0; k < N; ++k) {
      uint32_t bits = column + k;
      hash_columns(bits, row_key);
      values.at[k] = bits < threshold ? 0 : values.at[k] * scale;
    }
    return values;
  }
};

// For each pack of the output: gate(x + bias). Given the activation's `result`, it takes a gradient x back through it.
template <int N>
struct Activate {
  Rows x, bias, result;  // the last two are optional
  int64_t heads, width;
  Gate gate;
  Rows out;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    const PackPlace<N> at(i, heads, width);
    const int64_t column = at.head * width + at.column;
    Pack<N> values = x.load<N>(at.row, column, at.count);
    if (bias.data) values.add(bias.load<N>(0, column, at.count), 1);
    const Pack<N> signs = result.data ? result.load<N>(at.row, column, at.count) : values;
    out.store(at.row, column, at.count, gate.apply(values, signs, gate.key_of(at.head), at.row, at.column));
  }
};
using Activate4 = Activate<4>;
using Activate8 = Activate<8>;

// For each value of the output, which is [first | second | bias] with zeros to its right and below.
struct JoinWeights {
  Rows first, second, bias;  // the last two are optional; the bias is one row
  int64_t num_rows, width;
  Rows out;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t row = i / out.stride, column = i % out.stride;
    out.set(row, column, row < num_rows ? value(row, column) : 0);
  }
  FT_HOST_DEVICE float value(int64_t row, int64_t column) const {
    const int64_t end = second.data ? 2 * width : width;
    if (column < end) return column < width ? first.get(row, column) : second.get(row, column - width);
    return column == end && bias.data ? bias.get(0, row) : 0;
  }
};

#define FT_DENSE_KERNELS(X) X(Activate4) X(Activate8) X(JoinWeights)

}  // namespace ft::device
