#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "loading/batch_maker.h"

namespace ft {

// Threads that turn jobs into batches, which come out in the order of their jobs.
// It has one consumer, and `maker` must outlive it.
class BatchQueue {
 public:
  BatchQueue(BatchMaker& maker, size_t num_threads, size_t capacity);
  ~BatchQueue();

  // Requires fewer than `capacity` jobs that were submitted but not taken.
  void submit(Job job);

  // The oldest job's batch, or nothing if it is not ready in time. Rethrows the
  // job's error.
  std::optional<PreparedBatch> take(std::chrono::milliseconds patience);

  // Abandons all jobs and joins the threads.
  void close();

 private:
  void work();

  BatchMaker& maker_;
  const size_t capacity_;
  StopFlag stop_;
  std::mutex mutex_;
  std::condition_variable has_work_;
  std::deque<std::packaged_task<PreparedBatch()>> waiting_;
  std::deque<std::future<PreparedBatch>> results_;  // touched only by the consumer
  std::vector<std::thread> threads_;
};

}  // namespace ft
