// Run-time choice of instructions, so that one binary serves every machine.
#pragma once

#if defined(__x86_64__)
#define FT_X86 1
#define FT_TARGET_AVX2 [[gnu::target("avx2,f16c,bmi,bmi2,popcnt")]]
#else
#define FT_X86 0
#endif

#define FT_INLINE [[gnu::always_inline]] inline

namespace ft {

// True where the CPU has all of FT_TARGET_AVX2 and portable code is not forced.
bool use_avx2();

// For tests, which compare the vector code with the portable code.
void force_portable(bool forced);

#if FT_X86
template <class Kernel>
FT_TARGET_AVX2 [[gnu::flatten]] void run_avx2(Kernel& kernel) {
  kernel();
}
#endif

// Runs plain C++ that is compiled once for each instruction set.
template <class Kernel>
void dispatch(Kernel&& kernel) {
#if FT_X86
  if (use_avx2()) return run_avx2(kernel);
#endif
  kernel();
}

FT_INLINE void prefetch(const void* address) { __builtin_prefetch(address); }

}  // namespace ft
