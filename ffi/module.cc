#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "handlers/matmul_attributes.h"
#include "handlers/targets.h"
#include "plans/matmul_search.h"
#include "plans/statistics.h"
#include "vendor/cublaslt.h"

namespace nb = nanobind;

namespace ltblas {
namespace {

nb::dict Handlers() {
  nb::dict capsules;
  for (const auto& [name, handler] : kTargets) {
    capsules[name] = nb::capsule(reinterpret_cast<void*>(handler));
  }
  return capsules;
}

nb::tuple LoadCublasLt(const std::vector<std::string>& names) {
  const cublaslt::Api& api = cublaslt::Load(names);
  // Products need the whole table, so a gap is better reported now than from a running program.
  if (const auto& missing = api.library.missing_symbols(); !missing.empty()) {
    throw api.library.MissingSymbol(missing.front());
  }
  return nb::make_tuple(api.library.path(), api.cublasLtGetVersion());
}

// Reads a dict as a handler reads its attributes.
struct PythonAttributes {
  nb::dict dictionary;

  template <typename Value>
  Value Read(std::string_view name) const {
    return nb::cast<Value>(dictionary[nb::str(name.data(), name.size())]);
  }
  PythonAttributes Nested(std::string_view name) const { return {Read<nb::dict>(name)}; }
};

nb::tuple CheckMatmulAlgorithm(int device, nb::dict attributes, std::string_view configuration,
                               size_t workspace_bytes) {
  const MatmulProblem problem = ReadMatmulProblem(PythonAttributes{attributes});
  const auto parsed =
      configuration.empty() ? std::nullopt : std::optional(ParseConfiguration(configuration));
  MatmulAlgorithm algorithm;
  {
    const nb::gil_scoped_release unlocked;
    algorithm = CheckMatmul(device, problem, parsed, workspace_bytes);
  }
  return nb::make_tuple(algorithm.workspace_bytes, algorithm.refusal);
}

nb::dict CountsSoFar() {
  nb::dict counts;
  counts["launches"] = statistics.launches.load();
  counts["searches"] = statistics.searches.load();
  counts["plans_built"] = statistics.plans_built.load();
  counts["plans_alive"] = statistics.plans_alive.load();
  counts["algorithms_refused"] = statistics.algorithms_refused.load();
  return counts;
}

}  // namespace
}  // namespace ltblas

NB_MODULE(_jax_ltblas, module) {
  module.attr("ffi_version") = nb::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.def("handlers", ltblas::Handlers, "XLA FFI handlers, as capsules by target name.");
  module.def("load_cublaslt", ltblas::LoadCublasLt,
             "Opens the first of these libraries that is to be had; gives its path and version.");
  module.def(
      "check_matmul_algorithm", ltblas::CheckMatmulAlgorithm,
      "The workspace bytes of a configuration (if empty, the heuristic's), and any refusal.");
  module.def("statistics", ltblas::CountsSoFar, "Counts of what the handlers have done.");
}
