// HAS(feature) says whether this machine runs a feature that CMakeLists.txt names.
#pragma once

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace vqcore::cpu {

#if defined(__x86_64__)

#define HAS(feature) (__builtin_cpu_init(), __builtin_cpu_supports(#feature))

// Older compilers' __builtin_cpu_supports knows neither of these two.
inline bool has_avxvnni() {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 4 & 1);
}

// Linux lets a process use the matrix registers only once it has asked for them.
inline bool has_amx() {
#ifdef __linux__
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d >> 24 & 3) == 3 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

#elif defined(__aarch64__)

#define HAS(feature) has_##feature()

#if defined(__APPLE__)
inline bool is_set(const char* name) {
  int value = 0;
  size_t size = sizeof(value);
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value;
}
inline bool has_dotprod() { return is_set("hw.optional.arm.FEAT_DotProd"); }
inline bool has_i8mm() { return is_set("hw.optional.arm.FEAT_I8MM"); }
#elif defined(__linux__)
inline bool has_dotprod() { return getauxval(AT_HWCAP) >> 20 & 1; }
inline bool has_i8mm() { return getauxval(AT_HWCAP2) >> 13 & 1; }
#else
inline bool has_dotprod() { return false; }
inline bool has_i8mm() { return false; }
#endif

#endif

}  // namespace vqcore::cpu
