// Fresh pages cost more than the copies that fill them, so large buffers sit on
// huge pages and are reused.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

namespace ft {

// Zeroed memory, aligned to a cache line at least.
class Allocation {
 public:
  // Only the first `huge_bytes` may sit on huge pages, which become resident as a whole.
  explicit Allocation(size_t bytes, size_t huge_bytes = SIZE_MAX);
  ~Allocation();
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;

  void* data() const { return data_; }
  size_t size() const { return size_; }
  // Shares no page with other memory, so it can be pinned.
  bool owns_pages() const { return mapping_ != nullptr; }

  // Gives the system the pages after the first `bytes`; they are zero when next touched.
  void shrink_to(size_t bytes);

  // Set once its pool has let go of it: whoever pinned it should unpin it.
  std::atomic<bool> retired{false};

 private:
  void* data_ = nullptr;
  size_t size_ = 0;
  void* mapping_ = nullptr;
  size_t mapping_size_ = 0;
};

// A thread's working array. Growing it discards the contents.
template <class T>
class Scratch {
 public:
  T* reserve(size_t count) {
    if (!memory_ || memory_->size() < count * sizeof(T)) {
      memory_ = std::make_unique<Allocation>((count + count / 4) * sizeof(T));
    }
    return static_cast<T*>(memory_->data());
  }

 private:
  std::unique_ptr<Allocation> memory_;
};

// Memory on loan from a pool. It goes back when the last copy is destroyed.
struct Buffer {
  std::shared_ptr<const std::shared_ptr<Allocation>> loan;
  size_t bytes = 0;

  template <class T>
  T* as() const {
    return static_cast<T*>((*loan)->data());
  }
  template <class T>
  std::span<T> span() const {
    return {as<T>(), bytes / sizeof(T)};
  }
  size_t capacity() const { return (*loan)->size(); }
};

// Recycles the buffers of one role, such as "features of a batch", whose sizes
// are alike. Thread-safe; buffers may outlive the pool.
class BufferPool {
 public:
  explicit BufferPool(size_t max_idle);
  Buffer acquire(size_t bytes);
  Buffer copy_of(const void* data, size_t bytes);

 private:
  struct Shelf {
    ~Shelf();
    std::mutex mutex;
    std::vector<std::shared_ptr<Allocation>> idle;
    size_t max_idle = 0;
  };
  std::shared_ptr<Allocation> take_idle(size_t bytes);

  std::shared_ptr<Shelf> shelf_;
};

}  // namespace ft
