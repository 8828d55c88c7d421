#include "cpu/dispatch.h"

#include <algorithm>
#include <array>
#include <stdexcept>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace vqcore::cpu {

// clang-format off
namespace avx512 { extern const KernelTable kTable; }
namespace avx_vnni { extern const KernelTable kTable; }
namespace avx2 { extern const KernelTable kTable; }
namespace portable { extern const KernelTable kTable; }
// clang-format on

namespace {

struct Isa {
  const char* name;
  const KernelTable* table;  // null if this machine cannot run it
};

std::array<Isa, 4> detect() {
  std::array<Isa, 4> isas{{{"avx512_vnni", nullptr},
                           {"avx_vnni", nullptr},
                           {"avx2", nullptr},
                           {"portable", &portable::kTable}}};
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi")) {
    isas[2].table = &avx2::kTable;
    // Older Clangs' __builtin_cpu_supports does not know AVX-VNNI.
    if (unsigned a, b, c, d; __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVXVNNI)) {
      isas[1].table = &avx_vnni::kTable;
    }
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      isas[0].table = &avx512::kTable;
    }
  }
#endif
  return isas;
}

const Isa* first_available(const Isa* isa) {
  while (!isa->table) ++isa;
  return isa;
}

const std::array<Isa, 4> kIsas = detect();
const Isa* current = first_available(kIsas.data());

}  // namespace

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : kIsas) {
    if (isa.table) names.push_back(isa.name);
  }
  return names;
}

std::string current_isa() { return current->name; }

void limit_isa(const std::string& name) {
  const auto named =
      std::find_if(kIsas.begin(), kIsas.end(), [&](const Isa& isa) { return name == isa.name; });
  if (named == kIsas.end()) {
    throw std::invalid_argument("VQCORE_ISA must be avx512_vnni, avx_vnni, avx2 or portable, got " +
                                name);
  }
  current = first_available(&*named);
}

const KernelTable& kernel_table() { return *current->table; }

}  // namespace vqcore::cpu
