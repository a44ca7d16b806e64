#pragma once

#include "common/memory.h"

namespace ft {

// Recycles buffers of many sizes, such as the tensors of a training step.
// Thread-safe; buffers may outlive it.
class Workspace {
 public:
  Buffer acquire(size_t bytes);
  // Gives the idle buffers back to the system.
  void release();

 private:
  struct Idle {
    std::shared_ptr<Allocation> memory;
    uint64_t since;
  };
  struct Shelf {
    std::mutex mutex;
    std::vector<Idle> idle;
    uint64_t acquisitions = 0;
  };
  std::shared_ptr<Allocation> take_idle(size_t bytes);

  std::shared_ptr<Shelf> shelf_ = std::make_shared<Shelf>();
};

}  // namespace ft
