#include "loading/batch_maker.h"

#include <chrono>
#include <cstring>

namespace ft {

BatchMaker::BatchMaker(const Graph& graph, const BatchTables& tables, size_t num_hops, size_t max_idle_buffers)
    : graph_(graph),
      tables_(tables),
      sample_pools_(num_hops, max_idle_buffers),
      feature_pool_(max_idle_buffers),
      label_pool_(max_idle_buffers) {}

// A sampler that throws is dropped, together with its half-made state.
Sample BatchMaker::sample(const Job& job, const StopFlag& stop) {
  std::unique_ptr<Sampler> sampler;
  if (std::lock_guard lock(samplers_mutex_); !idle_samplers_.empty()) {
    sampler = std::move(idle_samplers_.back());
    idle_samplers_.pop_back();
  }
  if (!sampler) sampler = std::make_unique<Sampler>(graph_);
  Sample result = sampler->sample(job.seeds, job.groups, job.hops, sample_pools_, stop);
  std::lock_guard lock(samplers_mutex_);
  idle_samplers_.push_back(std::move(sampler));
  return result;
}

// Hands out copies, because the consumer may write to its batch.
Sample BatchMaker::sample_or_replay(const Job& job, const StopFlag& stop) {
  if (!job.recording) return sample(job, stop);
  std::lock_guard lock(job.recording->mutex);
  if (job.recording->sample) return sample_pools_.copy_of(*job.recording->sample);
  Sample result = sample(job, stop);
  job.recording->sample = SamplePools(result.hops.size(), 0).copy_of(result);
  return result;
}

Buffer BatchMaker::gather_features(const Sample& sample, int64_t num_seeds, const StopFlag& stop) {
  const std::span<const int64_t> nodes = sample.nodes.span<int64_t>();
  const int64_t row_bytes = tables_.features->output_row_bytes();
  const int64_t stride = row_bytes + (tables_.mark_seeds ? sizeof(float) : 0);
  Buffer features = feature_pool_.acquire(nodes.size() * stride);
  std::byte* const out = features.as<std::byte>();
  gather(*tables_.features, nodes, out, stride, stop);
  if (tables_.mark_seeds) {
    for (int64_t i = 0; i < std::ssize(nodes); ++i) {
      const float mark = i < num_seeds ? 1.0f : 0.0f;
      std::memcpy(out + i * stride + row_bytes, &mark, sizeof mark);
    }
  }
  return features;
}

PreparedBatch BatchMaker::make(const Job& job, const StopFlag& stop) {
  using Clock = std::chrono::steady_clock;
  PreparedBatch batch;
  const auto started = Clock::now();
  batch.sample = sample_or_replay(job, stop);
  const auto sampled = Clock::now();
  if (tables_.features) batch.features = gather_features(batch.sample, std::ssize(job.seeds), stop);
  if (tables_.labels) {
    const int64_t stride = tables_.labels->output_row_bytes();
    batch.labels = label_pool_.acquire(job.examples.size() * stride);
    gather(*tables_.labels, job.examples, batch.labels->as<std::byte>(), stride, stop);
  }
  batch.sample_seconds = std::chrono::duration<double>(sampled - started).count();
  batch.gather_seconds = std::chrono::duration<double>(Clock::now() - sampled).count();
  return batch;
}

}  // namespace ft
