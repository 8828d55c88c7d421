// Compiled once per instruction set, each time into its own namespace.
#include "cpu/isa/direct.h"
#include "cpu/isa/distance_table.h"
#include "cpu/isa/pack.h"
#include "cpu/isa/rows.h"
#include "cpu/isa/search.h"
#include "cpu/isa/softmax.h"
#include "cpu/isa/spin.h"
#include "cpu/isa/trials.h"

namespace vqcore::cpu::VQCORE_ISA {

template <class Format, class Real>
constexpr ScreenKernels<Real> kScreen{
    words_per_row<Format>,
    pack<Format, Real>,
    {search<Format, Real, Wanted::kNearest>, search<Format, Real, Wanted::kRunnerUpToo>},
    try_rows<Format, Real>,
    bound_rows<Format, Real>,
    spin<Format>};

template <class Real>
constexpr Kernels<Real> kKernels{kScreen<NarrowFormat, Real>,
                                 kScreen<WideFormat, Real>,
                                 reported_distance,
                                 hash<Real>,
                                 widen<Real>,
                                 store_as<Real>,
                                 accumulate<Real>,
                                 add_difference<Real>,
                                 softmax::kKernels<Real>};

extern const KernelTable kTable{kKernels<float>, kKernels<double>, kLanes, search_directly,
                                list_rivals};

}  // namespace vqcore::cpu::VQCORE_ISA
