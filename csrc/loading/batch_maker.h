#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "features/first_hop.h"
#include "sampling/blocks.h"

namespace ft {

// Keeps a step's sample, so that later epochs only gather. It is filled on first use.
struct Recording {
  std::mutex mutex;
  std::optional<Sample> sample;
};

// What one of Loader's batches is drawn from.
struct BatchRequest : SampleRequest {
  std::shared_ptr<Recording> recording = nullptr;  // optional
};

// A sample with its feature rows, and the time that each took.
struct PreparedBatch {
  Sample sample;
  std::vector<std::optional<Buffer>> features;  // by node set
  std::optional<Buffer> aggregate;              // the fused hop's sums
  double sample_seconds = 0;
  double gather_seconds = 0;
};

// What is gathered for each batch.
struct BatchFeatures {
  std::vector<std::optional<Table>> tables;  // by node set; nothing is gathered for a set without one
  // Appends a float32 column to the features: 1 for seeds, else 0.
  bool mark_seeds = false;
  std::optional<FirstHop> first_hop = std::nullopt;  // if given, the last hop drawn is fused
};

// Samples and gathers Loader's batches. Thread-safe. It outlasts each pass's
// threads, so that buffers and working memory are reused between epochs.
class BatchMaker {
 public:
  BatchMaker(const Topology& topology, const BatchFeatures& features, size_t num_hops, size_t max_idle_buffers);
  PreparedBatch make(const BatchRequest& request, const StopFlag& stop);

 private:
  Sample sample(const BatchRequest& request, const StopFlag& stop);
  Sample sample_or_replay(const BatchRequest& request, const StopFlag& stop);

  BatchFeatures features_;
  SamplerPool samplers_;
  SamplePools sample_pools_;
  std::vector<BufferPool> feature_pools_;
  BufferPool aggregate_pool_;
};

}  // namespace ft
