#include "common/workspace.h"

namespace ft {
namespace {

// Longer than a step of a deep model, so that only sizes which have gone out of use are dropped.
constexpr uint64_t kMostIdleAcquisitions = 256;
constexpr size_t kPageSlack = size_t{2} << 20;

}  // namespace

// No lock here blocks: in a forked child its holder may not exist.
std::shared_ptr<Allocation> Workspace::take_idle(size_t bytes) {
  std::unique_lock lock(shelf_->mutex, std::try_to_lock);
  if (!lock) return nullptr;
  std::vector<Idle>& idle = shelf_->idle;
  const uint64_t now = ++shelf_->acquisitions;
  std::erase_if(idle, [&](const Idle& entry) { return now - entry.since > kMostIdleAcquisitions; });
  auto best = idle.end();
  for (auto entry = idle.begin(); entry != idle.end(); ++entry) {
    const size_t size = entry->memory->size();
    if (size < bytes || size > 2 * bytes + kPageSlack) continue;
    if (best == idle.end() || size <= best->memory->size()) best = entry;
  }
  if (best == idle.end()) {
    // Those that are just too small were this tensor's in an earlier step.
    std::erase_if(
        idle, [&](const Idle& entry) { return entry.memory->size() < bytes && entry.memory->size() > bytes / 4 * 3; });
    return nullptr;
  }
  auto found = std::move(best->memory);
  idle.erase(best);
  return found;
}

Buffer Workspace::acquire(size_t bytes) {
  auto allocation = take_idle(bytes);
  if (!allocation) allocation = std::make_shared<Allocation>(bytes + bytes / 8, bytes);
  auto give_back = [home = std::weak_ptr(shelf_)](const std::shared_ptr<Allocation>* returned) {
    const std::unique_ptr<const std::shared_ptr<Allocation>> owner(returned);
    if (auto shelf = home.lock()) {
      std::unique_lock lock(shelf->mutex, std::try_to_lock);
      if (lock) shelf->idle.push_back({*returned, shelf->acquisitions});
    }
  };
  Buffer buffer{{new std::shared_ptr<Allocation>(std::move(allocation)), give_back}, bytes};
  if (std::unique_lock lock(shelf_->mutex, std::try_to_lock); lock) {
    std::erase_if(shelf_->loans, [](const Loan& loan) { return loan.memory.expired(); });
    shelf_->loans.push_back({buffer.loan, bytes});
  }
  return buffer;
}

void Workspace::release() {
  // Declared first, so that a loan which ends here is given back after the lock is.
  std::vector<std::shared_ptr<const std::shared_ptr<Allocation>>> lent;
  std::unique_lock lock(shelf_->mutex, std::try_to_lock);
  if (!lock) return;
  shelf_->idle.clear();
  for (const Loan& loan : shelf_->loans) {
    if (const auto& memory = lent.emplace_back(loan.memory.lock())) (*memory)->shrink_to(loan.bytes);
  }
}

}  // namespace ft
