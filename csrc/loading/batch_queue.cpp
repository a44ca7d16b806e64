#include "loading/batch_queue.h"

#include <pthread.h>

#include <stdexcept>

namespace ft {

BatchQueue::BatchQueue(size_t num_threads, size_t capacity) : capacity_(capacity) {
  if (num_threads == 0) reject("A batch queue needs at least one thread.");
  try {
    while (threads_.size() < num_threads) threads_.emplace_back(&BatchQueue::work, this);
  } catch (...) {
    close();
    throw;
  }
}

BatchQueue::~BatchQueue() { close(); }

void BatchQueue::submit(Job job) {
  if (stop_.raised()) throw std::logic_error("The batch queue is closed.");
  if (results_.size() >= capacity_) throw std::logic_error("The batch queue is full.");
  std::packaged_task<JobResult()> task([this, job = std::move(job)] { return job(stop_); });
  results_.push_back(task.get_future());
  {
    std::lock_guard lock(mutex_);
    waiting_.push_back(std::move(task));
  }
  has_work_.notify_one();
}

std::optional<JobResult> BatchQueue::take(std::chrono::milliseconds patience) {
  if (results_.empty()) throw std::logic_error("The batch queue has no job.");
  if (results_.front().wait_for(patience) != std::future_status::ready) return std::nullopt;
  auto result = std::move(results_.front());
  results_.pop_front();
  return result.get();
}

void BatchQueue::close() {
  {
    std::lock_guard lock(mutex_);
    stop_.raise();
  }
  has_work_.notify_all();
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
  waiting_.clear();
  results_.clear();
}

void BatchQueue::work() {
#ifdef __linux__
  pthread_setname_np(pthread_self(), "ft-loader");
#endif
  while (true) {
    std::unique_lock lock(mutex_);
    has_work_.wait(lock, [this] { return stop_.raised() || !waiting_.empty(); });
    if (stop_.raised()) return;
    auto task = std::move(waiting_.front());
    waiting_.pop_front();
    lock.unlock();
    task();
  }
}

}  // namespace ft
