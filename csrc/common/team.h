#pragma once

#include <cstdint>
#include <functional>

namespace ft {

// Calls task(0) to task(count - 1) on up to `num_threads` threads, and rethrows a
// task's error. Results stay deterministic as long as the tasks do not depend on
// the thread count.
void run_tasks(int64_t count, int num_threads, const std::function<void(int64_t)>& task);

// The same for task(begin, end), over pieces of [0, total).
void run_ranges(int64_t total, int64_t piece, int num_threads, const std::function<void(int64_t, int64_t)>& task);

}  // namespace ft
