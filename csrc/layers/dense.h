// A linear layer whose input is several matrices side by side.
#pragma once

#include <span>

#include "layers/activation.h"

namespace ft {

// out = activation([inputs] * weight^T + bias). The bias is optional, and has one row.
void dense(std::span<const Matrix> inputs, Matrix weight, Matrix bias, const Activation& activation, OutMatrix out,
           int num_threads);

// out = g^T * [inputs | 1], so its last column is the bias's gradient. g is `gradient`,
// gated by `result` and `scale` if there is a result. The zeros of g cost nothing.
void weight_gradient(std::span<const Matrix> inputs, Matrix gradient, Matrix result, float scale, OutMatrix out,
                     int num_threads);

inline int64_t joint_width(std::span<const Matrix> inputs, int64_t rows) {
  int64_t width = 0;
  for (const Matrix& input : inputs) {
    input.expect(rows, input.columns, "An input");
    width += input.columns;
  }
  return width;
}

}  // namespace ft
