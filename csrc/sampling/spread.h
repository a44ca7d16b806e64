#pragma once

#include <span>

#include "sampling/edge_set.h"

namespace ft {

// Adds values[v] to totals[u] once for each edge from source u to target v.
void spread(const EdgeSet& edges, std::span<const float> values, std::span<float> totals);

}  // namespace ft
