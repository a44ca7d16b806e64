#pragma once

#include <atomic>
#include <sstream>
#include <stdexcept>

namespace ft {

// An array or argument that breaks a rule. Python sees it as InputError.
struct BadInput : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void reject(Parts... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw BadInput(message.str());
}

struct Cancelled : std::exception {};

// Lets long loops end early when their consumer has gone.
class StopFlag {
 public:
  void raise() { raised_.store(true, std::memory_order_relaxed); }
  bool raised() const { return raised_.load(std::memory_order_relaxed); }
  void check() const {
    if (raised()) throw Cancelled();
  }

 private:
  std::atomic<bool> raised_{false};
};

}  // namespace ft
