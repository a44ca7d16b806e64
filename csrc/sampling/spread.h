#pragma once

#include <span>

#include "sampling/graph.h"

namespace ft {

// Adds values[v] to totals[u] once for each edge by which v can draw u.
void spread(const Graph& graph, std::span<const float> values, std::span<float> totals);

}  // namespace ft
