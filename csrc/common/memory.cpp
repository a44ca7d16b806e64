#include "common/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <new>

namespace ft {
namespace {

constexpr size_t kCacheLine = 64;
constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kLargestAllocation = size_t{1} << 46;
#ifdef FT_EXACT_ALLOCATIONS
// AddressSanitizer sees overruns only on the heap, and only without slack.
constexpr bool kExact = true;
#else
constexpr bool kExact = false;
#endif
constexpr size_t kSmallestMapping = size_t{64} << 10;

size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

}  // namespace

Allocation::Allocation(size_t bytes, [[maybe_unused]] size_t huge_bytes) {
  if (bytes > kLargestAllocation) throw std::bad_alloc();
  if (kExact || bytes < kSmallestMapping) {
    size_ = bytes;
    if (posix_memalign(&data_, kCacheLine, std::max<size_t>(bytes, 1)) != 0) throw std::bad_alloc();
    std::memset(data_, 0, bytes);
    return;
  }
  const bool huge = bytes >= kHugePage / 4;
  const size_t unit = huge ? kHugePage : kSmallestMapping;
  size_ = round_up(bytes, unit);
  mapping_size_ = size_ + unit;
  mapping_ = mmap(nullptr, mapping_size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping_ == MAP_FAILED) throw std::bad_alloc();
  data_ = reinterpret_cast<void*>(round_up(reinterpret_cast<uintptr_t>(mapping_), unit));
#ifdef MADV_HUGEPAGE
  if (huge) madvise(data_, std::min(size_, huge_bytes / kHugePage * kHugePage), MADV_HUGEPAGE);
#endif
}

Allocation::~Allocation() {
  if (mapping_) {
    munmap(mapping_, mapping_size_);
  } else {
    std::free(data_);
  }
}

void Allocation::shrink_to(size_t bytes) {
  const size_t kept = round_up(bytes, kSmallestMapping);
  if (mapping_ && kept < size_) madvise(static_cast<char*>(data_) + kept, size_ - kept, MADV_DONTNEED);
}

BufferPool::Shelf::~Shelf() {
  for (auto& allocation : idle) allocation->retired = true;
}

BufferPool::BufferPool(size_t max_idle) : shelf_(std::make_shared<Shelf>()) { shelf_->max_idle = max_idle; }

// Drops the newest idle allocation when it is too small, so that the pool never
// holds more of them than were once in use together.
std::shared_ptr<Allocation> BufferPool::take_idle(size_t bytes) {
  std::shared_ptr<Allocation> newest;
  {
    std::lock_guard lock(shelf_->mutex);
    if (shelf_->idle.empty()) return nullptr;
    newest = std::move(shelf_->idle.back());
    shelf_->idle.pop_back();
  }
  if (kExact ? newest->size() == bytes : newest->size() >= bytes) return newest;
  newest->retired = true;
  return nullptr;
}

Buffer BufferPool::acquire(size_t bytes) {
  auto allocation = take_idle(bytes);
  if (!allocation) allocation = std::make_shared<Allocation>(kExact ? bytes : bytes + bytes / 8);

  auto give_back = [home = std::weak_ptr(shelf_)](const std::shared_ptr<Allocation>* returned) {
    const std::unique_ptr<const std::shared_ptr<Allocation>> owner(returned);
    if (auto shelf = home.lock()) {
      // Never blocks: in a forked child the lock's holder may not exist.
      std::unique_lock lock(shelf->mutex, std::try_to_lock);
      if (lock && shelf->idle.size() < shelf->max_idle) return shelf->idle.push_back(*returned);
    }
    (*returned)->retired = true;
  };
  return {{new std::shared_ptr<Allocation>(std::move(allocation)), give_back}, bytes};
}

Buffer BufferPool::copy_of(const void* data, size_t bytes) {
  Buffer buffer = acquire(bytes);
  if (bytes > 0) std::memcpy(buffer.as<void>(), data, bytes);
  return buffer;
}

}  // namespace ft
