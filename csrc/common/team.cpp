#include "common/team.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <vector>

namespace ft {
namespace {

struct Tasks {
  int64_t count;
  const std::function<void(int64_t)>& task;
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error{};
};

void work(void* shared) {
  Tasks& tasks = *static_cast<Tasks*>(shared);
  try {
    for (int64_t index; (index = tasks.next++) < tasks.count;) tasks.task(index);
  } catch (...) {
    if (!tasks.failed.exchange(true)) tasks.error = std::current_exception();
  }
}

}  // namespace

// torch's OpenMP threads spin between its operators, and would take the cores from
// threads of our own. So we borrow them, without linking against their library.
void run_tasks(int64_t count, int num_threads, const std::function<void(int64_t)>& task) {
  using Parallel = void (*)(void (*)(void*), void*, unsigned, unsigned);
  static const auto parallel = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  Tasks tasks{count, task};
  if (count > 1 && num_threads > 1 && parallel) {
    parallel(work, &tasks, num_threads, 0);
  } else {
    std::vector<std::future<void>> helpers;
    while (std::ssize(helpers) + 1 < std::min<int64_t>(count, num_threads)) {
      helpers.push_back(std::async(std::launch::async, work, &tasks));
    }
    work(&tasks);
  }
  if (tasks.error) std::rethrow_exception(tasks.error);
}

void run_ranges(int64_t total, int64_t piece, int num_threads, const std::function<void(int64_t, int64_t)>& task) {
  run_tasks((total + piece - 1) / piece, num_threads,
            [&](int64_t index) { task(index * piece, std::min(total, (index + 1) * piece)); });
}

}  // namespace ft
