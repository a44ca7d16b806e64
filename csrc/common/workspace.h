#pragma once

#include "common/memory.h"

namespace ft {

// Recycles buffers of many sizes, such as the tensors of a training step.
// Thread-safe; buffers may outlive it.
class Workspace {
 public:
  Buffer acquire(size_t bytes);
  // Gives the system the idle buffers, and the unused ends of those on loan.
  void release();

 private:
  struct Idle {
    std::shared_ptr<Allocation> memory;
    uint64_t since;
  };
  struct Loan {
    std::weak_ptr<const std::shared_ptr<Allocation>> memory;
    size_t bytes;
  };
  struct Shelf {
    std::mutex mutex;
    std::vector<Idle> idle;
    std::vector<Loan> loans;
    uint64_t acquisitions = 0;
  };
  std::shared_ptr<Allocation> take_idle(size_t bytes);

  std::shared_ptr<Shelf> shelf_ = std::make_shared<Shelf>();
};

}  // namespace ft
