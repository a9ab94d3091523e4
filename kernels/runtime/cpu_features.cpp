// Which builds of the CPU kernels this processor and its operating system can run.
#include "kernels/graph/types.h"

#if defined(__x86_64__)
#include <cpuid.h>

EXPORT bool supports_avx2() {
  unsigned eax, ebx, ecx, edx;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  return has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

EXPORT bool supports_avxvnni() {
  unsigned eax, ebx, ecx, edx;
  return supports_avx2() && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & bit_AVXVNNI);
}

EXPORT bool supports_avx512() {
  return supports_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vnni");
}
#else
EXPORT bool supports_avx2() { return false; }
EXPORT bool supports_avxvnni() { return false; }
EXPORT bool supports_avx512() { return false; }
#endif
