#include "common/cpu.h"

#include <atomic>

#if FT_X86
#include <cpuid.h>
#endif

namespace ft {
namespace {

std::atomic<bool> portable_forced{false};

bool detect_avx2() {
#if FT_X86
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2") &&
         __builtin_cpu_supports("popcnt");
#else
  return false;
#endif
}

}  // namespace

bool use_avx2() {
  static const bool supported = detect_avx2();
  return supported && !portable_forced.load(std::memory_order_relaxed);
}

void force_portable(bool forced) { portable_forced = forced; }

}  // namespace ft
