// The handler allocates nothing and takes no lock, because it may interrupt any code.
#include "storage/lost_pages.h"

#include <fcntl.h>
#include <signal.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <cstdint>
#include <span>
#include <string_view>

namespace ft {
namespace {

constexpr int kBadInputStatus = 2;
constexpr size_t kLineBytes = 4400;

struct sigaction earlier;
std::atomic_flag is_reported;

// A line of /proc/self/maps starts with "begin-end" in hexadecimal.
bool covers(std::string_view line, uintptr_t address) {
  uintptr_t begin = 0, end = 0;
  const char* const last = line.data() + line.size();
  const char* const dash = std::from_chars(line.data(), last, begin, 16).ptr;
  if (dash != last) std::from_chars(dash + 1, last, end, 16);
  return begin <= address && address < end;
}

// The path of the file that is mapped at `address`, held in `line`. It is empty if there is none.
std::string_view file_at(uintptr_t address, std::span<char> line) {
  const int maps = open("/proc/self/maps", O_RDONLY | O_CLOEXEC);
  if (maps < 0) return {};
  std::string_view found;
  char block[512];
  size_t length = 0;
  for (ssize_t count; found.empty() && (count = read(maps, block, sizeof block)) > 0;) {
    for (ssize_t i = 0; i < count && found.empty(); ++i) {
      if (block[i] != '\n') {
        if (length < line.size()) line[length++] = block[i];
        continue;
      }
      if (covers({line.data(), length}, address)) found = {line.data(), length};
      length = 0;
    }
  }
  close(maps);
  return found.substr(std::min(found.find('/'), found.size()));
}

void on_bus_error(int, siginfo_t* info, void*) {
  const bool is_fault = info->si_code > 0;
  char line[kLineBytes];
  const std::string_view path = is_fault ? file_at(reinterpret_cast<uintptr_t>(info->si_addr), line) : "";
  if (!path.ends_with(".npy") && !path.ends_with(".npy (deleted)")) {
    sigaction(SIGBUS, &earlier, nullptr);
    if (!is_fault) raise(SIGBUS);  // A fault happens again by itself.
    return;
  }
  while (is_reported.test_and_set()) pause();
  static char message[kLineBytes + 256];
  char* end = message;
  for (const std::string_view part : {std::string_view("fast-trainer: error: "), path,
                                      std::string_view(" was truncated or became unreadable while in use. Restore "
                                                       "the file, and leave it unchanged while it is read.\n")}) {
    end = std::ranges::copy(part, end).out;
  }
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, message, end - message);
  _exit(kBadInputStatus);
}

}  // namespace

void report_lost_pages() {
  [[maybe_unused]] static const int installed = [] {
    struct sigaction action = {};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO;
    sigemptyset(&action.sa_mask);
    return sigaction(SIGBUS, &action, &earlier);
  }();
}

}  // namespace ft
