#include "loading/batch_maker.h"

#include <chrono>

namespace ft {

BatchMaker::BatchMaker(const Topology& topology, const BatchFeatures& features, size_t num_hops,
                       size_t max_idle_buffers)
    : features_(features),
      samplers_(topology),
      sample_pools_(topology, num_hops, max_idle_buffers),
      aggregate_pool_(max_idle_buffers) {
  features_.tables.resize(topology.node_sets.size());
  while (feature_pools_.size() < features_.tables.size()) feature_pools_.emplace_back(max_idle_buffers);
}

Sample BatchMaker::sample(const BatchRequest& request, const StopFlag& stop) {
  const Weighting* const fused = features_.first_hop ? &features_.first_hop->weighting : nullptr;
  return samplers_.with_sampler(
      [&](Sampler& sampler) { return sample_blocks(sampler, request, fused, sample_pools_, stop); });
}

// A recorded sample is handed out as a copy, because the consumer may write to its batch.
Sample BatchMaker::sample_or_replay(const BatchRequest& request, const StopFlag& stop) {
  if (!request.recording) return sample(request, stop);
  std::lock_guard lock(request.recording->mutex);
  if (request.recording->sample) return request.recording->sample->copy_into(sample_pools_);
  Sample result = sample(request, stop);
  SamplePools unshared(samplers_.topology(), result.hops.size(), 0);
  request.recording->sample = result.copy_into(unshared);
  return result;
}

PreparedBatch BatchMaker::make(const BatchRequest& request, const StopFlag& stop) {
  using Clock = std::chrono::steady_clock;
  PreparedBatch batch;
  const auto started = Clock::now();
  batch.sample = sample_or_replay(request, stop);
  const auto sampled = Clock::now();
  batch.features.resize(features_.tables.size());
  for (size_t set = 0; set < features_.tables.size(); ++set) {
    if (!features_.tables[set]) continue;
    const auto num_marked = features_.mark_seeds ? std::optional(std::ssize(request.seeds[set].nodes)) : std::nullopt;
    const auto nodes = batch.sample.sets[set].ids.span<int64_t>();
    batch.features[set] = gather(*features_.tables[set], nodes, num_marked, feature_pools_[set], stop);
  }
  if (features_.first_hop && features_.tables[0] && !request.hops.empty()) {
    const SampledHop& hop = batch.sample.hops.back()[0];
    const auto sources = hop.indices.span<int64_t>().subspan(hop.num_sources);
    batch.aggregate = features_.first_hop->reduce(*features_.tables[0], hop.indptr.span<int64_t>(), sources,
                                                  hop.weight_span(), aggregate_pool_, stop);
  }
  batch.sample_seconds = std::chrono::duration<double>(sampled - started).count();
  batch.gather_seconds = std::chrono::duration<double>(Clock::now() - sampled).count();
  return batch;
}

}  // namespace ft
