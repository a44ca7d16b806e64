#pragma once

#include "common/random.h"

namespace ft {

// What each edge of a fused first hop is multiplied by. Both arrays are optional.
struct Weighting {
  const float* edge_weights = nullptr;  // by position in the edge set
  const float* source_scale = nullptr;  // by node; if given, self-loops weigh 0, because the model adds them

  FT_HOST_DEVICE bool any() const { return edge_weights || source_scale; }
  FT_HOST_DEVICE float of(int64_t edge, int64_t source, int64_t destination) const {
    const float scale = !source_scale ? 1.0f : source == destination ? 0.0f : source_scale[source];
    return edge_weights ? scale * edge_weights[edge] : scale;
  }
};

}  // namespace ft
