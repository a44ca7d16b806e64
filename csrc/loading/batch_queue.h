#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <optional>
#include <thread>
#include <variant>
#include <vector>

#include "loading/batch_maker.h"
#include "loading/subgraph_maker.h"

namespace ft {

using JobResult = std::variant<PreparedBatch, PreparedSubgraph>;

// The work of making one batch, for Loader or for the PyG drop-in. It should end early once the flag is raised.
using Job = std::function<JobResult(const StopFlag&)>;

// Runs jobs on its own threads, and hands out their results in the order of submission.
// It has one consumer. Whatever a job refers to must live until the job is taken or the queue is closed.
class BatchQueue {
 public:
  BatchQueue(size_t num_threads, size_t capacity);
  ~BatchQueue();

  // Requires fewer than `capacity` jobs that were submitted but not taken.
  void submit(Job job);

  // Returns the oldest job's result, or nothing if it is not ready in time. Rethrows the job's error.
  std::optional<JobResult> take(std::chrono::milliseconds patience);

  // The number of jobs that were submitted but not taken.
  size_t size() const { return results_.size(); }

  // Abandons all jobs and joins the threads.
  void close();

 private:
  void work();

  const size_t capacity_;
  StopFlag stop_;
  std::mutex mutex_;
  std::condition_variable has_work_;
  std::deque<std::packaged_task<JobResult()>> waiting_;
  std::deque<std::future<JobResult>> results_;  // touched only by the consumer
  std::vector<std::thread> threads_;
};

}  // namespace ft
