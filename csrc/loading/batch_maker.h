#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "features/first_hop.h"
#include "sampling/sampler.h"

namespace ft {

// Keeps a step's sample, so that later epochs only gather. Filled on first use.
struct Recording {
  std::mutex mutex;
  std::optional<Sample> sample;
};

struct Job {
  std::vector<int64_t> seeds;
  std::vector<int64_t> groups;    // see Sampler::sample
  std::vector<int64_t> examples;  // rows of the label table
  std::vector<Hop> hops;
  std::shared_ptr<Recording> recording;  // optional
};

struct PreparedBatch {
  Sample sample;
  std::optional<Buffer> features;
  std::optional<Buffer> aggregate;
  std::optional<Buffer> labels;
  double sample_seconds = 0;
  double gather_seconds = 0;
};

struct BatchTables {
  std::optional<Table> features;
  std::optional<Table> labels;
  // Appends a float32 column to the features: 1 for seeds, else 0.
  bool mark_seeds = false;
  std::optional<FirstHop> first_hop = std::nullopt;
};

// Samples and gathers whole batches. Thread-safe. It outlasts each pass's
// threads, so that buffers and working memory are reused between epochs.
class BatchMaker {
 public:
  BatchMaker(const Graph& graph, const BatchTables& tables, size_t num_hops, size_t max_idle_buffers);
  PreparedBatch make(const Job& job, const StopFlag& stop);

 private:
  Sample sample(const Job& job, const StopFlag& stop);
  Sample sample_or_replay(const Job& job, const StopFlag& stop);

  Graph graph_;
  BatchTables tables_;
  SamplePools sample_pools_;
  BufferPool feature_pool_;
  BufferPool aggregate_pool_;
  BufferPool label_pool_;
  std::mutex samplers_mutex_;
  std::vector<std::unique_ptr<Sampler>> idle_samplers_;
};

}  // namespace ft
