#include "layers/activation.h"

#include "common/team.h"

namespace ft {
namespace {

constexpr int64_t kValuesPerTask = 1 << 16;

// Stores value<lanes>(row, column, floats left in the row) all over `out`.
template <class Value>
void fill(OutMatrix out, int num_threads, Value value) {
  const Instructions chosen = instructions();
  run_ranges(out.rows, kValuesPerTask / (out.columns + 1) + 1, num_threads, [&](int64_t begin, int64_t end) {
    dispatch_lanes(chosen, [=]<int kLanes>() {
      for (int64_t row = begin; row < end; ++row) {
        for (int64_t column = 0; column < out.columns; column += kLanes) {
          typename Lanes<kLanes>::Floats values;
          value.template operator()<kLanes>(values, row, column, out.columns - column);
          Lanes<kLanes>::store(out[row] + column, values, out.columns - column);
        }
      }
    });
  });
}

}  // namespace

void activate(Matrix x, Matrix bias, const Activation& activation, OutMatrix out, int num_threads) {
  out.expect(x.rows, x.columns, "The output");
  bias.expect_if_given(1, x.columns, "The bias");
  fill(out, num_threads, [=]<int kLanes>(auto& values, int64_t row, int64_t column, int64_t left) {
    values = Lanes<kLanes>::load(x[row] + column, left);
    if (bias) values += Lanes<kLanes>::load(bias.data + column, left);
    values = activation.apply<kLanes>(values, row, column);
  });
}

void gate(Matrix gradient, Matrix result, float scale, OutMatrix out, int num_threads) {
  gradient.expect(result.rows, result.columns, "The gradient");
  out.expect(result.rows, result.columns, "The output");
  fill(out, num_threads, [=]<int kLanes>(auto& values, int64_t row, int64_t column, int64_t left) {
    using L = Lanes<kLanes>;
    const typename L::Floats zeros = {}, passed = L::load(gradient[row] + column, left) * scale;
    values = L::load(result[row] + column, left) != zeros ? passed : zeros;
  });
}

}  // namespace ft
