#include "sampling/draw_host.h"

#include <cmath>

namespace ft {
namespace {

// Turns a random word into a number strictly between 0 and 1.
double fraction_of(uint64_t word) { return (static_cast<double>(word >> 12) + 0.5) * 0x1p-52; }

}  // namespace

int64_t draw_weighted(const Hop& hop, int64_t node, std::span<const float> weights, int64_t* offsets) {
  thread_local std::vector<int64_t> positive;
  positive.clear();
  for (int64_t offset = 0; offset < std::ssize(weights); ++offset) {
    if (weights[offset] > 0) positive.push_back(offset);
  }
  const int64_t degree = std::ssize(positive), count = draw_count(hop, degree);
  const uint64_t key = derive(hop.key, node);
  if (hop.replace && hop.fanout >= 0) {
    thread_local std::vector<double> reach;
    reach.resize(degree);
    double total = 0;
    for (int64_t i = 0; i < degree; ++i) reach[i] = total += weights[positive[i]];
    for (int64_t i = 0; i < count; ++i) {
      offsets[i] =
          std::upper_bound(reach.begin(), reach.end() - 1, fraction_of(derive(key, i)) * total) - reach.begin();
    }
  } else if (count == degree || count == 0) {
    for (int64_t i = 0; i < count; ++i) offsets[i] = i;
  } else {
    // Each edge gets an exponential waiting time whose rate is its weight, and the shortest are
    // taken (Efraimidis and Spirakis, 2006). Positive doubles sort in the same order as their bits.
    const auto rings_at = [&](int64_t i) {
      return std::bit_cast<uint64_t>(-std::log(fraction_of(derive(key, i))) / weights[positive[i]]);
    };
    draw_lowest(degree, count, rings_at, offsets);
  }
  for (int64_t i = 0; i < count; ++i) offsets[i] = positive[offsets[i]];
  return count;
}

}  // namespace ft
