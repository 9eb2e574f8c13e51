#pragma once

#include <cstdint>
#include <string_view>

#include "handlers/attributes.h"
#include "plans/matmul_problem.h"

namespace ltblas {

// The reader of what `MatmulCall.attributes` writes in Python.
inline MatmulProblem ReadMatmulProblem(const xla::ffi::Dictionary& attributes) {
  const auto flag = [&](std::string_view name) { return ReadAttribute<bool>(attributes, name); };
  const auto text = [&](std::string_view name) {
    return ReadAttribute<std::string_view>(attributes, name);
  };
  const auto layout = [&](std::string_view name) {
    const auto fields = ReadAttribute<xla::ffi::Dictionary>(attributes, name);
    return MatrixLayout{
        .rows = ReadAttribute<int64_t>(fields, "rows"),
        .columns = ReadAttribute<int64_t>(fields, "columns"),
        .leading = ReadAttribute<int64_t>(fields, "leading"),
        .batch_stride = ReadAttribute<int64_t>(fields, "batch_stride"),
    };
  };
  return {
      .a = layout("a"),
      .b = layout("b"),
      .d = layout("d"),
      .transpose_a = flag("transpose_a"),
      .transpose_b = flag("transpose_b"),
      .batch = ReadAttribute<int64_t>(attributes, "batch"),
      .input_type = ParseElementType(text("input_type")),
      .output_type = ParseElementType(text("output_type")),
      .tf32 = flag("tf32"),
      .has_addend = flag("has_addend"),
      .has_bias = flag("has_bias"),
      .bias_stride = ReadAttribute<int64_t>(attributes, "bias_stride"),
      .activation = ParseActivation(text("activation")),
      .keeps_preactivation = flag("keeps_preactivation"),
      .scales_on_device = flag("scales_on_device"),
  };
}

}  // namespace ltblas
