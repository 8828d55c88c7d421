// vqcore._C. Loading it also registers the CPU kernels, through ops.cpp.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/dispatch.h"

PYBIND11_MODULE(_C, module) {
  module.attr("compiler") = VQCORE_COMPILER;
  module.attr("built_with_torch") = VQCORE_TORCH_VERSION;
  module.attr("metrics") = pybind11::tuple(pybind11::cast(
      std::vector<std::string>(std::begin(vqcore::kMetricNames), std::end(vqcore::kMetricNames))));
  module.def("available_isas", &vqcore::cpu::available_isas);
  module.def("current_isa", &vqcore::cpu::current_isa);
  module.def("limit_isa", &vqcore::cpu::limit_isa);
  module.def("always_screen", [](bool always) { vqcore::cpu::always_screens = always; });
  module.def("spin", [](bool narrow, int64_t steps) {
    const pybind11::gil_scoped_release unlocked;
    const auto& products = vqcore::cpu::kernels<float>().products;
    return (narrow ? products.narrow : products.wide).spin(steps);
  });
}
