#include "loading/batch_maker.h"

#include <chrono>

namespace ft {

BatchMaker::BatchMaker(const Graph& graph, const BatchTables& tables, size_t num_hops, size_t max_idle_buffers)
    : graph_(graph),
      tables_(tables),
      sample_pools_(num_hops, max_idle_buffers),
      feature_pool_(max_idle_buffers),
      aggregate_pool_(max_idle_buffers),
      label_pool_(max_idle_buffers) {}

// A sampler that throws is dropped, together with its half-made state.
Sample BatchMaker::sample(const Job& job, const StopFlag& stop) {
  std::unique_ptr<Sampler> sampler;
  if (std::lock_guard lock(samplers_mutex_); !idle_samplers_.empty()) {
    sampler = std::move(idle_samplers_.back());
    idle_samplers_.pop_back();
  }
  if (!sampler) sampler = std::make_unique<Sampler>(graph_);
  const Weighting* const fused = tables_.first_hop ? &tables_.first_hop->weighting : nullptr;
  Sample result = sampler->sample(job.seeds, job.groups, job.hops, fused, sample_pools_, stop);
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

PreparedBatch BatchMaker::make(const Job& job, const StopFlag& stop) {
  using Clock = std::chrono::steady_clock;
  PreparedBatch batch;
  const auto started = Clock::now();
  batch.sample = sample_or_replay(job, stop);
  const auto sampled = Clock::now();
  if (tables_.features) {
    const auto num_marked = tables_.mark_seeds ? std::optional(std::ssize(job.seeds)) : std::nullopt;
    batch.features = gather(*tables_.features, batch.sample.nodes.span<int64_t>(), num_marked, feature_pool_, stop);
  }
  if (tables_.features && tables_.first_hop && !job.hops.empty()) {
    const SampledHop& hop = batch.sample.hops.back();
    const auto sources = hop.indices.span<int64_t>().subspan(hop.num_sources);
    batch.aggregate = tables_.first_hop->reduce(*tables_.features, hop.indptr.span<int64_t>(), sources,
                                                hop.weight_span(), aggregate_pool_, stop);
  }
  if (tables_.labels) batch.labels = gather(*tables_.labels, job.examples, std::nullopt, label_pool_, stop);
  batch.sample_seconds = std::chrono::duration<double>(sampled - started).count();
  batch.gather_seconds = std::chrono::duration<double>(Clock::now() - sampled).count();
  return batch;
}

}  // namespace ft
